//! `hostel numa operator`: chooses the platform once, and serves one cluster.

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use hostel_api::name_syntax::is_qualified_name;
use hostel_numa::{install, platform::Choice};
use serde_json::json;

use crate::{
    commands::create::dns_label,
    context::Context,
    output::{self, Format, OutputArgs},
    service::{Service, ServiceArgs},
};

/// Serve NUMAResourcesOperator and NUMAResourcesScheduler in a cluster that hostel does not host
///
/// --kubeconfig names that cluster. Definitions and the namespace are created if they are missing.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel numa operator --image registry.example/hostel:1 --render | kubectl apply -f -
  hostel numa operator --image registry.example/hostel:1 --pool-label example.com/pool")]
pub struct Args {
    /// hostel's image, which the exporters run
    #[arg(long, value_name = "REF", value_parser = image)]
    image: String,
    /// What a pool is [default: detected]
    #[arg(long, value_enum)]
    platform: Option<Platform>,
    /// The node label whose value is a node's pool; implies --platform kubernetes
    #[arg(long, value_name = "KEY", value_parser = label_key, required_if_eq("platform", "kubernetes"))]
    pool_label: Option<String>,
    /// Where the exporters and the scheduler run
    #[arg(short, long, default_value = "hostel-numa", value_parser = dns_label)]
    namespace: String,
    #[command(flatten)]
    service: ServiceArgs,
    /// Print the manifests that run this command in the cluster, and touch nothing
    #[arg(long, conflicts_with_all = ["lease", "metrics_address"])]
    render: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Platform {
    /// A NodePool of the management cluster, such as HyperShift's
    Hosted,
    /// A MachineConfigPool
    Openshift,
    /// The nodes that share a value of --pool-label
    Kubernetes,
}

fn image(text: &str) -> Result<String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/@[]".contains(c);
    ensure!(
        !text.is_empty() && text.chars().all(plain),
        "write an image such as registry.example/hostel:1"
    );
    Ok(text.to_owned())
}

fn label_key(text: &str) -> Result<String> {
    ensure!(
        is_qualified_name(text),
        "write the key of a label, such as example.com/pool"
    );
    Ok(text.to_owned())
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let given = match (args.platform, args.pool_label.clone()) {
        (None | Some(Platform::Kubernetes), Some(pool_label)) => {
            Some(Choice::Kubernetes { pool_label })
        }
        (Some(_), Some(_)) => {
            bail!("--pool-label is only for --platform kubernetes; remove one of them")
        }
        (Some(Platform::Hosted), None) => Some(Choice::Hosted),
        (Some(Platform::Openshift), None) => Some(Choice::OpenShift),
        (None | Some(Platform::Kubernetes), None) => None,
    };
    if args.render {
        return render(&args).map(|()| ExitCode::SUCCESS);
    }
    let (cluster, name) = context.connect().await?;
    output::note(format_args!("Using {name}"));
    let choice = match given {
        Some(choice) => choice,
        None => Choice::detect(&cluster).await?.context(
            "this is neither OpenShift nor a hosted cluster with nodes; \
             name the node label that tells its pools apart with --pool-label, or use --platform",
        )?,
    };
    install::prepare(&cluster, &args.namespace).await?;
    let start = async |service: &mut Service| {
        service.lead().await?;
        tracing::info!("the operator is running; the platform is {choice:?}");
        let platform = choice.connect(&cluster);
        service.spawn(hostel_numa::serve(
            cluster.clone(),
            platform,
            args.namespace,
            Arc::new(args.image),
        ));
        Ok(())
    };
    args.service.run(&cluster, start).await
}

fn render(args: &Args) -> Result<()> {
    let platform = args.platform.and_then(|it| it.to_possible_value());
    let flags = [
        ("image", Some(args.image.clone())),
        ("namespace", Some(args.namespace.clone())),
        ("platform", platform.map(|it| it.get_name().to_owned())),
        ("pool-label", args.pool_label.clone()),
    ];
    let mut command = vec!["numa".to_owned(), "operator".to_owned()];
    command.extend(
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))),
    );
    let items = install::manifests(&args.namespace, &args.image, &command)?;
    match args.output.format {
        Format::Json => {
            output::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": items}))
        }
        Format::Text => {
            let documents: Result<Vec<_>, _> = items.iter().map(serde_saphyr::to_string).collect();
            output::print(documents?.join("---\n"))
        }
    }
}
