//! What the NUMA exporter costs on a real node, and how soon it reports. docs/guides/numa.md has the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(
    dead_code,
    unused_imports,
    reason = "the end-to-end tests use the rest"
)]
#[path = "../tests/e2e/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "the fleet's benchmark uses the rest")]
mod process;
mod report;
#[path = "../tests/e2e/numa/rig.rs"]
mod rig;

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    harness::Host,
    process::usage,
    report::report,
    rig::{POOL, Rig},
};

const ROUNDS: usize = 7;
const IDLE: Duration = Duration::from_secs(30);

fn main() {
    Host::with_root(async |host| {
        let rig = Rig::start(host, POOL).await;
        rig.export(json!({"infoRefreshMode": "Events"})).await;
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            rounds.push(come_and_go(&rig, &format!("pinned-{round}")).await);
        }
        let (taken, freed) = rounds.into_iter().unzip();
        report(
            "a Guaranteed pod's creation to its CPU being reported taken",
            taken,
        );
        report("its deletion to its CPU being reported free", freed);

        rig.export(json!({"infoRefreshMode": "PeriodicAndEvents", "infoRefreshPeriod": "1s"}))
            .await;
        // So that the memory is that of an exporter that has had work to do.
        come_and_go(&rig, "last").await;
        idling(&rig).await;
    });
}

/// The seconds until a pod's coming is reported, and its going.
async fn come_and_go(rig: &Rig<'_>, name: &str) -> (f64, f64) {
    let cpus = rig.free("cpu").iter().sum();
    let began = Instant::now();
    let pod = rig.pin(name, "exec sleep 3600").await;
    rig.await_free_cpus(cpus - 1).await;
    let taken = began.elapsed().as_secs_f64();
    rig.guest
        .kubectl(&format!(
            "wait pod/{name} --for condition=Ready --timeout 120s"
        ))
        .await
        .ok();
    let began = Instant::now();
    rig.guest.api.delete(&pod).await.unwrap();
    rig.await_free_cpus(cpus).await;
    let freed = began.elapsed().as_secs_f64();
    // The kubelet is still taking the pod down.
    tokio::time::sleep(Duration::from_secs(4)).await;
    (taken, freed)
}

async fn idling(rig: &Rig<'_>) {
    let exporter = rig.process("numa exporter").await;
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{exporter}/{file}")).unwrap();
    let busy_ns = || {
        read("schedstat")
            .split(' ')
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let (written, busy) = (writes(rig).await, busy_ns());
    assert!(
        written > 0,
        "the API server's count of writes was not found"
    );
    tokio::time::sleep(IDLE).await;
    let share = (busy_ns() - busy) / IDLE.as_nanos() as f64;
    let used = usage(exporter);
    println!(
        "{:.1} MiB resident, peak {:.1} MiB, {:.1} MiB anonymous",
        used.resident_mib, used.peak_mib, used.anonymous_mib
    );
    println!(
        "idle for {} s: {} writes, {:.2} % of a CPU",
        IDLE.as_secs(),
        writes(rig).await - written,
        share * 100.0
    );
}

/// Requests other than reads for NodeResourceTopologies, as the API server counts them.
async fn writes(rig: &Rig<'_>) -> u64 {
    let metrics = rig.guest.kubectl("get --raw /metrics").await.ok();
    let is_write = |line: &&str| {
        line.starts_with("apiserver_request_total{")
            && line.contains(r#"resource="noderesourcetopologies""#)
            && !["GET", "LIST", "WATCH"]
                .iter()
                .any(|verb| line.contains(&format!(r#"verb="{verb}""#)))
    };
    let count = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    metrics.lines().filter(is_write).map(count).sum()
}
