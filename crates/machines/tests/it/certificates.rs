use hostel_api::capi::{Machine, condition};
use hostel_api::names::bootstrap_group;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Request;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use serde_json::json;

use crate::fake::ADDRESS;
use crate::rig::{POOL, Rig, secret};

/// Asks for a serving certificate if there are `alt_names`, and else for a client certificate.
async fn ask(requester: &Connection, node: &str, alt_names: &[&str]) -> String {
    let pem =
        hostel_testkit::signing_request(&format!("system:node:{node}"), "system:nodes", alt_names);
    let (signer, usage) = match alt_names {
        [] => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        _ => ("kubernetes.io/kubelet-serving", "server auth"),
    };
    let request = json!({
        "metadata": {"generateName": "csr-"},
        "spec": {"request": pem, "signerName": signer, "usages": ["digital signature", usage]},
    });
    requester
        .create::<Request>(&serde_json::from_value(request).unwrap())
        .await
        .unwrap()
        .name_any()
}

async fn is_approved(rig: &Rig<'_>, name: &str) -> bool {
    let status = rig
        .api
        .get::<Request>("", name)
        .await
        .unwrap()
        .unwrap()
        .status
        .unwrap_or_default();
    status
        .conditions
        .into_iter()
        .flatten()
        .any(|condition| condition.type_ == "Approved")
}

async fn approved(rig: &Rig<'_>, name: String) {
    eventually("the approval", || async {
        is_approved(rig, &name).await.then_some(())
    })
    .await;
}

async fn refused(rig: &Rig<'_>, name: String, why: &str) {
    let about = Filter {
        fields: Some(format!("involvedObject.name={name}")),
        ..Filter::default()
    };
    eventually(why, || async {
        let events = rig.api.list::<Event>(about.clone()).await.unwrap();
        events.into_iter().find(|event| {
            event
                .message
                .as_ref()
                .is_some_and(|message| message.contains(why))
        })
    })
    .await;
    assert!(!is_approved(rig, &name).await);
}

#[tokio::test]
async fn requests_are_approved_only_when_they_match_a_machine() {
    let rig = Rig::shared("csr").await;
    rig.apply(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": rig.namespace},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:node-bootstrapper"},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": "system:bootstrappers"}],
    }))
    .await;
    rig.pool("MachineSet", POOL, 1, "late").await;
    let node = eventually("a Machine", || async { rig.all::<Machine>().await.pop() })
        .await
        .name_any();
    rig.says::<Machine>(&node, condition::READY, "waiting for Secret")
        .await;
    let newcomer = |pool| {
        Connection::new(rig.server.client_as(
            "system:bootstrap:abcdef",
            &["system:bootstrappers", &bootstrap_group(pool)],
        ))
    };

    // A request may come before the provider has reported the host.
    let early = ask(&newcomer(POOL), &node, &[]).await;
    rig.apply(secret("late", "value", "silent")).await;
    approved(&rig, early).await;

    let kubelet = Connection::new(
        rig.server
            .client_as(&format!("system:node:{node}"), &["system:nodes"]),
    );
    approved(&rig, ask(&kubelet, &node, &[]).await).await;
    approved(&rig, ask(&kubelet, &node, &[&node, ADDRESS]).await).await;

    let other_pool = ask(&newcomer("other"), &node, &[]).await;
    let no_machine = ask(&newcomer(POOL), "stranger", &[]).await;
    let other_address = ask(&kubelet, &node, &[&node, "192.0.2.8"]).await;
    refused(&rig, other_pool, "nor a new machine of its pool").await;
    let cause = "is not approved: the requester is neither";
    rig.says::<Machine>(&node, condition::READY, cause).await;
    refused(&rig, no_machine, "no Machine has the node name stranger").await;
    refused(&rig, other_address, "does not have the address 192.0.2.8").await;
}
