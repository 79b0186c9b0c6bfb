//! Asking the Ignition server for the payload that some user data points at.

use std::{net::IpAddr, path::Path, sync::Arc, time::Duration};

use hostel_api::backoff::Backoff;
use hostel_linux::boot::STALLED;
use hostel_machine_config::{MAX_PAYLOAD_BYTES, Payload, UserData};
use hostel_reconcile::describe;
use reqwest::{Client, NoProxy, Proxy, Response, StatusCode, redirect::Policy};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

/// A new machine often asks a moment before its payload is built, so the first retries are quick.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT: &str = "application/vnd.coreos.ignition+json;version=3.3.0, */*;q=0.1";

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The user data or the payload cannot be read.
    #[error(transparent)]
    Invalid(#[from] hostel_machine_config::Error),
    #[error("the user data cannot be used: {0}")]
    Unusable(String),
    #[error("the Ignition server refused the request with {0}; get fresh user data from the pool")]
    Refused(StatusCode),
    #[error("the Ignition server sent more than {} MiB", MAX_PAYLOAD_BYTES >> 20)]
    TooLarge,
    #[error("the program {0} {1}")]
    Program(String, &'static str),
    #[error(transparent)]
    Disk(#[from] hostel_linux::Error),
    /// Worth another try.
    #[error("the Ignition server has not given the payload: {0}")]
    Unavailable(String),
}

/// Fetches the payload and the programs that it names. Like Ignition, it tries until the server
/// gives a final answer.
pub async fn fetch(user_data: &[u8]) -> Result<Payload, FetchError> {
    let fetcher = Fetcher::new(user_data)?;
    let (mut backoff, mut logged) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), String::new());
    loop {
        match fetcher.attempt().await {
            Err(FetchError::Unavailable(why)) if why != logged => {
                tracing::info!("{STALLED}the Ignition server has not given the payload: {why}");
                logged = why;
            }
            Err(FetchError::Unavailable(_)) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

pub(crate) struct Fetcher {
    user_data: UserData,
    client: Client,
}

impl Fetcher {
    pub fn new(user_data: &[u8]) -> Result<Self, FetchError> {
        let user_data = UserData::from_json(user_data)?;
        let client = client(&user_data).map_err(|error| FetchError::Unusable(describe(&*error)))?;
        Ok(Self { user_data, client })
    }

    pub async fn attempt(&self) -> Result<Payload, FetchError> {
        let mut response = self.get(&self.user_data.url(), REQUEST_TIMEOUT).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if body.len() + chunk.len() > MAX_PAYLOAD_BYTES {
                return Err(FetchError::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        let payload = Payload::from_json(&body)?;
        self.programs(&payload, Path::new("/")).await?;
        Ok(payload)
    }

    pub(super) fn endpoint(&self) -> &str {
        &self.user_data.endpoint
    }

    pub(super) async fn get(&self, url: &str, timeout: Duration) -> Result<Response, FetchError> {
        let mut request = self.client.get(url).header("Accept", ACCEPT);
        for (name, value) in self.user_data.headers() {
            request = request.header(name, value);
        }
        let response = request.timeout(timeout).send().await.map_err(failed)?;
        match response.status() {
            StatusCode::OK => Ok(response),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(FetchError::Unavailable(format!("it answers {status}")))
            }
            status => Err(FetchError::Refused(status)),
        }
    }
}

pub(super) fn failed(error: reqwest::Error) -> FetchError {
    match error.is_builder() {
        true => FetchError::Unusable(describe(&error)),
        false => FetchError::Unavailable(describe(&error)),
    }
}

/// A client that trusts the user data's authority alone, and takes no proxy but the user data's.
fn client(user_data: &UserData) -> Result<Client, Box<dyn std::error::Error>> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(user_data.ca_pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("its certificate authority holds no PEM certificate".into());
    }
    let tls = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()?
    .with_root_certificates(roots)
    .with_no_client_auth();
    let mut builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .no_proxy()
        .redirect(Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(REQUEST_TIMEOUT);
    if let Some(url) = &user_data.proxy.https_proxy
        && !is_private(&user_data.endpoint)
    {
        let direct = NoProxy::from_string(&user_data.proxy.no_proxy.join(","));
        let proxy = Proxy::https(url).map_err(reqwest::Error::without_url)?;
        builder = builder.proxy(proxy.no_proxy(direct));
    }
    Ok(builder.build()?)
}

/// Whether `endpoint` is on a network such as hostel's own, which no proxy can reach.
fn is_private(endpoint: &str) -> bool {
    endpoint
        .parse::<std::net::SocketAddr>()
        .is_ok_and(|address| match address.ip() {
            IpAddr::V4(ip) => ip.is_private() || ip.is_loopback(),
            IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
        })
}
