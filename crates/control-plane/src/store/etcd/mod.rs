//! A client for one etcd member.

mod copy;
mod maintenance;
mod messages;

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tonic::{Code, client::Grpc, transport::Endpoint};

pub use self::copy::{Dump, Loader};
pub use self::maintenance::replace_member;
pub(super) use self::messages::Status;
use crate::{Keys, keys::ETCD_CA};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const CALL_LIMIT: Duration = Duration::from_secs(15);
/// For calls whose time grows with the data.
const BULK_LIMIT: Duration = Duration::from_secs(300);
const MAX_ANSWER: usize = 1 << 30;
/// Wide enough to keep a port-forward over a slow link full.
const WINDOW: u32 = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("cannot connect to etcd: {0}")]
    Connect(String),
    #[error("etcd failed the call {call}: {message}")]
    Call {
        call: &'static str,
        code: Code,
        message: String,
    },
    #[error("this operator is no longer the leader")]
    NotLeader,
}

impl EtcdError {
    fn has_code(&self, wanted: Code) -> bool {
        matches!(self, Self::Call { code, .. } if *code == wanted)
    }
}

fn cannot_connect(cause: impl std::error::Error) -> EtcdError {
    EtcdError::Connect(hostel_reconcile::describe(&cause))
}

/// One connection. It is never made again, so all calls reach the same process.
pub struct Etcd(tonic::transport::Channel);

impl Etcd {
    /// `address` is `host:port`.
    pub async fn connect(address: &str, keys: &Keys) -> Result<Self, EtcdError> {
        let stream = timeout(CONNECT_LIMIT, TcpStream::connect(address)).await;
        let stream = stream.map_err(cannot_connect)?.map_err(cannot_connect)?;
        stream.set_nodelay(true).map_err(cannot_connect)?;
        Self::over(stream, keys).await
    }

    /// Speaks over any stream that ends at a member's client port.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        keys: &Keys,
    ) -> Result<Self, EtcdError> {
        // Each cluster has its own etcd authority, so the name adds nothing; all members carry this one.
        let name = ServerName::from(std::net::IpAddr::from(Ipv4Addr::LOCALHOST));
        let secured = timeout(CONNECT_LIMIT, tls(keys)?.connect(name, stream)).await;
        let mut secured = Some(secured.map_err(cannot_connect)?.map_err(cannot_connect)?);
        let once = tower::service_fn(move |_| {
            let stream = secured.take().map(TokioIo::new);
            std::future::ready(stream.ok_or_else(|| io::Error::other("the connection was lost")))
        });
        let endpoint = Endpoint::from_static("http://etcd")
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW);
        let channel = endpoint.connect_with_connector(once).await;
        Ok(Self(channel.map_err(cannot_connect)?))
    }

    async fn call<Answer: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
        limit: Duration,
    ) -> Result<Answer, EtcdError> {
        let mut client = Grpc::new(self.0.clone()).max_decoding_message_size(MAX_ANSWER);
        let call = async {
            (client.ready().await)
                .map_err(|_| tonic::Status::aborted("the connection was lost"))?;
            let (request, path) = (
                tonic::Request::new(request),
                PathAndQuery::from_static(path),
            );
            let codec = tonic_prost::ProstCodec::default();
            client.unary(request, path, codec).await
        };
        let silence = |_| Err(tonic::Status::deadline_exceeded("no answer in time"));
        match timeout(limit, call).await.unwrap_or_else(silence) {
            Ok(answer) => Ok(answer.into_inner()),
            Err(status) => Err(EtcdError::Call {
                call: path.rsplit('/').next().unwrap_or(path),
                code: status.code(),
                message: status.message().to_owned(),
            }),
        }
    }
}

fn tls(keys: &Keys) -> Result<TlsConnector, EtcdError> {
    let unusable = |_| EtcdError::Connect("the cluster's keys for etcd are damaged".to_owned());
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).map_err(unusable);
    let client = keys.credential("etcd-client");
    let key = PrivateKeyDer::from_pem_slice(client.key.as_bytes()).map_err(unusable)?;
    let mut roots = rustls::RootCertStore::empty();
    for authority in hostel_trust::certificates_in(&keys.bundle(ETCD_CA)) {
        roots.add(certificate(authority)?).map_err(cannot_connect)?;
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(cannot_connect)?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate(&client.certificate)?], key)
        .map_err(cannot_connect)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(TlsConnector::from(Arc::new(config)))
}
