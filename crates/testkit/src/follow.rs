//! Every state that objects pass through, seen without the caches that are under test.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::serde::de::DeserializeOwned;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource};

/// Calls `seen(object, exists)` for what is there and for each change, in the server's order.
/// Returns only if changes may have been missed.
pub async fn follow<K>(api: Api<K>, mut seen: impl FnMut(&K, bool))
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher(api, Config::default()).boxed();
    let mut listed = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) if listed => return,
            Ok(Event::Init) => {}
            Ok(Event::InitDone) => listed = true,
            Ok(Event::InitApply(object) | Event::Apply(object)) => seen(&object, true),
            Ok(Event::Delete(object)) => seen(&object, false),
            // The watch resumes where it broke.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
