use std::sync::Arc;

use hostel_api::capi::{
    DELETE_MACHINE_ANNOTATION, Machine, MachineDeployment, MachineSet, condition,
};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::{LocalMachine, UserMachine};
use hostel_api::keys;
use hostel_machines::MachineId;
use hostel_reconcile::Connection;
use hostel_testkit::{ApiServer, Options, eventually};
use kube::ResourceExt;
use serde_json::json;

use crate::fake::Fake;
use crate::rig::{POOL, Rig, connect, health_check, names_of, operate, pool, secret};

async fn only_machine_of(rig: &Rig<'_>, pool: &str) -> String {
    let of_pool = |machine: &Machine| {
        machine
            .labels()
            .get("pool")
            .is_some_and(|label| label == pool)
    };
    eventually("a Machine", || async {
        rig.all().await.into_iter().find(of_pool)
    })
    .await
    .name_any()
}

#[tokio::test]
async fn a_deployment_makes_scales_and_removes_its_machines() {
    let rig = Rig::shared("life").await;
    let first = rig.running(2).await;
    let name = first[0].name_any();
    assert_eq!(
        (
            first[0].node_name(),
            first[0].annotations()[keys::NODE_POOL].as_str()
        ),
        (Some(&*name), "clusters/my.pool")
    );
    let host = rig.get::<LocalMachine>(&name).await.unwrap();
    assert_eq!(
        (host.spec.instance_type.as_deref(), &host.spec.provider_id),
        (Some("m5.large"), &first[0].spec.provider_id)
    );
    eventually("the Node to name its Machine", || async {
        (rig.node(&name).await?.annotations().get(keys::NODE_MACHINE) == Some(&name)).then_some(())
    })
    .await;

    let scale = kube::api::Patch::Merge(json!({"spec": {"replicas": 3}}));
    let deployments =
        kube::Api::<MachineDeployment>::namespaced(rig.server.client(), &rig.namespace);
    deployments
        .patch_scale(POOL, &Default::default(), &scale)
        .await
        .unwrap();
    let added = rig
        .settled(3)
        .await
        .into_iter()
        .find(|machine| !names_of(&first).contains(&machine.name_any()));

    for machine in &first {
        rig.api
            .patch(
                machine,
                json!({"metadata": {"annotations": {DELETE_MACHINE_ANNOTATION: ""}}}),
            )
            .await
            .unwrap();
    }
    // The mark has been seen once the Machine's new generation has.
    rig.api
        .patch(&first[1], json!({"spec": {"version": "seen"}}))
        .await
        .unwrap();
    rig.says::<Machine>(&first[1].name_any(), condition::READY, "Ready")
        .await;
    rig.edit(json!({"replicas": 1})).await;
    assert_eq!(names_of(&rig.settled(1).await), [added.unwrap().name_any()]);
    assert!(rig.node(&name).await.is_none());

    // This API server has no garbage collector.
    rig.api
        .delete(&rig.get::<MachineDeployment>(POOL).await.unwrap())
        .await
        .unwrap();
    rig.gone::<MachineDeployment>(POOL).await;
    assert!(rig.all::<MachineSet>().await.is_empty() && rig.all::<Machine>().await.is_empty());
    assert!(rig.all::<LocalMachine>().await.is_empty() && rig.hosts().is_empty());
    assert_eq!(rig.peak(), 3);
}

#[tokio::test]
async fn machines_that_cannot_start_say_why_and_stall_no_other() {
    let rig = Rig::shared("stall").await;
    rig.pool("MachineSet", "hangs", 12, "hangs").await;
    rig.pool("MachineSet", "full", 1, "full").await;
    rig.pool("MachineSet", "early", 1, "late").await;
    let mut foreign = pool("MachineSet", "foreign", 1, "works");
    foreign["spec"]["template"]["spec"]["infrastructureRef"]["kind"] = json!("MetalTemplate");
    foreign["spec"]["machineNaming"] = json!({"template": "x"});
    rig.apply(foreign).await;
    let mut mislabelled = pool("MachineSet", "mislabelled", 1, "works");
    mislabelled["spec"]["template"]["metadata"]["labels"]["not a key"] = json!("");
    rig.apply(mislabelled).await;
    let mut malformed = pool("MachineDeployment", "malformed", 1, "works");
    malformed["spec"]["rollout"] =
        json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1_u64 << 40}}});
    rig.apply(malformed).await;

    rig.says::<MachineSet>("full", condition::MACHINES_READY, "the rack is full")
        .await;
    rig.says::<MachineSet>(
        "early",
        condition::MACHINES_READY,
        "waiting for Secret late",
    )
    .await;
    rig.says::<MachineSet>(
        "foreign",
        condition::MACHINES_READY,
        "no provider for Metal.",
    )
    .await;
    rig.says::<MachineSet>("mislabelled", condition::SCALING_UP, "not a key")
        .await;
    rig.says::<MachineSet>("foreign", "UnsupportedFields", "ignores spec.machineNaming")
        .await;
    rig.apply(secret("late", "value", "works")).await;
    rig.says::<Machine>(
        &only_machine_of(&rig, "early").await,
        condition::READY,
        "Ready",
    )
    .await;

    for name in ["full", "foreign", "mislabelled"] {
        rig.api
            .delete(&rig.get::<MachineSet>(name).await.unwrap())
            .await
            .unwrap();
        rig.gone::<MachineSet>(name).await;
    }
}

#[tokio::test]
async fn a_brought_machine_is_linked_only_to_the_node_of_its_name() {
    let rig = Rig::shared("brought").await;
    let mut spec = pool("", "", 0, "")["spec"]["template"]["spec"].take();
    spec["bootstrap"] = json!({});
    spec["infrastructureRef"] =
        json!({"apiGroup": "infrastructure.hostel.dev", "kind": "UserMachine", "name": "mine"});
    let metadata = json!({"name": "mine"});
    rig.apply(json!({
        "apiVersion": "infrastructure.hostel.dev/v1alpha1",
        "kind": "UserMachine",
        "metadata": metadata,
        "spec": {"nodeName": "laptop"},
    }))
    .await;
    let node = |name| {
        let spec = json!({"providerID": UserMachine::provider_id(&rig.namespace, "mine")});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec})
    };
    rig.apply(node("impostor")).await;
    rig.apply(json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": metadata, "spec": spec})).await;
    rig.says::<Machine>("mine", condition::READY, "waiting for Node laptop to join")
        .await;

    rig.apply(node("laptop")).await;
    rig.says::<Machine>("mine", condition::READY, "Node laptop is not ready")
        .await;
    rig.api
        .delete(&rig.get::<Machine>("mine").await.unwrap())
        .await
        .unwrap();
    rig.gone::<Machine>("mine").await;
    assert!(rig.get::<UserMachine>("mine").await.is_none() && rig.node("laptop").await.is_none());
    assert!(rig.node("impostor").await.is_some());
}

#[tokio::test]
async fn a_restart_resumes_hosts_sweeps_orphans_and_writes_nothing() {
    let server = ApiServer::start(Options {
        crds: hostel_api::crds::management(),
        ..Options::default()
    })
    .await;
    let fake = Arc::new(Fake::new(connect(&server)));
    let rig = Rig::on(&server, Arc::clone(&fake), "restart").await;

    // Dies as soon as there is one host, half way through making the rest.
    rig.pool("MachineDeployment", POOL, 4, "works").await;
    rig.apply(health_check(
        json!({"nodeStartupTimeoutSeconds": 0}),
        json!(2),
    ))
    .await;
    let a_node = eventually("a Node", || async { rig.node(rig.hosts().first()?).await });
    tokio::select! { () = operate(connect(&server), Arc::clone(&fake)) => unreachable!(), _ = a_node => {} }

    let finished = async {
        let machines = rig.settled(4).await;
        rig.quiet(&machines).await;
        machines
    };
    let machines = tokio::select! { () = operate(connect(&server), Arc::clone(&fake)) => unreachable!(), machines = finished => machines };
    assert_eq!(rig.peak(), 4);

    // As if its finalizer had been taken off while no operator ran.
    let replaced = async {
        rig.api.delete(&machines[0]).await.unwrap();
        rig.gone::<Machine>(&machines[0].name_any()).await;
        let machines = rig.settled(4).await;
        rig.quiet(&machines).await;
        machines
    };
    let host = |machine: &Machine| MachineId {
        namespace: rig.namespace.clone(),
        name: machine.name_any(),
        uid: "earlier".to_owned(),
    };
    let orphan = host(&machines[0]);
    let machines = tokio::select! { () = operate(connect(&server), Arc::clone(&fake)) => unreachable!(), machines = replaced => machines };
    fake.state.lock().hosts.insert(orphan.clone());
    fake.state.lock().ensured.clear();
    let (client, writes) = server.counting_client();
    let resumed = eventually("all hosts to be resumed and the orphan removed", || async {
        let state = fake.state.lock();
        (state.ensured.len() >= 4 && !state.hosts.contains(&orphan)).then_some(())
    });
    tokio::select! { () = operate(Connection::new(client), Arc::clone(&fake)) => unreachable!(), () = resumed => {} }
    assert_eq!(writes.take(), Vec::<String>::new());
    assert_eq!(rig.hosts(), names_of(&machines));

    // After the management cluster's data was rolled back, the set has given this name out again.
    let namesake = host(&machines[0]);
    fake.state.lock().hosts.insert(namesake.clone());
    let reported = eventually("the namesake to be reported", || async {
        assert!(fake.state.lock().hosts.contains(&namesake));
        let cluster = rig.api.get::<HostedCluster>(&rig.home, "guest").await;
        let said = json!(cluster.ok()??.status).to_string();
        said.contains(&namesake.name).then_some(())
    });
    tokio::select! { () = operate(connect(&server), Arc::clone(&fake)) => unreachable!(), () = reported => {} }
}

impl Rig<'_> {
    /// Waits for the writes that may come after the deployment's last.
    async fn quiet(&self, machines: &[Machine]) {
        let count = i32::try_from(machines.len()).ok();
        eventually("the last writes", || async {
            let check = self
                .get::<hostel_api::capi::MachineHealthCheck>(POOL)
                .await?
                .status?;
            let set = self.all::<MachineSet>().await.pop()?.status?;
            (check.current_healthy == count && set.available_replicas == count).then_some(())
        })
        .await;
    }
}
