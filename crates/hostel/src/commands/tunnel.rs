//! `hostel tunnel`, a component of every hosted control plane.

use std::{net::SocketAddr, path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use hostel_tunnel::{KeyFiles, Members, Server};
use ipnet::IpNet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::context::Context;

/// Carry an API server's connections to its nodes; the operator runs this for each cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel tunnel --listen 127.0.0.1:8132 --ca-file cluster-ca.crt \\
    --cert-file tunnel.crt --key-file tunnel.key --cluster-network 172.31.0.0/16")]
pub struct Args {
    /// Where API servers, nodes and other replicas connect
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// The cluster's authority, which must have signed every caller's certificate
    #[arg(long, value_name = "FILE")]
    ca_file: PathBuf,
    /// The tunnel's certificate; a renewed one is picked up without a restart
    #[arg(long, value_name = "FILE")]
    cert_file: PathBuf,
    /// The key of that certificate
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
    /// A range of pods or Services, which any node can reach; may be repeated
    #[arg(long, value_name = "CIDR")]
    cluster_network: Vec<IpNet>,
    /// A name that resolves to all replicas, or the address of one; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    peers: Vec<String>,
    /// The cluster's API server. With it, only nodes that have a Node there are admitted
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    api_server: Option<String>,
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, such as tunnel-peers:8132"),
    }
}

pub async fn run(args: Args, _: &Context) -> Result<ExitCode> {
    let files = KeyFiles {
        authority: args.ca_file,
        certificate: args.cert_file,
        key: args.key_file,
    };
    let (renewed, tls) = watch::channel(files.load()?);
    // The usual soft limit of 1024 is less than one large cluster's nodes.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).ok();
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let (members, admitted) = watch::channel(Members::default());
    let follow_nodes = async {
        match &args.api_server {
            Some(address) => Members::follow(&members, address, &files).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        never = follow_nodes => match never {},
        never = Server::new(tls, admitted, args.cluster_network, args.peers).serve(listener) => match never {},
        never = files.follow(&renewed) => match never {},
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
    }
}
