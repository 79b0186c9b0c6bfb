//! What the fuzz targets need of private parsers.

use std::convert::Infallible;

use http::uri::Authority;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::DuplexStream;

use super::wire::{self, Refusal};

/// Asks `peer` for a stream. An error has the status and the reason that would be passed on.
pub async fn ask(peer: DuplexStream) -> Result<(), (u16, String)> {
    let request = wire::connect_request(&Authority::from_static("192.0.2.1:10250"));
    let answer = wire::ask(peer, request).await;
    answer.map(drop).map_err(|refusal| {
        let reason = refusal.to_string();
        (refusal.into_response().status().as_u16(), reason)
    })
}

/// The hosts and ports that `caller` asks for, each of which it is refused.
pub async fn targets(caller: DuplexStream) -> Vec<Authority> {
    let targets = Mutex::new(Vec::new());
    let service = service_fn(|request| {
        targets.lock().extend(wire::target_of(&request).ok());
        async { Ok::<_, Infallible>(Refusal::no_node().into_response()) }
    });
    let mut server = http1::Builder::new();
    server.half_close(true);
    let _ = server.serve_connection(TokioIo::new(caller), service).await;
    targets.into_inner()
}
