//! `hostel up`: starts the management plane and the operator, and leaves the rest to the controllers.

mod demo;
mod progress;
mod summary;

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use hostel_api::version::KubeVersion;
use hostel_local::{
    home::{Home, Lock},
    management::{self, IgnitionListener, OPERATOR},
    network::{Network, real_nodes_possible},
    supervisor::{self, Supervisor, Unit},
};
use hostel_packages::{DEFAULT_VERSION, Toolchain};
use jiff::Timestamp;

use self::{demo::Demo, progress::Progress, summary::Summary};
use crate::{
    context::Context,
    output::{self, OutputArgs},
};

/// Start a management plane and a hosted cluster on this machine, or resume them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel up
  hostel up --nodes 3 --kubernetes-version 1.33.4
  hostel up --simulated --nodes 50
  hostel up --vm --nodes 1
  HOSTEL_HOME=/tmp/other hostel up --empty")]
pub struct Args {
    /// Nodes in pool demo [default: 2, or as many as it has]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    nodes: Option<i32>,
    /// The Kubernetes version of cluster demo [default: the newest known]
    #[arg(long, value_name = "V")]
    kubernetes_version: Option<KubeVersion>,
    /// Simulated nodes, which start no containers and need no root
    #[arg(long)]
    simulated: bool,
    /// Nodes that are virtual machines, each with a kernel of its own. It needs QEMU
    #[arg(long, conflicts_with = "simulated")]
    vm: bool,
    /// Create no cluster. A management plane that has lost its data starts empty
    #[arg(long)]
    empty: bool,
    /// Start the API server with the CRDs, and no operator or cluster
    #[arg(long)]
    no_operator: bool,
    /// Give nodes no route or resolver beyond hostel's own network. The home stays so until it is purged
    #[arg(long)]
    isolated: bool,
    /// How long to wait for the cluster, its nodes and the pod, downloads aside; with --vm, 20m
    #[arg(long, default_value = "5m", default_value_if("vm", "true", "20m"), value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
}

/// Keeps `up` and `down` from running at the same time in one home.
pub fn lock(home: &Home) -> Result<Lock> {
    let taken = || {
        anyhow!(
            "another `hostel up` or `hostel down` is at work in {}; wait until it ends",
            home.path().display()
        )
    };
    home.try_lock("up")?.ok_or_else(taken)
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let (home, toolchain) = (context.home()?, context.toolchain()?);
    toolchain
        .check_version(args.kubernetes_version.unwrap_or(DEFAULT_VERSION))
        .await?;
    home.create()?;
    let _lock = lock(&home)?;
    let summary = tokio::select! {
        // First, so that the handler is in place before anything starts.
        biased;
        _ = tokio::signal::ctrl_c() => bail!("interrupted; `hostel up` resumes, and `hostel down` stops what has started"),
        summary = start(&args, &home, &toolchain) => summary?,
    };
    args.output.print(&summary)?;
    Ok(ExitCode::SUCCESS)
}

async fn start(args: &Args, home: &Home, toolchain: &Toolchain) -> Result<Summary> {
    // Read at once: after a rebuild, the kernel reports the file as deleted.
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    let with_demo = !args.empty && !args.no_operator;
    let version = args.kubernetes_version.unwrap_or(DEFAULT_VERSION);
    let no_real_nodes = why_no_real_nodes(home)?;
    if args.vm {
        if let Some(why) = &no_real_nodes {
            bail!("--vm cannot be had: {why}");
        }
        toolchain.vm_programs()?;
        toolchain.vm_image().await?;
    }
    let simulated = args.simulated || no_real_nodes.is_some();
    if let Some(why) = no_real_nodes
        .as_ref()
        .filter(|_| with_demo && !args.simulated)
    {
        output::note(format_args!(
            "Using simulated nodes, which start no containers: {why}"
        ));
    }

    // Before the supervisor resumes anything.
    match management::check_nothing_is_lost(home) {
        Err(management::Error::Lost(lost)) if args.empty => {
            output::note(format_args!(
                "The management plane has lost {}, and starts empty. `hostel status` lists the clusters that wait for `hostel restore`.",
                lost.display()
            ));
            management::start_over(home).await?;
        }
        checked => checked?,
    }

    // Fetched here, not by the operator, so that the user sees the progress.
    toolchain.server_programs(DEFAULT_VERSION).await?;
    let kubectl = toolchain.kubectl(version).await?;
    if with_demo {
        toolchain.server_programs(version).await?;
    }
    if with_demo && !simulated {
        toolchain.node_programs(version).await?;
    }

    let mut progress = Progress::new();
    let unsupervised = Supervisor::find(home).await?.is_none();
    // What a killed supervisor left running is adopted by the next, and needs no resuming.
    let survivors = supervisor::running_units(home);
    let resumed_at =
        (unsupervised && !survivors.iter().any(|name| name == OPERATOR)).then(Timestamp::now);
    let mut gateway = None;
    if no_real_nodes.is_none() {
        let isolated =
            args.isolated || Network::load(home)?.is_some_and(|network| network.is_isolated());
        gateway = Some(Network::ensure(home, isolated, toolchain).await?.gateway());
    }
    if unsupervised {
        management::check_ports_are_free(home)?;
        // Nodes run hostel too, and the file that made them may be gone.
        supervisor::repoint(home, &program, |unit| unit.name.starts_with("node."))?;
    }
    IgnitionListener::ensure(home, gateway)?;
    let supervisor = Supervisor::ensure_running(home).await?;
    // It would otherwise start before its API server, and back off.
    if args.no_operator || resumed_at.is_some() {
        supervisor.remove(OPERATOR).await?;
    }
    progress.waiting("the management plane");
    let management = management::start(home, toolchain).await?;
    hostel_install::policies::apply(&management).await?;
    progress.done("The management plane is ready");
    if !args.no_operator {
        supervisor
            .ensure(&operator_unit(&program, home, toolchain)?)
            .await?;
    }

    let mut summary = Summary {
        home: home.path().to_owned(),
        kubeconfig: home.kubeconfig(),
        kubectl,
        cluster: None,
    };
    if with_demo {
        let demo = Demo {
            args,
            home,
            management,
            supervisor,
            simulated,
            resumed_at,
            progress,
        };
        summary.cluster = Some(demo.run().await?);
    }
    Ok(summary)
}

fn why_no_real_nodes(home: &Home) -> Result<Option<String>> {
    let on_loopback = IgnitionListener::load(home)?
        .map(|ignition_listener| ignition_listener.ignition.ip().is_loopback());
    Ok(match (real_nodes_possible(), on_loopback) {
        (Err(why), Some(false)) => bail!("{} was set up for real nodes, and {why}", home.path().display()),
        (Err(why), _) => Some(why.to_string()),
        (Ok(()), Some(true)) => {
            Some("this home was set up without root; for real nodes, run `hostel down --purge` first or use another HOSTEL_HOME".to_owned())
        }
        (Ok(()), _) => None,
    })
}

fn operator_unit(program: &Path, home: &Home, toolchain: &Toolchain) -> Result<Unit> {
    let built = program
        .metadata()
        .and_then(|file| file.modified())
        .context("cannot read this program's own file")?;
    let mut unit = Unit::new(OPERATOR, program);
    unit.args = ["operator", "--metrics-address", "127.0.0.1:0"]
        .map(str::to_owned)
        .into();
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    unit.env.extend(variables.filter(|(name, _)| {
        ["HOSTEL_", "CONDA", "AWS_"]
            .iter()
            .any(|it| name.starts_with(it))
    }));
    let paths = [
        ("HOSTEL_HOME", home.path()),
        ("HOSTEL_CACHE", toolchain.cache()),
        ("KUBECONFIG", &home.kubeconfig()),
    ];
    unit.env
        .extend(paths.map(|(name, path)| (name.to_owned(), path.display().to_string())));
    // A new build at the same path takes over.
    unit.revision = format!("{built:?}");
    // First, or it would start again what is being stopped.
    unit.stop_order = i32::MIN;
    Ok(unit)
}
