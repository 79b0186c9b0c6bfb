//! What pages read from: the same feed as `hostel status`, and connections to hosted clusters.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_fleet::{Feed, Overview};
use hostel_local::home::Home;
use hostel_reconcile::{Connection, ObjectKey, describe};
use parking_lot::Mutex;

const RETRY: Duration = Duration::from_secs(5);
/// For one part of a page, so that a cluster that does not answer costs only that part.
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// After this its kubeconfig is read again.
const GUEST_LIFE: Duration = Duration::from_secs(60);

pub struct Source {
    pub management: Connection,
    pub home: Option<Home>,
    pub namespace: Option<String>,
    feed: OnceLock<Feed>,
    /// Why there is no feed yet.
    refusal: Mutex<Option<String>>,
    has_changed: Arc<AtomicBool>,
    overview: Mutex<Arc<Overview>>,
    guests: Mutex<HashMap<ObjectKey, (Instant, Connection)>>,
}

pub async fn in_time<T, E: Into<anyhow::Error>>(
    request: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    tokio::time::timeout(TIME_LIMIT, request)
        .await
        .context("no answer in time")?
        .map_err(Into::into)
}

impl Source {
    pub fn start(
        management: Connection,
        home: Option<Home>,
        namespace: Option<String>,
    ) -> Arc<Self> {
        let source = Arc::new(Self {
            management,
            home,
            namespace,
            feed: OnceLock::new(),
            refusal: Mutex::default(),
            has_changed: Arc::new(AtomicBool::new(true)),
            overview: Mutex::default(),
            guests: Mutex::default(),
        });
        tokio::spawn(source.clone().open());
        source
    }

    async fn open(self: Arc<Self>) {
        let feed = loop {
            match Feed::open(&self.management, self.namespace.as_deref()).await {
                Ok(feed) => break feed,
                Err(error) => *self.refusal.lock() = Some(describe(error.as_ref())),
            }
            tokio::time::sleep(RETRY).await;
        };
        let has_changed = self.has_changed.clone();
        feed.on_change(move || has_changed.store(true, Ordering::SeqCst));
        self.feed.get_or_init(|| feed);
    }

    /// The error is `None` while the first lists are on their way.
    pub fn fleet(&self) -> Result<(&Feed, Arc<Overview>), Option<String>> {
        let feed = self.feed.get().ok_or_else(|| self.refusal.lock().clone())?;
        let mut overview = self.overview.lock();
        if self.has_changed.swap(false, Ordering::SeqCst) {
            *overview = Arc::new(feed.overview());
        }
        Ok((feed, overview.clone()))
    }

    /// With the operator's credentials, which neither wake a cluster nor keep it awake.
    pub async fn guest(&self, cluster: &HostedCluster) -> Result<Connection> {
        if cluster.is_down_on_purpose() {
            bail!("the cluster is not running, and looking does not wake it; `hostel wake` does");
        }
        let key = ObjectKey::of(cluster);
        self.guests
            .lock()
            .retain(|_, it| it.0.elapsed() < GUEST_LIFE);
        if let Some((_, known)) = self.guests.lock().get(&key) {
            return Ok(known.clone());
        }
        let guest = in_time(hostel_fleet::connect(&self.management, cluster)).await?;
        let guest = guest.context("the cluster has no kubeconfig yet")?;
        self.guests
            .lock()
            .insert(key, (Instant::now(), guest.clone()));
        Ok(guest)
    }
}
