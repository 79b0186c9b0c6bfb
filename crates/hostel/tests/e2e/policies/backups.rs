//! Scheduled backups, and bringing a fleet back from them.

use std::fs;

use age::secrecy::ExposeSecret;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_testkit::eventually;
use jiff::Timestamp;
use serde_json::json;

use super::{
    alerts::Prometheus,
    policy,
    store::{self, DESTINATION, Seaweed},
    until,
};
use crate::{
    harness::{Cluster, Host, run, walk},
    production::writer::Writer,
};

/// Writes a key file as an editor on Windows would save it, and returns the public key.
#[expect(deprecated, reason = "X25519 is the kind of key that most users have")]
fn new_key(host: &Host, file: &str) -> String {
    let key = age::x25519::Identity::generate();
    fs::write(
        host.scratch().join(file),
        format!(
            "\u{feff}# a key\r\n{} \r\n",
            key.to_string().expose_secret()
        ),
    )
    .unwrap();
    key.to_public().to_string()
}

/// Waits for one that began after now, and returns its time.
async fn next_backup(management: &Cluster, name: &str) -> Timestamp {
    let now = Timestamp::now();
    until(management, name, "a backup", |it| {
        Some(it.backup()?.last.as_ref()?.0).filter(|last| *last > now)
    })
    .await
}

#[test]
fn backups_follow_their_schedule_and_a_deletion_waits_for_the_last() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, admin) = (host.management().await, host.guest("demo").await);
        let (recipient, folder) = (new_key(host, "key.txt"), host.scratch().join("store"));
        new_key(host, "other.txt");
        let backup = json!({"schedule": "*/3 * * * * *", "keep": 2, "destination": folder, "recipients": [recipient]});
        host.hostel(&format!(
            "backup --name demo --to store --recipient {recipient}"
        ))
        .await
        .ok();
        management.apply(policy(json!({"backup": backup}))).await;
        let first = next_backup(&management, "demo").await;
        for _ in 0..3 {
            next_backup(&management, "demo").await;
        }
        let at_first = host
            .hostel(&format!(
                "restore --from store --name demo -i key.txt --check -o json --at {first}"
            ))
            .await
            .json();
        assert!(
            at_first["created"]
                .as_str()
                .unwrap()
                .parse::<Timestamp>()
                .unwrap()
                < first,
            "only the one made by hand is that old"
        );
        let too_early =
            "restore --from store --name demo -i key.txt --check --at 2020-01-01T00:00:00Z";
        host.hostel(too_early)
            .await
            .failed_with("has no such backup; the oldest is from");

        let saved = host.hostel("backup --all -o json").await.json();
        let file = saved["clusters"][0]["file"].as_str().unwrap();
        assert!(
            fs::read(host.scratch().join(file))
                .unwrap()
                .starts_with(b"age-encryption.org/v1")
        );
        host.hostel(&format!("restore -f {file} --check"))
            .await
            .failed_with("it is encrypted");
        host.hostel(&format!("restore -f {file} --check -i other.txt"))
            .await
            .failed_with("not encrypted to any key");

        // As when a folder of manifests is deleted, while the store cannot be written to.
        management.kubectl("delete clusterpolicy fleet").await.ok();
        until(&management, "demo", "the schedule to end", |it| {
            it.backup()?.due.is_none().then_some(())
        })
        .await;
        admin.kubectl("create configmap last-words").await.ok();
        let aside = folder.with_extension("aside");
        fs::rename(&folder, &aside).unwrap();
        fs::write(&folder, "").unwrap();
        management.kubectl("delete nodepool demo").await.ok();
        management
            .kubectl("delete hostedcluster demo --wait=false")
            .await
            .ok();
        until(&management, "demo", "a failure", |it| {
            it.backup()?.failure.clone()
        })
        .await;
        assert!(
            host.hostel("status")
                .await
                .ok()
                .contains("waiting for its final backup")
        );
        fs::remove_file(&folder).unwrap();
        fs::rename(&aside, &folder).unwrap();
        management
            .kubectl("wait --for delete hostedcluster/demo --timeout 3m")
            .await
            .ok();
        assert_eq!(walk(&folder.join("clusters/demo"), 1).len(), 2 * 4);

        host.hostel("restore --from store --all -i key.txt")
            .await
            .failed_with("has no such backup");
        let restored = host
            .hostel("restore --from store --name demo -i key.txt -o json")
            .await
            .json();
        assert!(
            restored["warnings"]
                .to_string()
                .contains("NodePool clusters/demo was gone by the final backup"),
            "{restored}"
        );
        admin.kubectl("get configmap last-words").await.ok();
        management.settled_pool("demo", 1).await;
    });
}

#[test]
#[ignore = "in the slow suite"]
fn a_management_cluster_stops_serving_what_another_has_taken_over() {
    Host::alone_with_root(async |host| {
        host.up("--simulated --nodes 1").await;
        let management = host.management().await;
        let backup = json!({"schedule": "0 0 1 1 *", "destination": host.scratch().join("store"), "recipients": [new_key(host, "key.txt")]});
        management.apply(policy(json!({"backup": backup}))).await;
        until(&management, "demo", "a backup", |it| {
            it.backup()?.last.clone()
        })
        .await;
        let machines = management.machines("demo").await;
        let elsewhere = async |arguments: &str| {
            run(
                host.command(arguments)
                    .env("HOSTEL_HOME", host.scratch().join("second")),
                "",
            )
            .await
        };
        elsewhere("up --isolated --empty").await.ok();
        let restore = "restore --from store --all -i key.txt";
        let (refused, taken) = (
            elsewhere(restore).await,
            elsewhere(&format!("{restore} --take-over")).await,
        );
        let status = elsewhere("status -o json").await;
        elsewhere("down --purge").await.ok();
        refused.failed_with("add --take-over");
        taken.ok();
        assert_eq!(status.json()["clusters"][0]["state"], "Ready");

        eventually("the first one to stop", || async {
            host.pid("etcd.clusters-demo").await.is_none().then_some(())
        })
        .await;
        assert!(
            host.hostel("status")
                .await
                .ok()
                .contains("has taken this cluster over")
        );
        management
            .kubectl("delete hostedcluster demo")
            .await
            .failed_with("protected");
        assert_eq!(management.machines("demo").await, machines);
    });
}

#[test]
#[ignore = "in the slow suite"]
fn a_fleet_comes_back_from_s3_with_its_nodes() {
    let Some(weed) = store::program() else { return };
    Host::alone_with_root(async |host| {
        let hostel = async |arguments: &str| run(&mut store::hostel(host, arguments), "").await;
        let mut seaweed = Seaweed::with_bucket(host, weed).await;
        hostel("up --isolated --nodes 1").await.ok();
        hostel("create cluster local --name dozing --node-pool-replicas=-1 --wait")
            .await
            .ok();
        let (management, admin, dozing) = (
            host.management().await,
            host.guest("demo").await,
            host.guest("dozing").await,
        );
        dozing.kubectl("create configmap dream").await.ok();
        hostel("sleep --name dozing").await.ok();
        let node = admin.ready_nodes(1).await.remove(0);
        admin
            .start_pod(
                "witness",
                &node,
                "echo $RANDOM$RANDOM > /born; exec sleep 3600",
            )
            .await;
        let born = admin.exec("witness", "cat /born").await.ok();

        let writer = Writer::start(&admin.api);
        let backup = json!({"schedule": "*/10 * * * * *", "keep": 2, "destination": DESTINATION, "recipients": [new_key(host, "key.txt")]});
        management.apply(policy(json!({"backup": backup}))).await;
        let prometheus = Prometheus::scraping(host).await;
        next_backup(&management, "demo").await;
        seaweed.kill().await;
        let failure = until(&management, "demo", "a failure", |it| {
            it.backup()?.failure.clone()
        })
        .await;
        assert!(failure.contains(DESTINATION), "{failure}");
        prometheus.fires("HostelBackupFailing").await;
        seaweed.start().await;
        next_backup(&management, "demo").await;
        println!("{}", writer.verify().await);
        drop(writer);
        let objects = async || {
            admin
                .kubectl("get configmaps,secrets,serviceaccounts -o jsonpath={..uid}")
                .await
                .ok()
        };
        let before = objects().await;
        tokio::join!(
            next_backup(&management, "demo"),
            next_backup(&management, "dozing")
        );

        // All but the node is erased: the management plane, and the data of both clusters.
        let supervisor = hostel_local::supervisor::Supervisor::connect(&host.home)
            .await
            .unwrap()
            .unwrap();
        supervisor.remove("operator").await.unwrap();
        for unit in supervisor
            .list()
            .await
            .unwrap()
            .iter()
            .filter(|it| !it.name.starts_with("node.") && it.name.contains('.'))
        {
            supervisor.remove(&unit.name).await.unwrap();
        }
        for plane in walk(&host.home.path().join("planes"), 1) {
            fs::remove_dir_all(plane.join("data")).unwrap();
        }
        hostel("up --isolated --empty").await.ok();
        let restore = format!("restore --from {DESTINATION} --all -i key.txt --take-over -o json");
        assert_eq!(
            hostel(&restore).await.json()["clusters"]
                .as_array()
                .unwrap()
                .len(),
            2
        );
        assert_eq!(hostel(&restore).await.json()["clusters"], json!([]));

        assert_eq!(objects().await, before);
        dozing.kubectl("get configmap dream").await.ok();
        let answer = eventually("the pod", || async {
            Some(admin.exec("witness", "cat /born").await).filter(|it| it.code == Some(0))
        });
        assert_eq!(answer.await.stdout, born);
        let management = host.management().await;
        management.settled_pool("demo", 1).await;
        assert_eq!(management.machines("demo").await[0].0, node);
        next_backup(&management, "demo").await;
        assert!(
            !management
                .api
                .get::<HostedCluster>("clusters", "demo")
                .await
                .unwrap()
                .unwrap()
                .has_moved()
        );
    });
}
