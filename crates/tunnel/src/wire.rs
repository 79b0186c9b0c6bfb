//! What the parts of the tunnel say to each other.
//!
//! Every connection starts as HTTP/1.1. An API server or a replica sends `CONNECT`. An agent asks
//! for an upgrade, after which the roles turn: the tunnel sends it HTTP/2 `CONNECT` streams.

use std::{io, pin::pin, time::Duration};

use bytes::Bytes;
use futures::future::{Either, select};
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    uri::{Authority, Port},
};
use http_body_util::Empty;
use hyper::{body::Incoming, client::conn::http1, ext::ReasonPhrase, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

/// What an agent upgrades to. A change that older agents cannot follow gets a new number.
pub(super) const PROTOCOL: &str = "hostel-tunnel/1";
/// On the upgrade: the node's own address.
pub(super) const NODE_ADDRESS: &str = "hostel-node-address";
/// On a replica's `CONNECT`: only the node that has the target's address will do.
pub(super) const OWNER_ONLY: &str = "hostel-owner-only";
const REASON: &str = "hostel-reason";
const MAX_REASON_LENGTH: usize = 200;

pub(super) const MAX_HEAD_BYTES: u32 = 8 << 10;
pub(super) const STREAMS_PER_NODE: u32 = 1024;
pub(super) const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that one whose reader is slow stalls no other.
pub(super) const CONNECTION_WINDOW: u32 = STREAMS_PER_NODE * STREAM_WINDOW;
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// How long one direction may go on after the other has ended.
const LINGER: Duration = Duration::from_secs(30);

pub(super) type NoBody = Empty<Bytes>;
pub(super) type Stream = TokioIo<Upgraded>;

/// Why there is no stream. The API server shows the reason to its user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub(super) struct Refusal {
    pub status: StatusCode,
    reason: String,
}

impl Refusal {
    /// The reason may come from a node, and goes into a status line and logs.
    pub fn new(status: StatusCode, reason: impl ToString) -> Self {
        let reason = reason.to_string();
        let printable = reason.chars().filter(|c| matches!(c, ' '..='~'));
        Self {
            status,
            reason: printable.take(MAX_REASON_LENGTH).collect(),
        }
    }

    /// No node was asked, so another way may be tried.
    pub fn unavailable(reason: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub fn no_node() -> Self {
        Self::unavailable("no node is connected to the tunnel")
    }

    pub fn is_unavailable(&self) -> bool {
        self.status == StatusCode::SERVICE_UNAVAILABLE
    }

    pub fn into_response(self) -> Response<NoBody> {
        let mut response = Response::default();
        *response.status_mut() = self.status;
        if let Ok(reason) = HeaderValue::from_str(&self.reason) {
            response.headers_mut().insert(REASON, reason);
        }
        if let Ok(phrase) = ReasonPhrase::try_from(self.reason) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

pub(super) fn connect_request(target: &Authority) -> Request<NoBody> {
    let mut request = Request::default();
    *request.method_mut() = Method::CONNECT;
    *request.uri_mut() = target.clone().into();
    request
}

pub(super) fn target_of(request: &Request<Incoming>) -> Result<Authority, Refusal> {
    let target = request.uri().authority().filter(|target| {
        // Otherwise the host that is routed by might not be the one that is dialled.
        let is_all = |port: Port<&str>| **target == format!("{}:{}", target.host(), port.as_str());
        request.method() == Method::CONNECT && target.port().is_some_and(is_all)
    });
    let refusal = || Refusal::new(StatusCode::BAD_REQUEST, "expected CONNECT host:port");
    target.cloned().ok_or_else(refusal)
}

/// The stream that follows a response which grants one.
pub(super) async fn granted(
    response: hyper::Result<Response<Incoming>>,
) -> Result<Stream, Refusal> {
    let broken = |error: hyper::Error| Refusal::unavailable(hostel_reconcile::describe(&error));
    let response = response.map_err(broken)?;
    let status = response.status();
    if status == StatusCode::OK || status == StatusCode::SWITCHING_PROTOCOLS {
        return hyper::upgrade::on(response)
            .await
            .map(TokioIo::new)
            .map_err(broken);
    }
    let reason = response
        .headers()
        .get(REASON)
        .and_then(|reason| reason.to_str().ok());
    // Passed on, any other status could be taken for success.
    let is_error = status.is_client_error() || status.is_server_error();
    Err(Refusal::new(
        if is_error {
            status
        } else {
            StatusCode::BAD_GATEWAY
        },
        reason.unwrap_or(status.as_str()),
    ))
}

/// Makes the one HTTP/1.1 request of a connection.
pub(super) async fn ask(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<NoBody>,
) -> Result<Stream, Refusal> {
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(MAX_HEAD_BYTES as usize)
        .handshake(TokioIo::new(connection))
        .await
        .map_err(Refusal::unavailable)?;
    let answer = pin!(async { granted(sender.send_request(request).await).await });
    match select(answer, pin!(connection.with_upgrades())).await {
        Either::Left((answer, _)) => answer,
        Either::Right((Ok(()), answer)) => answer.await,
        Either::Right((Err(error), _)) => granted(Err(error)).await,
    }
}

/// Copies both ways until both directions have ended or one fails.
pub(super) async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let (one_in, one_out) = tokio::io::split(one);
    let (other_in, other_out) = tokio::io::split(other);
    let there = pin!(pour(one_in, other_out));
    let back = pin!(pour(other_in, one_out));
    match select(there, back).await {
        Either::Left((Ok(()), rest)) => drop(timeout(LINGER, rest).await),
        Either::Right((Ok(()), rest)) => drop(timeout(LINGER, rest).await),
        _ => {}
    }
}

async fn pour(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}
