//! Keeps one watch going for ever. kube's own watcher has no time limit on lists, and does not
//! tell their revision, which a cache needs to order them with its own writes.

use std::{convert::Infallible, pin::pin, time::Duration};

use futures::StreamExt;
use hostel_api::backoff::Backoff;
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
const WATCH_SECONDS: u32 = 290;
/// A server sends a bookmark two seconds before it ends a watch, after all the events that it has.
/// So a short watch tells when a resumed one has caught up.
const CATCH_UP_SECONDS: u32 = 4;
/// After a longer break, the server's etcd may have been restored and have other events under the same revisions.
const RESUME_WITHIN: Duration = Duration::from_secs(10);

pub(crate) enum Event {
    /// A list is about to be asked for.
    Init,
    InitApply(Raw),
    /// The list is complete, and was as of this revision.
    InitDone(u64),
    /// The watch has caught up after a break, without a list.
    Resumed,
    Apply(Raw),
    Delete(Raw),
}

/// The watcher has no room for what the server holds.
#[derive(Debug, thiserror::Error)]
#[error(
    "its watched objects pass their memory limit; raise the annotation hostel.dev/watch-limit-mib of the HostedCluster"
)]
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
    #[error("the resumed watch did not catch up")]
    Behind,
}

impl Break {
    /// Whether only the connection or the server failed, so that the events are still to be had.
    fn is_transient(&self) -> bool {
        match self {
            Self::Server(kube::Error::Api(status)) => status.code == 429 || status.code >= 500,
            Self::Server(kube::Error::SerdeError(_)) => false,
            Self::Server(_) => true,
            Self::Full(_) | Self::Request(_) | Self::Silence(_) | Self::Behind => false,
        }
    }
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
        let (mut backoff, mut reported) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), false);
        // The revision up to which the handler has every event. Without one, a list is needed.
        let (mut position, mut broke) = (None, Instant::now());
        loop {
            let began = Instant::now();
            position = position.filter(|_| broke.elapsed() < RESUME_WITHIN);
            let why = match self.start(&mut position).await {
                Ok((revision, behind)) => {
                    let Err(why) = self.follow(revision, behind, &mut position).await;
                    broke = Instant::now();
                    backoff.reset_if_steady(began.elapsed());
                    reported &= backoff.is_at_limit();
                    why
                }
                Err(why) => why,
            };
            let _ = (self.handle)(None);
            position = position.filter(|_| why.is_transient());
            let is_full = matches!(why, Break::Full(_));
            if (is_full || backoff.is_at_limit()) && !std::mem::replace(&mut reported, true) {
                let url = self.request().url_path;
                tracing::warn!("cannot watch {url}: {:.1000}", describe(&why));
            }
            sleep(if is_full {
                PAUSE_WHEN_FULL
            } else {
                backoff.next_delay()
            })
            .await;
        }
    }

    /// Returns the revision to watch from, and the server's own if the watch has yet to catch up.
    async fn start(&self, position: &mut Option<u64>) -> Result<(u64, Option<u64>), Break> {
        if let Some(revision) = *position {
            let current = self.current_revision().await?;
            // Should this attempt break before it has caught up, the next would meet the same event.
            *position = None;
            // A server that was restored to an earlier revision would accept the watch and send nothing.
            if current >= revision {
                return Ok((revision, Some(current)));
            }
        }
        Ok((self.list().await?, None))
    }

    /// Asks for one object by name, which costs the server no scan.
    async fn current_revision(&self) -> Result<u64, Break> {
        let fields = self
            .filter
            .fields
            .as_deref()
            .unwrap_or("metadata.name=none");
        let params = ListParams::default().fields(fields).limit(1);
        Ok(revision_of(&self.page(&params).await?))
    }

    async fn page(&self, params: &ListParams) -> Result<ObjectList<Raw>, Break> {
        let request = match self.metadata_only {
            true => self.request().list_metadata(params)?,
            false => self.request().list(params)?,
        };
        let text = timeout(ANSWER_LIMIT, self.client.request_text(request)).await??;
        // Not `Client::request`, which logs a text that it cannot read, Secrets and all.
        Ok(serde_json::from_str(&text).map_err(kube::Error::SerdeError)?)
    }

    fn request(&self) -> Request {
        let namespace = self.filter.namespace.as_deref();
        Request::new(Raw::url_path(&self.resource, namespace))
    }

    /// Returns the revision to watch from.
    async fn list(&self) -> Result<u64, Break> {
        let mut params = ListParams {
            label_selector: self.filter.labels.clone(),
            field_selector: self.filter.fields.clone(),
            ..ListParams::default().limit(PAGE_SIZE)
        };
        (self.handle)(Some(Event::Init))?;
        loop {
            let page = self.page(&params).await?;
            let revision = revision_of(&page);
            for raw in page.items {
                (self.handle)(Some(Event::InitApply(raw)))?;
            }
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                (self.handle)(Some(Event::InitDone(revision)))?;
                return Ok(revision);
            }
        }
    }

    /// Keeps `position` up to date from when the watch has reached the revision that it is `behind`.
    async fn follow(
        &self,
        mut revision: u64,
        mut behind: Option<u64>,
        position: &mut Option<u64>,
    ) -> Result<Infallible, Break> {
        loop {
            let seconds = behind.map_or(WATCH_SECONDS, |_| CATCH_UP_SECONDS);
            let params = WatchParams {
                label_selector: self.filter.labels.clone(),
                field_selector: self.filter.fields.clone(),
                ..WatchParams::default().timeout(seconds)
            };
            // The server is asked to end the watch, so a longer silence is a dead connection.
            let silence = Duration::from_secs(u64::from(seconds) + 10);
            let (earliest_again, version) = (Instant::now() + FIRST_RETRY, revision.to_string());
            let request = match self.metadata_only {
                true => self.request().watch_metadata(&params, &version)?,
                false => self.request().watch(&params, &version)?,
            };
            let events =
                timeout(ANSWER_LIMIT, self.client.request_events::<Raw>(request)).await??;
            let mut events = pin!(events);
            loop {
                if behind.take_if(|current| *current <= revision).is_some() {
                    (self.handle)(Some(Event::Resumed))?;
                }
                *position = behind.is_none().then_some(revision);
                let event = match timeout(silence, events.next()).await? {
                    Some(event) => event?,
                    None if behind.is_some() => return Err(Break::Behind),
                    None => break,
                };
                let (raw, event): (_, fn(Raw) -> Event) = match event {
                    WatchEvent::Added(raw) | WatchEvent::Modified(raw) => (raw, Event::Apply),
                    WatchEvent::Deleted(raw) => (raw, Event::Delete),
                    WatchEvent::Bookmark(mark) => {
                        revision = mark.metadata.resource_version.parse().unwrap_or(revision);
                        behind = behind.map(|_| revision);
                        continue;
                    }
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
                };
                revision = raw.revision();
                (self.handle)(Some(event(raw)))?;
            }
            sleep_until(earliest_again).await;
        }
    }
}

fn revision_of(page: &ObjectList<Raw>) -> u64 {
    let version = page.metadata.resource_version.as_deref();
    version.and_then(|it| it.parse().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, sync::Arc};

    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::{ResourceExt, client::Body};
    use parking_lot::Mutex;
    use serde_json::{Value, json};

    use super::*;
    use crate::Connection;

    fn object(name: &str, revision: u64) -> Value {
        json!({"metadata": {"name": name, "resourceVersion": revision.to_string()}})
    }

    fn list(revision: u64, items: &[Value]) -> Option<String> {
        Some(
            json!({"metadata": {"resourceVersion": revision.to_string()}, "items": items})
                .to_string(),
        )
    }

    fn added(name: &str, revision: u64) -> Option<String> {
        Some(format!(
            r#"{{"type": "ADDED", "object": {}}}"#,
            object(name, revision)
        ))
    }

    /// Lists `a`, delivers `b`, loses the connection, and then gives `replies`. Returns the kinds
    /// of the requests since the loss, and the names that the cache ends with.
    async fn after_a_break(replies: Vec<Option<String>>) -> (Vec<String>, Vec<String>) {
        let before = [list(5, &[object("a", 1)]), added("b", 6), None];
        let replies = Mutex::new(VecDeque::from_iter(before.into_iter().chain(replies)));
        let (replies, requests) = (Arc::new(replies), Arc::new(Mutex::new(Vec::new())));
        let log = Arc::clone(&requests);
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let (query, reply) = (request.uri().query().unwrap(), replies.lock().pop_front());
            let from = query
                .split('&')
                .find_map(|it| it.strip_prefix("resourceVersion="));
            log.lock().push(match from {
                Some(revision) => format!("watch {revision}"),
                None if query.contains("fieldSelector") => "revision".to_owned(),
                None => "list".to_owned(),
            });
            async move {
                match reply {
                    Some(Some(body)) => Ok(http::Response::new(Body::from(
                        format!("{body}\n").into_bytes(),
                    ))),
                    Some(None) => Err(std::io::Error::other("reset")),
                    None => std::future::pending().await,
                }
            }
        });
        let connection = Connection::new(Client::new(server, "default"));
        let cache = connection.cache::<ConfigMap>();
        sleep(Duration::from_secs(30)).await;
        assert!(cache.is_live());
        let names = Vec::from_iter(cache.all().iter().map(|it| it.name_any()));
        (requests.lock().split_off(3), names)
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_watch_resumes_where_it_was() {
        let (requests, names) = after_a_break(vec![None, list(9, &[]), added("c", 9)]).await;
        assert_eq!(requests, ["revision", "revision", "watch 6", "watch 9"]);
        assert_eq!(names, ["a", "b", "c"]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_bookmark_shows_that_a_quiet_kind_has_caught_up() {
        let bookmark = r#"{"type": "BOOKMARK", "object": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"resourceVersion": "7"}}}"#;
        let (requests, _) = after_a_break(vec![list(9, &[]), Some(bookmark.to_owned())]).await;
        assert_eq!(requests, ["revision", "watch 6", "watch 7"]);
        let (requests, names) =
            after_a_break(vec![list(9, &[]), added("c", 7), list(9, &[])]).await;
        assert_eq!(requests, ["revision", "watch 6", "list", "watch 9"]);
        assert!(names.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn expired_events_bring_a_list() {
        let gone = r#"{"type": "ERROR", "object": {"status": "Failure", "code": 410}}"#.to_owned();
        let replies = vec![list(9, &[]), Some(gone), list(9, &[object("c", 9)])];
        let (requests, names) = after_a_break(replies).await;
        assert_eq!(requests, ["revision", "watch 6", "list", "watch 9"]);
        assert_eq!(names, ["c"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_went_back_brings_a_list() {
        let (requests, names) = after_a_break(vec![list(2, &[]), list(2, &[object("a", 1)])]).await;
        assert_eq!(requests, ["revision", "list", "watch 2"]);
        assert_eq!(names, ["a"]);
    }
}
