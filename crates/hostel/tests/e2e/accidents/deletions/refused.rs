//! The API server refuses deletions that would cost a cluster its data or its nodes.

use hostel_testkit::eventually;
use serde_json::json;

use super::{PLANE, gone, hosts, names};
use crate::harness::{Cluster, Host};

#[test]
fn slips_are_refused_with_their_remedy_and_orderly_deletions_are_not() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let create = "create nodepool local --name kept --cluster-name demo --simulated \
                      --node-count 1 --node-upgrade-type InPlace";
        host.hostel(create).await.ok();
        let management = &host.management().await;
        management.settled_pool("kept", 1).await;
        let before = hosts(host);
        assert_eq!(before.len(), 2);

        slips_are_refused(management).await;
        others_objects_can_be_deleted(management).await;
        protection_holds(host, management).await;
        assert_eq!(hosts(host), before);

        host.hostel("destroy nodepool --name kept").await.ok();
        late_protection_holds_everything(host, management).await;
        host.hostel("destroy cluster --name demo --ignore-not-found")
            .await
            .ok();
        gone(management, &format!("namespace {PLANE}")).await;
        assert!(hosts(host).is_empty());
        eventually("the empty namespace to be deletable", || async {
            let deleted = management.kubectl("delete namespace clusters --wait=false");
            (deleted.await.code == Some(0)).then_some(())
        })
        .await;
    });
}

/// Fails with every command that is not refused with its words.
async fn refuses(management: &Cluster, cases: &[(&str, &str)]) {
    let mut wrong = Vec::new();
    for (command, words) in cases {
        let tried = format!("{command} --dry-run=server");
        let ran = management.kubectl(&tried).await;
        if ran.code != Some(1) || !ran.stderr.contains(words) {
            wrong.push(format!("{command}: {}{}", ran.stdout, ran.stderr));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The API server finds the kind of a policy's parameters up to 30 s after its CRD was made.
async fn comes_to_refuse(management: &Cluster, command: &str, words: &str) {
    eventually(&format!("`{command}` to be refused"), || async {
        let tried = format!("{command} --dry-run=server");
        let ran = management.kubectl(&tried).await;
        ran.stderr.contains(words).then_some(())
    })
    .await;
}

async fn slips_are_refused(management: &Cluster) {
    let cluster = "`hostel destroy cluster -n clusters --name demo`";
    let pool = "`hostel destroy nodepool -n clusters --name demo`";
    let in_place = "`hostel destroy nodepool -n clusters --name kept`";
    let sets = "/apis/cluster.x-k8s.io/v1beta2/namespaces/clusters-demo/machinesets";
    let cases = [
        ("delete namespace clusters-demo", cluster),
        ("-n clusters-demo delete machinedeployment demo", pool),
        ("-n clusters-demo delete machineset kept", in_place),
        (
            "-n clusters-demo delete machineset -l cluster.x-k8s.io/deployment-name",
            pool,
        ),
        (
            "delete crd hostedclusters.hypershift.openshift.io",
            "`hostel uninstall`",
        ),
        ("delete crd machines.cluster.x-k8s.io", "`hostel uninstall`"),
        (
            "delete crd localmachines.infrastructure.hostel.dev",
            "`hostel uninstall`",
        ),
    ];
    refuses(management, &cases).await;
    let all_at_once = management.kubectl(&format!("delete --raw {sets}")).await;
    all_at_once.failed_with("hostel destroy nodepool");
    comes_to_refuse(management, "delete namespace clusters", cluster).await;
}

/// A MachineDeployment as HyperShift would make it, and one of the user's beside hostel's.
async fn others_objects_can_be_deleted(management: &Cluster) {
    management.kubectl("create namespace others").await.ok();
    let get = "-n clusters-demo get machinedeployment demo -o json";
    let mut copy = management.kubectl(get).await.json();
    copy["spec"]["paused"] = json!(true);
    let annotations = json!({"hypershift.openshift.io/nodePool": "theirs/pool"});
    for (namespace, annotations) in [("others", annotations), (PLANE, json!({}))] {
        copy["metadata"] = json!({"name": "copy", "annotations": annotations});
        let mut create = management.command(&format!("-n {namespace} create -f -"));
        crate::harness::run(&mut create, &copy.to_string())
            .await
            .ok();
        let delete = format!("-n {namespace} delete machinedeployment copy --wait=false");
        management.kubectl(&delete).await.ok();
    }
    let delete = "delete namespace others --wait=false";
    management.kubectl(delete).await.ok();
}

async fn protection_holds(host: &Host, management: &Cluster) {
    let annotate = async |what: &str| management.kubectl(&format!("annotate {what}")).await.ok();
    annotate("hostedcluster demo hostel.dev/protected=true").await;
    let remedy = "annotate hostedclusters demo hostel.dev/protected-";
    refuses(management, &[("delete hostedcluster demo", remedy)]).await;
    let destroy = "destroy cluster --name demo";
    host.hostel(destroy).await.failed_with("is protected");
    annotate("hostedcluster demo hostel.dev/protected-").await;

    annotate("nodepool kept hostel.dev/protected=True").await;
    let remedy = "annotate nodepools kept hostel.dev/protected-";
    refuses(management, &[("delete nodepool kept", remedy)]).await;
    comes_to_refuse(management, "delete hostedcluster demo", remedy).await;
    for destroy in [destroy, "destroy nodepool --name kept"] {
        let ran = host.hostel(destroy).await;
        ran.failed_with("NodePool clusters/kept is protected");
    }
    assert_eq!(names(management, "nodepools").await, ["demo", "kept"]);
    annotate("nodepool kept hostel.dev/protected=false --overwrite").await;
}

/// The cluster's deletion was accepted, and the operator has yet to act on it.
async fn late_protection_holds_everything(host: &Host, management: &Cluster) {
    let create = "create nodepool local --name spare --cluster-name demo --simulated --replicas 0";
    host.hostel(create).await.ok();
    host.up("--no-operator").await;
    let protect = "annotate nodepool spare hostel.dev/protected";
    management.kubectl("delete hc demo --wait=false").await.ok();
    management.kubectl(&format!("{protect}=true")).await.ok();
    host.up("--empty").await;
    eventually("the status to name the pool", || async {
        let status = host.hostel("status").await.stdout;
        status.contains("protected NodePool spare").then_some(())
    })
    .await;
    let deleted = "get nodepools -o jsonpath={..deletionTimestamp}";
    assert_eq!(management.kubectl(deleted).await.ok(), "");
    assert_eq!(hosts(host).len(), 1);
    management.kubectl(&format!("{protect}-")).await.ok();
}
