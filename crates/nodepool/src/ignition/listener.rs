//! HTTPS, with a bound on everything that a client can make us hold or wait for.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{body::Body, connection_limit::ConnectionLimit};

/// With the usual 128, most of a pool that boots at once would wait for TCP to try again.
const BACKLOG: u32 = 4096;
/// Linux doubles it. Left alone, it grows to megabytes for each client that does not read.
const SEND_BUFFER_BYTES: u32 = 128 << 10;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// For the TLS handshake, and again for the request's head.
const GREETING_TIME: Duration = Duration::from_secs(10);
const CONNECTION_TIME: Duration = Duration::from_secs(120);
/// What a connection gets on top once it has been granted a program.
const DOWNLOAD_TIME: Duration = Duration::from_secs(30 * 60);
/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The server's certificate and key, which clones share.
#[derive(Clone)]
pub struct Tls(Arc<Mutex<TlsAcceptor>>);

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("the Ignition server's {0} is not valid PEM")]
    Pem(&'static str),
    #[error("the Ignition server's certificate and key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

impl Tls {
    pub fn from_pem(certificates: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(certificates)
            .map(Result::ok)
            .collect();
        let chain = chain
            .filter(|chain| !chain.is_empty())
            .ok_or(TlsError::Pem("certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::Pem("key"))?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self(Arc::new(Mutex::new(Arc::new(config).into()))))
    }

    /// Later connections get the certificate of `renewed`.
    pub fn renew(&self, renewed: &Self) {
        let acceptor = renewed.0.lock().clone();
        *self.0.lock() = acceptor;
    }
}

/// A listener with room for many machines at once.
pub fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Answers one request on each connection. Dropping the future closes them all.
pub(super) async fn listen<Answer>(
    listener: TcpListener,
    tls: Tls,
    mut slots: ConnectionLimit,
    answer: impl Fn(Request<Incoming>) -> Answer + Clone + Send + 'static,
) where
    Answer: Future<Output = Response<Body>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = connections.join_next_with_id() => {
                slots.leave(ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            accepted = listener.accept(), if slots.may_have_room() => {
                let Ok((stream, peer)) = accepted else {
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                };
                if !slots.make_room(peer.ip()) {
                    continue;
                }
                let conversation = converse(stream, tls.clone(), answer.clone());
                let connection = connections.spawn(async move {
                    if let Err(error) = conversation.await {
                        tracing::debug!("Ignition connection from {peer}: {error}");
                    }
                });
                slots.take(peer.ip(), connection);
            }
        }
    }
}

async fn converse<Answer: Future<Output = Response<Body>>>(
    stream: TcpStream,
    tls: Tls,
    answer: impl Fn(Request<Incoming>) -> Answer,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let acceptor = tls.0.lock().clone();
    let stream = timeout(GREETING_TIME, acceptor.accept(stream)).await??;
    let downloads = &AtomicBool::new(false);
    let service = service_fn(move |request| {
        let response = answer(request);
        async move {
            let response = response.await;
            downloads.store(matches!(response.body(), Body::File { .. }), Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(GREETING_TIME)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        // Otherwise hyper copies the payload for each connection.
        .writev(true)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    let outcome = match timeout(CONNECTION_TIME, &mut connection).await {
        Err(_) if downloads.load(Relaxed) => timeout(DOWNLOAD_TIME, connection).await,
        outcome => outcome,
    };
    outcome?.map_err(std::io::Error::other)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn an_address_that_takes_every_connection_makes_room_for_another() {
        let identity = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        let tls = Tls::from_pem(certificate.as_bytes(), key.as_bytes()).unwrap();
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let answer = |_| async { Response::new(Body::Memory(Default::default())) };
        let mut server = JoinSet::new();
        server.spawn(listen(listener, tls, ConnectionLimit::new(4, 3), answer));
        let from = async |last: u8| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, last], 0).into()).unwrap();
            socket.connect(address).await.unwrap()
        };

        let (first, second, third) = (from(2).await, from(2).await, from(2).await);
        let (over_its_own, fills) = (from(2).await, from(3).await);
        let (newcomer, without_a_claim) = (from(4).await, from(3).await);
        for mut closed in [over_its_own, third, without_a_claim] {
            assert_eq!(closed.read(&mut [0]).await.unwrap_or(0), 0);
        }
        for open in [first, second, fills, newcomer] {
            let waits = open.into_std().unwrap().peek(&mut [0]).unwrap_err();
            assert_eq!(waits.kind(), std::io::ErrorKind::WouldBlock);
        }
    }

    #[test]
    fn a_bad_key_is_named_but_not_shown() {
        let certificate = rcgen::generate_simple_self_signed(["a".to_owned()])
            .unwrap()
            .cert
            .pem();
        let error = Tls::from_pem(certificate.as_bytes(), b"hunter2")
            .err()
            .unwrap();
        assert_eq!(
            error.to_string(),
            "the Ignition server's key is not valid PEM"
        );
    }
}
