//! What keeps Machines from their first certificates, for the Machine controller to show.

use std::collections::HashMap;
use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_reconcile::{ObjectKey, Queue, quote};
use parking_lot::Mutex;

/// Clones share their contents. It has one entry for a Machine, however many requests a cluster makes.
#[derive(Clone)]
pub struct Obstacles {
    by_machine: Arc<Mutex<HashMap<ObjectKey, Obstacle>>>,
    /// Gets each Machine whose obstacle changes.
    changed: Option<Queue>,
}

#[derive(Clone, PartialEq)]
struct Obstacle {
    request: String,
    message: String,
}

impl Obstacles {
    pub fn new(changed: Option<Queue>) -> Self {
        Self {
            by_machine: Arc::default(),
            changed,
        }
    }

    pub fn of(&self, machine: &Machine) -> Option<String> {
        let by_machine = self.by_machine.lock();
        Some(by_machine.get(&ObjectKey::of(machine))?.message.clone())
    }

    /// `state` completes the sentence "The request ...".
    pub(super) fn note(&self, machine: ObjectKey, request: &str, state: &str) {
        let Some(changed) = &self.changed else { return };
        // The name is the kubelet's choice, and a long one must not crowd out the state.
        let obstacle = Obstacle {
            message: quote(&format!(
                "its CertificateSigningRequest {request:.63} {state}"
            )),
            request: request.to_owned(),
        };
        let before = (self.by_machine.lock()).insert(machine.clone(), obstacle.clone());
        if before != Some(obstacle) {
            changed.push(machine, "CertificateSigningRequest");
        }
    }

    /// The request has its certificate, or is gone.
    pub(super) fn clear(&self, namespace: &str, request: &str) {
        let mut by_machine = self.by_machine.lock();
        let cleared = by_machine
            .extract_if(|machine, it| machine.namespace == namespace && it.request == request);
        for (machine, _) in cleared {
            self.changed
                .iter()
                .for_each(|it| it.push(machine.clone(), "CertificateSigningRequest"));
        }
    }

    pub fn forget(&self, machine: &ObjectKey) {
        self.by_machine.lock().remove(machine);
    }
}
