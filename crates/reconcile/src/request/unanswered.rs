//! Writes whose reply was lost. They may have happened, and until the watch says so the caches
//! hide them from the next pass.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::GetParams;
use parking_lot::Mutex;

use super::Target;
use crate::{Connection, Error, Result};

/// By namespace, a read of each object that such a write was for.
#[derive(Default)]
pub(crate) struct Unanswered(Mutex<BTreeMap<String, Vec<Arc<Target>>>>);

impl Connection {
    /// Brings into the caches what this process may have written in `namespace` without being
    /// told. A pass that counts objects, or acts on their absence, calls it before it reads them.
    /// It sends no request unless a write has gone unanswered.
    pub async fn catch_up(&self, namespace: &str) -> Result<()> {
        let reads = self.unanswered.0.lock().get(namespace).cloned();
        for read in reads.into_iter().flatten() {
            let request = read.request().get(&read.key.name, &GetParams::default());
            match self.write(&read, request).await {
                Err(error) if !error.is_not_found() => return Err(error),
                _ => {}
            }
            let mut unanswered = self.unanswered.0.lock();
            let reads = unanswered.entry(namespace.to_owned()).or_default();
            // A write that was lost meanwhile has put a read of its own there.
            reads.retain(|other| !Arc::ptr_eq(other, &read));
            if reads.is_empty() {
                unanswered.remove(namespace);
            }
        }
        Ok(())
    }

    pub(super) fn note_failure(&self, target: &Target, error: &Error) {
        // A server's own time-out, or a proxy's, says nothing about what was stored.
        let refused = error.code.is_some_and(|code| code < 500);
        if refused || target.verb == "get" || self.sinks(&target.resource).is_empty() {
            return;
        }
        let mut unanswered = self.unanswered.0.lock();
        let reads = unanswered.entry(target.key.namespace.clone()).or_default();
        reads.retain(|read| (&read.key, &read.resource) != (&target.key, &target.resource));
        reads.push(Arc::new(Target {
            verb: "get",
            resource: target.resource.clone(),
            key: target.key.clone(),
        }));
    }
}
