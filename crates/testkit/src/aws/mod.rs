//! A strict imitation of AWS, and moto as a second opinion.
//!
//! The imitation has what moto lacks: client tokens, dependency violations, small pages, throttling, and resources that
//! are not visible at once.

mod account;
mod balancers;
pub mod ec2;
mod iam;
mod instances;
mod kinds;
mod moto;
mod network;
mod policy;
mod route53;
mod s3;
mod sts;
mod wire;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

pub use account::{ACCOUNT_ID, Account, REGION, Resource, Tags};
use base64::{Engine, prelude::BASE64_STANDARD};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
pub use moto::Moto;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub use policy::Need;
use serde_json::json;
pub use sts::ROLE_KEY;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
pub use wire::{Answer, Call, Fault, ensure, values_at};

/// The key that may do everything.
pub const ACCESS_KEY: &str = "testing";

pub const ECR_PASSWORD: &str = "for twelve hours";
/// It is enabled, and holds nothing.
const EMPTY_REGION: &str = "eu-west-1";

pub struct FakeAws {
    address: SocketAddr,
    shared: Arc<Shared>,
    server: JoinHandle<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    account: Account,
    calls: Vec<String>,
    /// By action: the error code, and how many more calls get it.
    failures: BTreeMap<String, (String, usize)>,
    /// By action: how many more calls have their effect, but are answered with a server error.
    lost_answers: BTreeMap<String, usize>,
    throttle_every: Option<usize>,
    calls_left: Option<usize>,
    history: Option<Vec<(String, Account)>>,
}

impl FakeAws {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, shared) = (listener.local_addr().unwrap(), Arc::<Shared>::default());
        let server = tokio::spawn(serve(listener, shared.clone()));
        Self {
            address,
            shared,
            server,
        }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// What points a child process here and nowhere else.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        environment(self.endpoint())
    }

    pub fn account(&self) -> MappedMutexGuard<'_, Account> {
        MutexGuard::map(self.shared.state.lock(), |state| &mut state.account)
    }

    pub fn snapshot(&self) -> Vec<String> {
        self.account().snapshot()
    }

    /// Every call so far, as `ec2:CreateVpc`.
    pub fn calls(&self) -> Vec<String> {
        self.shared.state.lock().calls.clone()
    }

    /// The calls since the last time that this was asked.
    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.state.lock().calls)
    }

    /// Marked after every call.
    pub fn changed(&self) -> watch::Receiver<()> {
        self.shared.changed.subscribe()
    }

    /// Refuses the next `times` calls of `action`.
    pub fn fail(&self, action: &str, code: &str, times: usize) {
        self.shared
            .state
            .lock()
            .failures
            .insert(action.to_owned(), (code.to_owned(), times));
    }

    /// Carries out the next `times` calls of `action`, and reports a server error.
    pub fn lose_answers(&self, action: &str, times: usize) {
        self.shared
            .state
            .lock()
            .lost_answers
            .insert(action.to_owned(), times);
    }

    pub fn throttle_every(&self, calls: usize) {
        self.shared.state.lock().throttle_every = Some(calls);
    }

    /// Each call of `work`, with the account as that call left it.
    pub async fn history(&self, work: impl Future<Output = ()>) -> Vec<(String, Account)> {
        self.shared.state.lock().history = Some(Vec::new());
        work.await;
        self.shared.state.lock().history.take().unwrap()
    }

    /// Drops `work` when its call number `calls` has had its effect, but no answer. Returns nothing in that case.
    pub async fn interrupt<T>(&self, calls: usize, work: impl Future<Output = T>) -> Option<T> {
        self.shared.state.lock().calls_left = Some(calls);
        let mut changed = self.changed();
        let exhausted = async {
            changed
                .wait_for(|()| self.shared.state.lock().calls_left == Some(0))
                .await
                .map(drop)
        };
        let outcome = tokio::select! {
            outcome = work => Some(outcome),
            _ = exhausted => None,
        };
        self.shared.state.lock().calls_left = None;
        outcome
    }
}

impl Drop for FakeAws {
    fn drop(&mut self) {
        self.server.abort();
    }
}

fn environment(endpoint: String) -> Vec<(&'static str, String)> {
    vec![
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY.to_owned()),
        ("AWS_SECRET_ACCESS_KEY", "testing".to_owned()),
        ("AWS_EC2_METADATA_DISABLED", "true".to_owned()),
        ("AWS_CONFIG_FILE", "/dev/null".to_owned()),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null".to_owned()),
    ]
}

async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let _ = stream.set_nodelay(true);
        let shared = shared.clone();
        let service = hyper::service::service_fn(move |request| respond(shared.clone(), request));
        connections.spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn respond(
    shared: Arc<Shared>,
    request: http::Request<Incoming>,
) -> hyper::Result<http::Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let call = Call::read(&head, &body.collect().await?.to_bytes());
    let answer = shared.state.lock().answer(&call);
    shared.changed.send_replace(());
    let Some(answer) = answer else {
        return std::future::pending().await;
    };
    let (status, body) = call.reply(answer);
    Ok(http::Response::builder()
        .status(status)
        .body(body.into())
        .unwrap())
}

impl State {
    /// Nothing, for a caller that is taken to have died.
    fn answer(&mut self, call: &Call) -> Option<Answer> {
        if let Some(left) = &mut self.calls_left {
            *left = left.checked_sub(1)?;
        }
        self.calls.push(format!("{}:{}", call.service, call.action));
        let answer = self.act(call);
        if let Some(history) = &mut self.history {
            history.push((call.action.clone(), self.account.clone()));
        }
        (self.calls_left != Some(0)).then_some(answer)
    }

    fn act(&mut self, call: &Call) -> Answer {
        if self
            .throttle_every
            .is_some_and(|every| self.calls.len().is_multiple_of(every))
        {
            let code = match call.service.as_str() {
                "ec2" => "RequestLimitExceeded",
                "s3" => "SlowDown",
                _ => "Throttling",
            };
            return Err(Fault::new(code, "Rate exceeded"));
        }
        if let Some((code, times @ 1..)) = self.failures.get_mut(&call.action) {
            *times -= 1;
            return Err(Fault::new(code, "the test asked for this failure"));
        }
        let account = &mut self.account;
        sts::authorize(account, call)?;
        let answer = match call.service.as_str() {
            "ec2" if call.action == "DescribeRegions" => Ok(json!({"regionInfo": [{"regionName": REGION}, {"regionName": EMPTY_REGION}]})),
            "ec2" if call.region == EMPTY_REGION && call.action.starts_with("Describe") => Ok(json!({})),
            "ecr" => Ok(json!(json!({"authorizationData": [{"authorizationToken": BASE64_STANDARD.encode(format!("AWS:{ECR_PASSWORD}"))}]}).to_string())),
            "ec2" if call.region != REGION => {
                Err(Fault::new("AuthFailure", "the region is not enabled"))
            }
            "ec2" => instances::handle(account, call).unwrap_or_else(|| ec2::handle(account, call)),
            "elasticloadbalancing" => balancers::handle(account, call),
            "iam" => iam::handle(account, call),
            "route53" => route53::handle(account, call),
            "s3" => s3::handle(account, call),
            "sts" => sts::handle(account, call),
            other => Err(Fault::new("InvalidAction", other)),
        }?;
        if let Some(times @ 1..) = self.lost_answers.get_mut(&call.action) {
            *times -= 1;
            return Err(Fault::new("InternalError", "the answer was lost"));
        }
        Ok(answer)
    }
}
