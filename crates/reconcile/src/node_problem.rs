//! How a node says why it cannot join or get Ready: one Event in its hosted cluster.
//!
//! A node may have no Node object to write to, and it has no management credentials. It can write
//! this Event with its bootstrap token. The Machine controller quotes it while the Node is not Ready.

use hostel_api::keys::SYSTEM_NAMESPACE;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::ObjectMeta;
use serde_json::json;

use crate::{Cache, Connection, Filter, Result, quote};

const REASON: &str = "NodeProblem";
const SUFFIX: &str = ".problem";

/// Replaces what the node has reported. Events expire after an hour, so a lasting problem is sent again.
pub async fn report(cluster: &Connection, node: &str, problem: &str) -> Result<()> {
    let event = Event {
        involved_object: ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Node".to_owned()),
            name: Some(node.to_owned()),
            // The API server wants an Event in the namespace of its object.
            namespace: Some(SYSTEM_NAMESPACE.to_owned()),
            ..ObjectReference::default()
        },
        type_: Some("Warning".to_owned()),
        reason: Some(REASON.to_owned()),
        message: Some(quote(problem)),
        source: Some(EventSource {
            component: Some("hostel-agent".to_owned()),
            host: Some(node.to_owned()),
        }),
        last_timestamp: Some(Time(Timestamp::now())),
        ..named_after(node)
    };
    cluster.apply(&event, None).await.map(drop)
}

/// Empties the report, if there is one. A kubelet may not delete Events.
pub async fn withdraw(cluster: &Connection, node: &str) -> Result<()> {
    let patch = json!({"type": "Normal", "message": null});
    match cluster.patch(&named_after(node), patch).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

fn named_after(node: &str) -> Event {
    Event {
        metadata: ObjectMeta {
            namespace: Some(SYSTEM_NAMESPACE.to_owned()),
            name: Some(format!("{node}{SUFFIX}")),
            ..ObjectMeta::default()
        },
        ..Event::default()
    }
}

/// What the nodes of one cluster report.
pub struct Reports(Cache<Event>);

impl Reports {
    /// Starts the cluster's watch, or shares it.
    pub fn of(cluster: &Connection) -> Self {
        let ours = Filter::fields(format!("reason={REASON}"));
        Self(cluster.cache_where(ours.in_namespace(SYSTEM_NAMESPACE)))
    }

    pub fn get(&self, node: &str) -> Option<String> {
        let event = self.0.get(SYSTEM_NAMESPACE, &format!("{node}{SUFFIX}"))?;
        Some(quote(event.message.as_deref()?)).filter(|problem| !problem.is_empty())
    }

    /// Calls `notify` with the name of each node whose report changes.
    pub fn on_change(&self, notify: impl Fn(&str) + Send + Sync + 'static) {
        self.0.on_touch(move |event| {
            let name = event.metadata.name.as_deref().unwrap_or_default();
            name.strip_suffix(SUFFIX).into_iter().for_each(&notify);
        });
    }
}
