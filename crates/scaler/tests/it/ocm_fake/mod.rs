//! A strict OCM and its token endpoint, on loopback. It fails the test when it is dropped, if a
//! request or one of its own successful replies departed from the OpenAPI description.

mod description;
mod service;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

use self::{
    description::Description,
    service::{State, error},
};

pub const EXTERNAL_ID: &str = "11111111-2222-3333-4444-555555555555";
pub const OFFLINE_TOKEN: &str = "dummy-offline-token";
pub const CLIENT_SECRET: &str = "dummy&secret";

type Answer = (u16, Value);

pub enum Fault {
    /// Answer with this status, and do nothing.
    Status(u16),
    /// Carry the request out, and never answer.
    Hang,
    /// Answer 200 with this.
    Body(Value),
    /// Change something just before the request is carried out.
    Meanwhile(fn(&mut State)),
}

pub struct Call {
    method: String,
    path: String,
    query: BTreeMap<String, String>,
    body: Value,
}

struct Shared {
    state: Mutex<State>,
    description: Option<Description>,
}

pub struct FakeOcm {
    pub url: String,
    pub token_url: String,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

impl FakeOcm {
    pub async fn start(hosted: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = Arc::new(Shared {
            state: Mutex::new(State::new(hosted)),
            description: Description::load(),
        });
        let (mut server, served) = (JoinSet::new(), Arc::clone(&shared));
        server.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let stream = TokioIo::new(listener.accept().await.unwrap().0);
                let shared = Arc::clone(&served);
                let service = service_fn(move |request| Arc::clone(&shared).serve(request));
                connections.spawn(http1::Builder::new().serve_connection(stream, service));
            }
        });
        Self {
            token_url: format!("{url}/token"),
            url,
            shared,
            _server: server,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    pub fn fail(&self, method: &'static str, faults: impl IntoIterator<Item = Fault>) {
        (self.state().faults).extend(faults.into_iter().map(|fault| (method, fault)));
    }
}

impl Drop for FakeOcm {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.state().violations, [""; 0]);
        }
    }
}

fn pairs(encoded: &[u8]) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(encoded).into_owned().collect()
}

impl Shared {
    async fn serve(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<String>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body
            .collect()
            .await
            .map(|body| body.to_bytes())
            .unwrap_or_default();
        let header = |name| {
            head.headers
                .get(name)
                .map_or("", |value| value.to_str().unwrap())
        };
        let answer = match (head.uri.path(), header("content-type")) {
            ("/token", "application/x-www-form-urlencoded") => {
                Some(self.state.lock().exchange(&pairs(&body)))
            }
            (_, kind) if !body.is_empty() && kind != "application/json" => {
                Some(error(415, "send JSON"))
            }
            (path, _) => {
                let call = Call {
                    method: head.method.to_string(),
                    path: path.to_owned(),
                    query: pairs(head.uri.query().unwrap_or_default().as_bytes()),
                    body: serde_json::from_slice(&body).unwrap_or_default(),
                };
                self.api(&call, header("authorization"))
            }
        };
        let Some((status, body)) = answer else {
            return std::future::pending().await;
        };
        let text = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let response = Response::builder()
            .status(status)
            .header("content-type", "application/json");
        Ok(response.body(text).unwrap())
    }

    fn api(&self, call: &Call, authorization: &str) -> Option<Answer> {
        let mut state = self.state.lock();
        state.calls.push((call.method.clone(), call.path.clone()));
        let token = authorization.strip_prefix("Bearer ");
        if !state
            .access_tokens
            .iter()
            .any(|valid| Some(valid.as_str()) == token)
        {
            return Some(error(401, &format!("not accepted: {authorization}")));
        }
        let due = state
            .faults
            .iter()
            .position(|(method, _)| *method == call.method);
        let fault = due
            .and_then(|index| state.faults.remove(index))
            .map(|(_, fault)| fault);
        match &fault {
            Some(Fault::Status(status)) => {
                return Some(error(*status, &format!("sorry, {authorization}")));
            }
            Some(Fault::Body(body)) => return Some((200, body.clone())),
            Some(Fault::Meanwhile(change)) => change(&mut state),
            Some(Fault::Hang) | None => {}
        }
        let answer = state.answer(call);
        if let Err(why) = self.check(call, &answer) {
            (state.violations).push(format!("{} {}: {why}", call.method, call.path));
        }
        (!matches!(fault, Some(Fault::Hang))).then_some(answer)
    }

    /// Errors are left out: the description has their `id` as a number, and OCM sends a string.
    fn check(&self, call: &Call, (status, body): &Answer) -> Result<(), String> {
        let Some(description) = &self.description else {
            return Ok(());
        };
        let operation = description.operation(&call.method, &call.path)?;
        operation.check_request(call.query.keys(), &call.body)?;
        if *status < 300 {
            operation.check_reply(*status, body)?;
        }
        Ok(())
    }
}
