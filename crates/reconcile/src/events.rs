//! Events on objects.

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::ObjectMeta;

use crate::{Connection, Object};

const MAX_MESSAGE: usize = 1024;
/// More are dropped: a slow server must not make them pile up, each with a socket.
pub(crate) const MAX_UNDER_WAY: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

impl Connection {
    /// Records an event in the background. Call it on a change, not on every pass.
    pub fn event<K: Object>(
        &self,
        object: &K,
        severity: Severity,
        reason: &str,
        message: impl AsRef<str>,
    ) {
        let subject = object.object_ref(&());
        let message = message.as_ref();
        let now = Some(Time(Timestamp::now()));
        self.record(Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", K::kind(&()).to_lowercase())),
                namespace: Some(
                    subject
                        .namespace
                        .clone()
                        .unwrap_or_else(|| "default".to_owned()),
                ),
                ..ObjectMeta::default()
            },
            involved_object: subject,
            type_: Some(format!("{severity:?}")),
            reason: Some(reason.to_owned()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE)].to_owned()),
            source: Some(EventSource {
                component: Some("hostel".to_owned()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        });
    }

    fn record(&self, event: Event) {
        let Ok(permit) = self.events_under_way.clone().try_acquire_owned() else {
            return;
        };
        let connection = self.clone();
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = connection.create(&event).await {
                tracing::debug!("{error}");
            }
        });
    }
}
