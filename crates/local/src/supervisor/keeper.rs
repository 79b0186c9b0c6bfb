//! The task that keeps one unit running.

use std::time::Duration;

use nix::sys::statvfs::statvfs;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::process::Process;
use super::{Exit, Restart, Unit, UnitState, log_path};
use crate::home::Home;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// A process that ran for this long starts its back-off afresh.
const STEADY: Duration = Duration::from_secs(10);
/// Not 0, since a process that fails for lack of space gives some back as it ends.
const MIN_FREE_BYTES: u64 = 128 << 20;

pub(super) struct Keeper {
    pub unit: Unit,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Keeper {
    /// When this returns, `state` tells how the first start went.
    pub fn start(home: Home, unit: Unit, state: watch::Sender<Option<UnitState>>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let name = unit.name.clone();
        state.send_replace(Some(UnitState {
            log: log_path(&home, &name),
            name,
            wanted: true,
            ..UnitState::default()
        }));
        let run = Run {
            home,
            unit: unit.clone(),
            state,
        };
        let first = run.launch();
        Self {
            unit,
            stop,
            task: tokio::spawn(run.keep(first, stopped)),
        }
    }

    pub async fn stop(self) {
        let _ = self.stop.send(());
        let _ = self.task.await;
    }
}

struct Run {
    home: Home,
    unit: Unit,
    state: watch::Sender<Option<UnitState>>,
}

impl Run {
    fn launch(&self) -> Result<Process, Exit> {
        let started = Process::adopt(&self.home, &self.unit.name)
            .map_or_else(|| Process::start(&self.home, &self.unit), Ok);
        let started = started
            .map_err(|cause| Exit::NotStarted(format!("{}: {cause}", self.unit.program.display())));
        match &started {
            Ok(process) => {
                self.update(|state| (state.pid, state.running) = (Some(process.pid()), true))
            }
            Err(exit) => self.update(|state| state.last_exit = Some(exit.clone())),
        }
        started
    }

    async fn keep(self, mut launched: Result<Process, Exit>, mut stopped: oneshot::Receiver<()>) {
        let mut delay = Duration::ZERO;
        loop {
            let started_at = Instant::now();
            let exit = match launched {
                Err(exit) => exit,
                Ok(mut process) => tokio::select! {
                    exit = process.wait() => exit,
                    _ = &mut stopped => {
                        process.stop(&self.unit).await;
                        return self.update(|state| (state.pid, state.running) = (None, false));
                    }
                },
            };
            let exit = self.excused(exit);
            tracing::warn!("{} {exit}", self.unit.name);
            let next = delay_before_restart(self.unit.restart, &exit, started_at.elapsed(), delay);
            self.update(|state| {
                (state.pid, state.running, state.wanted) = (None, false, next.is_some());
                state.last_exit = Some(exit);
            });
            let Some(next) = next else { return };
            delay = next;
            if tokio::time::timeout(delay, &mut stopped).await.is_ok() {
                return;
            }
            self.update(|state| state.restarts += 1);
            launched = self.launch();
        }
    }

    /// An end that would be final is not, if the disk is full: the unit has had no chance to run.
    fn excused(&self, exit: Exit) -> Exit {
        let is_final = delay_before_restart(self.unit.restart, &exit, STEADY, STEADY).is_none();
        if is_final && exit != Exit::Code(0) && is_disk_full(&self.home) {
            let home = self.home.path().display();
            return Exit::NotStarted(format!("the disk of {home} is full; free some space"));
        }
        exit
    }

    fn update(&self, change: impl FnOnce(&mut UnitState)) {
        self.state.send_modify(|state| {
            state.as_mut().map(change);
        });
    }
}

fn is_disk_full(home: &Home) -> bool {
    statvfs(home.path()).is_ok_and(|disk| {
        disk.blocks_available().saturating_mul(disk.fragment_size()) < MIN_FREE_BYTES
            || (disk.files() > 0 && disk.files_available() == 0)
    })
}

/// `None` if the process stays dead.
pub(super) fn delay_before_restart(
    restart: Restart,
    exit: &Exit,
    ran_for: Duration,
    previous: Duration,
) -> Option<Duration> {
    let steady = match (restart, exit) {
        (Restart::Always, _) | (_, Exit::NotStarted(_)) => STEADY,
        // It asked for the restart, so only a tight loop is slowed. An adopted process may have asked.
        (Restart::OnExitCode(_), Exit::Unknown) => Duration::from_secs(1),
        (Restart::OnExitCode(wanted), Exit::Code(code)) if wanted == *code => {
            Duration::from_secs(1)
        }
        (Restart::OnExitCode(_), _) => return None,
    };
    Some(if ran_for >= steady {
        Duration::ZERO
    } else {
        (previous * 2).clamp(FIRST_DELAY, LONGEST_DELAY)
    })
}
