//! Each way in which `up` can fail ends in a clear message and a home that the next `up` resumes.

use std::process::Stdio;

use hostel_api::{conditions, hosted_cluster::HostedCluster};
use hostel_local::supervisor::Supervisor;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Namespace;
use kube::config::Kubeconfig;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, finish, run};

#[test]
fn bad_versions_and_failed_downloads_start_nothing() {
    Host::with(async |host| {
        host.hostel("up --kubernetes-version 1.99.0")
            .await
            .failed_with("1.34.3");
        assert_eq!(
            host.hostel("up --kubernetes-version latest").await.code,
            Some(2)
        );
        assert!(!host.home.path().exists());

        let closed = std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let mut up = host.command("up --isolated");
        up.env("HOSTEL_CACHE", host.scratch().join("empty"))
            .env("CONDA_CHANNEL_ALIAS", format!("http://{closed}"));
        run(&mut up, "").await.failed_with(&closed.to_string());
        assert_eq!(host.pid("etcd.management").await, None);
        host.hostel("status").await.failed_with("hostel up");
    });
}

#[test]
fn an_interrupted_a_doubled_and_a_blocked_up_are_resumed() {
    Host::with(async |host| {
        let first = host
            .command("up --isolated --simulated")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        eventually("the management plane to start", || {
            host.pid("kube-apiserver.management")
        })
        .await;
        host.hostel("up --isolated --simulated")
            .await
            .failed_with("another `hostel up`");
        kill(
            Pid::from_raw(first.id().unwrap().try_into().unwrap()),
            Signal::SIGINT,
        )
        .unwrap();
        finish(first).await.failed_with("interrupted");

        let nodes = host.up("--simulated").await["cluster"]["nodes"].clone();
        assert_eq!(nodes.as_array().unwrap().len(), 2);
        let operator = host.pid("operator").await;
        assert_eq!(host.up("").await["cluster"]["nodes"], nodes);
        assert_eq!(host.pid("operator").await, operator);

        host.hostel("down").await.ok();
        let server = Kubeconfig::read_from(host.home.kubeconfig())
            .unwrap()
            .clusters
            .remove(0)
            .cluster
            .unwrap()
            .server
            .unwrap();
        let address = server.trim_start_matches("https://");
        let squatter = std::net::TcpListener::bind(address).unwrap();
        host.hostel("up --isolated")
            .await
            .failed_with(&format!("another program listens on {address}"));
        drop(squatter);
        assert_eq!(host.up("").await["cluster"]["nodes"], nodes);
    });
}

#[test]
fn a_killed_supervisor_and_a_moved_binary_cost_no_process_and_no_node() {
    Host::with_root(async |host| {
        let nodes = host.up("").await["cluster"]["nodes"].clone();
        // An operator would replace the supervisor by itself.
        host.up("--no-operator").await;
        let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
        let pids = async || {
            let mut units = supervisor.list().await.unwrap();
            units.retain(|unit| unit.name != "operator");
            units
                .into_iter()
                .map(|unit| unit.pid.unwrap())
                .collect::<Vec<_>>()
        };
        let before = pids().await;
        kill(
            Pid::from_raw(supervisor.pid().try_into().unwrap()),
            Signal::SIGKILL,
        )
        .unwrap();
        eventually("the supervisor to die", || async {
            Supervisor::connect(&host.home)
                .await
                .unwrap()
                .is_none()
                .then_some(())
        })
        .await;
        assert!(host.hostel("status").await.ok().contains("demo"));
        assert_eq!(host.up("").await["cluster"]["nodes"], nodes);
        assert_eq!(pids().await, before);

        host.hostel("down").await.ok();
        let moved = host.scratch().join("moved hostel");
        std::fs::rename(host.program(), &moved).unwrap();
        let mut up = host.command_of(&moved, "up --timeout 2m -o json");
        let resumed = run(&mut up, "").await;
        std::fs::hard_link(&moved, host.program()).unwrap();
        assert_eq!(resumed.json()["cluster"]["nodes"], nodes);

        // The pipe ends only if nothing that `up` left running holds it.
        host.hostel("down").await.ok();
        let mut shell = host.command_of("sh".as_ref(), "-c");
        shell.arg("./hostel up --no-operator 3>&1 >/dev/null");
        let limit = std::time::Duration::from_secs(300);
        tokio::time::timeout(limit, run(&mut shell, ""))
            .await
            .unwrap()
            .ok();
    });
}

#[test]
fn a_full_disk_is_named_and_more_room_mends_it() {
    Host::with_root(async |host| {
        // The small disk exists for this thread and its children alone.
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )
        .unwrap();
        let disk = host.scratch().join("disk");
        std::fs::create_dir(&disk).unwrap();
        let hostel = async |arguments: &str| {
            run(
                host.command(arguments)
                    .env("HOSTEL_HOME", disk.join("home")),
                "",
            )
            .await
        };
        let mut outcomes = Vec::new();
        // Too small for hostel's own files, then too small for etcd's.
        for (flags, size) in [
            (MsFlags::empty(), "size=16k"),
            (MsFlags::MS_REMOUNT, "size=8m"),
            (MsFlags::MS_REMOUNT, "size=1g"),
        ] {
            mount(Some("tmpfs"), &disk, Some("tmpfs"), flags, Some(size)).unwrap();
            outcomes.push(hostel("up --isolated --no-operator").await);
        }
        hostel("down --purge").await.ok();
        nix::mount::umount(&disk).unwrap();
        outcomes.pop().unwrap().ok();
        outcomes
            .into_iter()
            .for_each(|outcome| outcome.failed_with("disk is full"));
    });
}

pub fn cluster(name: &str, image: &str, more: Value) -> Value {
    let mut spec = json!({"release": {"image": image}, "platform": {"type": "Local"}});
    spec.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": "HostedCluster", "metadata": {"name": name}, "spec": spec})
}

pub async fn condition(management: &Cluster, cluster: &str, kind: &str, status: &str) -> String {
    eventually(&format!("{cluster} to have {kind}={status}"), || async {
        let conditions = management
            .api
            .get::<HostedCluster>("clusters", cluster)
            .await
            .ok()??
            .status?
            .conditions;
        conditions::find(&conditions, kind)
            .filter(|condition| condition.status == status)
            .map(|condition| condition.message.clone())
    })
    .await
}

#[test]
fn clusters_that_cannot_run_say_why_and_stall_no_other() {
    Host::with(async |host| {
        host.up("--empty").await;
        let management = host.management().await;
        for namespace in ["clusters", "clusters-taken"] {
            management
                .kubectl(&format!("create namespace {namespace}"))
                .await
                .ok();
        }
        let keyed = json!({"secretEncryption": {"type": "aescbc", "aescbc": {"activeKey": {"name": "key"}}}, "channel": "stable"});
        let refused = [
            (
                "openshift",
                "registry.invalid/ocp-release:4.21.5",
                json!({}),
                "ValidReleaseImage",
                "OpenShift",
            ),
            (
                "unknown",
                "1.99.0",
                json!({}),
                "ValidReleaseImage",
                "1.34.3",
            ),
            (
                "fips",
                "1.34.3",
                json!({"fips": true}),
                "ValidConfiguration",
                "spec.fips",
            ),
            (
                "taken",
                "1.34.3",
                json!({}),
                "ValidConfiguration",
                "namespace clusters-taken",
            ),
            (
                "keyed",
                "1.34.3",
                keyed,
                "ValidConfiguration",
                "Secret clusters/key",
            ),
        ];
        for (name, image, more, kind, words) in refused {
            management.apply(cluster(name, image, more)).await;
            let message = condition(&management, name, kind, "False").await;
            assert!(message.contains(words), "{message}");
            assert_eq!(host.pid(&format!("etcd.clusters-{name}")).await, None);
        }

        management
            .kubectl(&format!(
                "create secret generic key --from-literal=key={}",
                "k".repeat(32)
            ))
            .await
            .ok();
        condition(&management, "keyed", "Available", "True").await;
        assert!(
            condition(&management, "keyed", "UnsupportedFields", "True")
                .await
                .contains("spec.channel")
        );
        let kinds = host.guest("keyed").await.kubectl("get tuned,profile,numaresourcesoperator,numaresourcesscheduler,noderesourcetopology").await;
        kinds.ok();

        // A refused change leaves the running plane alone.
        let api_server = host.pid("kube-apiserver.clusters-keyed").await;
        management.kubectl(r#"patch hostedcluster keyed --type merge -p {"spec":{"release":{"image":"1.33.4"}}}"#).await.ok();
        assert!(
            condition(&management, "keyed", "ValidReleaseImage", "False")
                .await
                .contains("cannot go back")
        );
        assert_eq!(host.pid("kube-apiserver.clusters-keyed").await, api_server);

        management
            .kubectl("delete hostedclusters --all --timeout 2m")
            .await
            .ok();
        let taken = management
            .api
            .get::<Namespace>("", "clusters-taken")
            .await
            .unwrap()
            .unwrap();
        assert!(
            taken.metadata.deletion_timestamp.is_none(),
            "hostel deletes only what it made"
        );
    });
}
