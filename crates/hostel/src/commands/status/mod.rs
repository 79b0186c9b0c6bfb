//! `hostel status`.

#[cfg(test)]
mod tests;
mod tree;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use hostel_local::runtime::trouble;
use hostel_local::supervisor::UnitState;
use hostel_reconcile::Cache;
use k8s_openapi::api::core::v1::Namespace;
use serde::Serialize;

use crate::context::{Context, Intent};
use crate::local_plane::LocalPlane;
use crate::output::{self, Format, OutputArgs};
use crate::unknown::{self, UnknownCluster};
use hostel_fleet::{Feed, Overview};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// Show clusters, pools and machines, and what each waits for
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel status
  hostel status demo --watch
  hostel status -o json | jq '.clusters[].state'")]
pub struct Args {
    /// Only clusters of this name
    cluster: Option<String>,
    /// Only this namespace [default: all]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Print again at every change, until interrupted. With -o json, one object a line
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    #[serde(flatten)]
    overview: Overview,
    unknown_clusters: Vec<UnknownCluster>,
    /// Only for the local management plane.
    local: Option<Local>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Local {
    home: PathBuf,
    supervisor_pid: u32,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    name: String,
    pid: Option<u32>,
    running: bool,
    restarts: u32,
    problem: Option<String>,
    log: PathBuf,
}

struct Sources {
    feed: Feed,
    /// Absent if this user may not list them.
    namespaces: Option<Cache<Namespace>>,
    plane: Option<LocalPlane>,
}

impl Status {
    fn has_no_cluster(&self) -> bool {
        self.overview.clusters.is_empty() && self.unknown_clusters.is_empty()
    }
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = match context.management(Intent::Read).await {
        Ok(management) => management,
        Err(error) => {
            note_dead_processes(context).await;
            return Err(error);
        }
    };
    let sources = Sources {
        feed: Feed::open(&management, args.namespace.as_deref()).await?,
        namespaces: hostel_fleet::watch(&management, unknown::control_plane_namespaces())
            .await
            .ok(),
        plane: LocalPlane::behind(context, &management).await,
    };
    if args.watch {
        return watch(&args, &sources).await;
    }
    let status = look(&args, &sources).await?;
    if let Some(name) = args.cluster.filter(|_| status.has_no_cluster()) {
        bail!("there is no cluster {name:?}; `hostel status` lists them all");
    }
    args.output.print(&status)?;
    Ok(ExitCode::SUCCESS)
}

async fn watch(args: &Args, sources: &Sources) -> Result<ExitCode> {
    use std::io::Write;
    let mut terminal = console::Term::stdout();
    let (mut shown, mut was_live) = (String::new(), true);
    loop {
        let status = look(args, sources).await?;
        let text = match args.output.format {
            Format::Text => status.to_string(),
            Format::Json => serde_json::to_string(&status)?,
        };
        if text != shown {
            if args.output.format == Format::Text && terminal.is_term() {
                terminal.clear_screen()?;
            }
            // Unlike a single result, an endless one has to notice that its reader has gone.
            if writeln!(terminal, "{text}").is_err() {
                return Ok(ExitCode::SUCCESS);
            }
            shown = text;
        }
        if std::mem::replace(&mut was_live, sources.feed.is_live()) && !was_live {
            output::note("The management cluster does not answer; this is the last that it said.");
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

async fn look(args: &Args, sources: &Sources) -> Result<Status> {
    let Sources {
        feed,
        namespaces,
        plane,
    } = sources;
    let mut overview = feed.overview();
    let namespaces = namespaces.as_ref().map(Cache::all).unwrap_or_default();
    let home = plane.as_ref().map(|plane| &plane.home);
    let found = unknown::find(namespaces.iter().map(AsRef::as_ref), home, |it| {
        feed.knows_plane(it)
    });
    let mut unknown_clusters = found.await?;
    if let Some(namespace) = &args.namespace {
        unknown_clusters.retain(|cluster| cluster.namespace == *namespace);
    }
    if let Some(name) = &args.cluster {
        overview
            .clusters
            .retain(|cluster| cluster.standing.name == *name);
        overview.pools_without_cluster.clear();
        unknown_clusters.retain(|cluster| cluster.name == *name);
    }
    let local = match plane {
        Some(plane) => processes(plane).await,
        None => None,
    };
    Ok(Status {
        overview,
        unknown_clusters,
        local,
    })
}

async fn processes(plane: &LocalPlane) -> Option<Local> {
    let mut processes = Vec::new();
    for unit in plane.supervisor.list().await.ok()? {
        // Only `state` has the end of the log, which names the cause.
        let failed = if unit.running {
            None
        } else {
            plane.supervisor.state(&unit.name).await.ok()?
        };
        let UnitState {
            name,
            pid,
            running,
            restarts,
            log,
            ..
        } = unit;
        let problem = failed.filter(|unit| !unit.running).as_ref().map(trouble);
        processes.push(Process {
            name,
            pid,
            running,
            restarts,
            problem,
            log,
        });
    }
    Some(Local {
        home: plane.home.path().to_owned(),
        supervisor_pid: plane.supervisor.pid(),
        processes,
    })
}

/// They may be why the management cluster does not answer.
async fn note_dead_processes(context: &Context) {
    let Some(plane) = LocalPlane::running(context).await else {
        return;
    };
    for process in processes(&plane)
        .await
        .into_iter()
        .flat_map(|local| local.processes)
    {
        if let Some(problem) = process.problem {
            output::note(format_args!("local process {} {problem}", process.name));
        }
    }
}
