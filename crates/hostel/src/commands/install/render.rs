//! `hostel install render`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use hostel_reconcile::Neighbours;
use serde_json::{Value, json};

use crate::output;
use hostel_install::{
    DEFAULT_NAMESPACE, definitions,
    parts::{self, Action},
    settings::Settings,
};

/// Print what `install` would apply, and touch no cluster
///
/// The CRDs of Cluster API and its AWS provider are never printed: the operator adds them where they are absent.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel install render --image registry.example/hostel:0.1.0 | kubectl apply --server-side -f -
  hostel install render --outputs crds -o json")]
pub struct Args {
    /// The operator's namespace
    #[arg(long, value_name = "NAME", default_value = DEFAULT_NAMESPACE, value_parser = hostel_install::namespace)]
    namespace: String,
    /// Which objects to print
    #[arg(long, value_enum, default_value_t, value_name = "WHICH")]
    outputs: Outputs,
    /// How to print them
    #[arg(
        short = 'o',
        long = "output",
        visible_alias = "format",
        value_enum,
        default_value_t,
        value_name = "FORMAT"
    )]
    format: Format,
    /// Write to this file, not to standard output
    #[arg(long, value_name = "FILE")]
    output_file: Option<PathBuf>,
    /// Print the Secret with the AWS credentials too
    #[arg(long)]
    render_sensitive: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Outputs {
    #[default]
    All,
    Crds,
    Resources,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Yaml,
    /// One List
    Json,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut objects = Vec::new();
    if args.outputs != Outputs::Resources {
        let wanted = definitions::wanted(&args.settings.operator).into_iter();
        let own = wanted.filter(|crd| !crd.spec.group.ends_with("cluster.x-k8s.io"));
        objects.extend(own.map(|crd| json!(Neighbours::marked(crd))));
    }
    if args.outputs != Outputs::Crds {
        objects.extend(resources(&args)?);
    }
    let text = match args.format {
        Format::Json => {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
            serde_json::to_string_pretty(&list)? + "\n"
        }
        Format::Yaml => {
            let documents = objects.iter().map(serde_saphyr::to_string);
            documents.collect::<Result<Vec<_>, _>>()?.join("---\n")
        }
    };
    match &args.output_file {
        Some(path) => {
            let mode = if args.render_sensitive { 0o600 } else { 0o644 };
            hostel_local::home::write_atomic(path, text.as_bytes(), mode)
                .with_context(|| format!("--output-file {}", path.display()))?;
        }
        None => output::print(text)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn resources(args: &Args) -> Result<Vec<Value>> {
    args.settings.check()?;
    let credentials = args.settings.read_credentials()?;
    let shown = credentials.as_deref().filter(|_| args.render_sensitive);
    let mut objects = vec![json!(parts::namespace(&args.namespace)?.object)];
    for part in parts::all(&args.settings, &args.namespace, shown)? {
        match part.action {
            Action::Apply => objects.push(json!(part.object)),
            Action::Keep => output::note(format_args!(
                "Left out: Secret {}; --render-sensitive prints it",
                hostel_reconcile::ObjectKey::of(&part.object)
            )),
            Action::Delete => {}
        }
    }
    Ok(objects)
}
