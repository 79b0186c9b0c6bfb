//! 100 real clusters that sleep: what they cost, and how soon one answers.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use hostel_control_plane::{Role, becomes_ready};
use hostel_local::{runtime::unit_name, supervisor::Unit};
use k8s_openapi::api::core::v1::Namespace;

use crate::{harness::Host, load::cluster_name, process::usage, report::report};

const CLUSTERS: usize = 100;
const ROUNDS: usize = 5;
const IDLE: Duration = Duration::from_secs(30);

pub fn run() {
    Host::with(async |host| {
        host.up("--empty").await;
        let operator = host.pid("operator").await.unwrap();
        let add = async |index| {
            let name = cluster_name(index);
            host.hostel(&format!(
                "create cluster local --name {name} --node-pool-replicas=-1"
            ))
            .await
            .ok();
            host.hostel(&format!("sleep --name {name}")).await.ok();
        };
        let idle = async || {
            let before = usage(operator);
            tokio::time::sleep(IDLE).await;
            (
                usage(operator).anonymous_mib,
                usage(operator).cpu_seconds - before.cpu_seconds,
            )
        };
        add(0).await;
        let one = idle().await;
        stream::iter(1..CLUSTERS).for_each_concurrent(3, add).await;
        let all = idle().await;
        println!(
            "the operator with 1 and {CLUSTERS} sleeping clusters: {:.1} and {:.1} MiB anonymous, {:.3} more for each",
            one.0,
            all.0,
            (all.0 - one.0) / (CLUSTERS - 1) as f64
        );
        println!("its CPU seconds in {IDLE:?}: {:.2} and {:.2}", one.1, all.1);

        let (mut woken, mut bare) = (Vec::new(), Vec::new());
        for name in (0..ROUNDS).map(|round| cluster_name(round * 23)) {
            let guest = host.guest(&name).await;
            let began = Instant::now();
            guest
                .api
                .get::<Namespace>("", "default")
                .await
                .unwrap()
                .unwrap();
            woken.push(began.elapsed().as_secs_f64());
            guest.kubectl("get pods").await.ok();
            let unit = |role| {
                Unit::load(&host.home, &unit_name(&format!("clusters-{name}"), role))
                    .unwrap()
                    .unwrap()
            };
            let units = [Role::Etcd, Role::ApiServer].map(unit);
            host.hostel(&format!("sleep --name {name}")).await.ok();

            // The same programs, flags and data, with no operator on the port.
            host.up("--no-operator").await;
            let began = Instant::now();
            let start = |unit: Unit| {
                tokio::process::Command::new(unit.program)
                    .args(unit.args)
                    .envs(unit.env)
                    .stderr(Stdio::null())
                    .spawn()
                    .unwrap()
            };
            let children = units.map(start);
            assert!(becomes_ready(&guest.api, Duration::from_secs(60)).await);
            bare.push(began.elapsed().as_secs_f64());
            for mut child in children.into_iter().rev() {
                child.kill().await.unwrap();
            }
            host.up("--empty").await;
            idle_again(host).await;
        }
        let bare = report(
            "bare etcd and kube-apiserver on a cluster's data, ready",
            bare,
        );
        println!(
            "ratio of the medians: {:.2}",
            report("a request to a sleeping cluster, answered", woken) / bare
        );
    });
}

/// Waits until a new operator has looked at every cluster.
async fn idle_again(host: &Host) {
    let operator = host.pid("operator").await.unwrap();
    loop {
        let before = usage(operator).cpu_seconds;
        tokio::time::sleep(Duration::from_secs(2)).await;
        if usage(operator).cpu_seconds - before < 0.05 {
            return;
        }
    }
}
