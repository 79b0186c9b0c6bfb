//! One connection to a sleeping cluster: telling who calls, holding the request, and passing it on.
//!
//! The waker ends TLS itself, since a health check and a user look alike from outside. It grants
//! nothing: a token is passed on as it came, and a verified certificate as one for the same subject.

use std::{io, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    server::{Acceptor, WebPkiClientVerifier},
    version::{TLS12, TLS13},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::{
    client::{chain_and_key, roots, secure},
    waker::Waker,
};
use crate::{
    Identity, Keys,
    keys::{KUBECONFIG_CA, OPERATOR_USER},
    options::NamedCertificate,
    planner::Desired,
};

/// For the handshake and the head of the first request.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const HOLD_LIMIT: Duration = Duration::from_secs(120);
const MAX_HEAD: usize = 64 << 10;
/// The name under which an API server calls itself, which it must be able to do to become ready.
const OWN_NAME: &[u8] = b"apiserver-loopback-client";
const HEALTH_PATHS: [&str; 3] = ["/healthz", "/livez", "/readyz"];

/// What the API server would show and accept. No `Debug`: it holds keys.
pub(super) struct Facade {
    keys: Keys,
    client_authorities: String,
    named: Vec<NamedCertificate>,
    needs_tls_13: bool,
}

struct Greeting {
    stream: TlsStream<TcpStream>,
    /// What has been read of the first request.
    bytes: Vec<u8>,
    user: Option<Identity>,
    has_token: bool,
    is_health_check: bool,
}

impl Facade {
    pub fn of(desired: &Desired) -> Self {
        let options = &desired.settings.options;
        Self {
            keys: desired.keys.clone(),
            client_authorities: desired.keys.client_authorities(&options.client_authorities),
            named: options.named_certificates.clone(),
            needs_tls_13: options.tls().0 == "VersionTLS13",
        }
    }

    fn tls(&self, host: Option<&str>) -> io::Result<ServerConfig> {
        let named = self
            .named
            .iter()
            .find(|it| host.is_some_and(|host| it.serves(host)));
        let (chain, key) = chain_and_key(&named.map_or_else(
            || self.keys.credential("kube-apiserver"),
            |it| it.pair.clone(),
        ))?;
        let provider = Arc::new(default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(
            roots(&self.client_authorities).into(),
            provider.clone(),
        );
        let clients = clients
            .allow_unauthenticated()
            .build()
            .map_err(io::Error::other)?;
        let versions: &[_] = if self.needs_tls_13 {
            &[&TLS13]
        } else {
            &[&TLS13, &TLS12]
        };
        let builder =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(versions);
        let config = builder.and_then(|it| {
            it.with_client_cert_verifier(clients)
                .with_single_cert(chain, key)
        });
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<Greeting> {
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let config = self.tls(handshake.client_hello().server_name())?;
        let mut stream = handshake.into_stream(Arc::new(config)).await?;
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let user = certificate
            .map(|it| subject_of(it).ok_or(io::ErrorKind::InvalidData))
            .transpose()?;
        let mut bytes = Vec::new();
        loop {
            if bytes.len() > MAX_HEAD || stream.read_buf(&mut bytes).await? == 0 {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut request = httparse::Request::new(&mut headers);
            if request
                .parse(&bytes)
                .map_err(io::Error::other)?
                .is_complete()
            {
                let has_token = request.headers.iter().any(|it| {
                    it.name.eq_ignore_ascii_case("authorization")
                        && it.value.to_ascii_lowercase().starts_with(b"bearer ")
                });
                let is_health_check = request
                    .path
                    .is_some_and(|path| HEALTH_PATHS.iter().any(|it| path.starts_with(it)));
                return Ok(Greeting {
                    stream,
                    bytes,
                    user,
                    has_token,
                    is_health_check,
                });
            }
        }
    }
}

/// The identity that the API server would read from a certificate, for as long as that lasts.
fn subject_of(der: &[u8]) -> Option<Identity> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let subject = certificate.subject();
    let groups = subject
        .iter_organization()
        .map(|it| it.as_str().ok().map(str::to_owned));
    let left = certificate.validity().not_after.timestamp() - Timestamp::now().as_second();
    Some(Identity {
        groups: groups.collect::<Option<_>>()?,
        lifetime: Some(SignedDuration::from_secs(left)),
        ..Identity::client(subject.iter_common_name().last()?.as_str().ok()?)
    })
}

/// `place` is given back once the connection is no longer held.
pub(super) async fn serve(
    waker: &Waker,
    mut stream: TcpStream,
    place: OwnedSemaphorePermit,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut hello = vec![0; 4096];
    let length = timeout(GREETING_LIMIT, stream.peek(&mut hello)).await??;
    if waker.is_ready()
        || hello[..length]
            .windows(OWN_NAME.len())
            .any(|it| it == OWN_NAME)
    {
        let mut upstream = waker.dial().await?;
        drop((place, hello));
        return copy_bidirectional(&mut stream, &mut upstream)
            .await
            .map(drop);
    }
    let facade = waker.facade();
    let Greeting {
        mut stream,
        bytes,
        user,
        has_token,
        is_health_check,
    } = timeout(GREETING_LIMIT, facade.greet(stream)).await??;
    match &user {
        // Its probe is how the operator learns that the API server is ready.
        Some(user) if user.name == OPERATOR_USER => {}
        None if !has_token && is_health_check => {
            return answer(stream, 200, "the cluster sleeps").await;
        }
        None if !has_token => return answer(stream, 401, "Unauthorized").await,
        _ if !waker.call() => {
            return answer(
                stream,
                429,
                "the cluster has been woken too often; try again in a few minutes",
            )
            .await;
        }
        _ => {
            if timeout(HOLD_LIMIT, waker.readiness()).await.is_err() {
                return answer(
                    stream,
                    503,
                    "the cluster has not woken yet; `hostel status` says why",
                )
                .await;
            }
        }
    }
    let connect = async {
        let issue = |user| {
            facade
                .keys
                .credential(KUBECONFIG_CA)
                .issue(user, Timestamp::now())
        };
        let credential = user
            .as_ref()
            .map(issue)
            .transpose()
            .map_err(io::Error::other)?;
        secure(waker.dial().await?, &facade.keys, credential.as_ref()).await
    };
    let Ok(Ok(mut upstream)) = timeout(GREETING_LIMIT, connect).await else {
        return answer(stream, 503, "the cluster sleeps; `hostel wake` wakes it").await;
    };
    drop((place, facade));
    upstream.write_all(&bytes).await?;
    upstream.flush().await?;
    copy_bidirectional(&mut stream, &mut upstream)
        .await
        .map(drop)
}

async fn answer(mut stream: TlsStream<TcpStream>, code: u16, message: &str) -> io::Result<()> {
    let phrase = http::StatusCode::from_u16(code)
        .ok()
        .and_then(|it| it.canonical_reason())
        .unwrap_or_default();
    let status = if code == 200 { "Success" } else { "Failure" };
    let body = json!({"kind": "Status", "apiVersion": "v1", "status": status, "code": code, "message": message}).to_string();
    let head = format!(
        "HTTP/1.1 {code} {phrase}\r\nContent-Type: application/json\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    stream
        .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
        .await?;
    stream.shutdown().await
}
