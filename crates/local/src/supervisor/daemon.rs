//! The daemon: answers requests, and has one keeper for each unit.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Notify, RwLock, watch};

use super::keeper::Keeper;
use super::protocol::{self, Envelope, Reply, Request};
use super::{DAEMON_LOG, Error, LOCK, Supervisor, Unit, UnitState, log, log_path, process, unit};
use crate::home::{self, Home, failed_to};

const HOUSEKEEPING: Duration = Duration::from_secs(2);

/// Runs the home's stored units and serves requests until it is shut down. Returns at once if the home has a daemon.
pub async fn serve(home: Home) -> Result<(), Error> {
    let mut _lock = loop {
        if let Some(lock) = home.try_lock(LOCK)? {
            break lock;
        }
        if Supervisor::connect(&home).await?.is_some() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    home::create_private_dir(&super::directory(&home))?;
    let socket = protocol::socket_path(&home);
    let mut listener = protocol::listen(&home).map_err(failed_to("listen on", &socket))?;
    let daemon = Arc::new(Daemon::resume(home)?);

    let mut housekeeping = tokio::time::interval(HOUSEKEEPING);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(tokio::spawn(Arc::clone(&daemon).converse(stream))),
                // Out of file descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            _ = housekeeping.tick() => {
                if socket.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                    if !daemon.home.exists() {
                        // The home was deleted, and nobody could ever ask for these processes to stop.
                        daemon.stop_all().await;
                        return Ok(());
                    }
                    let _ = home::create_private_dir(&super::directory(&daemon.home));
                    listener = protocol::listen(&daemon.home).unwrap_or(listener);
                }
                // It is free only if its file was deleted.
                if daemon.home.exists() && let Ok(Some(lock)) = daemon.home.try_lock(LOCK) {
                    _lock = lock;
                }
                daemon.restore_files();
                daemon.trim_logs();
            }
            () = daemon.finished.notified() => {
                let _ = fs::remove_file(&socket);
                return Ok(());
            }
        }
    }
}

struct Daemon {
    home: Home,
    slots: parking_lot::Mutex<BTreeMap<String, Arc<Slot>>>,
    closing: AtomicBool,
    /// Shared by changes to units, and taken alone by the shutdown.
    changes: RwLock<()>,
    finished: Notify,
}

/// Changes to one unit take turns. Its state can be read meanwhile, and other units do not wait.
#[derive(Default)]
struct Slot {
    keeper: Mutex<Option<Keeper>>,
    state: watch::Sender<Option<UnitState>>,
}

impl Daemon {
    fn resume(home: Home) -> Result<Self, Error> {
        let mut units = Vec::new();
        for stored in Unit::stored(&home) {
            match stored {
                Ok(unit) => units.push(unit),
                Err(newer @ home::Error::Newer { .. }) => return Err(newer.into()),
                // Whoever wants the unit will send it again.
                Err(error) => tracing::warn!("{error}"),
            }
        }
        let start = |unit: Unit| {
            let (name, state) = (unit.name.clone(), watch::Sender::default());
            let keeper = Mutex::new(Some(Keeper::start(home.clone(), unit, state.clone())));
            (name, Arc::new(Slot { keeper, state }))
        };
        let slots = parking_lot::Mutex::new(units.into_iter().map(start).collect());
        Ok(Self {
            home,
            slots,
            closing: AtomicBool::new(false),
            changes: RwLock::new(()),
            finished: Notify::new(),
        })
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream) {
        let request = match protocol::receive::<Envelope>(&mut stream).await {
            Ok(Envelope {
                request: request @ (Request::Ping | Request::Shutdown),
                ..
            }) => Some(request),
            Ok(Envelope { version, request }) if version <= protocol::VERSION => Some(request),
            _ => None,
        };
        let is_last = matches!(request, Some(Request::Shutdown));
        let answer = match request {
            Some(request) => self.answer(request).await,
            None => Err(Error::Refused(
                "an older hostel is running in this home; run `hostel down`, then `hostel up`"
                    .to_owned(),
            )),
        };
        let reply = match answer {
            Ok(units) => Reply::Done {
                pid: std::process::id(),
                units,
            },
            Err(Error::ShuttingDown) => Reply::ShuttingDown,
            Err(error) => Reply::Failed(error.to_string()),
        };
        let _ = protocol::send(&mut stream, &reply).await;
        if is_last {
            self.finished.notify_one();
        }
    }

    async fn answer(&self, request: Request) -> Result<Vec<UnitState>, Error> {
        match request {
            Request::Ping => self.check_open()?,
            Request::Ensure(unit) => return Ok(self.ensure(unit).await?.into_iter().collect()),
            Request::State(name) => {
                let state = self
                    .slots
                    .lock()
                    .get(&name)
                    .and_then(|slot| slot.state.borrow().clone());
                return Ok(state
                    .into_iter()
                    .map(|state| UnitState {
                        log_tail: log::tail(&state.log),
                        ..state
                    })
                    .collect());
            }
            Request::List => return Ok(self.states()),
            Request::Remove(name) => self.remove(&name).await?,
            Request::Shutdown => self.stop_all().await,
        }
        Ok(Vec::new())
    }

    async fn ensure(&self, unit: Unit) -> Result<Option<UnitState>, Error> {
        let slot = self.slot(&unit.name)?;
        let _change = self.changes.read().await;
        self.check_open()?;
        let mut keeper = slot.keeper.lock().await;
        if keeper.as_ref().is_none_or(|keeper| keeper.unit != unit) {
            // Stopped before the new unit is stored, so that a successor cannot take the old process for the new one.
            let earlier = keeper.as_ref().map(|keeper| keeper.unit.clone());
            if let Some(outdated) = keeper.take() {
                outdated.stop().await;
            }
            // If the change cannot be stored, as on a full disk, the unit that is stored runs on.
            let stored = unit.store(&self.home);
            let unit = if stored.is_ok() { Some(unit) } else { earlier };
            *keeper = unit.map(|it| Keeper::start(self.home.clone(), it, slot.state.clone()));
            stored?;
        }
        Ok(slot.state.borrow().clone())
    }

    async fn remove(&self, name: &str) -> Result<(), Error> {
        let slot = self.slot(name)?;
        let _change = self.changes.read().await;
        self.check_open()?;
        let mut keeper = slot.keeper.lock().await;
        if let Some(keeper) = keeper.take() {
            keeper.stop().await;
        }
        for path in [
            unit::file_of(&self.home, name),
            process::record_path(&self.home, name),
        ] {
            match fs::remove_file(&path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(failed_to("remove", &path)(cause).into());
                }
                _ => {}
            }
        }
        log::remove(&log_path(&self.home, name));
        slot.state.send_replace(None);
        let mut slots = self.slots.lock();
        // More holders than the map and this call means that another change is waiting its turn.
        if Arc::strong_count(&slot) == 2 {
            slots.remove(name);
        }
        Ok(())
    }

    async fn stop_all(&self) {
        self.closing.store(true, Ordering::SeqCst);
        let _alone = self.changes.write().await;
        let slots: Vec<Arc<Slot>> = self.slots.lock().values().cloned().collect();
        let mut stops = Vec::new();
        for slot in slots {
            stops.extend(
                slot.keeper
                    .lock()
                    .await
                    .take()
                    .map(|keeper| (keeper.unit.stop_order, keeper.stop())),
            );
        }
        in_order(stops).await;
    }

    fn slot(&self, name: &str) -> Result<Arc<Slot>, Error> {
        unit::check_name(name)?;
        self.check_open()?;
        Ok(Arc::clone(
            self.slots.lock().entry(name.to_owned()).or_default(),
        ))
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.closing.load(Ordering::SeqCst) {
            Err(Error::ShuttingDown)
        } else {
            Ok(())
        }
    }

    fn states(&self) -> Vec<UnitState> {
        self.slots
            .lock()
            .values()
            .filter_map(|slot| slot.state.borrow().clone())
            .collect()
    }

    /// Writes back unit files and process records that were deleted or damaged. Without them the next
    /// daemon would forget a unit, or start it twice. What fails now is tried again at the next call.
    fn restore_files(&self) {
        let slots: Vec<Arc<Slot>> = self.slots.lock().values().cloned().collect();
        for slot in slots {
            if let Ok(keeper) = slot.keeper.try_lock()
                && let Some(Keeper { unit, .. }) = &*keeper
                && self.home.exists()
            {
                let _ = unit.store(&self.home);
                // The borrow keeps the keeper from reporting an end, and so from starting a successor.
                let state = slot.state.borrow();
                if let Some(pid) = state.as_ref().and_then(|state| state.pid) {
                    let _ = process::restore_record(&self.home, &unit.name, pid);
                }
            }
        }
    }

    fn trim_logs(&self) {
        for path in self
            .states()
            .into_iter()
            .map(|state| state.log)
            .chain([log_path(&self.home, DAEMON_LOG)])
        {
            log::trim(&path);
        }
    }
}

/// Runs the futures from the lowest order up, those of one order together.
pub(super) async fn in_order<F: Future>(steps: impl IntoIterator<Item = (i32, F)>) {
    let mut waves: BTreeMap<i32, Vec<F>> = BTreeMap::new();
    for (order, step) in steps {
        waves.entry(order).or_default().push(step);
    }
    for wave in waves.into_values() {
        join_all(wave).await;
    }
}
