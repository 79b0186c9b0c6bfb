//! Clusters fall asleep, and requests wake them.

use hostel_api::{
    conditions,
    hosted_cluster::sleep::{ASLEEP, SLEEP, SleepState},
};
use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::eventually;
use jiff::Timestamp;
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{policy, until};
use crate::{
    harness::{Cluster, Host, OLDER_VERSION},
    team::Hosted,
};

impl Hosted<'_> {
    async fn falls_asleep(&self) {
        until(self.management, self.name, "sleep", |it| {
            conditions::find(&it.status.as_ref()?.conditions, "Available")
                .filter(|it| it.reason == ASLEEP)
                .map(drop)
        })
        .await;
    }

    async fn comes_to(&self, state: SleepState) {
        until(self.management, self.name, &format!("{state:?}"), |it| {
            (it.sleep_state() == state).then_some(())
        })
        .await;
    }

    async fn ask_to_sleep(&self) {
        self.patch(json!({"metadata": {"annotations": {SLEEP: Timestamp::now()}}}))
            .await;
    }
}

/// On either runtime, for a cluster whose administrator is `admin`.
pub async fn only_a_user_wakes_it(hosted: &Hosted<'_>, admin: &Cluster) {
    admin.kubectl("create configmap before-sleep").await.ok();
    admin.kubectl("create serviceaccount robot").await.ok();
    let token = admin.kubectl("create token robot").await.ok();
    let robot = admin
        .with_user(hosted.host, "robot", json!({"token": token.trim()}))
        .await;
    let alice = hosted
        .as_user("alice", "--user alice --group team-a --group team-b")
        .await;
    let nobody = admin.with_user(hosted.host, "nobody", json!({})).await;
    hosted.hostel("sleep").await.ok();

    let endpoint = hosted
        .object()
        .await
        .status
        .unwrap()
        .control_plane_endpoint
        .unwrap();
    let address = format!("{}:{}", endpoint.host, endpoint.port);
    for scan in ["", "GET / HTTP/1.0\r\n\r\n", "\x16\x03\x01"] {
        TcpStream::connect(&address)
            .await
            .unwrap()
            .write_all(scan.as_bytes())
            .await
            .unwrap();
    }
    let get = async |path: &str| {
        nobody
            .api
            .client()
            .request_text(hyper::Request::get(path).body(Vec::new()).unwrap())
            .await
    };
    assert!(get("/readyz").await.unwrap().contains("sleeps"));
    assert!(matches!(get("/api").await, Err(kube::Error::Api(status)) if status.code == 401));
    let saved = hosted
        .hostel("backup -f asleep.tar.gz -o json")
        .await
        .json();
    assert!(saved["etcdKeys"].as_u64().unwrap() > 100, "{saved}");
    assert_eq!(hosted.object().await.sleep_state(), SleepState::Asleep);

    // Each is served as who it is, and no more.
    let (first, second, who, refused) = tokio::join!(
        admin.kubectl("create configmap first"),
        admin.kubectl("create configmap second"),
        alice.kubectl("auth whoami -o json"),
        robot.kubectl("get configmap before-sleep"),
    );
    first.ok();
    second.ok();
    let who = &who.json()["status"]["userInfo"];
    assert_eq!(
        [&who["username"], &who["groups"]],
        [
            &json!("alice"),
            &json!(["team-a", "team-b", "system:authenticated"])
        ]
    );
    refused.failed_with("\"system:serviceaccount:default:robot\" cannot get");
    admin
        .kubectl("get configmap before-sleep first second")
        .await
        .ok();
    hosted.comes_to(SleepState::Awake).await;
}

pub async fn sleeps_when_idle(hosted: &Hosted<'_>) {
    let policy = policy(json!({"sleep": {"afterIdle": "5s"}}));
    crate::harness::run(
        &mut hosted.management.command("apply -n clusters -f -"),
        &policy.to_string(),
    )
    .await
    .ok();
    hosted.falls_asleep().await;
}

async fn what_would_not_come_back_is_named(hosted: &Hosted<'_>, admin: &Cluster) {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
    let obstacles = json!({"apiVersion": "v1", "kind": "List", "items": [
        {
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "scratch"},
            "spec": {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/data"}},
        },
        {
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "gate"},
            "webhooks": [{
                "name": "gate.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "rules": [rule],
                "clientConfig": {"service": {"namespace": "default", "name": "gate"}},
            }],
        },
    ]});
    admin.apply(obstacles).await;
    let refused = hosted.hostel("sleep").await;
    assert!(
        refused
            .stderr
            .contains("ValidatingWebhookConfiguration gate"),
        "{refused:?}"
    );
    refused.failed_with("PersistentVolume scratch keeps its data on a node");
    admin
        .kubectl("delete pv/scratch validatingwebhookconfiguration/gate")
        .await
        .ok();
}

#[test]
fn a_cluster_sleeps_without_its_nodes_and_gets_them_back() {
    Host::with(async |host| {
        host.up(&format!("--simulated --kubernetes-version {OLDER_VERSION}"))
            .await;
        let (management, admin) = (host.management().await, host.guest("demo").await);
        let hosted = Hosted {
            host,
            management: &management,
            name: "demo",
        };
        what_would_not_come_back_is_named(&hosted, &admin).await;
        only_a_user_wakes_it(&hosted, &admin).await;
        admin.ready_nodes(2).await;

        hosted.hostel("sleep").await.ok();
        let status = host.hostel("status -o json").await.json();
        assert_eq!(
            [
                &status["clusters"][0]["state"],
                &status["clusters"][0]["pools"][0]["replicas"]
            ],
            [&json!("Asleep"), &json!(2)]
        );
        assert!(
            !status["local"].to_string().contains("clusters-demo"),
            "{status}"
        );
        assert_eq!(management.machines("demo").await, []);
        hosted
            .patch(json!({"spec": {"release": {"image": DEFAULT_VERSION}}}))
            .await;
        until(&management, "demo", "the upgrade", |it| {
            (it.reached_version() == Some(DEFAULT_VERSION)).then_some(())
        })
        .await;
        hosted.falls_asleep().await;
        assert_eq!(management.machines("demo").await, []);
        for credential in ["encryption-key", "signing-key"] {
            hosted.hostel(&format!("rotate {credential}")).await.ok();
            hosted.falls_asleep().await;
        }
        assert_eq!(management.machines("demo").await, []);
        let dump = host
            .shell("hostel dump --name demo -f dump.tar.gz; tar -xzOf dump.tar.gz")
            .output()
            .await
            .unwrap();
        let dump = String::from_utf8_lossy(&dump.stdout);
        assert!(
            dump.contains("state: Asleep")
                && dump.contains("HostedCluster clusters/demo: Asleep")
                && !dump.contains("PRIVATE KEY")
        );

        management
            .kubectl("scale nodepool demo --replicas 0")
            .await
            .ok();
        hosted.hostel("wake").await.ok();
        sleeps_when_idle(&hosted).await;
        // More nodes than it had are a reason to wake.
        management
            .kubectl("scale nodepool demo --replicas 1")
            .await
            .ok();
        management.settled_pool("demo", 1).await;
        hosted.hostel("sleep").await.ok();
        host.hostel("destroy cluster --name demo").await.ok();
    });
}

#[test]
#[ignore = "takes minutes"]
fn no_write_is_lost_when_the_operator_is_killed_at_each_step_of_sleep() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let (management, admin) = (host.management().await, host.guest("demo").await);
        let hosted = Hosted {
            host,
            management: &management,
            name: "demo",
        };
        let (mut acknowledged, mut failed) = (Vec::new(), 0);
        let steps = [
            None,
            Some(SleepState::Draining),
            Some(SleepState::Asleep),
            Some(SleepState::Waking),
            Some(SleepState::Awake),
        ];
        let clusters = management
            .api
            .cache::<hostel_api::hosted_cluster::HostedCluster>();
        let reaches = async |state| {
            let mut changes = clusters.changes();
            while clusters
                .get("clusters", "demo")
                .is_none_or(|it| it.sleep_state() != state)
            {
                changes.next().await;
            }
        };
        for (round, step) in steps.into_iter().enumerate() {
            hosted.ask_to_sleep().await;
            let is_over = std::cell::Cell::new(false);
            // It writes from the moment that the components begin to end, and so also wakes the cluster.
            let write = async {
                reaches(SleepState::Asleep).await;
                for number in (0..).take_while(|_| !is_over.get()) {
                    let name = format!("write-{round}-{number}");
                    match admin
                        .kubectl(&format!("create configmap {name}"))
                        .await
                        .code
                    {
                        Some(0) => acknowledged.push(name),
                        _ => failed += 1,
                    }
                }
            };
            let kill = async {
                for state in steps.into_iter().flatten() {
                    reaches(state).await;
                    if step == Some(state) {
                        host.kill("operator").await;
                    }
                }
                is_over.set(true);
            };
            tokio::time::timeout(std::time::Duration::from_secs(300), async {
                tokio::join!(write, kill)
            })
            .await
            .unwrap();
            management.settled_pool("demo", 1).await;
            println!(
                "killed at {step:?}: {} writes acknowledged so far, {failed} failed",
                acknowledged.len()
            );
        }
        admin
            .kubectl(&format!("get configmap {}", acknowledged.join(" ")))
            .await
            .ok();
        let node = admin.ready_nodes(1).await.remove(0);
        admin
            .start_pod("after-sleep", &node, "exec sleep 3600")
            .await;

        // The waker comes back with the operator.
        hosted.hostel("sleep").await.ok();
        host.kill("operator").await;
        eventually("a request to wake it", || async {
            (admin.kubectl("get namespace default").await.code == Some(0)).then_some(())
        })
        .await;
    });
}
