//! One API server, and the watches that all controllers share on it.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
};

use kube::{
    Client, Config,
    api::ApiResource,
    client::ClientBuilder,
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::AbortHandle};
use tower::layer::layer_fn;

use crate::{
    Cache, Filter, Object, Referenced, Shard,
    cache::{Budget, Sink, Store},
    describe, events,
    fence::Fenced,
    http2,
    referenced::Slots,
    request::{ConcurrencyLimit, Unanswered},
    watch::Watch,
};

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("it is not a kubeconfig")]
    Unreadable,
    #[error(
        "it runs a command or reads a file; only embedded certificates and tokens are accepted"
    )]
    NotSelfContained,
    #[error("{0}")]
    Unusable(String),
}

#[derive(Default)]
struct Watches {
    by_type: HashMap<(TypeId, Filter), Arc<dyn Any + Send + Sync>>,
    sinks: Vec<(ApiResource, Arc<dyn Sink>)>,
    tasks: Vec<AbortHandle>,
    closed: bool,
}

impl Watches {
    fn spawn(&mut self, watch: Watch) {
        if !self.closed {
            self.tasks
                .push(tokio::spawn(watch.keep_going()).abort_handle());
        }
    }

    fn shared<T: Send + Sync + 'static>(
        &mut self,
        filter: &Filter,
        start: impl FnOnce(&mut Self) -> Arc<T>,
    ) -> Arc<T> {
        let key = (TypeId::of::<T>(), filter.clone());
        if let Some(Ok(found)) = self.by_type.get(&key).cloned().map(Arc::downcast) {
            return found;
        }
        let started = start(self);
        self.by_type.insert(key, started.clone());
        started
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
        self.sinks.iter().for_each(|(_, sink)| sink.close());
    }
}

/// Cheap to clone. Its watches end when the last clone goes, or on [`Connection::close`].
#[derive(Clone)]
pub struct Connection {
    client: Client,
    pub(crate) manager: &'static str,
    pub(crate) shard: Shard,
    watches: Arc<Mutex<Watches>>,
    budget: Option<Arc<Budget>>,
    pub(crate) events_under_way: Arc<Semaphore>,
    pub(crate) unanswered: Arc<Unanswered>,
    pub(crate) concurrency: Option<Arc<ConcurrencyLimit>>,
}

impl Connection {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            manager: "hostel",
            shard: Shard::default(),
            watches: Arc::default(),
            budget: None,
            unanswered: Arc::default(),
            concurrency: Some(Arc::new(ConcurrencyLimit::new())),
            events_under_way: Arc::new(Semaphore::new(events::MAX_UNDER_WAY)),
        }
    }

    pub fn from_config(mut config: Config) -> Result<Self, ConnectError> {
        // Queues retry with fresh state; and an eviction's 429 is an answer, not a fault.
        config.default_retry = false;
        let builder = ClientBuilder::try_from(config)
            .map_err(|error| ConnectError::Unusable(describe(&error)))?;
        Ok(Self::new(builder.with_layer(&layer_fn(Fenced)).build()))
    }

    /// For a kubeconfig from a Secret, which must not make us run or read anything.
    pub async fn from_kubeconfig(text: &str) -> Result<Self, ConnectError> {
        Self::from_config(Self::self_contained(text).await?)
    }

    /// [`Self::from_kubeconfig`], with all requests and watches on one HTTP/2 connection. It cannot
    /// exec or forward ports.
    pub(crate) async fn multiplexed(text: &str) -> Result<Self, ConnectError> {
        let config = Self::self_contained(text).await?;
        let client = http2::client(&config);
        Ok(Self::new(client.map_err(|error| {
            ConnectError::Unusable(describe(&*error))
        })?))
    }

    /// Parses a kubeconfig from a Secret. It may not run a command or name a file.
    pub fn parse_kubeconfig(text: &str) -> Result<Kubeconfig, ConnectError> {
        let kubeconfig = Kubeconfig::from_yaml(text).map_err(|_| ConnectError::Unreadable)?;
        let mut users = kubeconfig
            .auth_infos
            .iter()
            .filter_map(|named| named.auth_info.as_ref());
        let mut clusters = kubeconfig
            .clusters
            .iter()
            .filter_map(|named| named.cluster.as_ref());
        let reaches_out = users.any(|user| {
            let files = [&user.token_file, &user.client_certificate, &user.client_key];
            user.exec.is_some()
                || user.auth_provider.is_some()
                || files.iter().any(|file| file.is_some())
        }) || clusters.any(|cluster| cluster.certificate_authority.is_some());
        if reaches_out {
            return Err(ConnectError::NotSelfContained);
        }
        Ok(kubeconfig)
    }

    async fn self_contained(text: &str) -> Result<Config, ConnectError> {
        let kubeconfig = Self::parse_kubeconfig(text)?;
        let config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        let mut config = config.map_err(|error| ConnectError::Unusable(describe(&error)))?;
        // HTTPS_PROXY is meant for downloads; control planes are reached directly.
        config.proxy_url = None;
        Ok(config)
    }

    /// Lets the caches that are started from now on take about `bytes` of memory together. One
    /// that needs more stops being live, and tries again later.
    pub fn bounded(self, bytes: usize) -> Self {
        Self {
            budget: Some(Budget::new(bytes)),
            ..self
        }
    }

    /// The same connection and caches, applying as another field manager.
    pub fn as_manager(&self, manager: &'static str) -> Self {
        Self {
            manager,
            ..self.clone()
        }
    }

    /// The same connection and caches, for requests that must not wait behind others.
    pub(crate) fn without_turns(&self) -> Self {
        Self {
            concurrency: None,
            ..self.clone()
        }
    }

    /// For what the methods here do not cover. Its requests have no time limit.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn cache<K: Object>(&self) -> Cache<K> {
        self.cache_where(Filter::default())
    }

    /// Starts a watch, or shares the one with the same kind and filter.
    pub fn cache_where<K: Object>(&self, filter: Filter) -> Cache<K> {
        Cache(self.watches.lock().shared(&filter, |watches| {
            let store = Arc::new(Store::<K>::new(filter.clone(), self.budget.clone()));
            self.start(
                watches,
                ApiResource::erase::<K>(&()),
                filter.clone(),
                store.clone(),
            );
            store
        }))
    }

    fn start(
        &self,
        watches: &mut Watches,
        resource: ApiResource,
        filter: Filter,
        sink: Arc<dyn Sink>,
    ) {
        watches.sinks.push((resource.clone(), Arc::clone(&sink)));
        watches.spawn(Watch {
            client: self.client.clone(),
            resource,
            filter,
            metadata_only: false,
            handle: Box::new(move |event| sink.watched(event)),
        });
    }

    pub fn referenced<K: Object>(&self) -> Referenced<K> {
        let shared = self.watches.lock().shared(&Filter::default(), |watches| {
            let slots = Arc::new(Slots::<K>::new());
            let sink = Arc::clone(&slots);
            watches.spawn(Watch {
                client: self.client.clone(),
                resource: ApiResource::erase::<K>(&()),
                filter: Filter::default(),
                metadata_only: true,
                handle: Box::new(move |event| {
                    event.into_iter().for_each(|event| sink.watched(event));
                    Ok(())
                }),
            });
            slots
        });
        Referenced {
            connection: self.clone(),
            shared,
        }
    }

    /// Ends all watches, even if clones remain.
    pub fn close(&self) {
        let mut closed = Watches::default();
        closed.closed = true;
        let ended = std::mem::replace(&mut *self.watches.lock(), closed);
        drop(ended);
    }

    pub(crate) fn sinks(&self, resource: &ApiResource) -> Vec<Arc<dyn Sink>> {
        let watches = self.watches.lock();
        watches
            .sinks
            .iter()
            .filter(|(kind, _)| kind == resource)
            .map(|(_, sink)| Arc::clone(sink))
            .collect()
    }
}
