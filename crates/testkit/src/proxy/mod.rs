//! A proxy on loopback that stands between clients and a real API server, and makes things go wrong.
//!
//! The seed fixes the order of the faults. Which request meets which also depends on timing.

mod faults;
mod relay;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use http::{Method, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::faults::Dealer;
pub use self::faults::{Dice, Fault};
use crate::eventually;

/// A request, as the proxy got it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The name that [`FaultProxy::kubeconfig`] was given.
    pub client: String,
    pub method: Method,
    pub path: String,
}

/// A request other than a read, and what became of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub call: Call,
    pub fault: Option<Fault>,
    /// What the API server answered, whatever the client was told. `None` unless it has.
    pub status: Option<StatusCode>,
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            call,
            fault,
            status,
        } = self;
        write!(f, "{} {} {}", call.client, call.method, call.path)?;
        status.iter().try_for_each(|it| write!(f, " {it:?}"))?;
        fault.iter().try_for_each(|it| write!(f, " {it:?}"))
    }
}

/// Stops when it is dropped.
pub struct FaultProxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    upstream: Client,
    /// By bearer token. Without one nobody gets the upstream's credentials.
    clients: Mutex<BTreeMap<String, String>>,
    dealer: Mutex<Dealer>,
    gates: Mutex<Vec<Gate>>,
    /// By path.
    overlays: Mutex<BTreeMap<String, Value>>,
    journal: watch::Sender<Journal>,
}

#[derive(Default)]
struct Journal {
    writes: Vec<Write>,
    /// How many of them may yet reach the API server.
    under_way: usize,
}

struct Gate {
    stops: Box<dyn Fn(&Call) -> bool + Send>,
    caught: Arc<Mutex<Vec<Call>>>,
    /// Closed when the [`Hold`] is dropped.
    held: watch::Receiver<()>,
}

/// Keeps requests back until it is dropped. Writes then go on even if their client has given up or died.
pub struct Hold {
    caught: Arc<Mutex<Vec<Call>>>,
    _holding: watch::Sender<()>,
}

impl Hold {
    /// Waits until it has caught such a request.
    pub async fn catches(&self, what: &str, wanted: impl Fn(&Call) -> bool) {
        eventually(what, || async {
            self.caught.lock().iter().any(&wanted).then_some(())
        })
        .await;
    }
}

impl FaultProxy {
    /// Passes requests on with the credentials of `kubeconfig`, at first without faults.
    pub async fn start(kubeconfig: &str, seed: u64) -> Self {
        let kubeconfig = Kubeconfig::from_yaml(kubeconfig).unwrap();
        let options = KubeConfigOptions::default();
        let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
        let mut config = config.unwrap();
        config.proxy_url = None;
        config.default_retry = false;
        let shared = Arc::new(Shared {
            upstream: Client::try_from(config).unwrap(),
            clients: Mutex::default(),
            dealer: Mutex::new(Dealer::new(seed)),
            gates: Mutex::default(),
            overlays: Mutex::default(),
            journal: watch::Sender::default(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut server = JoinSet::new();
        server.spawn(serve(listener, shared.clone()));
        Self {
            address,
            shared,
            _server: server,
        }
    }

    /// A kubeconfig whose requests are recorded as those of `client`.
    pub fn kubeconfig(&self, client: &str) -> String {
        let token = format!("{:032x}", rand::random::<u128>());
        let server = format!("http://{}", self.address);
        let kubeconfig = json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": client}}],
            "clusters": [{"name": "proxy", "cluster": {"server": server}}],
            "users": [{"name": client, "user": {"token": token}}],
        });
        self.shared.clients.lock().insert(token, client.to_owned());
        kubeconfig.to_string()
    }

    /// From now on some requests meet one of these faults, and none any other.
    pub fn inject(&self, kinds: &[Fault]) {
        self.shared.dealer.lock().play_with(kinds);
    }

    /// How often each fault has struck.
    pub fn injected(&self) -> BTreeMap<Fault, usize> {
        self.shared.dealer.lock().dealt.clone()
    }

    pub fn hold(&self, stops: impl Fn(&Call) -> bool + Send + 'static) -> Hold {
        let (holding, held) = watch::channel(());
        let caught = Arc::<Mutex<Vec<Call>>>::default();
        self.shared.gates.lock().push(Gate {
            stops: Box::new(stops),
            caught: caught.clone(),
            held,
        });
        Hold {
            caught,
            _holding: holding,
        }
    }

    /// Makes a read of the Secret at `path` return this `data`, or with `None` its own again.
    /// Lists and watches keep the true one. This is how a client is sent to a second proxy.
    pub fn overlay(&self, path: &str, data: Option<Value>) {
        let mut overlays = self.shared.overlays.lock();
        overlays.remove(path);
        overlays.extend(data.map(|data| (path.to_owned(), data)));
    }

    /// In the order in which they came.
    pub fn writes(&self) -> Vec<Write> {
        self.shared.journal.borrow().writes.clone()
    }

    /// Returns as the `count`th write comes in, before it has been answered.
    pub async fn writes_reach(&self, count: usize) {
        self.until(|journal| journal.writes.len() >= count).await;
    }

    /// Waits until no write is late, held or on its way.
    pub async fn drained(&self) {
        self.until(|journal| journal.under_way == 0).await;
    }

    async fn until(&self, reached: impl Fn(&Journal) -> bool) {
        let mut journal = self.shared.journal.subscribe();
        journal.wait_for(reached).await.unwrap();
    }
}

async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        // A watch sends many small pieces.
        let _ = stream.set_nodelay(true);
        let shared = shared.clone();
        let service = service_fn(move |request| relay::answer(shared.clone(), request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}
