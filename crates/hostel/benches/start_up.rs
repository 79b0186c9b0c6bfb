//! How long `hostel up` and a new HostedCluster take, with downloads cached. docs/internals/performance.md has the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(
    dead_code,
    unused_imports,
    reason = "the end-to-end tests use the rest"
)]
#[path = "../tests/e2e/harness/mod.rs"]
mod harness;
mod report;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    process::Stdio,
    time::{Duration, Instant},
};

use hostel_api::{conditions, hosted_cluster::HostedCluster};
use hostel_control_plane::{Keys, Settings, Site, becomes_ready, components};
use hostel_local::home::{free_port, write_atomic};
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::Connection;
use serde_json::json;

use crate::{harness::Host, report::report};

const ROUNDS: usize = 5;

fn main() {
    let mut ups = Vec::new();
    for _ in 0..ROUNDS {
        Host::with_root(async |host| {
            let began = Instant::now();
            let result = host.up("").await;
            ups.push(began.elapsed().as_secs_f64());
            assert!(result["cluster"]["pod"]["output"].is_string());
        });
    }
    if !ups.is_empty() {
        report("hostel up, two real nodes and a pod", ups);
    }

    Host::with(async |host| {
        host.up("--empty").await;
        let management = host.management().await;
        management.kubectl("create namespace clusters").await.ok();
        let (mut bare, mut hosted) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            bare.push(bare_plane(host, round).await);
            hosted.push(hosted_cluster(&management.api).await);
            host.hostel("destroy cluster --name timed").await.ok();
        }
        let bare = report("bare etcd and kube-apiserver, ready", bare);
        let hosted = report("new HostedCluster, Available", hosted);
        println!("ratio of the medians: {:.2}", hosted / bare);
    });
}

/// The two programs alone, with hostel's own flags, and keys that are made before the clock starts.
async fn bare_plane(host: &Host, round: usize) -> f64 {
    let loopback = IpAddr::V4(Ipv4Addr::LOCALHOST);
    let address = || SocketAddr::new(loopback, free_port(loopback).unwrap());
    let directory = host.scratch().join(format!("bare-{round}"));
    let site = Site::on_one_machine([(); 4].map(|()| address()), directory);
    let settings = Settings::management(DEFAULT_VERSION);
    let keys = Keys::default()
        .complete(&settings, &site, jiff::Timestamp::now())
        .unwrap();
    let components = components(&settings, &site, &keys);
    for component in &components {
        for (name, contents) in &component.files.0 {
            write_atomic(
                &site.files_of(component.role).join(name),
                contents.as_bytes(),
                0o600,
            )
            .unwrap();
        }
    }
    let programs = host
        .toolchain
        .server_programs(DEFAULT_VERSION)
        .await
        .unwrap();
    let connection = Connection::from_kubeconfig(&keys.admin_kubeconfig("bare", &site))
        .await
        .unwrap();

    let began = Instant::now();
    let children = [programs.etcd, programs.kube_apiserver]
        .into_iter()
        .zip(&components)
        .map(|(program, component)| {
            tokio::process::Command::new(program)
                .args(&component.args)
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .unwrap()
        });
    let children: Vec<_> = children.collect();
    assert!(becomes_ready(&connection, Duration::from_secs(60)).await);
    let seconds = began.elapsed().as_secs_f64();
    for mut child in children {
        child.kill().await.unwrap();
    }
    seconds
}

/// From sending the object to seeing Available on a watch that was already open.
async fn hosted_cluster(management: &Connection) -> f64 {
    let spec = json!({"release": {"image": DEFAULT_VERSION}, "platform": {"type": "Local"}});
    let cluster: HostedCluster = serde_json::from_value(
        json!({"metadata": {"namespace": "clusters", "name": "timed"}, "spec": spec}),
    )
    .unwrap();
    let clusters = management.cache::<HostedCluster>();
    clusters.ready().await;
    let mut changes = clusters.changes();
    let available = || {
        let status = clusters
            .get("clusters", "timed")
            .and_then(|cluster| cluster.status.clone());
        status.is_some_and(|status| conditions::is_true(&status.conditions, "Available"))
    };

    let began = Instant::now();
    management.create(&cluster).await.unwrap();
    while !available() {
        tokio::time::timeout(Duration::from_secs(60), changes.next())
            .await
            .unwrap();
    }
    began.elapsed().as_secs_f64()
}
