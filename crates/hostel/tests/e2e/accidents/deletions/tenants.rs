//! Clusters `a-b/c` and `a/b-c` map to one control plane namespace. The second is refused, and
//! nothing of its reaches the first.

use hostel_api::{conditions, node_pool::NodePool};
use hostel_testkit::eventually;
use serde_json::json;

use super::hosts;
use crate::harness::{Cluster, Host, run};

async fn add_tuned_pool(management: &Cluster, [namespace, cluster, pool]: [&str; 3]) {
    let profile = format!("from-{namespace}");
    let tuned = json!({
        "apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": profile},
        "spec": {
            "profile": [{"name": profile, "data": "[main]\ninclude=openshift-node\n[sysctl]\nvm.dirty_ratio=55\n"}],
            "recommend": [{"priority": 20, "profile": profile}],
        },
    });
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tuning"}, "data": {"tuning": tuned.to_string()}},
        {
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": pool},
            "spec": {
                "clusterName": cluster, "replicas": 1, "release": {"image": hostel_packages::DEFAULT_VERSION.to_string()},
                "platform": {"type": "Local", "local": {"simulated": true}},
                "management": {"upgradeType": "Replace"}, "tuningConfig": [{"name": "tuning"}],
            },
        },
    ]});
    let mut apply = management.command(&format!("-n {namespace} apply -f -"));
    run(&mut apply, &objects.to_string()).await.ok();
}

/// Waits for the pool's condition `Ready` to be as `is_wanted` says.
async fn pool_is(
    management: &Cluster,
    [namespace, pool]: [&str; 2],
    is_wanted: fn(&conditions::Condition) -> bool,
) {
    eventually(&format!("pool {namespace}/{pool}"), || async {
        let pool = management
            .api
            .get::<NodePool>(namespace, pool)
            .await
            .ok()??;
        is_wanted(conditions::find(&pool.status?.conditions, "Ready")?).then_some(())
    })
    .await;
}

#[test]
fn a_refused_cluster_and_its_pools_leave_the_other_tenant_alone() {
    Host::with(async |host| {
        host.up("--empty").await;
        let management = &host.management().await;
        let create = "create cluster local --node-pool-replicas -1";
        host.hostel(&format!("{create} -n a-b --name c --wait"))
            .await
            .ok();
        add_tuned_pool(management, ["a-b", "c", "workers"]).await;
        pool_is(management, ["a-b", "workers"], |it| it.status == "True").await;
        let kubeconfig = host.hostel("create kubeconfig -n a-b --name c").await.ok();
        let guest = host.cluster("c", &kubeconfig).await;
        let state = async || {
            let uids = "-o custom-columns=NAME:.metadata.name,UID:.metadata.uid";
            let plane = format!("-n a-b-c get configmaps,machinedeployments,machines {uids}");
            let tuneds = format!("get tuneds -A {uids}");
            let (plane, tuneds) = tokio::join!(management.kubectl(&plane), guest.kubectl(&tuneds));
            (plane.ok(), tuneds.ok(), hosts(host))
        };
        let before = state().await;
        assert!(
            before.0.contains("hostel-tuning-workers") && before.1.contains("from-a-b"),
            "{before:?}"
        );

        // `create` would notice the clash itself.
        management.kubectl("create namespace a").await.ok();
        let rendered = host
            .hostel(&format!("{create} -n a --name b-c --render"))
            .await;
        let rendered = rendered.ok();
        let add_refused = async || run(&mut management.command("-n a apply -f -"), &rendered).await;
        add_refused().await.ok();
        for pool in ["workers", "other"] {
            add_tuned_pool(management, ["a", "b-c", pool]).await;
            pool_is(management, ["a", pool], |it| it.status == "False").await;
        }
        assert_eq!(state().await, before);
        pool_is(management, ["a", "other"], |it| {
            it.reason == "ClusterRefused"
        })
        .await;

        // A pool that an earlier release has seen has the finalizer.
        let held = r#"{"metadata":{"finalizers":["hypershift.openshift.io/finalizer"]}}"#;
        let hold = format!("-n a patch nodepool workers --type merge -p {held}");
        management.kubectl(&hold).await.ok();
        host.hostel("destroy nodepool -n a --name workers")
            .await
            .ok();
        host.hostel("destroy cluster -n a --name b-c").await.ok();
        assert_eq!(state().await, before);

        // Were the refused cluster taken for the owner, this budget would hold the deletion up.
        add_refused().await.ok();
        eventually("a pod to be admitted", || async {
            let run = guest.kubectl("run held --image none --labels app=held");
            (run.await.code == Some(0)).then_some(())
        })
        .await;
        let budget = "create pdb held --selector app=held --min-available 1";
        guest.kubectl(budget).await.ok();
        let ready = "wait pod/held --for condition=Ready --timeout 5m";
        guest.kubectl(ready).await.ok();
        let destroy = "destroy cluster -n a-b --name c --timeout 3m";
        host.hostel(destroy).await.ok();
    });
}
