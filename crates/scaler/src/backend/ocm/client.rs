//! Requests to OCM: authenticated, retried where that is safe, and bounded in time and size.

use std::{collections::BTreeMap, time::Duration};

use hostel_api::backoff::Backoff;
use hostel_reconcile::describe;
use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, StatusCode, header, redirect::Policy};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Mutex;
use url::{Host, Url};

use super::credentials::{Credentials, Next, Session};
use crate::backend::BackendError;

const RETRIES: u32 = 2;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_REASON_CHARS: usize = 400;
const PAGE_SIZE: &str = "100";
const MAX_PAGES: usize = 50;

/// An HTTPS URL, or an HTTP one on loopback: tokens are sent there.
#[derive(Clone, Debug)]
pub struct Endpoint(Url);

impl Endpoint {
    fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }
}

impl std::str::FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let endpoint = Self(text.parse().map_err(|_| "it is not a URL")?);
        let url = &endpoint.0;
        if !(url.scheme() == "https" || url.scheme() == "http" && endpoint.is_loopback()) {
            return Err("it must begin with https://, because tokens are sent to it");
        }
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err("it must have no user, password or query");
        }
        Ok(endpoint)
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub api: Endpoint,
    pub token_endpoint: Endpoint,
    pub credentials: Credentials,
    /// For one attempt, its reply included.
    pub timeout: Duration,
    /// Before the first retry; the second waits twice as long.
    pub retry_delay: Duration,
}

impl Settings {
    pub fn new(api: Endpoint, token_endpoint: Endpoint, credentials: Credentials) -> Self {
        Self {
            api,
            token_endpoint,
            credentials,
            timeout: Duration::from_secs(30),
            retry_delay: Duration::from_secs(1),
        }
    }
}

#[derive(Debug)]
pub(super) struct Failure {
    /// Of the API's answer. The token endpoint's says nothing about the request, so it is left out.
    status: Option<StatusCode>,
    message: String,
}

impl Failure {
    fn new(message: impl Into<String>) -> Self {
        Self {
            status: None,
            message: message.into(),
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status == Some(StatusCode::NOT_FOUND)
    }

    pub fn is_refusal(&self) -> bool {
        self.status.is_some_and(|status| {
            status.is_client_error() && !matches!(status.as_u16(), 401 | 408 | 429)
        })
    }

    pub fn during(self, what: &str) -> BackendError {
        let message = format!("cannot {what}: {}", self.message);
        if self.is_refusal() {
            BackendError::Refused(message)
        } else {
            BackendError::Unavailable(message)
        }
    }
}

pub(crate) struct Reply {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn explain(&self, server: &str, session: &Session) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let parts = ["code", "reason", "error", "error_description"]
            .map(|field| body[field].as_str().map(|text| format!(": {text}")));
        let operation = (body["operation_id"].as_str()).map(|id| format!(" (operation {id})"));
        let text: String = parts.into_iter().flatten().chain(operation).collect();
        let text: String = (session.redact(&text).chars())
            .map(|c| if c.is_control() { ' ' } else { c })
            .take(MAX_REASON_CHARS)
            .collect();
        format!("{server} answered {}{text}", self.status)
    }
}

#[derive(Deserialize)]
struct Page {
    total: usize,
    #[serde(default)]
    items: Vec<Value>,
}

pub(super) struct Client {
    http: reqwest::Client,
    api: Url,
    token_endpoint: Url,
    retry_delay: Duration,
    session: Mutex<Session>,
}

impl Client {
    pub fn new(settings: Settings) -> Result<Self, Failure> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("hostel/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .timeout(settings.timeout);
        if settings.api.is_loopback() || settings.token_endpoint.is_loopback() {
            builder = builder.no_proxy();
        }
        Ok(Self {
            http: (builder.build()).map_err(|error| Failure::new(describe(&error)))?,
            api: settings.api.0,
            token_endpoint: settings.token_endpoint.0,
            retry_delay: settings.retry_delay,
            session: Mutex::new(Session::new(settings.credentials)),
        })
    }

    /// Below the collection of clusters. Each part stays one segment, whatever it holds.
    pub fn url(&self, parts: &[&str]) -> Result<Url, Failure> {
        let is_plain =
            |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
        if let Some(part) = parts.iter().find(|part| !is_plain(part)) {
            return Err(Failure::new(format!("{part:?} is not an ID")));
        }
        let mut url = self.api.clone();
        url.path_segments_mut()
            .map_err(|()| Failure::new("OCM's URL has no path"))?
            .pop_if_empty()
            .extend(["api", "clusters_mgmt", "v1", "clusters"])
            .extend(parts);
        Ok(url)
    }

    pub async fn get<T: DeserializeOwned>(&self, url: Url) -> Result<T, Failure> {
        let body = self.call(Method::GET, url, None).await?;
        serde_json::from_slice(&body).map_err(|_| Failure::new(UNREADABLE))
    }

    /// Every item of a collection, by ID.
    pub async fn list<T: DeserializeOwned>(&self, url: Url) -> Result<Vec<T>, Failure> {
        for _ in 0..=RETRIES {
            if let Some(items) = self.read_pages(&url).await? {
                let items = items.into_values().map(serde_json::from_value);
                let items: Result<_, _> = items.collect();
                return items.map_err(|_| Failure::new(UNREADABLE));
            }
        }
        Err(Failure::new("OCM's list kept changing while it was read"))
    }

    /// `None` if the pages do not add up: a change between two of them can hide an item.
    async fn read_pages(&self, url: &Url) -> Result<Option<BTreeMap<String, Value>>, Failure> {
        let (mut items, mut total) = (BTreeMap::new(), None);
        for number in 1..=MAX_PAGES {
            let mut url = url.clone();
            url.query_pairs_mut()
                .append_pair("page", &number.to_string())
                .append_pair("size", PAGE_SIZE);
            let page: Page = self.get(url).await?;
            let before = items.len();
            items.extend((page.items.into_iter()).map(|item| (item["id"].to_string(), item)));
            if *total.get_or_insert(page.total) != page.total {
                return Ok(None);
            } else if items.len() >= page.total {
                return Ok(Some(items));
            } else if items.len() == before {
                return Ok(None);
            }
        }
        Err(Failure::new(format!(
            "OCM's list has over {MAX_PAGES} pages"
        )))
    }

    pub async fn call(
        &self,
        method: Method,
        url: Url,
        body: Option<&Value>,
    ) -> Result<Vec<u8>, Failure> {
        // Held throughout, so that a refresh token is spent once and replies can be redacted.
        let mut session = self.session.lock().await;
        let mut renewed = false;
        loop {
            let token = self.access_token(&mut session).await?;
            let request = || {
                let request = (self.http.request(method.clone(), url.clone()))
                    .bearer_auth(&token)
                    .header(header::ACCEPT, "application/json");
                match body {
                    Some(body) => request
                        .header(header::CONTENT_TYPE, "application/json")
                        .body(body.to_string()),
                    None => request,
                }
            };
            let reply = self.send(request, method == Method::GET).await?;
            if reply.status.is_success() {
                return Ok(reply.body);
            }
            let message = reply.explain("OCM", &session);
            if reply.status != StatusCode::UNAUTHORIZED || !session.forget_access() || renewed {
                let status = Some(reply.status);
                return Err(Failure { status, message });
            }
            renewed = true;
        }
    }

    async fn access_token(&self, session: &mut Session) -> Result<String, Failure> {
        let form = match session.next(Timestamp::now()) {
            Next::Present(token) => return Ok(token),
            Next::Exchange(form) => form,
        };
        let request = || {
            (self.http.post(self.token_endpoint.clone()))
                .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.clone())
        };
        let reply = self.send(request, true).await?;
        if !reply.status.is_success() {
            return Err(Failure::new(reply.explain("the token endpoint", session)));
        }
        (session.accept(&reply.body, Timestamp::now()))
            .ok_or_else(|| Failure::new("the token endpoint gave no bearer token"))
    }

    /// A request that is not `repeatable` is sent again only if it was certainly not carried out.
    async fn send(
        &self,
        request: impl Fn() -> RequestBuilder,
        repeatable: bool,
    ) -> Result<Reply, Failure> {
        let mut backoff = Backoff::new(self.retry_delay, Duration::MAX);
        for _ in 0..RETRIES {
            let asked = match attempt(request()).await {
                Ok(reply)
                    if matches!(reply.status.as_u16(), 429 | 503)
                        || repeatable && reply.status.is_server_error() =>
                {
                    reply.retry_after.unwrap_or_default()
                }
                Err(_) if repeatable => Duration::ZERO,
                outcome => return outcome,
            };
            tokio::time::sleep(backoff.next_delay().max(asked.min(MAX_RETRY_AFTER))).await;
        }
        attempt(request()).await
    }
}

/// serde's own message would quote the reply.
const UNREADABLE: &str = "OCM's reply is not the JSON that its API describes";

async fn attempt(request: RequestBuilder) -> Result<Reply, Failure> {
    let broken = |error: reqwest::Error| Failure::new(describe(&error));
    let mut response = request.send().await.map_err(broken)?;
    let retry_after = (response.headers().get(header::RETRY_AFTER))
        .and_then(|value| value.to_str().ok()?.parse().ok())
        .map(Duration::from_secs);
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if body.len() + chunk.len() > MAX_REPLY_BYTES {
            let limit = MAX_REPLY_BYTES >> 20;
            return Err(Failure::new(format!("the reply is over {limit} MiB")));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Reply {
        status: response.status(),
        retry_after,
        body,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_go_only_over_tls_or_loopback() {
        for (text, accepted) in [
            ("https://ocm.example/prefix", true),
            ("http://127.0.0.1:8000", true),
            ("http://[::1]:8000", true),
            ("http://ocm.example", false),
            ("http://localhost.example", false),
            ("https://user:secret@ocm.example", false),
            ("ocm.example", false),
        ] {
            assert_eq!(text.parse::<Endpoint>().is_ok(), accepted, "{text}");
        }
    }
}
