//! HTTPS, with a bound on everything that a client can make us hold or wait for.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::IpAddr,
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
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::body::Body;

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 4096;
/// Room for a large pool behind one NAT address, which still cannot crowd out the others.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 1024;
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

/// Answers one request on each connection. Dropping the future closes them all.
pub(super) async fn listen<Answer>(
    listener: TcpListener,
    tls: Tls,
    answer: impl Fn(Request<Incoming>) -> Answer + Clone + Send + 'static,
) where
    Answer: Future<Output = Response<Body>> + Send + 'static,
{
    let seats = Seats::default();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((stream, peer)) = accepted else {
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                };
                let Some(seat) = seats.take(peer.ip()) else { continue };
                let conversation = converse(stream, tls.clone(), answer.clone());
                connections.spawn(async move {
                    if let Err(error) = conversation.await {
                        tracing::debug!("Ignition connection from {peer}: {error}");
                    }
                    drop(seat);
                });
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

/// How many connections each address has open.
#[derive(Clone, Default)]
struct Seats(Arc<Mutex<HashMap<IpAddr, usize>>>);

struct Seat(Seats, IpAddr);

impl Seats {
    fn take(&self, address: IpAddr) -> Option<Seat> {
        let mut seats = self.0.lock();
        let taken = seats.entry(address).or_default();
        (*taken < MAX_CONNECTIONS_PER_ADDRESS).then(|| {
            *taken += 1;
            Seat(self.clone(), address)
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.0.0.lock();
        if let Some(taken @ 2..) = seats.remove(&self.1) {
            seats.insert(self.1, taken - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_connection() {
        let (seats, busy, other) = (
            Seats::default(),
            [127, 0, 0, 1].into(),
            [127, 0, 0, 2].into(),
        );
        let mut held: Vec<_> = std::iter::from_fn(|| seats.take(busy)).collect();
        assert_eq!(held.len(), MAX_CONNECTIONS_PER_ADDRESS);
        assert!(seats.take(other).is_some());
        held.pop();
        assert!(seats.take(busy).is_some());
        held.clear();
        assert!(seats.0.lock().is_empty());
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
