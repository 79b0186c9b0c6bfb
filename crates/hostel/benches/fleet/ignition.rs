//! A thousand machines that fetch their pool's payload at the same moment.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use hostel_api::{hosted_cluster::HostedCluster, keys};
use hostel_nodepool::tokens::{TOKEN_SELECTOR, Token};
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Secret;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Command,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        client::Resumption,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, pem::PemObject},
    },
};

use crate::{
    harness::{self, Cluster, Host},
    process::usage,
};

const MACHINES: usize = 1000;
const PLANE: &str = "clusters-demo";
/// Each pool's name, and the bytes of the files that its configuration has. The limit is 8 MiB.
const POOLS: [(&str, usize); 2] = [("usual", 200_000), ("largest", (8 << 20) - 4096)];

pub fn run() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let management = host.management().await;
        let server = Server::of(&management.api).await;
        let operator = host.pid("operator").await.unwrap();
        for (pool, bytes) in POOLS {
            let bearer = bearer_of_new_pool(&management, pool, bytes).await;
            // Makes the kernel forget the peak so far.
            std::fs::write(format!("/proc/{operator}/clear_refs"), "5").unwrap();
            let (before, began) = (usage(operator), Instant::now());

            // No machine asks before all have connected, and none tries twice.
            let connections = join_all((0..MACHINES).map(|_| server.connect())).await;
            let fetches = (connections.into_iter()).map(async |it| fetch(it?, &bearer).await);
            let outcomes = join_all(fetches).await;

            let (seconds, after) = (began.elapsed().as_secs_f64(), usage(operator));
            let failures: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
            let kib = outcomes.iter().flatten().next().map_or(0, |it| it >> 10);
            println!(
                "{MACHINES} fetches of {kib} KiB: {} failed, {seconds:.1} s, {:.1} CPU s, {:.1} MiB resident before and {:.1} at the peak",
                failures.len(),
                after.cpu_seconds - before.cpu_seconds,
                before.resident_mib,
                after.peak_mib,
            );
            if let Some(first) = failures.first() {
                println!("the first failure: {first}");
            }
        }
    });
}

async fn bearer_of_new_pool(management: &Cluster, name: &str, bytes: usize) -> String {
    // Compressed, as a ConfigMap must have it. The payload has it in full.
    let pack = format!("yes | head -c {bytes} | gzip | base64 -w0");
    let packed = harness::run(Command::new("sh").args(["-c", &pack]), "").await;
    let contents =
        json!({"compression": "gzip", "source": format!("data:;base64,{}", packed.ok())});
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": name},
        "spec": {"config": {
            "ignition": {"version": "3.2.0"},
            "storage": {"files": [{"path": "/etc/ballast", "contents": contents}]},
        }},
    });
    let config_map = json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"config": config.to_string()},
    });
    management.apply(config_map).await;
    let pool = json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": name},
        "spec": {
            "clusterName": "demo", "release": {"image": hostel_packages::DEFAULT_VERSION}, "replicas": 0,
            "management": {"upgradeType": "Replace"}, "config": [{"name": name}],
            "platform": {"type": "Local", "local": {"simulated": true}},
        },
    });
    management.apply(pool).await;
    eventually("the pool's payload", || async {
        let filter = Filter::labels(TOKEN_SELECTOR).in_namespace(PLANE);
        let secrets = management.api.list::<Secret>(filter).await.unwrap();
        let mut tokens = secrets.iter().flat_map(Token::from_secret);
        let token = tokens.find(|token| token.pool.name == name)?;
        (token.report?.reason == "AsExpected").then_some(token.current.bearer)
    })
    .await
}

struct Server {
    address: SocketAddr,
    tls: TlsConnector,
}

impl Server {
    async fn of(management: &Connection) -> Self {
        let cluster = management.get::<HostedCluster>("clusters", "demo").await;
        let endpoint = cluster.unwrap().unwrap().status.unwrap().ignition_endpoint;
        let authority = management.get::<Secret>(PLANE, keys::IGNITION_CA_SECRET);
        let data = authority.await.unwrap().unwrap().data.unwrap();
        let mut roots = RootCertStore::empty();
        let root = CertificateDer::from_pem_slice(&data["tls.crt"].0).unwrap();
        roots.add(root).unwrap();
        let mut config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        // Each machine is new.
        config.resumption = Resumption::disabled();
        Self {
            address: endpoint.unwrap().parse().unwrap(),
            tls: Arc::new(config).into(),
        }
    }

    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect(self.address).await?;
        self.tls.connect(self.address.ip().into(), stream).await
    }
}

/// The length of the payload, if all of it came.
async fn fetch(mut stream: TlsStream<TcpStream>, bearer: &str) -> io::Result<u64> {
    let bearer = BASE64_STANDARD.encode(bearer);
    let request = format!("GET /ignition HTTP/1.1\r\nAuthorization: Bearer {bearer}\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    let (mut stream, mut head) = (BufReader::with_capacity(64 << 10, stream), String::new());
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    let length = tokio::io::copy_buf(&mut stream, &mut tokio::io::sink()).await?;
    if head.starts_with("HTTP/1.1 200") && head.contains(&format!("content-length: {length}\r")) {
        Ok(length)
    } else {
        Err(io::Error::other(format!("{length} bytes after {head:?}")))
    }
}
