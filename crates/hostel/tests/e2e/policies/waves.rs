//! One commit upgrades many clusters, a few at a time.

use hostel_api::{
    hosted_cluster::{HostedCluster, policies::UpgradeState},
    node_pool::NodePool,
};
use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::{eventually, within};
use serde_json::{Value, json};

use super::{alerts::Prometheus, policy, until};
use crate::harness::{Host, OLDER_VERSION};

/// The cluster of this number gets a version that cannot be had.
const FAILING: usize = 1;

fn name(number: usize) -> String {
    format!("c{number:02}")
}

fn fleet(count: usize, size: usize, release: impl Fn(usize) -> String) -> Value {
    let objects = (0..count).flat_map(|number| {
        let (name, release) = (name(number), json!({"image": release(number)}));
        let mut pool = crate::simulated::pool(&name, 1, "Replace");
        (pool["spec"]["clusterName"], pool["spec"]["release"]) = (json!(name), release.clone());
        let cluster = json!({
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "HostedCluster",
            "metadata": {"namespace": "clusters", "name": name}, "spec": {"release": release, "platform": {"type": "Local"}},
        });
        [cluster, pool]
    });
    let policy = policy(json!({"upgrade": {"maxConcurrent": size, "soak": "2s"}}));
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter([policy].into_iter().chain(objects))})
}

async fn upgrade_in_waves(host: &Host, count: usize, size: usize) {
    host.up("--empty").await;
    let management = host.management().await;
    management.kubectl("create namespace clusters").await.ok();
    management
        .apply(fleet(count, size, |_| OLDER_VERSION.to_string()))
        .await;
    for number in 0..count {
        management.settled_pool(&name(number), 1).await;
    }
    let upgraded = fleet(count, size, |_| DEFAULT_VERSION.to_string());
    std::fs::write(host.scratch().join("fleet.json"), upgraded.to_string()).unwrap();
    let plan = host.hostel("plan -f fleet.json -o json").await.json();
    let waves = Vec::from_iter((0..count).map(name));
    let foreseen = plan["waves"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["clusters"].clone());
    assert_eq!(
        Vec::from_iter(foreseen),
        Vec::from_iter(waves.chunks(size).map(|it| json!(it)))
    );

    let (clusters, pools) = (
        management.api.cache::<HostedCluster>(),
        management.api.cache::<NodePool>(),
    );
    tokio::join!(clusters.ready(), pools.ready());
    let has_begun = |it: &HostedCluster| {
        it.status
            .as_ref()
            .unwrap()
            .version
            .as_ref()
            .unwrap()
            .history
            .len()
            > 1
    };
    let is_done = |number| {
        let pool = pools.get("clusters", &name(number)).unwrap();
        pool.status.as_ref().unwrap().version == Some(DEFAULT_VERSION.to_string())
    };
    let check = || {
        let all = clusters.all();
        let under_way = all.iter().filter(|it| {
            it.upgrade()
                .is_some_and(|it| it.state != UpgradeState::Waiting)
        });
        assert!(under_way.count() <= size);
        for (number, cluster) in all.iter().enumerate() {
            assert!(
                !has_begun(cluster) || (0..number / size * size).all(is_done),
                "{} is ahead of its wave",
                name(number)
            );
            assert!(
                !is_done(number) || cluster.reached_version() == Some(DEFAULT_VERSION),
                "a pool is ahead of its control plane"
            );
        }
    };
    management
        .apply(fleet(count, size, |number| {
            if number == FAILING {
                "1.34.1".to_owned()
            } else {
                DEFAULT_VERSION.to_string()
            }
        }))
        .await;
    let last = name(count - 1);
    until(&management, &last, "the halt", |it| {
        it.upgrade()?
            .message
            .contains("halted, because the upgrade of c01")
            .then_some(())
    })
    .await;
    eventually("the first cluster to be done", || async {
        is_done(0).then(check)
    })
    .await;
    let status = host.hostel(&format!("status {last} -o json")).await.json();
    assert_eq!(
        [
            &status["clusters"][0]["state"],
            &status["clusters"][0]["pools"][0]["state"]
        ],
        ["Waiting"; 2],
        "{status}"
    );
    Prometheus::scraping(host)
        .await
        .fires("HostelUpgradeHalted")
        .await;
    check();

    management.apply(upgraded).await;
    within(
        std::time::Duration::from_secs(900),
        "all waves to end",
        || async {
            check();
            ((0..count).all(is_done) && clusters.all().iter().all(|it| it.upgrade().is_none()))
                .then_some(())
        },
    )
    .await;
}

#[test]
#[ignore = "in the slow suite"]
fn ten_clusters_upgrade_in_waves_of_two_and_one_that_fails_halts_the_rest() {
    Host::alone_with_root(async |host| upgrade_in_waves(host, 10, 2).await);
}
