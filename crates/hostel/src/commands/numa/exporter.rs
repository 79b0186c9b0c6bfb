//! `hostel numa exporter`.

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result};
use hostel_api::duration;
use hostel_numa::exporter::{self, Config, Fingerprinting, Options};
use hostel_reconcile::ObjectKey;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{context::Context, metrics, service::object_key};

/// Publish this node's NodeResourceTopology; the operator runs it on the nodes of each pool
#[derive(clap::Args)]
#[command(after_help = "Example:
  sudo hostel numa exporter --kubeconfig cluster.kubeconfig --node-name rack-1 --on-change")]
pub struct Args {
    /// This machine's Node
    #[arg(long, value_name = "NAME")]
    node_name: String,
    /// The pool to label the report with
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The pod that this runs in; nothing is reported until the kubelet lists it
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = object_key)]
    pod: Option<ObjectKey>,
    /// The topology manager's policy and scope, and the pods to leave out
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where sysfs is mounted
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    sysfs: PathBuf,
    /// The kubelet's socket
    #[arg(
        long,
        value_name = "PATH",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    podresources_socket: PathBuf,
    /// The time between periodic reports; 0 for none
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::parse)]
    sleep_interval: Duration,
    /// Also report as soon as the kubelet gives out or takes back a resource
    #[arg(long)]
    on_change: bool,
    /// The pods in the fingerprint: none, all or with-exclusive-resources
    #[arg(
        long,
        value_name = "METHOD",
        default_value = "with-exclusive-resources"
    )]
    pods_fingerprint_method: Fingerprinting,
    /// Work out reports, but write nothing
    #[arg(long)]
    no_publish: bool,
    /// Serve /metrics, /healthz and /readyz on this address; ready means that the last report succeeded
    #[arg(long, value_name = "IP:PORT", value_parser = address)]
    metrics_address: Option<SocketAddr>,
}

/// Also takes IPv6 without brackets, since a pod's spec cannot know which family its address will have.
fn address(text: &str) -> Result<SocketAddr> {
    let (ip, port) = text.rsplit_once(':').context("write IP:PORT")?;
    Ok(SocketAddr::new(
        ip.trim_matches(['[', ']']).parse()?,
        port.parse()?,
    ))
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let config = args.config.as_deref().map(Config::read).transpose()?;
    let (cluster, name) = context.connect().await?;
    crate::output::note(format_args!("Using {name}"));
    let options = Options {
        node: args.node_name,
        pool: args.pool,
        pod: args.pod,
        sysfs: args.sysfs,
        socket: args.podresources_socket,
        period: args.sleep_interval,
        on_change: args.on_change,
        fingerprinting: args.pods_fingerprint_method,
        publish: !args.no_publish,
        config: config.unwrap_or_default(),
    };
    metrics::set_ready(false);
    if let Some(address) = args.metrics_address {
        let listener = TcpListener::bind(address).await;
        tokio::spawn(metrics::serve(
            listener.with_context(|| format!("cannot serve metrics on {address}"))?,
        ));
    }
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        never = exporter::run(cluster, options, metrics::set_ready) => match never {},
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
    }
}
