//! Starting, asking and stopping a home's daemon.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::libc;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::daemon::in_order;
use super::process::{Identity, Process};
use super::protocol::{self, Envelope, Reply, Request};
use super::{DAEMON_LOG, Error, LOCK, Unit, UnitState, log, log_path};
use crate::home::Home;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for every unit to use up its stop timeout; it only keeps a frozen daemon from freezing its callers.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);
const MOMENT: Duration = Duration::from_millis(3);

/// A handle on a home's daemon. It holds no connection, so it also serves the daemon's successors.
#[derive(Clone, Debug)]
pub struct Supervisor {
    home: Home,
    pid: u32,
}

impl Supervisor {
    /// Starts this program's `supervise` command, unless the home has a daemon.
    pub async fn ensure_running(home: &Home) -> Result<Self, Error> {
        // The link still works after an upgrade has replaced the file, but the real name reads better in `ps`.
        let program = std::env::current_exe().ok().filter(|path| path.exists());
        Self::ensure_running_with(home, program.unwrap_or_else(|| "/proc/self/exe".into())).await
    }

    pub async fn ensure_running_with(
        home: &Home,
        program: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        if let Some(running) = Self::connect(home).await? {
            return Ok(running);
        }
        home.create()?;
        let program = program.as_ref();
        let log = log_path(home, DAEMON_LOG);
        let mut daemon = detach(home, program, &log)
            .map_err(|cause| Error::NotStarted(format!("{}: {cause}", program.display())))?;
        let answering = async {
            loop {
                // Looked at first, because a daemon also ends when it finds that another won the race.
                let has_ended = !matches!(daemon.try_wait(), Ok(None));
                match Self::connect(home).await? {
                    Some(running) => return Ok(running),
                    None if has_ended => {
                        return Err(Error::NotStarted(
                            log::tail(&log)
                                .lines()
                                .last()
                                .unwrap_or("it ended at once")
                                .to_owned(),
                        ));
                    }
                    None => sleep(MOMENT).await,
                }
            }
        };
        let silent = |_| Error::NotStarted(format!("it does not answer; see {}", log.display()));
        timeout(START_TIMEOUT, answering).await.map_err(silent)?
    }

    /// Replaces a daemon that was killed, but not one that was told to stop.
    pub async fn revive(home: &Home) -> Result<Self, Error> {
        match Self::connect(home).await? {
            Some(running) => Ok(running),
            // Stopping removes the socket.
            None if protocol::socket_path(home).exists() => Self::ensure_running(home).await,
            None => Err(Error::Stopped),
        }
    }

    /// `None` if the home has no daemon.
    pub async fn connect(home: &Home) -> Result<Option<Self>, Error> {
        match ask(home, Request::Ping).await {
            Ok((pid, _)) => Ok(Some(Self {
                home: home.clone(),
                pid,
            })),
            Err(Error::Unreachable(cause)) if is_absent(&cause) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// [`Self::connect`], which also waits for a daemon that is putting its deleted socket back.
    pub async fn find(home: &Home) -> Result<Option<Self>, Error> {
        loop {
            let found = Self::connect(home).await?;
            if found.is_some() || home.try_lock(LOCK)?.is_some() {
                return Ok(found);
            }
            sleep(MOMENT).await;
        }
    }

    /// The daemon's process ID when this handle was made.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Starts the unit, or restarts it if it changed. A program that cannot start shows in the state.
    pub async fn ensure(&self, unit: &Unit) -> Result<UnitState, Error> {
        let state = ask(&self.home, Request::Ensure(unit.clone()))
            .await?
            .1
            .pop();
        state.ok_or_else(|| Error::Unreachable(ErrorKind::InvalidData.into()))
    }

    pub async fn state(&self, name: &str) -> Result<Option<UnitState>, Error> {
        Ok(ask(&self.home, Request::State(name.to_owned()))
            .await?
            .1
            .pop())
    }

    /// Every unit, by name.
    pub async fn list(&self) -> Result<Vec<UnitState>, Error> {
        Ok(ask(&self.home, Request::List).await?.1)
    }

    /// Stops the unit and forgets it, with its log. An unknown name is no error.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        ask(&self.home, Request::Remove(name.to_owned()))
            .await
            .map(drop)
    }

    /// See [`stop`].
    pub async fn shutdown(&self) -> Result<(), Error> {
        stop(&self.home).await
    }
}

/// Stops the home's units in order and then its daemon, also if that was killed. The next daemon starts the units again.
pub async fn stop(home: &Home) -> Result<(), Error> {
    if !home.exists() {
        return Ok(());
    }
    let _lock = loop {
        match ask(home, Request::Shutdown).await {
            Ok((pid, _)) => {
                if let Some(daemon) = Identity::of(pid).filter(|_| pid != std::process::id()) {
                    let _ = timeout(Duration::from_secs(10), daemon.ended(MOMENT)).await;
                }
            }
            Err(Error::Unreachable(cause)) if is_absent(&cause) => {}
            Err(error) => return Err(error),
        }
        match home.try_lock(LOCK)? {
            Some(lock) => break lock,
            None => sleep(MOMENT).await,
        }
    };
    // A killed daemon's, which would invite a successor.
    let _ = std::fs::remove_file(protocol::socket_path(home));
    let units: Vec<Unit> = Unit::stored(home).into_iter().flatten().collect();
    let mut stops = Vec::new();
    for unit in &units {
        stops.extend(
            Process::adopt(home, &unit.name).map(|orphan| (unit.stop_order, orphan.stop(unit))),
        );
    }
    in_order(stops).await;
    Ok(())
}

/// The names of the units whose processes are alive, with or without a daemon.
pub fn running_units(home: &Home) -> Vec<String> {
    let names = Unit::stored(home)
        .into_iter()
        .flatten()
        .map(|unit| unit.name);
    names
        .filter(|name| Process::adopt(home, name).is_some())
        .collect()
}

/// Has the next daemon start the chosen units from `program`. Does nothing while a daemon runs.
pub fn repoint(
    home: &Home,
    program: &Path,
    is_chosen: impl Fn(&Unit) -> bool,
) -> Result<(), Error> {
    let Some(_lock) = home.try_lock(LOCK)? else {
        return Ok(());
    };
    for unit in Unit::stored(home).into_iter().flatten().filter(is_chosen) {
        Unit {
            program: program.to_owned(),
            ..unit
        }
        .store(home)?;
    }
    Ok(())
}

fn detach(home: &Home, program: &Path, log: &Path) -> io::Result<Child> {
    let output = log::open(log)?;
    let mut command = Command::new(program);
    command
        .arg("supervise")
        .env("HOSTEL_HOME", home.path())
        .current_dir("/");
    // From `/`, a relative HOSTEL_CACHE would name another directory.
    if let Some(cache) =
        std::env::var_os("HOSTEL_CACHE").and_then(|cache| std::path::absolute(cache).ok())
    {
        command.env("HOSTEL_CACHE", cache);
    }
    command
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output);
    #[allow(unsafe_code)]
    // SAFETY: two system calls that take no pointers and are async-signal-safe.
    unsafe {
        command.pre_exec(|| {
            // The caller's pipes and locks would stay open until `hostel down`. Linux before 5.11 lacks the call.
            libc::syscall(
                libc::SYS_close_range,
                3_u32,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            );
            // A session of its own keeps the terminal's signals from the daemon.
            Ok(nix::unistd::setsid().map(drop)?)
        });
    }
    command.spawn()
}

async fn ask(home: &Home, request: Request) -> Result<(u32, Vec<UnitState>), Error> {
    let exchange = async {
        let mut stream = protocol::connect(home).await?;
        protocol::send(
            &mut stream,
            &Envelope {
                version: protocol::VERSION,
                request,
            },
        )
        .await?;
        protocol::receive(&mut stream).await
    };
    let reply = timeout(REPLY_TIMEOUT, exchange)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    match reply.map_err(Error::Unreachable)? {
        Reply::Done { pid, units } => Ok((pid, units)),
        Reply::ShuttingDown => Err(Error::ShuttingDown),
        Reply::Failed(message) => Err(Error::Refused(message)),
    }
}

/// There is no daemon, or it went away during the exchange.
fn is_absent(cause: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        cause.kind(),
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}
