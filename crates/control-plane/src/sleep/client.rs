//! Connections to one copy of an API server, past its Service and past the waker.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Credential, Keys, Runtime, keys::CLUSTER_CA};

/// Where the waker and an API server share a port, connections from this address go to the API server.
pub const WAKER_SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const CONNECT_LIMIT: Duration = Duration::from_secs(2);

pub(super) fn chain_and_key(
    pair: &Credential,
) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let chain = CertificateDer::pem_slice_iter(pair.certificate.as_bytes())
        .flatten()
        .collect();
    let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes())
        .map_err(|_| io::Error::other("a private key cannot be read"))?;
    Ok((chain, key))
}

pub(super) fn roots(bundle: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
    roots
}

pub(super) async fn dial(runtime: &dyn Runtime, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    if !runtime.is_orchestrated() {
        socket.bind((WAKER_SOURCE, 0).into())?;
    }
    let stream = tokio::time::timeout(CONNECT_LIMIT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Shakes hands with the API server of `keys`, as `user` or without a certificate.
pub(super) async fn secure(
    stream: TcpStream,
    keys: &Keys,
    user: Option<&Credential>,
) -> io::Result<TlsStream<TcpStream>> {
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots(&keys.bundle(CLUSTER_CA)));
    let config = match user.map(chain_and_key).transpose()? {
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .map_err(io::Error::other)?,
        None => builder.with_no_client_auth(),
    };
    // No certificate of the user's may be served under this name.
    let name = ServerName::try_from("kubernetes.default.svc").map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config))
        .connect(name, stream)
        .await
}
