//! What clusters that hang, flood and send nonsense add to the work on a healthy one.

use std::time::{Duration, Instant};

use hostel_api::{
    capi::{Machine, condition},
    node_pool::NodePool,
};
use hostel_reconcile::Filter;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    clusters::one_of_each_fault, harness::Host, planes::until, process::usage, report::report,
};

const ROUNDS: usize = 15;
/// For the bad clusters to use up their bursts.
const SETTLE: Duration = Duration::from_secs(15);

pub fn run() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let api = host.management().await.api;
        let operator = host.pid("operator").await.unwrap();
        let pool: NodePool = api.get("clusters", "demo").await.unwrap().unwrap();
        let machines = api.cache_where::<Machine>(Filter::namespace("clusters-demo"));
        let scale = async |count: usize| {
            let began = Instant::now();
            let patch = json!({"spec": {"replicas": count}});
            api.patch(&pool, patch).await.unwrap();
            until(&machines, || {
                let all = machines.all();
                all.len() == count && all.iter().all(|it| it.is(condition::READY))
            })
            .await;
            began.elapsed().as_secs_f64()
        };
        let rounds = async |when: &str| {
            sleep(SETTLE).await;
            let (began, before) = (Instant::now(), usage(operator).cpu_seconds);
            let (mut up, mut down) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                up.push(scale(2).await);
                down.push(scale(1).await);
            }
            report(&format!("{when}, a further Machine Ready"), up);
            report(&format!("{when}, that Machine gone"), down);
            let cores = (usage(operator).cpu_seconds - before) / began.elapsed().as_secs_f64();
            println!("{when}, the operator used {cores:.2} cores");
        };
        rounds("alone").await;
        let _bad = one_of_each_fault(&api).await;
        rounds("beside six bad clusters").await;
    });
}
