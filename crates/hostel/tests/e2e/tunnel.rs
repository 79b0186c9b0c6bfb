//! The way from the API server back to nodes, and between nodes that share no link.

pub mod network;
mod routed;
mod webhook;

use std::{
    io::{ErrorKind, Write},
    net::{SocketAddr, TcpStream},
    process::Stdio,
    time::Duration,
};

use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    task::JoinSet,
};

use self::network::PodNetwork;
use crate::harness::{Cluster, Host};

const KUBELET_PORT: u16 = 10250;
/// Answers `/` with a word, `/large` with many packets, and `/cgi-bin/client` with who asks.
const WEB_SERVER: &str =
    "mkdir -p /www/cgi-bin; cd /www; echo served > index.html; seq 100000 > large
    printf '#!/bin/sh\\necho; echo $REMOTE_ADDR' > cgi-bin/client; chmod +x cgi-bin/client
    echo started; exec httpd -f -p 0.0.0.0:8080";

#[test]
fn the_api_server_reaches_nodes_that_accept_no_connection_and_share_no_link() {
    Host::with_root(async |host| {
        host.up("--nodes 2").await;
        let guest = host.guest("demo").await;
        let nodes = guest.ready_nodes(2).await;
        reaches_into(host, &guest).await;
        comes_back_without_the_operator(host, &guest).await;
        routed::pods_talk_across_a_router(host, &guest, &nodes).await;
    });
}

/// Closes the kubelet's port of every node of `guest` to other machines, for good, and shows that
/// logs, exec, port forwarding, a webhook and an aggregated API work. Leaves pod `web` running.
pub async fn reaches_into(host: &Host, guest: &Cluster) {
    let nodes = guest
        .api
        .list::<Node>(Filter::labels("!hostel.dev/simulated"))
        .await
        .unwrap();
    for node in &nodes {
        close_kubelet_port(host, guest, node).await;
    }
    guest
        .start_pod("web", &nodes[0].name_any(), WEB_SERVER)
        .await;
    has_logs(guest).await;
    let large = guest.exec("web", "cat /www/large").await.ok();
    assert!(large.lines().eq((1..=100_000).map(|line| line.to_string())));
    let proxied = guest.kubectl("get --raw /api/v1/namespaces/default/pods/web:8080/proxy/");
    assert_eq!(proxied.await.ok(), "served\n");
    forwards_a_port(guest).await;
    webhook::is_called(guest, "web").await;
}

async fn close_kubelet_port(host: &Host, guest: &Cluster, node: &Node) {
    let mut nft = host
        .toolchain
        .network_programs()
        .await
        .unwrap()
        .nft_command();
    let rules = format!(
        "table ip closed {{ chain input {{ type filter hook input priority filter;
        iifname != lo tcp dport {KUBELET_PORT} reject; }}; }}\n"
    );
    PodNetwork::of_node(guest, &node.name_any())
        .await
        .enter(|| {
            let mut nft = nft.args(["-f", "-"]).stdin(Stdio::piped()).spawn().unwrap();
            nft.stdin
                .take()
                .unwrap()
                .write_all(rules.as_bytes())
                .unwrap();
            assert!(nft.wait().unwrap().success());
        });
    let addresses = node.status.as_ref().unwrap().addresses.iter().flatten();
    let address = addresses
        .into_iter()
        .find(|address| address.type_ == "InternalIP");
    let direct = TcpStream::connect((address.unwrap().address.as_str(), KUBELET_PORT));
    assert_eq!(direct.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

async fn forwards_a_port(guest: &Cluster) {
    let mut command = guest.command("port-forward --address 127.0.0.1 web :8080");
    let mut kubectl = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines();
    let announced = lines.next_line().await.unwrap().unwrap();
    let address = announced.split(' ').nth(2).unwrap();
    let mut connection = tokio::net::TcpStream::connect(address).await.unwrap();
    connection
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .await
        .unwrap();
    let mut answer = String::new();
    connection.read_to_string(&mut answer).await.unwrap();
    assert!(answer.ends_with("served\n"), "{answer}");
}

async fn comes_back_without_the_operator(host: &Host, guest: &Cluster) {
    let api_server = host.pid("kube-apiserver.clusters-demo").await;
    let operator = Pid::from_raw(host.pid("operator").await.unwrap().try_into().unwrap());
    kill(operator, Signal::SIGSTOP).unwrap();
    let killed = host.kill("tunnel.clusters-demo").await;
    eventually("a new tunnel", || async {
        host.pid("tunnel.clusters-demo")
            .await
            .filter(|pid| *pid != killed)
    })
    .await;
    has_logs(guest).await;
    follows_the_announcement(guest).await;
    kill(operator, Signal::SIGCONT).unwrap();
    assert_eq!(host.pid("kube-apiserver.clusters-demo").await, api_server);
}

/// The new address is a relay's, as a load balancer would be.
async fn follows_the_announcement(guest: &Cluster) {
    let announcement = guest.api.get::<ConfigMap>("kube-system", "hostel-tunnel");
    let announcement = announcement.await.unwrap().unwrap();
    let tunnel: SocketAddr = announcement.data.as_ref().unwrap()["address"]
        .parse()
        .unwrap();
    let announce = |address: SocketAddr| {
        guest
            .api
            .patch(&announcement, json!({"data": {"address": address}}))
    };
    let relay = tokio::net::TcpListener::bind((tunnel.ip(), 0))
        .await
        .unwrap();
    announce(relay.local_addr().unwrap()).await.unwrap();
    let mut relayed = JoinSet::new();
    for _node in 0..2 {
        let dialled = tokio::time::timeout(Duration::from_secs(120), relay.accept());
        let (mut node, _) = dialled.await.unwrap().unwrap();
        let mut onward = tokio::net::TcpStream::connect(tunnel).await.unwrap();
        relayed.spawn(async move { tokio::io::copy_bidirectional(&mut node, &mut onward).await });
    }
    has_logs(guest).await;
    announce(tunnel).await.unwrap();
    drop(relayed);
    has_logs(guest).await;
}

async fn has_logs(guest: &Cluster) {
    eventually("the pod's log", || async {
        (guest.kubectl("logs web").await.stdout == "started\n").then_some(())
    })
    .await;
}
