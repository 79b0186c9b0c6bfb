//! One request's way through the proxy.

use std::io;
use std::sync::Arc;

use futures::{AsyncBufReadExt, Stream, StreamExt, TryStreamExt, stream};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use kube::client::Body;
use serde_json::{Value, json};

use super::faults::Occasion;
use super::{Call, Fault, Shared, Write};

type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// An error closes the connection.
pub(super) async fn answer(shared: Arc<Shared>, request: Request<Incoming>) -> io::Result<Reply> {
    let (head, body) = request.into_parts();
    let Some(client) = shared.client_of(&head) else {
        return Ok(refusal(401, "Unauthorized"));
    };
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let call = Call {
        client,
        method: head.method.clone(),
        path: head.uri.path().to_owned(),
    };
    let fault = shared.dealer.lock().deal_request(&call.method, &call.path);
    let entry = Entry::open(&shared, &call, fault);
    match fault {
        Some(Fault::Throttled) => return Ok(refusal(429, "TooManyRequests")),
        Some(Fault::ServerError) if shared.dealer.lock().dice.roll(2) == 1 => {
            return Ok(refusal(503, "ServiceUnavailable"));
        }
        Some(Fault::ServerError) => return Ok(refusal(500, "InternalError")),
        Some(Fault::Conflict) => return Ok(refusal(409, "Conflict")),
        Some(Fault::Reset) => return Err(cut()),
        Some(Fault::Silence) => {
            drop(entry);
            return std::future::pending().await;
        }
        _ => {}
    }

    // In a task of its own, since a request that has left does not die with its sender.
    let passing = tokio::spawn({
        let (shared, request) = (shared.clone(), onward(&head, body));
        async move {
            if matches!(fault, Some(Fault::SlowRequest | Fault::LateWrite)) {
                shared.dawdle().await;
            }
            shared.pass_gates(&call).await;
            let response = shared.upstream.send(request).await;
            if let (Some(entry), Ok(response)) = (entry, &response) {
                entry.answered(response.status());
            }
            response.map_err(io::Error::other)
        }
    });
    if fault == Some(Fault::LateWrite) {
        return Ok(refusal(504, "Timeout"));
    }
    let response = passing.await??;
    match fault {
        Some(Fault::LostReply) => return Ok(refusal(500, "InternalError")),
        Some(Fault::CutReply) => return Err(cut()),
        Some(Fault::SlowReply) => shared.dawdle().await,
        _ => {}
    }
    let overlay = shared.overlays.lock().get(head.uri.path()).cloned();
    if let Some(data) = overlay.filter(|_| head.method.is_safe() && response.status() == 200) {
        let body = response.into_body().collect().await;
        let mut secret: Value =
            serde_json::from_slice(&body.map_err(io::Error::other)?.to_bytes())?;
        secret["data"] = data;
        return Ok(whole(200, &secret));
    }
    let mut query = head.uri.query().unwrap_or_default().split('&');
    let is_watch = response.status().is_success() && query.any(|part| part == "watch=true");
    Ok(response.map(|body| {
        let body = body.map_err(io::Error::other);
        if !is_watch {
            return body.boxed_unsync();
        }
        let lines = body.into_data_stream().into_async_read().lines();
        let pieces = lines.and_then(move |line| event(shared.clone(), line));
        StreamBody::new(until_broken(pieces).map_ok(Frame::data)).boxed_unsync()
    }))
}

fn onward(head: &Parts, body: Bytes) -> Request<Body> {
    let mut request = Request::builder().method(&head.method).uri(&head.uri);
    for name in [ACCEPT, CONTENT_TYPE] {
        if let Some(value) = head.headers.get(&name) {
            request = request.header(name, value);
        }
    }
    request.body(Body::from(body)).unwrap()
}

/// What is sent in place of one event of a watch, and the fault that then ends the watch.
async fn event(shared: Arc<Shared>, mut line: String) -> io::Result<(String, Option<Fault>)> {
    // A system that is stuck still gets bookmarks, and a fault at one of them would shake it loose.
    let fault = if line.starts_with(r#"{"type":"BOOKMARK""#) {
        None
    } else {
        shared.dealer.lock().deal(Occasion::WatchEvent)
    };
    line.push('\n');
    match fault {
        Some(Fault::LaggingWatch) => shared.dawdle().await,
        Some(Fault::CutWatch) => line.truncate(line.floor_char_boundary(line.len() / 2)),
        Some(Fault::EndedWatch) => line.clear(),
        Some(Fault::ExpiredWatch) => {
            line = format!(
                "{}\n",
                json!({"type": "ERROR", "object": status(410, "Expired")})
            );
        }
        _ => {}
    }
    Ok((line, fault.filter(|fault| *fault != Fault::LaggingWatch)))
}

fn until_broken(
    pieces: impl Stream<Item = io::Result<(String, Option<Fault>)>> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> {
    let start = (pieces.boxed(), None);
    stream::try_unfold(start, |(mut pieces, ended)| async move {
        match ended {
            Some(Fault::CutWatch) => {
                // Lets the half event go out first.
                tokio::task::yield_now().await;
                Err(cut())
            }
            Some(_) => Ok(None),
            None => {
                let piece = pieces.try_next().await?;
                Ok(piece.map(|(text, ended)| (Bytes::from(text), (pieces, ended))))
            }
        }
    })
}

fn cut() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

fn status(code: u16, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": format!("the fault proxy says {reason}"),
    })
}

fn refusal(code: u16, reason: &str) -> Reply {
    whole(code, &status(code, reason))
}

fn whole(code: u16, body: &Value) -> Reply {
    let mut reply = Response::builder()
        .status(code)
        .header(CONTENT_TYPE, "application/json");
    if code == 429 {
        reply = reply.header(RETRY_AFTER, "1");
    }
    let body = Full::new(Bytes::from(body.to_string()));
    let body = body.map_err(|never| match never {});
    reply.body(body.boxed_unsync()).unwrap()
}

impl Shared {
    fn client_of(&self, head: &Parts) -> Option<String> {
        let header = head.headers.get(AUTHORIZATION)?.to_str().ok()?;
        let token = header.strip_prefix("Bearer ")?;
        self.clients.lock().get(token).cloned()
    }

    /// Long enough for a client to retry several times meanwhile.
    async fn dawdle(&self) {
        let delay = self.dealer.lock().dice.millis(400);
        tokio::time::sleep(delay).await;
    }

    async fn pass_gates(&self, call: &Call) {
        let mut closed = Vec::new();
        for gate in self.gates.lock().iter().filter(|gate| (gate.stops)(call)) {
            gate.caught.lock().push(call.clone());
            closed.push(gate.held.clone());
        }
        for mut held in closed {
            // Nothing is ever sent, so this returns once the hold has been dropped.
            let _ = held.changed().await;
        }
    }
}

/// A write's place in the journal. The write is under way until this is dropped.
struct Entry {
    shared: Arc<Shared>,
    index: usize,
}

impl Entry {
    fn open(shared: &Arc<Shared>, call: &Call, fault: Option<Fault>) -> Option<Self> {
        if call.method.is_safe() {
            return None;
        }
        let mut index = 0;
        shared.journal.send_modify(|journal| {
            index = journal.writes.len();
            journal.under_way += 1;
            journal.writes.push(Write {
                call: call.clone(),
                fault,
                status: None,
            });
        });
        let shared = shared.clone();
        Some(Self { shared, index })
    }

    fn answered(self, status: StatusCode) {
        let journal = &self.shared.journal;
        journal.send_modify(|journal| journal.writes[self.index].status = Some(status));
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let journal = &self.shared.journal;
        journal.send_modify(|journal| journal.under_way -= 1);
    }
}
