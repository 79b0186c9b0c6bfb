//! hostel as Cluster API's provider. The test plays the manager's part.

use std::sync::Arc;

use hostel_api::capi::{Cluster, HostelControlPlane, Machine, MachineDeployment, MachineSet};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::LocalMachine;
use hostel_machines::Providers;
use hostel_reconcile::Guests;
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::api::core::v1::Secret;
use kube::{CustomResourceExt, ResourceExt};
use serde_json::{Value, json};

use crate::fake::Fake;
use crate::rig::{POOL, Rig, connect};

#[tokio::test]
async fn the_contracts_are_met_and_nothing_else_is_done() {
    let mut clusters = Cluster::crd();
    let anything = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    clusters.spec.versions[0].schema = serde_json::from_value(anything).unwrap();
    let mut crds = hostel_api::crds::management();
    crds.push(clusters);
    let server = ApiServer::start(Options {
        crds,
        ..Options::default()
    })
    .await;
    let fake = Arc::new(Fake::new(connect(&server)));
    let rig = Rig::on(&server, Arc::clone(&fake), "contract").await;
    let management = connect(&server);
    let providers = Providers::default().with::<LocalMachine>(fake);
    let guests = Guests::new(&management);

    let scenario = async {
        rig.pool("MachineDeployment", POOL, 1, "works").await;
        add_machine(&rig, "default", "foreign", "works").await;
        hosts_follow_their_objects(&rig).await;
        the_cluster_is_published_and_withdrawn(&rig).await;

        let deployment = rig.get::<MachineDeployment>(POOL).await.unwrap();
        assert!(deployment.status.is_none() && rig.all::<MachineSet>().await.is_empty());
        let foreign = rig.api.get::<LocalMachine>("default", "foreign").await;
        let foreign = foreign.unwrap().unwrap();
        assert!(foreign.finalizers().is_empty() && foreign.status.is_none());
    };
    tokio::select! {
        () = hostel_machines::serve_cluster_api(management, guests, providers) => unreachable!(),
        () = Box::pin(scenario) => {}
    }
}

async fn add_machine(rig: &Rig<'_>, namespace: &str, name: &str, data: &str) {
    let group = "infrastructure.hostel.dev";
    let host = json!({"apiVersion": format!("{group}/v1alpha1"), "kind": "LocalMachine", "metadata": {"name": name}, "spec": {}});
    let machine = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": {"name": name},
        "spec": {
            "clusterName": "infra",
            "bootstrap": {"dataSecretName": data},
            "infrastructureRef": {"apiGroup": group, "kind": "LocalMachine", "name": name},
        },
    });
    let both = format!("{host}\n---\n{machine}");
    rig.server.apply_yaml(namespace, &both).await;
}

async fn host_that_says(rig: &Rig<'_>, name: &str, reason: &str) -> LocalMachine {
    eventually(&format!("{name} to say {reason}"), || async {
        let host = rig.get::<LocalMachine>(name).await?;
        (host.status.as_ref()?.conditions.first()?.reason == reason).then_some(host)
    })
    .await
}

async fn hosts_follow_their_objects(rig: &Rig<'_>) {
    for (name, data) in [
        ("a", "works"),
        ("b", "works"),
        ("refused", "full"),
        ("early", "absent"),
    ] {
        add_machine(rig, &rig.namespace, name, data).await;
    }
    host_that_says(rig, "refused", "InsufficientCapacity").await;
    host_that_says(rig, "early", "WaitingForBootstrapData").await;
    host_that_says(rig, "b", "Ready").await;
    let host = host_that_says(rig, "a", "Ready").await;
    let status = json!(host.status);
    assert!(host.spec.provider_id.is_some());
    assert_eq!(status["initialization"]["provisioned"], true);
    assert_eq!(
        status["addresses"][0],
        json!({"type": "Hostname", "address": "a"})
    );
    assert_eq!(rig.hosts(), ["a", "b"]);

    rig.api.delete(&host).await.unwrap();
    // While its Machine stays, the host is looked after as before. A pause and its end bring a reconcile.
    let host = rig.get::<LocalMachine>("a").await.unwrap();
    let unknown = json!({"status": {"conditions": null}});
    rig.api
        .patch_subresource(&host, "status", unknown)
        .await
        .unwrap();
    for paused in [json!("true"), json!(null)] {
        let machine = rig.get::<Machine>("a").await.unwrap();
        let patch = json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": paused}}});
        rig.api.patch(&machine, patch).await.unwrap();
    }
    host_that_says(rig, "a", "Ready").await;
    assert_eq!(rig.hosts(), ["a", "b"]);

    let stage = condition("Deleting", "WaitingForInfrastructureDeletion");
    let machine = rig.get::<Machine>("a").await.unwrap();
    assert!(machine.finalizers().is_empty() && machine.status.is_none());
    let status = json!({"conditions": [stage]});
    rig.api.patch_status(&machine, &status).await.unwrap();
    rig.gone::<LocalMachine>("a").await;
    assert_eq!(rig.hosts(), ["b"]);

    // Someone takes Cluster API's finalizer off a Machine that is being deleted.
    let (machine, finalizer) = (
        rig.get::<Machine>("b").await.unwrap(),
        "machine.cluster.x-k8s.io",
    );
    let machine = rig.api.add_finalizer(&machine, finalizer).await.unwrap();
    rig.api.delete(&machine).await.unwrap();
    let release = json!({"metadata": {"finalizers": null}});
    rig.api.patch(&machine, release).await.unwrap();
    eventually("the orphan to be let go", || async {
        rig.get::<LocalMachine>("b")
            .await?
            .finalizers()
            .is_empty()
            .then_some(())
    })
    .await;
    assert_eq!(rig.hosts(), [""; 0]);
}

fn condition(kind: &str, reason: &str) -> Value {
    json!({"type": kind, "status": "True", "reason": reason, "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"})
}

async fn the_cluster_is_published_and_withdrawn(rig: &Rig<'_>) {
    let hosted = rig.api.get::<HostedCluster>(&rig.home, "guest").await;
    let edit =
        json!({"metadata": {"finalizers": ["example.com/test"]}, "spec": {"infraID": "infra"}});
    let hosted = rig
        .api
        .patch(&hosted.unwrap().unwrap(), edit)
        .await
        .unwrap();
    let endpoint = json!({"host": "192.0.2.1", "port": 6443});
    let status = json!({"status": {"controlPlaneEndpoint": endpoint, "conditions": [condition("Available", "AsExpected")]}});
    rig.api
        .patch_subresource(&hosted, "status", status)
        .await
        .unwrap();

    let cluster = eventually("a Cluster", || rig.get::<Cluster>("infra")).await;
    let spec = json!(cluster.spec);
    assert_eq!(spec["controlPlaneEndpoint"], endpoint);
    assert_eq!(spec["controlPlaneRef"]["kind"], "HostelControlPlane");
    let status = json!(rig.get::<HostelControlPlane>("infra").await.unwrap().status);
    assert_eq!(
        status["initialization"],
        json!({"controlPlaneInitialized": true, "provisioned": true})
    );
    assert_eq!(status["externalManagedControlPlane"], true);

    let renewed = rig.server.kubeconfig();
    rig.publish_kubeconfig(&renewed).await;
    eventually("the kubeconfig to follow", || async {
        let mut data = rig.get::<Secret>("infra-kubeconfig").await?.data?;
        (data.remove("value")?.0 == renewed.as_bytes()).then_some(())
    })
    .await;

    rig.api.delete(&hosted).await.unwrap();
    rig.gone::<Cluster>("infra").await;
}
