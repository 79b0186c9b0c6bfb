//! Writes whose reply was lost. They may have happened, and until the watch says so the caches
//! hide them from the next reconcile.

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
    /// told. A reconcile that counts objects, or acts on their absence, calls it before it reads them.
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// A server that has `map`, answers its creation with `code`, and keeps its watches silent.
    fn server(map: &ConfigMap, code: u16, reads: Arc<AtomicUsize>) -> Connection {
        let map = json!(map);
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let uri = request.uri().to_string();
            let (code, body) = if request.method() == http::Method::POST {
                (code, json!({"status": "Failure", "code": code}))
            } else if uri.contains("/configmaps/") {
                reads.fetch_add(1, Ordering::Relaxed);
                (200, map.clone())
            } else {
                (
                    200,
                    json!({"metadata": {"resourceVersion": "1"}, "items": []}),
                )
            };
            async move {
                if uri.contains("watch=true") {
                    std::future::pending::<()>().await;
                }
                let body = Body::from(body.to_string().into_bytes());
                http::Response::builder().status(code).body(body)
            }
        });
        Connection::new(kube::Client::new(service, "ns"))
    }

    #[tokio::test]
    async fn a_write_that_may_have_happened_is_read_back_once() {
        let map = json!({"metadata": {"namespace": "ns", "name": "a", "resourceVersion": "2"}});
        let map: ConfigMap = serde_json::from_value(map).unwrap();
        for (code, may_have_happened) in [(504, true), (403, false)] {
            let reads = Arc::new(AtomicUsize::new(0));
            let connection = server(&map, code, reads.clone());
            let cache = connection.cache::<ConfigMap>();
            cache.ready().await;
            assert_eq!(connection.create(&map).await.unwrap_err().code, Some(code));
            connection.catch_up("other").await.unwrap();
            assert!(cache.get("ns", "a").is_none());

            for _ in 0..2 {
                connection.catch_up("ns").await.unwrap();
                assert_eq!(cache.get("ns", "a").is_some(), may_have_happened);
                assert_eq!(
                    reads.load(Ordering::Relaxed),
                    usize::from(may_have_happened)
                );
            }
        }
    }
}
