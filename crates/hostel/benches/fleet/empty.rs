//! Stands in for a whole fleet of hosted clusters: an API server that takes every write, and lists nothing.

use std::{convert::Infallible, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::stream;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{Accept, TlsAcceptor, rustls};

/// Returns its kubeconfig. It ends with the runtime.
pub async fn start() -> String {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("https://{}", listener.local_addr().unwrap());
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], own.signing_key.into())
        .unwrap();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    tokio::spawn(async move {
        loop {
            let socket = listener.accept().await.unwrap().0;
            socket.set_nodelay(true).unwrap();
            tokio::spawn(serve(acceptor.accept(socket)));
        }
    });
    let authority = BASE64_STANDARD.encode(own.cert.pem());
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, "certificate-authority-data": authority}}],
    });
    kubeconfig.to_string()
}

async fn serve(handshake: Accept<TcpStream>) -> Option<()> {
    let stream = handshake.await.ok()?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let (stream, service) = (TokioIo::new(stream), service_fn(answer));
    let served = if is_http2 {
        let builder = http2::Builder::new(TokioExecutor::new());
        builder.serve_connection(stream, service).await
    } else {
        http1::Builder::new()
            .serve_connection(stream, service)
            .await
    };
    served.ok()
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
