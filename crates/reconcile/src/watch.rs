//! Keeps one watch going for ever. kube's own watcher has no time limit on lists, and does not
//! tell their revision, which a cache needs to order them with its own writes.

use std::{convert::Infallible, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Client, Resource,
    api::{ApiResource, ListParams, ObjectList, WatchEvent, WatchParams},
    core::Request,
};
use tokio::time::{Instant, error::Elapsed, sleep, sleep_until, timeout};

use crate::{Filter, describe, object::Raw};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);
/// Listing again at once would find as much as before.
const PAUSE_WHEN_FULL: Duration = Duration::from_secs(10);
/// Small pages bound the memory that a list takes.
const PAGE_SIZE: u32 = 100;
/// The API server's own limit for a request.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// The server is asked to end a watch after this long, so a longer silence is a dead connection.
const WATCH_SECONDS: u32 = 290;
const SILENCE_LIMIT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);

pub(crate) enum Event {
    /// A list is about to be asked for.
    Init,
    InitApply(Raw),
    /// The list is complete, and was as of this revision.
    InitDone(u64),
    Apply(Raw),
    Delete(Raw),
}

/// The watcher has no room for what the server holds.
#[derive(Debug, thiserror::Error)]
#[error("there is too much of it to hold")]
pub(crate) struct Full;

#[derive(Debug, thiserror::Error)]
enum Break {
    #[error(transparent)]
    Full(#[from] Full),
    #[error(transparent)]
    Server(#[from] kube::Error),
    #[error(transparent)]
    Request(#[from] kube::core::request::Error),
    #[error("no answer")]
    Silence(#[from] Elapsed),
}

/// Gets each event, and `None` when the watch breaks.
type Handler = Box<dyn Fn(Option<Event>) -> Result<(), Full> + Send + Sync>;

pub(crate) struct Watch {
    pub client: Client,
    pub resource: ApiResource,
    pub filter: Filter,
    pub metadata_only: bool,
    pub handle: Handler,
}

impl Watch {
    pub async fn keep_going(self) {
        let (mut delay, mut reported) = (FIRST_RETRY, false);
        loop {
            // The server may have been restored to an earlier revision, so each failure starts a new list.
            let began = Instant::now();
            let (listed, why) = match self.list().await {
                Ok(version) => {
                    let Err(why) = self.follow(version).await;
                    (true, why)
                }
                Err(why) => (false, why),
            };
            let _ = (self.handle)(None);
            if matches!(why, Break::Full(_)) {
                delay = PAUSE_WHEN_FULL;
            } else if listed && began.elapsed() > LONGEST_RETRY {
                (delay, reported) = (FIRST_RETRY, false);
            }
            if delay >= LONGEST_RETRY && !std::mem::replace(&mut reported, true) {
                let url = self.request().url_path;
                tracing::warn!("cannot watch {url}: {:.1000}", describe(&why));
            }
            sleep(delay).await;
            delay = (delay * 2).min(LONGEST_RETRY);
        }
    }

    fn request(&self) -> Request {
        let namespace = self.filter.namespace.as_deref();
        Request::new(Raw::url_path(&self.resource, namespace))
    }

    /// Returns the version to watch from.
    async fn list(&self) -> Result<String, Break> {
        let mut params = ListParams {
            label_selector: self.filter.labels.clone(),
            field_selector: self.filter.fields.clone(),
            ..ListParams::default().limit(PAGE_SIZE)
        };
        (self.handle)(Some(Event::Init))?;
        loop {
            let request = match self.metadata_only {
                true => self.request().list_metadata(&params)?,
                false => self.request().list(&params)?,
            };
            let text = timeout(ANSWER_LIMIT, self.client.request_text(request)).await??;
            // Not `Client::request`, which logs a text that it cannot read, Secrets and all.
            let page: ObjectList<Raw> =
                serde_json::from_str(&text).map_err(kube::Error::SerdeError)?;
            drop(text);
            for raw in page.items {
                (self.handle)(Some(Event::InitApply(raw)))?;
            }
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                let version = page.metadata.resource_version.unwrap_or_default();
                (self.handle)(Some(Event::InitDone(version.parse().unwrap_or_default())))?;
                return Ok(version);
            }
        }
    }

    async fn follow(&self, mut version: String) -> Result<Infallible, Break> {
        let params = WatchParams {
            label_selector: self.filter.labels.clone(),
            field_selector: self.filter.fields.clone(),
            ..WatchParams::default().timeout(WATCH_SECONDS)
        };
        loop {
            let earliest_again = Instant::now() + FIRST_RETRY;
            let request = match self.metadata_only {
                true => self.request().watch_metadata(&params, &version)?,
                false => self.request().watch(&params, &version)?,
            };
            let events =
                timeout(ANSWER_LIMIT, self.client.request_events::<Raw>(request)).await??;
            let mut events = pin!(events);
            while let Some(event) = timeout(SILENCE_LIMIT, events.next()).await? {
                let (raw, event): (_, fn(Raw) -> Event) = match event? {
                    WatchEvent::Added(raw) | WatchEvent::Modified(raw) => (raw, Event::Apply),
                    WatchEvent::Deleted(raw) => (raw, Event::Delete),
                    WatchEvent::Bookmark(mark) => {
                        version = mark.metadata.resource_version;
                        continue;
                    }
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
                };
                version = raw.revision().to_string();
                (self.handle)(Some(event(raw)))?;
            }
            sleep_until(earliest_again).await;
        }
    }
}
