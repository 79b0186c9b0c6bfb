//! Replacing every credential of a running cluster.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::hosted_cluster::controls::Rotated;
use hostel_control_plane::{Credential, Identity};
use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION, write_program_image};
use hostel_testkit::{eventually, within};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{Hosted, is_refused, on_a_local_cluster};
use crate::{harness::Cluster, production::writer::Writer};

const KUBECTL_IMAGE: &str = "hostel.local/kubectl:1";
/// What is the same as long as no node has been replaced or rebooted.
const NODES: &str =
    "get nodes -o jsonpath={.items[*].metadata.uid}{.items[*].status.nodeInfo.bootID}";

async fn entry(hosted: &Hosted<'_>, secret: &str, name: &str) -> Option<String> {
    let secret = hosted
        .management
        .api
        .get::<Secret>(&format!("clusters-{}", hosted.name), secret)
        .await;
    String::from_utf8(secret.ok()??.data?.remove(name)?.0).ok()
}

/// What must be refused afterwards, and what must still be there.
struct Before {
    /// A certificate in `system:masters`, as the first release's kubeconfigs hold.
    master: Cluster,
    token: Cluster,
    encryption_key: String,
    nodes: String,
}

impl Before {
    async fn of(hosted: &Hosted<'_>, guest: &Cluster) -> Self {
        guest
            .kubectl("create secret generic kept --from-literal word=here")
            .await
            .ok();
        guest.apply(json!({
            "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
            "metadata": {"name": "lasting", "annotations": {"kubernetes.io/service-account.name": "default"}},
        })).await;
        let master = entry(hosted, "operator-kubeconfig", "kubeconfig")
            .await
            .unwrap();
        let token =
            json!({"token": guest.kubectl("create token default --duration 2h").await.ok().trim()});
        let before = Self {
            master: hosted.host.cluster("master", &master).await,
            token: guest.with_user(hosted.host, "token", token).await,
            encryption_key: entry(hosted, "control-plane-keys", "secretbox.key")
                .await
                .unwrap(),
            nodes: guest.kubectl(NODES).await.ok(),
        };
        for old in [&before.master, &before.token] {
            old.kubectl("get --raw /api").await.ok();
        }
        before
    }

    async fn is_over(&self, hosted: &Hosted<'_>, guest: &Cluster) {
        tokio::join!(is_refused(&self.master), is_refused(&self.token));
        let keys = format!(
            "-n clusters-{} get secret control-plane-keys -o json",
            hosted.name
        );
        assert!(
            !hosted
                .management
                .kubectl(&keys)
                .await
                .ok()
                .contains(&STANDARD.encode(&self.encryption_key))
        );
        assert!(
            guest
                .kubectl("get secrets -A -o json")
                .await
                .ok()
                .contains(&STANDARD.encode("here"))
        );
        let lasting = guest
            .kubectl("get secret lasting -o go-template={{.data.token|base64decode}}")
            .await
            .ok();
        guest
            .with_user(hosted.host, "lasting", json!({"token": lasting}))
            .await
            .kubectl("get --raw /api")
            .await
            .ok();
        assert_eq!(guest.kubectl(NODES).await.ok(), self.nodes);
    }
}

/// By annotations, as from Git.
pub async fn all_at_once(hosted: &Hosted<'_>, guest: &Cluster) {
    let node = guest.ready_nodes(1).await.remove(0);
    guest.start_pod("bystander", &node, "exec sleep 3600").await;
    let before = Before::of(hosted, guest).await;
    let credentials = [
        Rotated::Authorities,
        Rotated::SigningKey,
        Rotated::EncryptionKey,
    ];
    let mut annotations = json!({"hostel.dev/signing-key-overlap": "0"});
    credentials
        .iter()
        .for_each(|it| annotations[it.annotation()] = "1".into());
    hosted
        .patch(json!({"metadata": {"annotations": annotations}}))
        .await;
    eventually("the rotations to end", || async {
        let rotated = hosted.object().await.status?.rotated;
        credentials
            .iter()
            .all(|it| rotated.contains_key(&it.to_string()))
            .then_some(())
    })
    .await;
    before.is_over(hosted, guest).await;
    let token = guest
        .exec(
            "bystander",
            "cat /var/run/secrets/kubernetes.io/serviceaccount/token",
        )
        .await
        .ok();
    guest
        .with_user(hosted.host, "pod", json!({"token": token}))
        .await
        .kubectl("get --raw /api")
        .await
        .ok();
}

/// An administrator under an authority of the user's own, whom no rotation locks out.
async fn outsider(hosted: &Hosted<'_>) -> Cluster {
    let authority = Credential::new_authority("outside", Timestamp::now()).unwrap();
    let identity = Identity {
        groups: vec![hostel_control_plane::ADMIN_GROUP.to_owned()],
        ..Identity::client("outsider")
    };
    let Credential { certificate, key } = authority.issue(&identity, Timestamp::now()).unwrap();
    let bundle = json!({"metadata": {"namespace": "clusters", "name": "outside"}, "data": {"ca-bundle.crt": authority.certificate}});
    hosted
        .management
        .api
        .create::<k8s_openapi::api::core::v1::ConfigMap>(&serde_json::from_value(bundle).unwrap())
        .await
        .unwrap();
    hosted
        .patch(json!({"spec": {"configuration": {"apiServer": {"clientCA": {"name": "outside"}}}}}))
        .await;
    let credentials = json!({"client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key)});
    let outsider = hosted
        .as_user("admin", "")
        .await
        .with_user(hosted.host, "outsider", credentials)
        .await;
    eventually("the authority to be accepted", || async {
        (outsider.kubectl("get nodes").await.code == Some(0)).then_some(())
    })
    .await;
    outsider
}

/// Pod `caller` holds its authority and token as any client-go program does, and prints a line for each request.
async fn start_caller(guest: &Cluster, kubectl: Value) {
    let script = "until wget -qO/dev/null 127.0.0.1:8001/api; do sleep 1; done 2>/dev/null; \
        while sleep 0.5; do timeout 5 wget -qO/dev/null 127.0.0.1:8001/api 2>&1 && echo ok; done";
    guest.apply(json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"},
        "spec": {
            "containers": [{"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script]}, kubectl],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
        },
    })).await;
    eventually("the pod's first request", || async {
        guest
            .kubectl("logs caller -c main")
            .await
            .stdout
            .contains("ok")
            .then_some(())
    })
    .await;
}

/// One credential after another, by the command, with `crash` of the operator in each phase.
/// `kubectl` is a container that runs `kubectl proxy`.
pub async fn under_load(hosted: &Hosted<'_>, kubectl: Value, crash: impl AsyncFn()) {
    let (guest, admin) = (outsider(hosted).await, hosted.as_user("admin", "").await);
    start_caller(&guest, kubectl).await;
    let (before, writer) = (Before::of(hosted, &guest).await, Writer::start(&guest.api));
    let execs = RefCell::new(Vec::new());
    let keep_entering = async {
        loop {
            let ran = guest.kubectl("exec caller -c main -- true").await;
            execs.borrow_mut().push(ran.code == Some(0));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let rotate = async {
        let mut seen = 0;
        // A client-go program reads its token again within a minute.
        for (credential, phases) in [
            ("authorities", 3),
            ("signing-key --overlap 70s", 4),
            ("encryption-key", 3),
            ("kubeconfigs", 0),
        ] {
            let (began, name) = (
                std::time::Instant::now(),
                credential.split(' ').next().unwrap(),
            );
            let crash_in_each_phase = async {
                let mut crashed = BTreeSet::new();
                while crashed.len() < phases {
                    let phase = within(Duration::from_secs(900), "the next phase", || async {
                        let all: Value = serde_json::from_str(
                            &entry(hosted, "control-plane-keys", "rotations").await?,
                        )
                        .unwrap();
                        Some(all["credentials"][name]["phase"].as_str()?.to_owned())
                            .filter(|it| !crashed.contains(it))
                    })
                    .await;
                    if phase == "Overlap" {
                        before.token.kubectl("get --raw /api").await.ok();
                    }
                    crash().await;
                    crashed.insert(phase);
                }
            };
            let command = format!("rotate {credential}");
            tokio::join!(hosted.hostel(&command), crash_in_each_phase)
                .0
                .ok();
            let calls = eventually("the pod's log", || async {
                Some(guest.kubectl("logs caller -c main").await.stdout).filter(|it| !it.is_empty())
            })
            .await;
            let calls = Vec::from_iter(calls.lines().skip(seen));
            seen += calls.len();
            assert!(!calls.iter().any(|it| it.contains("401")), "{calls:?}");
            let execs = execs.take();
            eprintln!(
                "{name}: {:.0?}; {}; {} of {} calls of the pod and {} of {} execs failed",
                began.elapsed(),
                writer.verify().await,
                calls.iter().filter(|it| **it != "ok").count(),
                calls.len(),
                execs.iter().filter(|it| !**it).count(),
                execs.len(),
            );
        }
        eventually("the pod to be served still", || async {
            (guest
                .kubectl("logs caller -c main")
                .await
                .stdout
                .lines()
                .skip(seen)
                .last()?
                == "ok")
                .then_some(())
        })
        .await;
    };
    tokio::select! {
        () = rotate => {}
        never = keep_entering => never,
    }
    is_refused(&admin).await;
    before.is_over(hosted, &guest).await;
    let restarts = guest
        .kubectl("get pod caller -o jsonpath={.status.containerStatuses[*].restartCount}")
        .await;
    assert_eq!(restarts.ok(), "0 0");
    crate::tunnel::reaches_into(hosted.host, &hosted.as_user("admin", "").await).await;
}

#[test]
#[ignore = "takes minutes"]
fn every_credential_is_rotated_while_the_operator_crashes() {
    on_a_local_cluster("", async |hosted| {
        let host = hosted.host;
        let archive = host.scratch().join("kubectl.tar");
        write_program_image(
            KUBECTL_IMAGE,
            &host.toolchain.kubectl(DEFAULT_VERSION).await.unwrap(),
            &archive,
        )
        .unwrap();
        host.hostel("load image kubectl.tar --cluster demo")
            .await
            .ok();
        host.hostel("create nodepool local --cluster-name demo --name paper --simulated --replicas 1 --wait").await.ok();
        hosted
            .as_user("admin", "")
            .await
            .kubectl("taint nodes -l hostel.dev/simulated paper:NoSchedule")
            .await
            .ok();
        host.hostel("backup --name demo -f before.tar.gz")
            .await
            .ok();
        let kubectl =
            json!({"name": "proxy", "image": KUBECTL_IMAGE, "command": ["kubectl", "proxy"]});
        let crash = async || {
            eventually("the operator to run", || host.pid("operator")).await;
            host.kill("operator").await;
        };
        under_load(hosted, kubectl, crash).await;

        // Its Secrets were written with a key that has been retired since.
        host.hostel("restore -f before.tar.gz --replace").await.ok();
        let guest = hosted.as_user("admin", "").await;
        assert!(
            guest
                .kubectl("get secrets -A")
                .await
                .ok()
                .contains("bootstrap-token")
        );
        guest
            .start_pod(
                "afterwards",
                &guest.ready_nodes(3).await[0],
                "exec sleep 3600",
            )
            .await;
    });
}
