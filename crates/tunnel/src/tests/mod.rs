//! Real servers and agents on loopback. A node is told apart by the one address that it may dial.

mod limits;
mod routing;

use std::{net::SocketAddr, time::Duration};

use hostel_testkit::eventually;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::watch,
    task::JoinHandle,
};

use super::{
    CLIENT, SERVER, SERVER_NAME, Server, Tls, agent,
    wire::{self, Refusal, Stream},
};

const DAY: Duration = Duration::from_secs(86_400);

struct Cluster(CertifiedIssuer<'static, KeyPair>);

/// Ends with its value.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn spawn<T>(future: impl Future<Output = T> + Send + 'static) -> Task {
    Task(tokio::spawn(async move { drop(future.await) }))
}

async fn listen(ip: &str) -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((ip, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

impl Cluster {
    fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key.
    fn issue(&self, name: &str, group: &str, life: Duration) -> [String; 2] {
        let hosts = Vec::from_iter((name == SERVER).then(|| SERVER_NAME.to_owned()));
        let mut parameters = CertificateParams::new(hosts).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters
            .distinguished_name
            .push(DnType::OrganizationName, group);
        parameters.not_after = time::OffsetDateTime::now_utc() + life;
        let key = KeyPair::generate().unwrap();
        let certificate = parameters.signed_by(&key, &self.0).unwrap();
        [certificate.pem(), key.serialize_pem()]
    }

    fn trusting(&self, [certificate, key]: [String; 2]) -> Tls {
        Tls::from_pem(
            self.0.pem().as_bytes(),
            certificate.as_bytes(),
            key.as_bytes(),
        )
        .unwrap()
    }

    fn user(&self, name: &str) -> Tls {
        self.trusting(self.issue(name, "none", DAY))
    }

    fn node(&self, name: &str) -> Tls {
        self.trusting(self.issue(&format!("system:node:{name}"), "system:nodes", DAY))
    }

    fn server(&self) -> Server {
        let mut server = Server::new(
            watch::channel(self.user(SERVER)).1,
            watch::channel(Default::default()).1,
            Vec::new(),
            Vec::new(),
        );
        server.limits.wait_for_node = Duration::ZERO;
        server
    }

    async fn start(&self, adjust: impl FnOnce(&mut Server)) -> (Task, SocketAddr) {
        let (listener, address) = listen("127.0.0.1").await;
        let mut server = self.server();
        adjust(&mut server);
        (spawn(server.serve(listener)), address)
    }

    /// Runs the agent of a node that has `address`, and an echo server there, which it returns.
    async fn add_node(&self, address: &str, tunnel: SocketAddr) -> ([Task; 2], SocketAddr) {
        let (echo, target) = echo(address).await;
        let tls = self.node(address);
        let agent =
            spawn(
                async move { agent::stay_connected(&tunnel.to_string(), &tls, target.ip()).await },
            );
        self.eventually_open(tunnel, target).await;
        ([echo, agent], target)
    }

    /// As an API server.
    async fn open(&self, tunnel: SocketAddr, target: SocketAddr) -> Result<Stream, Refusal> {
        open_as(&self.user(CLIENT), tunnel, target).await
    }

    async fn eventually_open(&self, tunnel: SocketAddr, target: SocketAddr) -> Stream {
        eventually("a stream", || async {
            self.open(tunnel, target).await.ok()
        })
        .await
    }
}

async fn open_as(tls: &Tls, tunnel: SocketAddr, target: SocketAddr) -> Result<Stream, Refusal> {
    let connection = tls.dial(tunnel).await.map_err(Refusal::unavailable)?;
    wire::ask(
        connection,
        wire::connect_request(&target.to_string().parse().unwrap()),
    )
    .await
}

async fn echo(ip: &str) -> (Task, SocketAddr) {
    let (listener, address) = listen(ip).await;
    let task = spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut from, mut to) = stream.split();
                tokio::io::copy(&mut from, &mut to).await
            });
        }
    });
    (task, address)
}

async fn assert_echoes(stream: &mut Stream) {
    stream.write_all(b"hello").await.unwrap();
    stream.flush().await.unwrap();
    let mut answer = [0; 5];
    stream.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"hello");
}

/// Reads until the other side closes, and fails the test if it never does.
async fn rest(mut stream: impl AsyncReadExt + Unpin) -> String {
    let mut bytes = Vec::new();
    let ended = tokio::time::timeout(Duration::from_secs(60), stream.read_to_end(&mut bytes));
    ended.await.expect("the connection stays open").ok();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[tokio::test]
async fn a_node_without_a_node_object_is_cut_off_and_kept_out() {
    let cluster = Cluster::new();
    let (members, admitted) = watch::channel(super::Members::default());
    let (_server, tunnel) = cluster.start(|server| server.members = admitted).await;
    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;

    members.send_replace(super::Members(Some(["another".to_owned()].into())));
    eventually("the node to be cut off", || async {
        cluster.open(tunnel, target).await.err()
    })
    .await;
    let joined = agent::join(&tunnel.to_string(), &cluster.node("127.0.0.2"), target.ip()).await;
    assert!(
        joined
            .err()
            .unwrap()
            .to_string()
            .contains("has no Node 127.0.0.2")
    );

    members.send_replace(super::Members(Some(["127.0.0.2".to_owned()].into())));
    cluster.eventually_open(tunnel, target).await;
}
