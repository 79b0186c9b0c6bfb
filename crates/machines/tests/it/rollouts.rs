use hostel_api::capi::{Machine, MachineDeployment, MachineSet, condition};
use hostel_testkit::eventually;
use kube::ResourceExt;
use serde_json::json;

use crate::rig::{POOL, Rig, names_of};

fn boot_data(machine: &Machine) -> &str {
    machine.spec.bootstrap.data_secret_name.as_deref().unwrap()
}

async fn only_set(rig: &Rig<'_>) -> MachineSet {
    eventually("old sets to be pruned", || async {
        let mut sets = rig.all::<MachineSet>().await;
        sets.pop().filter(|_| sets.is_empty())
    })
    .await
}

#[tokio::test]
async fn a_new_template_replaces_machines_within_the_surge() {
    let rig = Rig::shared("roll").await;
    rig.running(3).await;
    rig.edit(json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "34%"}}}})).await;
    rig.boot_from("newer").await;
    assert!(
        rig.settled(3)
            .await
            .iter()
            .all(|machine| boot_data(machine) == "newer")
    );
    assert!((4..=5).contains(&rig.peak()), "{}", rig.peak());
    only_set(&rig).await;
}

#[tokio::test]
async fn a_revision_that_never_joins_stops_says_why_and_is_undone_by_a_revert() {
    let rig = Rig::shared("stuck").await;
    let original = rig.running(2).await;
    let set = only_set(&rig).await;
    rig.boot_from("silent").await;
    let stuck = rig
        .says::<MachineDeployment>(POOL, condition::ROLLING_OUT, "to join")
        .await;
    assert!(
        stuck
            .message
            .starts_with("2 of 3 Machines are still to be replaced; Machine my-pool-"),
        "{stuck:?}"
    );
    rig.says::<Machine>(
        &original[0].name_any(),
        condition::UP_TO_DATE,
        "NotUpToDate",
    )
    .await;

    rig.boot_from("works").await;
    assert_eq!(names_of(&rig.settled(2).await), names_of(&original));
    assert_eq!((only_set(&rig).await.uid(), rig.peak()), (set.uid(), 3));
}

#[tokio::test]
async fn on_delete_replaces_only_what_the_user_deletes() {
    let rig = Rig::shared("ondelete").await;
    let original = rig.running(2).await;
    rig.edit(json!({"rollout": {"strategy": {"type": "OnDelete"}}}))
        .await;
    rig.boot_from("newer").await;
    rig.says::<Machine>(
        &original[0].name_any(),
        condition::UP_TO_DATE,
        "NotUpToDate",
    )
    .await;

    rig.api.delete(&original[0]).await.unwrap();
    rig.gone::<Machine>(&original[0].name_any()).await;
    rig.says::<MachineDeployment>(
        POOL,
        condition::ROLLING_OUT,
        "1 of 2 Machines are still to be replaced when",
    )
    .await;
    assert!(
        rig.get::<Machine>(&original[1].name_any())
            .await
            .unwrap()
            .metadata
            .deletion_timestamp
            .is_none()
    );

    rig.api.delete(&original[1]).await.unwrap();
    assert!(
        rig.settled(2)
            .await
            .iter()
            .all(|machine| boot_data(machine) == "newer")
    );
    assert_eq!(rig.peak(), 2);
}

#[tokio::test]
async fn labels_arrive_and_leave_without_a_rollout_and_a_pause_holds_one_back() {
    let rig = Rig::shared("inplace").await;
    let name = rig.running(1).await[0].name_any();
    for team in [Some("a"), None] {
        rig.edit(json!({"template": {"metadata": {"labels": {"team": team}}}}))
            .await;
        eventually("the label to follow", || async {
            (rig.get::<Machine>(&name)
                .await
                .unwrap()
                .labels()
                .get("team")
                .map(String::as_str)
                == team)
                .then_some(())
        })
        .await;
    }

    rig.edit(json!({"paused": true})).await;
    rig.boot_from("newer").await;
    rig.says::<MachineDeployment>(POOL, condition::PAUSED, "Paused")
        .await;
    assert_eq!((rig.all::<MachineSet>().await.len(), rig.peak()), (1, 1));
    rig.edit(json!({"paused": null})).await;
    assert_eq!(boot_data(&rig.settled(1).await[0]), "newer");
}
