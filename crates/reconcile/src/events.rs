//! Events on objects.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::ObjectMeta;

use crate::{Connection, Object, ObjectKey};

const MAX_MESSAGE: usize = 1024;
/// More are dropped: a slow server must not make them pile up, each with a socket.
pub(crate) const MAX_UNDER_WAY: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

/// What to tell the people who look after an object.
pub struct Event {
    subject: Box<ObjectReference>,
    severity: Severity,
    reason: String,
    message: String,
}

impl Event {
    pub fn new<K: Object>(
        object: &K,
        severity: Severity,
        reason: &str,
        message: impl AsRef<str>,
    ) -> Self {
        let message = message.as_ref();
        Self {
            subject: Box::new(object.object_ref(&())),
            severity,
            reason: reason.to_owned(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE)].to_owned(),
        }
    }

    fn into_object(self) -> core::Event {
        let (subject, now) = (*self.subject, Some(Time(Timestamp::now())));
        let kind = subject.kind.as_deref().unwrap_or_default();
        let namespace = subject.namespace.as_deref().unwrap_or("default");
        core::Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", kind.to_lowercase())),
                namespace: Some(namespace.to_owned()),
                ..ObjectMeta::default()
            },
            involved_object: subject,
            type_: Some(format!("{:?}", self.severity)),
            reason: Some(self.reason),
            message: Some(self.message),
            source: Some(EventSource {
                component: Some("hostel".to_owned()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..core::Event::default()
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ObjectReference {
            kind,
            namespace,
            name,
            ..
        } = &*self.subject;
        let [kind, namespace, name] =
            [kind, namespace, name].map(|it| it.as_deref().unwrap_or_default());
        let key = ObjectKey::new(namespace, name);
        // A message may quote a hosted cluster, which must not forge a line of the log.
        let line = format!("{kind} {key}: {}: {}", self.reason, self.message);
        f.write_str(&line.replace(char::is_control, " "))
    }
}

impl Connection {
    /// Records an event in the background. Call it on a change, not on every reconcile.
    pub fn event<K: Object>(
        &self,
        object: &K,
        severity: Severity,
        reason: &str,
        message: impl AsRef<str>,
    ) {
        self.send_event(Event::new(object, severity, reason, message));
    }

    pub(crate) fn send_event(&self, event: Event) {
        let Ok(permit) = self.events_under_way.clone().try_acquire_owned() else {
            return;
        };
        let connection = self.clone();
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = connection.create(&event.into_object()).await {
                tracing::debug!("{error}");
            }
        });
    }
}
