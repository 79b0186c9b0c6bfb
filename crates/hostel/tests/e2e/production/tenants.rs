//! What a tenant gets, and does not get, of a control plane that runs as pods.

use std::net::TcpListener;

use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::eventually;
use serde_json::json;

use super::{
    fleet::{Fleet, NAME, PLANE},
    install, processes,
};
use crate::{
    harness::{Cluster, Host},
    team::{self, Hosted},
    tunnel::network::PodNetwork,
};

const PORT: u16 = 8443;

/// A webhook's `url` names a pod of the management cluster, and another its node.
pub async fn the_api_server_is_confined(fleet: &Fleet<'_>, guest: &Cluster) {
    let management = &fleet.management;
    let node = management.ready_nodes(1).await.remove(0);
    let networks = [
        PodNetwork::of(management, "tools").await,
        PodNetwork::of_node(management, &node).await,
    ];
    let listeners = networks.map(|it| it.enter(|| TcpListener::bind(("0.0.0.0", PORT)).unwrap()));
    listeners
        .iter()
        .for_each(|it| it.set_nonblocking(true).unwrap());
    let addresses = management
        .kubectl("get pod tools -o jsonpath={.status.podIP},{.status.hostIP}")
        .await
        .ok();
    let hook = |(index, address)| {
        json!({
            "name": format!("hook{index}.example.com"), "sideEffects": "None", "admissionReviewVersions": ["v1"], "timeoutSeconds": 1,
            "clientConfig": {"url": format!("https://{address}:{PORT}")},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["podtemplates"]}],
        })
    };
    guest.apply(json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "probe"}, "webhooks": Vec::from_iter(addresses.split(',').enumerate().map(hook)),
    })).await;
    let template = json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "probe"}, "template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}});
    let call = async || {
        let ran = crate::harness::run(
            &mut guest.command("create --dry-run=server -f -"),
            &template.to_string(),
        )
        .await;
        ran.stderr
            .contains("failed calling webhook")
            .then(|| listeners.each_ref().map(|it| it.accept().is_ok()))
    };
    assert_eq!(
        eventually("the webhooks to be called", &call).await,
        [false; 2]
    );

    // With a policy of the platform team's, the same calls arrive.
    let open = json!({"metadata": {"namespace": PLANE, "name": "open"}, "spec": {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}});
    let open: k8s_openapi::api::networking::v1::NetworkPolicy = management
        .api
        .create(&serde_json::from_value(open).unwrap())
        .await
        .unwrap();
    eventually("the calls to arrive", || async {
        call().await.filter(|it| *it == [true; 2])
    })
    .await;
    management.api.delete(&open).await.unwrap();
    guest
        .kubectl("delete validatingwebhookconfiguration probe")
        .await
        .ok();
}

pub async fn what_the_platform_lacks_is_named(guest: &Cluster) {
    guest
        .kubectl("create service loadbalancer lonely --tcp 80")
        .await
        .ok();
    guest.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "lonely"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    })).await;
    eventually("the events", || async {
        let events = guest
            .kubectl("get events --field-selector involvedObject.name=lonely")
            .await
            .stdout;
        (events.contains("install a CSI driver") && events.contains("such as MetalLB"))
            .then_some(())
    })
    .await;
}

#[test]
#[ignore = "takes minutes"]
fn a_cluster_of_pods_is_handed_to_a_team_and_its_credentials_are_rotated() {
    Host::alone_with_root(async |host| {
        let fleet = Fleet::install(host).await;
        fleet.create_cluster("HighlyAvailable").await;
        super::join_a_node(&fleet, &fleet.admin().await).await;
        let hosted = Hosted {
            host,
            management: &fleet.management,
            name: NAME,
        };
        team::access::kubeconfigs_are_limited_audited_and_revoked(&hosted).await;
        assert!(
            hosted
                .hostel(&format!("logs {}", super::NODE))
                .await
                .ok()
                .contains("connected to the tunnel")
        );
        team::settings::refused_ones_change_nothing(&hosted, async || {
            processes(&fleet, "kube-apiserver").await
        })
        .await;
        fleet.note("kubeconfigs, logs and refused settings");

        // No image can be loaded on a user's machine, but it sees the download cache.
        let kubectl = host.toolchain.kubectl(DEFAULT_VERSION).await.unwrap();
        let run = format!(
            "mount -o rbind /var/run /host/run && exec chroot /host {} proxy",
            kubectl.display()
        );
        let kubectl = json!({
            "name": "proxy", "image": hostel_packages::BUSYBOX_IMAGE, "command": ["sh", "-c", run],
            "securityContext": {"privileged": true}, "volumeMounts": [{"name": "host", "mountPath": "/host"}],
        });
        let crash = async || {
            fleet
                .crash("hostel", &install::leader(&fleet.management.api).await)
                .await
        };
        team::rotation::under_load(&hosted, kubectl, crash).await;
    });
}
