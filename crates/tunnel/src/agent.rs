//! The node's end: it dials the tunnel, and makes the connections that the API server asks for.

use std::{
    convert::Infallible,
    future::pending,
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hostel_api::backoff::Backoff;
use hostel_reconcile::{Connection, Filter, describe};
use http::{Request, Response, StatusCode, header, uri::Authority};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::{
    net::{TcpStream, lookup_host},
    time::{Instant, sleep, timeout},
};

use super::{
    SERVER_NAME, Tls,
    setup::{ADDRESS, CONFIG_MAP, NAMESPACE},
    tls::tuned,
    wire::{self, NoBody, Refusal, Stream},
};

const DIAL_TIME: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// Shorter than the time for which the tunnel holds a request while it waits for a node.
const LONGEST_RETRY: Duration = Duration::from_secs(4);

/// Keeps the node whose address is `own` connected to the tunnel that its cluster announces.
pub async fn run_agent(cluster: &Connection, tls: &Tls, own: IpAddr) -> Infallible {
    let announcement =
        cluster.cache_where::<ConfigMap>(Filter::name(CONFIG_MAP).in_namespace(NAMESPACE));
    let mut changes = announcement.changes();
    let announced = || {
        let config_map = announcement.get(NAMESPACE, CONFIG_MAP)?;
        config_map.data.as_ref()?.get(ADDRESS).cloned()
    };
    loop {
        let address = announced();
        let connected = async {
            match &address {
                Some(address) => stay_connected(address, tls, own).await,
                None => pending().await,
            }
        };
        // Deleting the announcement disconnects nobody.
        let moved = async {
            while announced().is_none_or(|new| Some(new) == address) {
                changes.next().await;
            }
        };
        tokio::select! {
            never = connected => return never,
            () = moved => {}
        }
    }
}

pub(super) async fn stay_connected(tunnel: &str, tls: &Tls, own: IpAddr) -> Infallible {
    let (mut backoff, mut reported) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), None);
    loop {
        match join(tunnel, tls, own).await {
            Ok(stream) => {
                tracing::info!("connected to the tunnel at {tunnel}");
                let since = Instant::now();
                if let Err(error) = answer_all(stream, own).await {
                    tracing::info!("lost the tunnel: {}", describe(&error));
                }
                backoff.reset_if_steady(since.elapsed());
                reported = None;
            }
            Err(refusal) if reported.as_ref() == Some(&refusal) => {}
            Err(refusal) => {
                tracing::warn!("cannot connect to the tunnel at {tunnel}: {refusal}");
                reported = Some(refusal);
            }
        }
        sleep(backoff.next_delay()).await;
    }
}

pub(super) async fn join(tunnel: &str, tls: &Tls, own: IpAddr) -> Result<Stream, Refusal> {
    let request = Request::get("/")
        .header(header::HOST, SERVER_NAME)
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, wire::PROTOCOL)
        .header(wire::NODE_ADDRESS, own.to_string())
        .body(NoBody::new())
        .map_err(Refusal::unavailable)?;
    let joined = async {
        let connection = tls.dial(tunnel).await.map_err(Refusal::unavailable)?;
        wire::ask(connection, request).await
    };
    timeout(DIAL_TIME * 2, joined)
        .await
        .map_err(|_| Refusal::unavailable("it does not answer"))?
}

async fn answer_all(tunnel: Stream, own: IpAddr) -> hyper::Result<()> {
    let service = service_fn(move |request| async move {
        let answer = answer(request, own).await;
        Ok::<_, Infallible>(answer.unwrap_or_else(Refusal::into_response))
    });
    http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(wire::PING_INTERVAL)
        .keep_alive_timeout(wire::PING_TIMEOUT)
        .max_concurrent_streams(wire::STREAMS_PER_NODE)
        .max_header_list_size(wire::MAX_HEAD_BYTES)
        .initial_stream_window_size(wire::STREAM_WINDOW)
        .initial_connection_window_size(wire::CONNECTION_WINDOW)
        .serve_connection(tunnel.into_inner(), service)
        .await
}

async fn answer(request: Request<Incoming>, own: IpAddr) -> Result<Response<NoBody>, Refusal> {
    let target = wire::target_of(&request)?;
    let dialled = timeout(DIAL_TIME, dial(&target, own)).await;
    let connection = dialled
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| {
            let reason = format!("the node at {own} cannot reach {target}: {error}");
            Refusal::new(StatusCode::BAD_GATEWAY, reason)
        })?;
    tokio::spawn(async move {
        if let Ok(stream) = hyper::upgrade::on(request).await {
            wire::splice(TokioIo::new(stream), connection).await;
        }
    });
    Ok(Response::default())
}

async fn dial(target: &Authority, own: IpAddr) -> io::Result<TcpStream> {
    // Filtered after resolving, since an ExternalName Service can name anything.
    let addresses: Vec<SocketAddr> = lookup_host(target.as_str())
        .await?
        .filter(|address| may_dial(address.ip(), own))
        .collect();
    if addresses.is_empty() {
        return Err(io::Error::other(
            "the tunnel does not lead to such addresses",
        ));
    }
    tuned(TcpStream::connect(addresses.as_slice()).await?)
}

/// Keeps the cluster's users from what only the node may reach: its loopback services, and a
/// cloud's link-local ones.
pub(super) fn may_dial(target: IpAddr, own: IpAddr) -> bool {
    match target {
        _ if target == own => true,
        IpAddr::V4(target) => {
            !(target.is_loopback()
                || target.is_link_local()
                || target.is_multicast()
                || target.is_broadcast()
                || target.octets()[0] == 0)
        }
        IpAddr::V6(_) => false,
    }
}
