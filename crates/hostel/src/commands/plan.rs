//! `hostel plan`: what applying files would do to node pools.

use std::{panic::resume_unwind, path::PathBuf, process::ExitCode, thread};

use anyhow::{Result, ensure};
use hostel_api::manifest::{self, Document};
use hostel_packages::Toolchain;
use hostel_plan::{Action, Baseline, Input};

use crate::{
    context::{Context, Intent},
    output::{self, OutputArgs},
};

const OFFLINE_NAMESPACE: &str = "clusters";
const FAIL_ON_MET: u8 = 3;

/// Show what applying NodePools, HostedClusters and ConfigMaps would do to nodes and control planes

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel plan -f pool.yaml                   # against the management cluster
  hostel plan -f new/ --from old/            # offline, against what was applied last
  hostel plan -f new/ --fail-on replace      # as a gate in a pipeline

Nothing is changed. The exit code is 1 if a change is invalid, and 3 if --fail-on is met.")]
pub struct Args {
    /// Files or folders to apply; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    /// Plan offline, against these files or folders instead of the cluster
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// Plan the deletion of what -f lacks
    #[arg(long)]
    prune: bool,
    /// Exit with 3 if this, or something heavier, would happen
    #[arg(long, value_enum, value_name = "ACTION")]
    fail_on: Option<Threshold>,
    /// The namespace of objects that name none [default: the kubeconfig's; offline, clusters]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Threshold {
    /// Machines would be replaced
    Replace,
    /// Nodes would be drained and updated in place, or replaced
    InPlace,
    /// Pods would be evicted: by a rollout, a smaller pool, a deletion or a NoExecute taint
    Disruption,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let namespace = args.namespace.as_deref();
    let (input, baseline) = if args.from.is_empty() {
        let documents = read("-f", &args.files)?;
        let server = context.management(Intent::Read).await?;
        let namespace = namespace.unwrap_or(server.client().default_namespace());
        let input = Input::new(documents, namespace)?.pruning(args.prune);
        let baseline = Baseline::live(&server, &input).await?;
        (input, baseline)
    } else {
        read_offline(&args, namespace.unwrap_or(OFFLINE_NAMESPACE))?
    };
    let input = input.checking_backups(hostel_backup::check)?;
    let baseline = baseline
        .with_programs(&Toolchain::from_env()?, &input)
        .await;
    let plan = hostel_plan::plan(&input, &baseline, jiff::Timestamp::now())?;
    args.output.print(&plan)?;

    let met = args.fail_on.and_then(|threshold| match threshold {
        Threshold::Replace => (plan.heaviest() >= Action::Replace).then_some("replace"),
        Threshold::InPlace => (plan.heaviest() >= Action::InPlace).then_some("in-place"),
        Threshold::Disruption => {
            (plan.heaviest() >= Action::InPlace || plan.is_disruptive()).then_some("disruption")
        }
    });
    if let Some(problem) = plan.first_problem() {
        output::note(format_args!("error: {problem}"));
        Ok(ExitCode::FAILURE)
    } else if let Some(threshold) = met {
        output::note(format_args!("--fail-on {threshold} is met"));
        Ok(ExitCode::from(FAIL_ON_MET))
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

fn read(flag: &str, files: &[PathBuf]) -> Result<Vec<Document>> {
    let documents = manifest::read_paths(files)?;
    // A gate that is handed nothing, say by a broken pipe, must not pass.
    ensure!(
        !documents.is_empty(),
        "the files given with {flag} hold no objects"
    );
    Ok(documents)
}

/// Reads both sides at once, unless they would compete for standard input.
fn read_offline(args: &Args, namespace: &str) -> Result<(Input, Baseline)> {
    let input = || anyhow::Ok(Input::new(read("-f", &args.files)?, namespace)?.pruning(args.prune));
    let baseline = || {
        anyhow::Ok(Baseline::offline(Input::new(
            read("--from", &args.from)?,
            namespace,
        )?)?)
    };
    if args.from.iter().any(|path| path == "-") {
        return Ok((input()?, baseline()?));
    }
    thread::scope(|scope| {
        let reading = thread::Builder::new().spawn_scoped(scope, input)?;
        let baseline = baseline();
        let input = reading.join().unwrap_or_else(|panic| resume_unwind(panic));
        Ok((input?, baseline?))
    })
}
