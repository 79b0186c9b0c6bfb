//! Listens in place of each sleeping cluster's API server, and tells the controller when a user calls.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hostel_reconcile::{ObjectKey, Queue, plane_of};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, oneshot, watch},
    time::{Instant, sleep},
};

use super::{
    client::{WAKER_SOURCE, dial},
    request::{self, Facade},
};
use crate::{Plane, Runtime, RuntimeError, planner::Desired};

/// Requests wake one cluster at most this many times within this long.
const WAKE_UPS: (usize, Duration) = (10, Duration::from_secs(600));
/// Connections that are held for one cluster. More are closed.
const MAX_HELD: usize = 128;
/// Time for every node of the management cluster to learn that a Service no longer leads here.
const LINGER: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

type WakeUps = Arc<Mutex<Vec<Instant>>>;

pub(super) struct Waker {
    cluster: ObjectKey,
    runtime: Arc<dyn Runtime>,
    queue: Queue,
    facade: Mutex<Arc<Facade>>,
    is_called: AtomicBool,
    is_ready: watch::Sender<bool>,
    wake_ups: WakeUps,
}

struct Listening {
    waker: Arc<Waker>,
    port: u16,
    /// Dropping it closes the socket. Connections that were accepted go on.
    _open: oneshot::Sender<()>,
}

pub(crate) struct Wakers {
    runtime: Arc<dyn Runtime>,
    queue: Queue,
    listening: Mutex<HashMap<ObjectKey, Listening>>,
    wake_ups: Mutex<HashMap<ObjectKey, WakeUps>>,
}

impl Wakers {
    /// A cluster that is called is pushed to `queue`.
    pub fn new(runtime: Arc<dyn Runtime>, queue: Queue) -> Self {
        Self {
            runtime,
            queue,
            listening: Mutex::default(),
            wake_ups: Mutex::default(),
        }
    }

    pub fn is_called(&self, cluster: &ObjectKey) -> bool {
        self.listening
            .lock()
            .get(cluster)
            .is_some_and(|it| it.waker.is_called.load(Ordering::SeqCst))
    }

    pub fn forget(&self, cluster: &ObjectKey) {
        self.listening.lock().remove(cluster);
        self.wake_ups.lock().remove(cluster);
    }

    pub async fn hold(&self, cluster: &ObjectKey, desired: &Desired) -> Result<(), RuntimeError> {
        let facade = Arc::new(Facade::of(desired));
        let known = self
            .listening
            .lock()
            .get(cluster)
            .map(|it| (it.waker.clone(), it.port));
        let port = match known {
            Some((waker, port)) => {
                *waker.facade.lock() = facade;
                waker.is_ready.send_replace(false);
                port
            }
            None => {
                let listener = self.runtime.listen_in_place(&desired.plane).await?;
                let port = listener
                    .local_addr()
                    .map_err(|error| RuntimeError::Failed(error.to_string()))?
                    .port();
                let waker = Arc::new(Waker {
                    cluster: cluster.clone(),
                    runtime: self.runtime.clone(),
                    queue: self.queue.clone(),
                    facade: Mutex::new(facade),
                    is_called: AtomicBool::new(false),
                    is_ready: watch::Sender::new(false),
                    wake_ups: self
                        .wake_ups
                        .lock()
                        .entry(cluster.clone())
                        .or_default()
                        .clone(),
                });
                let (open, closed) = oneshot::channel();
                tokio::spawn(waker.clone().listen(listener, closed));
                self.listening.lock().insert(
                    cluster.clone(),
                    Listening {
                        waker,
                        port,
                        _open: open,
                    },
                );
                port
            }
        };
        self.runtime.divert(&desired.plane, Some(port)).await
    }

    /// Returns whether it has stopped listening just now.
    pub async fn release(
        &self,
        cluster: &ObjectKey,
        plane: &Plane,
        takes_over: bool,
    ) -> Result<bool, RuntimeError> {
        if let Some(listening) = self.listening.lock().get(cluster) {
            listening.waker.is_ready.send_replace(true);
        }
        if takes_over {
            // Also without a listener, since an operator that has ended may have left the diversion.
            self.runtime.divert(plane, None).await?;
        }
        Ok(takes_over && self.listening.lock().remove(cluster).is_some())
    }
}

impl Waker {
    async fn listen(self: Arc<Self>, listener: TcpListener, closed: oneshot::Receiver<()>) {
        let places = Arc::new(Semaphore::new(MAX_HELD));
        let take = |stream: TcpStream| {
            // While no API server shares the port, the waker's own call comes back to it.
            let is_own = stream.peer_addr().is_ok_and(|it| it.ip() == WAKER_SOURCE);
            if let (false, Ok(place)) = (is_own, places.clone().try_acquire_owned()) {
                let waker = self.clone();
                tokio::spawn(async move { request::serve(&waker, stream, place).await });
            }
        };
        let accept = async {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => take(stream),
                    Err(_) => sleep(PAUSE_AFTER_ERROR).await,
                }
            }
        };
        let end = async {
            closed.await.ok();
            if self.runtime.is_orchestrated() {
                sleep(LINGER).await;
            }
        };
        tokio::select! {
            () = accept => {}
            () = end => {}
        }
        // Closing would reset what the kernel has accepted meanwhile.
        let Ok(listener) = listener.into_std() else {
            return;
        };
        let late = Vec::from_iter(listener.incoming().map_while(Result::ok));
        drop(listener);
        late.into_iter()
            .filter_map(|it| {
                it.set_nonblocking(true)
                    .and_then(|()| TcpStream::from_std(it))
                    .ok()
            })
            .for_each(take);
    }

    pub fn facade(&self) -> Arc<Facade> {
        self.facade.lock().clone()
    }

    pub fn is_ready(&self) -> bool {
        *self.is_ready.borrow()
    }

    pub async fn readiness(&self) {
        self.is_ready.subscribe().wait_for(|it| *it).await.ok();
    }

    /// Asks the controller to wake the cluster, unless that has happened too often.
    pub fn call(&self) -> bool {
        let mut wake_ups = self.wake_ups.lock();
        if !self.is_called.load(Ordering::SeqCst) {
            wake_ups.retain(|it| it.elapsed() < WAKE_UPS.1);
            if wake_ups.len() >= WAKE_UPS.0 {
                return false;
            }
            wake_ups.push(Instant::now());
            self.is_called.store(true, Ordering::SeqCst);
            self.queue.push(self.cluster.clone(), "a request");
        }
        true
    }

    /// Connects to the copy that the operator's probe has found ready, which is the first that listens.
    pub async fn dial(&self) -> io::Result<TcpStream> {
        for address in self.runtime.api_servers(&plane_of(&self.cluster)) {
            if let Ok(stream) = dial(&*self.runtime, address).await {
                return Ok(stream);
            }
        }
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}
