//! Kubeconfigs and the audit log.

use hostel_testkit::eventually;
use serde_json::Value;

use super::{Hosted, is_refused};

pub async fn kubeconfigs_are_limited_audited_and_revoked(hosted: &Hosted<'_>) {
    let admin = hosted.as_user("first-admin", "").await;
    let who = admin.kubectl("auth whoami -o json").await.json();
    assert!(!who.to_string().contains("system:masters"), "{who}");

    let alice = hosted
        .as_user(
            "alice",
            "--user alice --group team-a --group viewers --ttl 1h",
        )
        .await;
    alice.kubectl("get pods").await.failed_with("Forbidden");
    admin
        .kubectl("create rolebinding viewers --clusterrole view --group viewers")
        .await
        .ok();
    eventually("the role to count", || async {
        (alice.kubectl("get pods").await.code == Some(0)).then_some(())
    })
    .await;
    alice.kubectl("get secrets").await.failed_with("Forbidden");
    let event = audited(hosted, "alice", "secrets").await;
    assert_eq!(
        event["user"]["groups"],
        serde_json::json!(["team-a", "viewers", "system:authenticated"])
    );
    assert_eq!(
        (&event["level"], &event["responseStatus"]["code"]),
        (&"Metadata".into(), &403.into())
    );

    let masters = hosted
        .hostel("create kubeconfig --user eve --group system:masters")
        .await;
    assert!(
        masters.code == Some(2) && masters.stderr.contains("Kubernetes' own"),
        "{masters:?}"
    );
    is_refused(&hosted.as_user("brief", "--ttl 1s").await).await;

    let began = std::time::Instant::now();
    hosted.hostel("rotate kubeconfigs").await.ok();
    tokio::join!(is_refused(&alice), is_refused(&admin));
    eprintln!("kubeconfigs were revoked after {:.1?}", began.elapsed());
    let admin = hosted.as_user("second-admin", "").await;
    eventually("the new kubeconfig to work", || async {
        (admin.kubectl("get pods").await.code == Some(0)).then_some(())
    })
    .await;
    assert!(
        hosted
            .hostel("logs kube-scheduler")
            .await
            .ok()
            .contains("Starting Kubernetes Scheduler")
    );
}

/// The event of `user`'s last request for `resource`.
pub async fn audited(hosted: &Hosted<'_>, user: &str, resource: &str) -> Value {
    eventually("the request to show in the audit log", || async {
        let log = hosted.hostel("logs audit --tail 2000").await.ok();
        let mut events = log
            .lines()
            .rev()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.find(|it| it["user"]["username"] == user && it["objectRef"]["resource"] == resource)
    })
    .await
}
