//! Bounds on what an API server that is not trusted can make us hold, parse or wait for.
//!
//! They lie under the client, so they hold for watches and [`Connection::client`] too. Nothing is
//! decompressed: a compressed reply is just not JSON.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::{Client, client::Body};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tower::{BoxError, service_fn};

use crate::{Connection, Queue, QueueKey, RateLimiter};

/// Each takes a socket. Open watches are few, and do not count.
const OPEN_REQUESTS: usize = 128;
/// For a whole reply, or the head of a watch.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const REPLY_BYTES: usize = 32 << 20;
/// An API server accepts objects of up to 3 MiB.
const EVENT_BYTES: usize = 4 << 20;
/// An error's text goes into logs.
const ERROR_BYTES: usize = 16 << 10;
/// Objects in lists, at any depth: the three bytes `{},` take hundreds once they are parsed.
const ITEMS: usize = 200_000;

const BYTES_PER_SECOND: u32 = 4 << 20;
const BURST_BYTES: u32 = 32 << 20;
/// These count as so many bytes on top of their own, because small things take time too.
const ITEM_COST: u32 = 64;
const EVENT_COST: u32 = 2 << 10;
const REQUEST_COST: u32 = 4 << 10;
/// A watch that the server ends is opened again at once.
const WATCH_COST: u32 = 256 << 10;
/// The replies of one server are read in turn, this much at a time, so a large one delays no other.
const SLICE_BYTES: usize = 32 << 10;

const WAITING_KEYS: usize = 50_000;
/// Longer than any namespace and name that an API server accepts.
const KEY_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Excess {
    #[error("no whole answer within {} s", TIME_LIMIT.as_secs())]
    Time,
    #[error("it sent more than {} KiB in one piece", .0 >> 10)]
    Bytes(usize),
    #[error("it sent more than {ITEMS} list items in one piece")]
    Items,
}

impl Connection {
    /// A connection to the same server that reads within these bounds. It shares no watches with this one.
    pub fn untrusted(&self) -> Self {
        let gate = Arc::new(Gate {
            server: self.client().clone(),
            places: Arc::new(Semaphore::new(OPEN_REQUESTS)),
            traffic: RateLimiter::new(BYTES_PER_SECOND, BURST_BYTES),
        });
        let service = service_fn(move |request| {
            let reply = Arc::clone(&gate).exchange(request);
            async {
                Ok::<_, BoxError>(
                    reply
                        .await?
                        .map(|it| StreamBody::new(it.map_ok(Frame::data))),
                )
            }
        });
        // The gate has its own concurrency limit, and counts the wait for a permit against the time limit.
        Self::new(Client::new(service, self.client().default_namespace())).without_turns()
    }
}

impl<Key: QueueKey> Queue<Key> {
    /// For a key that such a server has named. The keys of deleted objects wait too, so the bound
    /// on its caches is none on its queues.
    pub(crate) fn has_room_for(&self, key: &Key) -> bool {
        self.waiting() < WAITING_KEYS && key.to_string().len() <= KEY_BYTES
    }
}

type Slices = BoxStream<'static, Result<Bytes, BoxError>>;

struct Gate {
    server: Client,
    places: Arc<Semaphore>,
    traffic: RateLimiter,
}

impl Gate {
    async fn exchange(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Slices>, BoxError> {
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|part| part == "watch=true");
        let deadline = Instant::now() + TIME_LIMIT;
        let asking = async {
            let place = Arc::clone(&self.places).acquire_owned().await?;
            let cost = if is_watch { WATCH_COST } else { REQUEST_COST };
            self.traffic.take(cost).await;
            Ok::<_, BoxError>((place, self.server.send(request).await?))
        };
        let (place, response) =
            (timeout_at(deadline, asking).await).map_err(|_| Excess::Time)??;

        let (head, body) = response.into_parts();
        let is_error = head.status.is_client_error() || head.status.is_server_error();
        let (meter, lease) = match (is_error, is_watch) {
            (true, _) => (Meter::whole(ERROR_BYTES), Some((place, deadline))),
            (false, false) => (Meter::whole(REPLY_BYTES), Some((place, deadline))),
            (false, true) => (Meter::lines(EVENT_BYTES), None),
        };
        let reader = Reader {
            gate: self,
            body,
            unread: Bytes::new(),
            meter,
            lease,
        };
        let mut slices = stream::try_unfold(reader, Reader::next).boxed();
        if is_error {
            // The status code means something even if its text cannot be had.
            let text = match slices.try_collect::<Vec<_>>().await {
                Ok(slices) => slices.concat().into(),
                Err(error) => error.to_string().into(),
            };
            slices = stream::iter([Ok(text)]).boxed();
        }
        Ok(Response::from_parts(head, slices))
    }
}

/// What it has not been asked for stays in the socket, and so holds up the server.
struct Reader {
    gate: Arc<Gate>,
    body: Body,
    unread: Bytes,
    meter: Meter,
    /// A place among the open requests, and until when. A watch has none.
    lease: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Reader {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BoxError> {
        let slice = match self.lease {
            Some((_, deadline)) => {
                (timeout_at(deadline, self.slice()).await).map_err(|_| Excess::Time)??
            }
            None => self.slice().await?,
        };
        Ok(slice.map(|slice| (slice, self)))
    }

    async fn slice(&mut self) -> Result<Option<Bytes>, BoxError> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else {
                return Ok(None);
            };
            self.unread = frame?.into_data().unwrap_or_default();
        }
        let slice = self.unread.split_to(self.unread.len().min(SLICE_BYTES));
        let cost = self.meter.count(&slice)?;
        self.gate.traffic.take(cost).await;
        Ok(Some(slice))
    }
}

/// Measures the pieces that are parsed at once: a reply, or each line of a watch.
#[derive(Default)]
pub(crate) struct Meter {
    most_bytes: usize,
    by_line: bool,
    bytes: usize,
    items: usize,
    previous: u8,
}

impl Meter {
    pub fn whole(most_bytes: usize) -> Self {
        Self {
            most_bytes,
            ..Self::default()
        }
    }

    pub fn lines(most_bytes: usize) -> Self {
        Self {
            by_line: true,
            ..Self::whole(most_bytes)
        }
    }

    /// Returns what the slice costs.
    pub fn count(&mut self, slice: &[u8]) -> Result<u32, Excess> {
        let mut cost = slice.len() as u32;
        for &byte in slice {
            self.bytes += 1;
            match byte {
                // Brackets in strings count too, which errs on the safe side.
                b'{' | b'[' if self.previous != b':' => {
                    self.items += 1;
                    cost += ITEM_COST;
                }
                b'\n' if self.by_line => {
                    self.check()?;
                    (self.bytes, self.items) = (0, 0);
                    cost += EVENT_COST;
                }
                _ => {}
            }
            self.previous = byte;
        }
        self.check().map(|()| cost)
    }

    fn check(&self) -> Result<(), Excess> {
        if self.bytes > self.most_bytes {
            Err(Excess::Bytes(self.most_bytes))
        } else if self.items > ITEMS {
            Err(Excess::Items)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        convert::Infallible,
        future::pending,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use futures::future::join_all;
    use tokio::time::timeout;

    use super::*;
    use crate::describe;

    const WATCH: &str = "/api/v1/nodes?&watch=true";

    /// A server that answers with `piece` so many times, and then falls silent.
    fn repeating(status: u16, piece: &str, times: usize) -> Client {
        let piece = Bytes::from(piece.to_owned());
        let server = service_fn(move |_| {
            let pieces = stream::repeat(piece.clone()).take(times);
            let frames = pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece)));
            let body = StreamBody::new(frames.chain(stream::pending()));
            std::future::ready(Response::builder().status(status).body(body))
        });
        let connection = Connection::new(Client::new(server, "default"));
        connection.untrusted().client().clone()
    }

    async fn failure(client: &Client, path: &str) -> kube::Error {
        let request = Request::get(path).body(Vec::new()).unwrap();
        client.request_text(request).await.unwrap_err()
    }

    #[tokio::test(start_paused = true)]
    async fn replies_and_events_end_at_their_limits() {
        let text = "x".repeat(1 << 20);
        for (piece, times, path, problem) in [
            (&*text, usize::MAX, "/", Excess::Bytes(REPLY_BYTES)),
            (&text, usize::MAX, WATCH, Excess::Bytes(EVENT_BYTES)),
            (&"{},".repeat(1000), usize::MAX, "/", Excess::Items),
            ("{", 1, "/", Excess::Time),
        ] {
            let error = describe(&failure(&repeating(200, piece, times), path).await);
            assert!(error.contains(&problem.to_string()), "{error}");
        }
    }

    #[test]
    fn a_queue_takes_only_so_many_keys_of_a_sane_length() {
        let queue = Queue::new("test");
        assert!(!queue.has_room_for(&"x".repeat(KEY_BYTES + 1)));
        (1..WAITING_KEYS).for_each(|key| queue.push(key.to_string(), "test"));
        assert!(queue.has_room_for(&"x".repeat(KEY_BYTES)));
        queue.push("last".to_owned(), "test");
        assert!(!queue.has_room_for(&"x".to_owned()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_huge_error_keeps_its_code_and_loses_its_text() {
        let error = failure(&repeating(409, "x", usize::MAX), WATCH).await;
        let kube::Error::Api(status) = error else {
            panic!("{error}");
        };
        let message = Excess::Bytes(ERROR_BYTES).to_string();
        assert_eq!((status.code, status.message), (409, message));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_events_is_read_at_the_rate_and_never_cut_off() {
        let event = format!("{:63}\n", "");
        let client = repeating(200, &event.repeat(16), usize::MAX);
        let request = Request::get(WATCH).body(Body::empty()).unwrap();
        let mut body = client.send(request).await.unwrap().into_body();
        let mut events = 0;
        let reading = async {
            while let Some(Ok(_)) = body.frame().await {
                events += 16;
            }
        };
        assert!(timeout(Duration::from_secs(60), reading).await.is_err());
        let allowed = (BURST_BYTES + 60 * BYTES_PER_SECOND) / (64 + EVENT_COST);
        assert!((allowed * 99 / 100..allowed).contains(&events), "{events}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_hangs_gets_few_requests_and_all_of_them_end() {
        static ASKED: AtomicUsize = AtomicUsize::new(0);
        let server = service_fn(|_| {
            ASKED.fetch_add(1, Relaxed);
            pending::<Result<Response<Body>, Infallible>>()
        });
        let connection = Connection::new(Client::new(server, "default")).untrusted();
        let requests = (0..500).map(|_| failure(connection.client(), "/"));
        let mut requests = std::pin::pin!(join_all(requests));
        assert!(timeout(TIME_LIMIT / 2, &mut requests).await.is_err());
        assert_eq!(ASKED.load(Relaxed), OPEN_REQUESTS);
        let late = Excess::Time.to_string();
        assert!(requests.await.iter().all(|it| describe(it).contains(&late)));
    }
}
