//! Data, keys and objects that are lost in the local mode. `production` has the same with pods.

use std::fs;

use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::victim::Victim;
use crate::{
    failures::{cluster, condition},
    harness::Host,
};

#[test]
fn a_lost_management_plane_costs_no_data_and_no_host() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let demo = Victim::new(host, &management, &guest, "demo");
        let in_place = include_str!("../../../../../examples/in-place.yaml")
            .replace("local: {}", "local: {simulated: true}")
            .replace("replicas: 2", "replicas: 1");
        management.apply(&in_place).await;
        management.settled_pool("kept", 1).await;
        let (first, manifest) = (demo.nodes().await, demo.manifest().await);
        demo.back_up().await;
        let revision = async || {
            let revision =
                r"jsonpath={..annotations.hypershift\.openshift\.io/nodePoolCurrentConfigVersion}";
            demo.in_plane(&format!("get machineset kept -o {revision}"))
                .await
                .ok()
        };
        let saved = revision().await;
        management.apply(in_place.replace("nosmt", "quiet")).await;
        eventually("the update", || async {
            (revision().await != saved).then_some(())
        })
        .await;
        demo.write().await;
        let late =
            "create nodepool local --cluster-name demo --name late --replicas 1 --simulated --wait";
        host.hostel(late).await.ok();
        let late = management.machines("demo").await.remove(2).0;

        host.hostel("down").await.ok();
        fs::remove_dir_all(host.home.path().join("planes/management/data")).unwrap();
        let up = "up --isolated --timeout 1m";
        host.hostel(up).await.failed_with("`hostel up --empty`");
        host.up("--empty").await;
        host.hostel(up).await.failed_with("hostel restore");
        demo.status_says(&format!("host {late}")).await;
        management.kubectl("create namespace clusters").await.ok();
        let warnings = demo.is_taken_over(&manifest).await["warnings"].to_string();
        assert!(warnings.contains(&late), "{warnings}");
        assert!(
            warnings.contains("pool clusters/kept were updated"),
            "{warnings}"
        );
        let paused = management.kubectl("get nodepool kept -o jsonpath={.spec.pausedUntil}");
        assert_eq!(paused.await.ok(), "true");

        // The backup knows nothing of the later pool, so its host has no Machine.
        demo.status_says(&format!("have no Machine, and are kept: {late};"))
            .await;
        assert!(guest.api.get::<Node>("", &late).await.unwrap().is_some());
        let destroy = format!("destroy host --cluster-name demo --name {late}");
        host.hostel(&destroy).await.ok();
        assert_eq!(demo.nodes().await, first);
        let node = guest.ready_nodes(2).await.remove(0);
        guest
            .start_pod("taken-over", &node, "exec sleep 3600")
            .await;

        // The second time, the user gives the cluster up.
        host.hostel("down").await.ok();
        fs::remove_dir_all(host.home.path().join("planes/management")).unwrap();
        host.hostel(up).await.failed_with("`hostel up --empty`");
        host.up("--empty").await;
        host.hostel("destroy cluster --name demo").await.ok();
        let status = host.hostel("status").await.ok();
        assert!(!status.contains("demo"), "{status}");
        for folder in [
            "planes/clusters-demo",
            &format!("nodes/clusters-demo.{node}"),
        ] {
            assert!(!host.home.path().join(folder).exists(), "{folder}");
        }
    });
}

#[test]
fn lost_data_is_never_replaced_by_none_and_no_host_is_repaired_for_it() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let demo = Victim::new(host, &management, &guest, "demo");
        let repair =
            r#"patch nodepool demo --type merge -p {"spec":{"management":{"autoRepair":true}}}"#;
        management.kubectl(repair).await.ok();
        demo.back_up().await;
        let first = management.machines("demo").await;
        management
            .kubectl("scale nodepool demo --replicas 2")
            .await
            .ok();
        management.settled_pool("demo", 2).await;
        let machines = management.machines("demo").await;
        let (late, _) = machines.iter().find(|it| !first.contains(it)).unwrap();

        let lose = async {
            fs::remove_dir_all(host.home.path().join("planes/clusters-demo/data")).unwrap();
            host.kill("etcd.clusters-demo").await;
        };
        let warnings = demo.loses_its_data(lose).await["warnings"].to_string();
        assert!(warnings.contains(late), "{warnings}");

        // The health check has judged the Machine whose Node the backup lacks, and has left it.
        let judged = "wait machinehealthcheck demo --timeout 2m --for condition=RemediationAllowed";
        demo.in_plane(judged).await.ok();
        demo.write().await;
        assert_eq!(management.machines("demo").await, machines);
        let listed = demo.in_plane("get machines -o json").await.ok();
        assert!(!listed.contains("deletionTimestamp"), "{listed}");
    });
}

#[test]
fn lost_keys_are_put_back_and_interrupted_backups_leave_none_behind() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let demo = Victim::new(host, &management, &guest, "demo");
        demo.back_up().await;
        let server = host.pid("kube-apiserver.clusters-demo").await;
        demo.loses_its_keys().await;
        assert_eq!(host.pid("kube-apiserver.clusters-demo").await, server);
        demo.interrupted_backups_leave_nothing().await;
    });
}

#[test]
fn a_running_workload_keeps_its_pool_through_destroy_and_restore() {
    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    Host::with(async |host| {
        host.up("--simulated --nodes 0").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let demo = Victim::new(host, &management, &guest, "demo");
        demo.keeps_a_workloads_pool(&upstream).await;
    });
}

#[test]
fn an_unmanaged_etcd_that_loses_the_data_makes_its_cluster_unavailable() {
    Host::with(async |host| {
        // The etcd of `demo` stands for the user's own.
        host.up("--simulated --nodes 0").await;
        let management = host.management().await;
        host.hostel("backup --name demo -f before.tar.gz")
            .await
            .ok();
        let files = host.home.path().join("planes/clusters-demo/kube-apiserver");
        let secret = format!(
            "create secret generic etcd --from-file etcd-client-ca.crt={0}/etcd-ca.crt \
             --from-file {0}/etcd-client.crt --from-file {0}/etcd-client.key",
            files.display()
        );
        management.kubectl(&secret).await.ok();
        let address = hostel_local::runtime::etcd_address(&host.home, "clusters-demo");
        let endpoint = format!("https://{}", address.unwrap().unwrap());
        let unmanaged = json!({"endpoint": endpoint, "tls": {"clientSecret": {"name": "etcd"}}});
        let etcd = json!({"etcd": {"managementType": "Unmanaged", "unmanaged": unmanaged}});
        management.apply(cluster("own", "1.34.3", etcd)).await;
        condition(&management, "own", "Available", "True").await;
        host.hostel("backup --name demo -f after.tar.gz").await.ok();

        for (backup, available) in [("before", "False"), ("after", "True")] {
            host.hostel(&format!("restore -f {backup}.tar.gz --replace"))
                .await
                .ok();
            host.kill("kube-apiserver.clusters-own").await;
            let why = condition(&management, "own", "EtcdAvailable", available).await;
            assert_eq!(
                why.contains("no longer has this cluster's data"),
                available == "False"
            );
            condition(&management, "own", "Available", available).await;
        }
    });
}

#[test]
#[ignore = "in the slow suite"]
fn paused_and_blocked_clusters_outlive_their_certificates() {
    Host::with(async |host| {
        host.up("--no-operator").await;
        let mut operator =
            host.command("operator --certificate-lifetime 3m --metrics-address 127.0.0.1:0");
        let log = hostel_local::supervisor::log_path(&host.home, "operator");
        let _operator = (operator
            .stderr(fs::File::create(log).unwrap())
            .kill_on_drop(true)
            .spawn())
        .unwrap();
        let management = host.management().await;
        management.kubectl("create namespace clusters").await.ok();
        let key = format!(
            "create secret generic key --from-literal key={}",
            "k".repeat(32)
        );
        management.kubectl(&key).await.ok();
        let keyed = json!({"secretEncryption": {"type": "aescbc", "aescbc": {"activeKey": {"name": "key"}}}});
        for (name, more) in [
            ("paused", json!({})),
            ("blocked", keyed),
            ("keyless", json!({})),
        ] {
            management.apply(cluster(name, "1.34.3", more)).await;
            condition(&management, name, "Available", "True").await;
        }
        let edit = json!({
            "metadata": {"annotations": {"hypershift.openshift.io/restart-date": "held"}},
            "spec": {"pausedUntil": "true"},
        });
        for accident in [
            &format!("patch hostedcluster paused --type merge -p {edit}"),
            "delete secret key",
            "-n clusters-keyless delete secret control-plane-keys",
        ] {
            management.kubectl(accident).await.ok();
        }
        condition(&management, "blocked", "ValidConfiguration", "False").await;
        let servers = async || {
            [
                host.pid("kube-apiserver.clusters-paused").await,
                host.pid("kube-apiserver.clusters-blocked").await,
            ]
        };
        let before = servers().await;

        // The last certificates to be issued are those that cannot be renewed.
        let why = condition(&management, "keyless", "Available", "False").await;
        for name in ["paused", "blocked"] {
            // It takes etcd, the API server and the controller manager to make these pods, and the scheduler to judge them.
            let guest = host.guest(name).await;
            guest
                .kubectl("create deployment late --image none")
                .await
                .ok();
            eventually("the scheduler to see a new pod", || async {
                let pods: Value = guest.kubectl("get pods -o json").await.json();
                pods.to_string().contains("Unschedulable").then_some(())
            })
            .await;
        }
        assert_eq!(servers().await, before);
        assert!(
            why.contains("expired") && why.contains("hostel restore"),
            "{why}"
        );

        fs::remove_dir_all(host.home.path().join("planes/clusters-paused/data")).unwrap();
        host.kill("etcd.clusters-paused").await;
        let why = condition(&management, "paused", "EtcdAvailable", "False").await;
        assert!(why.contains("hostel restore"), "{why}");
    });
}
