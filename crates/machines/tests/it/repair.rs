use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, condition};
use hostel_testkit::eventually;
use kube::ResourceExt;
use serde_json::json;

use crate::rig::{POOL, Rig, health_check, names_of};

fn not_ready_for(seconds: i32) -> serde_json::Value {
    json!({"unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": seconds}]})
}

#[tokio::test]
async fn an_unhealthy_machine_is_replaced_unless_too_many_are() {
    let rig = Rig::shared("repair").await;
    let names = names_of(&rig.running(3).await);
    rig.apply(health_check(not_ready_for(3600), json!("40%")))
        .await;
    rig.set_ready(&names[0], "Unknown").await;
    rig.set_ready(&names[1], "Unknown").await;
    rig.says::<MachineHealthCheck>(
        POOL,
        condition::REMEDIATION_ALLOWED,
        "2 of 3 Machines are unhealthy",
    )
    .await;
    rig.apply(health_check(not_ready_for(0), json!("40%")))
        .await;
    rig.says::<MachineHealthCheck>(POOL, condition::REMEDIATION_ALLOWED, "TooManyUnhealthy")
        .await;
    assert!(
        rig.all::<Machine>()
            .await
            .iter()
            .all(|machine| machine.metadata.deletion_timestamp.is_none())
    );

    rig.set_ready(&names[1], "True").await;
    rig.gone::<Machine>(&names[0]).await;
    let now = names_of(&rig.settled(3).await);
    assert!(now.contains(&names[1]) && now.contains(&names[2]) && !now.contains(&names[0]));
    assert_eq!(rig.peak(), 3);
}

#[tokio::test]
async fn a_machine_that_never_joins_is_replaced_after_the_startup_timeout() {
    let rig = Rig::shared("startup").await;
    rig.pool("MachineSet", POOL, 1, "silent").await;
    let first = eventually("a Machine", || async { rig.all::<Machine>().await.pop() }).await;
    rig.apply(health_check(
        json!({"nodeStartupTimeoutSeconds": 1}),
        json!(1),
    ))
    .await;
    rig.gone::<Machine>(&first.name_any()).await;
    rig.pool("MachineSet", POOL, 0, "silent").await;
}

#[tokio::test]
async fn nothing_is_replaced_while_the_control_plane_is_unreachable() {
    let rig = Rig::shared("outage").await;
    let name = rig.running(1).await[0].name_any();
    let frozen = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", frozen.local_addr().unwrap());
    rig.publish_kubeconfig(&rig.server.kubeconfig().replace(&*rig.server.url(), &url))
        .await;
    rig.says::<Machine>(&name, condition::NODE_READY, "ConnectionDown")
        .await;

    rig.set_ready(&name, "Unknown").await;
    rig.apply(health_check(not_ready_for(1), json!(1))).await;
    rig.says::<MachineHealthCheck>(POOL, condition::REMEDIATION_ALLOWED, "ClusterUnreachable")
        .await;
    assert!(
        rig.get::<Machine>(&name)
            .await
            .unwrap()
            .metadata
            .deletion_timestamp
            .is_none()
    );

    rig.publish_kubeconfig(&rig.server.kubeconfig()).await;
    rig.gone::<Machine>(&name).await;
}

#[tokio::test]
async fn nothing_is_replaced_while_the_deployment_is_paused() {
    let rig = Rig::shared("paused-repair").await;
    let name = rig.running(1).await[0].name_any();
    rig.edit(json!({"paused": true})).await;
    rig.says::<MachineDeployment>(POOL, condition::PAUSED, "Paused")
        .await;
    rig.set_ready(&name, "Unknown").await;
    rig.says::<Machine>(&name, condition::NODE_READY, "NodeNotReady")
        .await;
    // The second verdict shows that the reconcile which gave the first is over.
    for (limit, left) in [(1, 0), (2, 1)] {
        rig.apply(health_check(not_ready_for(0), json!(limit)))
            .await;
        eventually("a verdict", || async {
            let status = rig.get::<MachineHealthCheck>(POOL).await?.status?;
            (status.remediations_allowed == Some(left)).then_some(())
        })
        .await;
    }
    let machine = rig.get::<Machine>(&name).await.unwrap();
    assert!(machine.metadata.deletion_timestamp.is_none());

    rig.edit(json!({"paused": false})).await;
    rig.gone::<Machine>(&name).await;
}
