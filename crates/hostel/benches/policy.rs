//! How soon a NetworkPolicy is in force, and what the rules cost. docs/guides/workloads.md has the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(
    dead_code,
    unused_imports,
    reason = "the end-to-end tests use the rest"
)]
#[path = "../tests/e2e/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../tests/e2e/tunnel/network.rs"]
mod network;
mod report;

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    ops::Range,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use hostel_network_policy::{Table, plan};
use hostel_reconcile::Connection;
use k8s_openapi::api::{core::v1 as core, networking::v1::NetworkPolicy};
use serde_json::{Value, from_value, json};

use crate::{harness::Host, network::PodNetwork, report::report};

const PODS: u32 = 1000;
const POLICIES: u32 = 200;
const ROUNDS: usize = 10;

fn pod(number: u32, node: &str) -> Value {
    json!({
        "metadata": {"namespace": "default", "name": format!("pod-{number}"), "labels": {"app": format!("app-{}", number / (PODS / POLICIES))}},
        "spec": {"nodeName": node, "tolerations": [{"operator": "Exists"}], "containers": [{"name": "a", "image": "a"}]},
        "status": {"podIP": Ipv4Addr::from_bits(0x0a87_0000 + number)},
    })
}

/// It lets the pods of one application reach a port of `app`.
fn policy(number: u32, app: &str, from: &str) -> Value {
    let selector = |app| json!({"matchLabels": {"app": app}});
    json!({
        "metadata": {"namespace": "default", "name": format!("policy-{number}")},
        "spec": {"podSelector": selector(app), "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": selector(from)}], "ports": [{"port": 1000 + number}]}]},
    })
}

fn main() {
    Host::alone_with_root(async |host| {
        for scale in [1, 10] {
            cost(host, scale).await;
        }
        host.up("--nodes 1").await;
        let guest = host.guest("demo").await;
        let node = guest.ready_nodes(1).await.remove(0);
        tokio::join!(
            guest.start_pod("server", &node, "exec sleep 3600"),
            guest.start_pod("client", &node, "exec sleep 3600")
        );
        let (server, client) = (
            PodNetwork::of(&guest, "server").await,
            PodNetwork::of(&guest, "client").await,
        );
        let address = guest
            .kubectl("get pod server -o jsonpath={.status.podIP}")
            .await
            .ok();
        let address = SocketAddr::new(address.parse().unwrap(), 1000);
        let listener = server.enter(|| TcpListener::bind(address).unwrap());
        std::thread::spawn(move || listener.incoming().for_each(drop));
        guest
            .apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "elsewhere"}}))
            .await;
        for scales in [0..1, 1..10] {
            fill(&guest.api, scales.clone()).await;
            let mut seconds = Vec::new();
            for (from, is_open) in [("client", true), ("nobody", false)].repeat(ROUNDS / 2 + 1) {
                let wanted = policy(0, "server", from);
                let began = Instant::now();
                guest
                    .api
                    .patch::<NetworkPolicy>(&from_value(wanted.clone()).unwrap(), wanted)
                    .await
                    .unwrap();
                client.enter(|| {
                    while TcpStream::connect_timeout(&address, Duration::from_millis(10)).is_ok()
                        != is_open
                    {
                        std::thread::sleep(Duration::from_millis(2));
                    }
                });
                seconds.push(began.elapsed().as_secs_f64());
            }
            // The first two also wait for the node to catch up with the new objects.
            report(
                &format!(
                    "{} pods, {} policies: from a change to its effect",
                    PODS * scales.end,
                    POLICIES * scales.end
                ),
                seconds.split_off(2),
            );
        }
    });
}

/// The pods are on a Node that has no kubelet. Every policy selects the real pod, so its node has them all.
async fn fill(api: &Connection, scales: Range<u32>) {
    let add_pod = async |number| {
        let wanted = pod(number, "elsewhere");
        let made: core::Pod = api
            .create(&from_value(wanted.clone()).unwrap())
            .await
            .unwrap();
        api.patch_subresource(&made, "status", json!({"status": wanted["status"]}))
            .await
            .unwrap();
    };
    stream::iter(PODS * scales.start..PODS * scales.end)
        .for_each_concurrent(8, add_pod)
        .await;
    for number in POLICIES * scales.start..POLICIES * scales.end {
        api.create::<NetworkPolicy>(
            &from_value(policy(number, "server", &format!("app-{number}"))).unwrap(),
        )
        .await
        .unwrap();
    }
}

/// With every pod on the one node, which no real node comes near.
async fn cost(host: &Host, scale: u32) {
    let policies = (0..POLICIES * scale)
        .map(|it| policy(it, &format!("app-{it}"), &format!("app-{}", it + 1)));
    let cluster = hostel_network_policy::Cluster {
        node: "here".to_owned(),
        pods: from_value((0..PODS * scale).map(|it| pod(it, "here")).collect()).unwrap(),
        policies: from_value(policies.collect()).unwrap(),
        ..Default::default()
    };
    let programs = host.toolchain.network_programs().await.unwrap();
    let (mut planning, mut loading) = (Vec::new(), Vec::new());
    let run = async |script: &str| {
        let mut nft = programs.nft_command();
        nft.args(["-f", "-"]);
        hostel_linux::program::run(nft, script).await.unwrap();
    };
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let script = Table::of(&plan(&cluster)).script(None);
        planning.push(began.elapsed().as_secs_f64());
        let began = Instant::now();
        run(&script).await;
        loading.push(began.elapsed().as_secs_f64());
        run(&hostel_linux::program::drop_nft_table(
            hostel_network_policy::TABLE,
        ))
        .await;
    }
    let size = format!("{} pods, {} policies", PODS * scale, POLICIES * scale);
    report(&format!("{size}: planning"), planning);
    report(&format!("{size}: loading the whole table"), loading);
}
