//! Mutual TLS under one cluster's authority, and who a certificate says is calling.

use std::{io, sync::Arc, time::Duration};

use jiff::Timestamp;
use nix::sys::socket::{setsockopt, sockopt};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::{CLIENT, SERVER, SERVER_NAME};

/// Also keeps load balancers and NAT gateways from forgetting a quiet connection.
const KEEPALIVE_SECONDS: u32 = 15;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("the {0} is not in PEM")]
    Pem(&'static str),
    #[error(transparent)]
    Unusable(#[from] rustls::Error),
    #[error(transparent)]
    Authority(#[from] rustls::server::VerifierBuilderError),
}

/// A cluster's authority, and one certificate that it signed with its key.
#[derive(Clone)]
pub struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Caller {
    Node(String),
    ApiServer,
    Replica,
}

pub(super) struct Call {
    pub stream: server::TlsStream<TcpStream>,
    pub caller: Caller,
    /// Until the caller's certificate expires.
    pub valid_for: Duration,
}

impl Tls {
    pub fn from_pem(authority: &[u8], certificate: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        for root in certificates(authority).ok_or(TlsError::Pem("authority's certificate"))? {
            roots.add(root)?;
        }
        let roots = Arc::new(roots);
        let chain = certificates(certificate).ok_or(TlsError::Pem("certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::Pem("key"))?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())?;
        // A resumed session would skip the check of the certificate.
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
        })
    }

    pub(super) async fn dial(
        &self,
        tunnel: impl ToSocketAddrs,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        let stream = tuned(TcpStream::connect(tunnel).await?)?;
        self.connector.connect(name, stream).await
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<Call> {
        let stream = self.acceptor.accept(tuned(stream)?).await?;
        let chain = stream.get_ref().1.peer_certificates();
        let (caller, valid_for) = chain
            .and_then(|chain| identify(chain.first()?))
            .ok_or_else(|| {
                io::Error::other("the certificate is not a node's or an API server's")
            })?;
        Ok(Call {
            stream,
            caller,
            valid_for,
        })
    }
}

pub(super) fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty())
}

fn identify(certificate: &[u8]) -> Option<(Caller, Duration)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let subject = certificate.subject();
    let mut groups = subject.iter_organization();
    let caller = match subject.iter_common_name().last()?.as_str().ok()? {
        CLIENT => Caller::ApiServer,
        SERVER => Caller::Replica,
        name if groups.any(|group| group.as_str().is_ok_and(|group| group == "system:nodes")) => {
            Caller::Node(name.strip_prefix("system:node:")?.to_owned())
        }
        _ => return None,
    };
    let left = certificate.validity().not_after.timestamp() - Timestamp::now().as_second();
    Some((caller, Duration::from_secs(left.try_into().ok()?)))
}

/// For keystrokes as well as bulk, and so that a peer that vanished is noticed.
pub(super) fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &KEEPALIVE_SECONDS)?;
    Ok(stream)
}
