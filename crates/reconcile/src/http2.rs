//! A client for a server that is watched for long. kube's own speaks only HTTP/1, where each watch
//! takes a socket and some 50 KiB of buffers, and a fleet has a dozen watches for each cluster.

use std::time::Duration;

use http::uri::Scheme;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Builder, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder};

use crate::fence::Fenced;

/// All requests share the connection, so a dead one must be noticed by itself.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIME_LIMIT: Duration = Duration::from_secs(10);
/// How much of one reply the server may send before it is read.
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream that may be open, so that one that is read slowly holds up no other.
const CONNECTION_WINDOW: u32 = 160 * STREAM_WINDOW;

pub(crate) fn client(config: &Config) -> Result<Client, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let tls = config.rustls_client_config()?;
    let mut connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let resolver = FixedServerNameResolver::new(name.try_into()?);
        connector = connector.with_server_name_resolver(resolver);
    }
    let transport = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        // The pool takes a connection that has only old watches for idle, and would open a second.
        .pool_idle_timeout(None)
        // API servers offer HTTP/2 only over TLS.
        .http2_only(config.cluster_url.scheme() == Some(&Scheme::HTTPS))
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIME_LIMIT)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .build::<_, Body>(connector.enable_http2().wrap_connector(tcp));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(transport);
    Ok(Client::new(Fenced(service), &config.default_namespace))
}
