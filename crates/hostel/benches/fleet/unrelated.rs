//! What objects that are none of hostel's business cost an operator with all its controllers.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{harness::Host, load::object, process::usage, server::Bare};

const EACH: usize = 2000;
const BYTES: usize = 10_000;
const SETTLE: Duration = Duration::from_secs(10);

fn objects(kind: &'static str, namespace: &'static str) -> impl Iterator<Item = Value> {
    let text = "x".repeat(BYTES);
    let rest = match kind {
        "Secret" => json!({"stringData": {"text": text}}),
        "ConfigMap" => json!({"data": {"text": text}}),
        _ => json!({"spec": {"containers": [{"name": "c", "image": "none", "args": [text]}]}}),
    };
    (0..EACH).map(move |index| {
        object(
            "v1",
            kind,
            namespace,
            &format!("other-{index}"),
            rest.clone(),
        )
    })
}

pub fn run() {
    Host::with(async |host| {
        host.up("--simulated").await;
        let show = async |when: &str| {
            sleep(SETTLE).await;
            let used = usage(host.pid("operator").await.unwrap());
            let (anonymous, peak) = (used.anonymous_mib, used.peak_mib);
            println!("{when}: {anonymous:.1} MiB anonymous, peak of all {peak:.1} MiB");
        };
        host.kill("operator").await;
        show("restarted with one cluster and nothing unrelated").await;

        let (management, guest) = (host.management().await, host.guest("demo").await);
        let [management, guest] = [management, guest].map(|it| Bare(it.api.client().clone()));
        let account = object("v1", "ServiceAccount", "clusters", "default", json!({}));
        management.create(&account).await;
        for kind in ["Secret", "ConfigMap", "Pod"] {
            management.create_all(objects(kind, "clusters")).await;
        }
        // A hosted cluster's pods are the scaler's business.
        for kind in ["Secret", "ConfigMap"] {
            guest.create_all(objects(kind, "default")).await;
        }
        let mib = 5 * EACH * BYTES / (1 << 20);
        show(&format!("after {} objects of {mib} MiB in all", 5 * EACH)).await;
        host.kill("operator").await;
        show("restarted among them").await;
    });
}
