//! The controllers, run on Cluster API's own definitions.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet, condition};
use hostel_reconcile::Object;
use hostel_testkit::{ApiServer, Options};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::fake::Fake;
use crate::rig::{POOL, Rig, connect, health_check, operate};

#[tokio::test]
async fn cluster_apis_own_definitions_take_every_write_without_dropping_a_field() {
    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    let swap = |ours: CustomResourceDefinition| {
        if ours.spec.group != "cluster.x-k8s.io" {
            return ours;
        }
        let text = std::fs::read_to_string(upstream.join(format!("crds/{}.yaml", ours.name_any())))
            .unwrap();
        serde_saphyr::from_str(&text).unwrap()
    };
    let crds = hostel_api::crds::management()
        .into_iter()
        .map(swap)
        .collect();
    let server = ApiServer::start(Options {
        crds,
        ..Options::default()
    })
    .await;
    let fake = Arc::new(Fake::new(connect(&server)));
    let rig = Rig::on(&server, Arc::clone(&fake), "conform").await;
    // The same objects under our own definitions, which prune nothing that we write.
    let ours = Rig::shared("conform").await;

    let scenario = async {
        for rig in [&rig, &ours] {
            half_way_through_a_rollout(rig).await;
        }
        strictly_accepted::<MachineDeployment>(&ours, &rig).await;
        strictly_accepted::<MachineSet>(&ours, &rig).await;
        strictly_accepted::<Machine>(&ours, &rig).await;
        strictly_accepted::<MachineHealthCheck>(&ours, &rig).await;
    };
    tokio::select! { () = operate(connect(&server), fake) => unreachable!(), () = scenario => {} }
}

/// Leaves a Machine that is running, one that is starting, and one that is being deleted.
async fn half_way_through_a_rollout(rig: &Rig<'_>) {
    let name = rig.running(2).await[0].name_any();
    rig.apply(health_check(
        json!({"nodeStartupTimeoutSeconds": 0}),
        json!("100%"),
    ))
    .await;
    rig.boot_from("silent").await;
    rig.says::<MachineDeployment>(POOL, condition::ROLLING_OUT, "to join")
        .await;
    rig.says::<MachineHealthCheck>(POOL, condition::REMEDIATION_ALLOWED, "RemediationAllowed")
        .await;

    let volumes = json!({"status": {"volumesAttached": [{"name": "disk", "devicePath": ""}], "nodeInfo": {"osImage": "test"}}});
    rig.api
        .patch_subresource(&rig.node(&name).await.unwrap(), "status", volumes)
        .await
        .unwrap();
    hostel_testkit::eventually("the Node's report", || async {
        rig.get::<Machine>(&name)
            .await?
            .status?
            .node_info
            .filter(|info| info.os_image == "test")
    })
    .await;
    rig.api
        .delete(&rig.get::<Machine>(&name).await.unwrap())
        .await
        .unwrap();
    rig.says::<Machine>(&name, condition::DELETING, "WaitingForVolumeDetach")
        .await;
}

/// Tries the spec and status of each of `ours` on an object of `theirs`, as a dry run.
async fn strictly_accepted<K>(ours: &Rig<'_>, theirs: &Rig<'_>)
where
    K: Object + kube::Resource<Scope = kube::core::NamespaceResourceScope> + std::fmt::Debug,
{
    let api = Api::<K>::namespaced(theirs.server.client(), &theirs.namespace);
    let name = theirs.all::<K>().await[0].name_any();
    let params = PatchParams::default().dry_run().validation_strict();
    let objects = ours.all::<K>().await;
    assert!(!objects.is_empty());
    for object in objects {
        let object = json!(object);
        api.patch(
            &name,
            &params,
            &Patch::Merge(json!({"spec": object["spec"]})),
        )
        .await
        .unwrap();
        api.patch_status(
            &name,
            &params,
            &Patch::Merge(json!({"status": object["status"]})),
        )
        .await
        .unwrap();
    }
    assert!(
        api.patch(
            &name,
            &params,
            &Patch::Merge(json!({"spec": {"madeUp": 1}}))
        )
        .await
        .is_err()
    );
}
