//! Keeps one watch going for ever.

use std::{fmt::Debug, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use crate::{Filter, describe};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);
/// Listing again at once would find as much as before.
const PAUSE_WHEN_FULL: Duration = Duration::from_secs(10);
/// Small pages bound the memory that a list takes.
const PAGE_SIZE: u32 = 100;

/// The watcher has no room for what the server holds.
#[derive(Debug)]
pub(crate) struct Full;

/// Hands each event to `handle`, and `None` when the watch breaks.
pub(crate) async fn keep_watching<K>(
    api: Api<K>,
    filter: Filter,
    mut handle: impl FnMut(Option<Event<K>>) -> Result<(), Full>,
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config {
        label_selector: filter.labels,
        field_selector: filter.fields,
        ..watcher::Config::default().page_size(PAGE_SIZE)
    };
    let mut delay = FIRST_RETRY;
    let mut reported = false;
    loop {
        // A resumed watch gives no sign that it works again, so each failure starts a new list.
        let mut events = watcher::watcher(api.clone(), config.clone()).boxed();
        let began = tokio::time::Instant::now();
        let mut listed = false;
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    listed |= matches!(event, Event::InitDone);
                    if handle(Some(event)).is_err() {
                        if !std::mem::replace(&mut reported, true) {
                            tracing::warn!("{} holds too much to be watched", api.resource_url());
                        }
                        delay = PAUSE_WHEN_FULL;
                        break;
                    }
                }
                Err(error) => {
                    if listed && began.elapsed() > LONGEST_RETRY {
                        (delay, reported) = (FIRST_RETRY, false);
                    } else if delay == LONGEST_RETRY && !reported {
                        tracing::warn!("cannot watch {}: {}", api.resource_url(), describe(&error));
                        reported = true;
                    }
                    break;
                }
            }
        }
        drop(events);
        let _ = handle(None);
        tokio::time::sleep(delay).await;
        delay = (delay * 2).min(LONGEST_RETRY);
    }
}
