//! Stands in for a whole fleet of hosted clusters: an API server that takes every write, and lists nothing.

use std::convert::Infallible;

use futures::stream;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// Returns its kubeconfig. It ends with the runtime.
pub async fn start() -> String {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            let socket = TokioIo::new(listener.accept().await.unwrap().0);
            tokio::spawn(http1::Builder::new().serve_connection(socket, service_fn(answer)));
        }
    });
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
    });
    kubeconfig.to_string()
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let query = request.uri().query().unwrap_or_default();
    let (status, reply) = if query.contains("watch=true") {
        return Ok(Response::new(StreamBody::new(stream::pending()).boxed()));
    } else if query.contains("limit=") {
        let list = json!({"metadata": {"resourceVersion": "1"}, "items": []});
        (StatusCode::OK, list)
    } else if [Method::GET, Method::DELETE].contains(request.method()) {
        let status =
            json!({"kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404});
        (StatusCode::NOT_FOUND, status)
    } else {
        let is_patch = request.method() == Method::PATCH;
        let sent = request.collect().await?.to_bytes();
        let mut stored: Value = serde_json::from_slice(&sent).unwrap();
        stored["metadata"]["resourceVersion"] = "2".into();
        // A server answers a patch with the whole object, and a reply without a spec would be retried for ever.
        if is_patch && stored["spec"].is_null() {
            stored["spec"] = json!({});
        }
        (StatusCode::OK, stored)
    };
    let mut response = Response::new(Full::from(reply.to_string()).boxed());
    *response.status_mut() = status;
    Ok(response)
}
