//! One running process: started by this daemon, or adopted from the one before.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

use super::{Exit, Unit, log, log_path};
use crate::home::Home;

/// Everything else is withheld: etcd, for one, takes settings from any `ETCD_` variable.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "TMPDIR",
    "GOGC",
    "RUST_LOG",
    "RUST_BACKTRACE",
    "CONDARC",
    "CONDA_CHANNEL_ALIAS",
    "CONDA_SSL_VERIFY",
];
const INHERITED_PREFIXES: &[&str] = &["HOSTEL_", "XDG_", "SSL_CERT_"];

pub(super) struct Process {
    identity: Identity,
    child: Option<Child>,
}

/// With its start time, a pid cannot be mistaken for a later process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pid: u32,
    start_time: u64,
}

impl Identity {
    /// `None` if there is no such process, or only its zombie.
    pub fn of(pid: u32) -> Option<Self> {
        Self::from_stat(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    pub fn from_stat(stat: &str) -> Option<Self> {
        let pid = stat
            .split(' ')
            .next()?
            .parse()
            .ok()
            .filter(|&pid| pid > 1)?;
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // The first thread is a zombie already while the others still hold the process's ports and files.
        let (state, threads, start_time) = (
            *fields.first()?,
            *fields.get(17)?,
            fields.get(19)?.parse().ok()?,
        );
        let has_ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
        (!has_ended).then_some(Self { pid, start_time })
    }

    fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    pub async fn ended(self, check_every: Duration) {
        while self.is_alive() {
            tokio::time::sleep(check_every).await;
        }
    }
}

impl Process {
    pub fn start(home: &Home, unit: &Unit) -> io::Result<Self> {
        let output = log::open(&log_path(home, &unit.name))?;
        let mut record = File::create(record_path(home, &unit.name))?;
        record.write_all(boot_id().as_bytes())?;

        let mut command = Command::new(&unit.program);
        let inherited =
            std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_inherited));
        command
            .args(&unit.args)
            .env_clear()
            .envs(inherited)
            .envs(&unit.env)
            .current_dir("/")
            .process_group(0);
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);
        // The child records itself. Until it execs it shares the daemon's lock, so a successor never misses a process.
        let record_self = move || {
            let mut stat = [0; 1024];
            let length = File::open("/proc/self/stat")?.read(&mut stat)?;
            record.write_all(&stat[..length])
        };
        #[allow(unsafe_code)]
        // SAFETY: the closure only opens, reads, writes and closes files, without allocating or locking.
        unsafe {
            command.pre_exec(record_self);
        }
        let child = command.spawn()?;
        let identity = recorded(home, &unit.name)
            .ok_or_else(|| io::Error::other("its process ID was not recorded"))?;
        Ok(Self {
            identity,
            child: Some(child),
        })
    }

    /// The unit's process, if an earlier daemon left it running.
    pub fn adopt(home: &Home, name: &str) -> Option<Self> {
        let identity = recorded(home, name).filter(|identity| identity.is_alive())?;
        Some(Self {
            identity,
            child: None,
        })
    }

    pub fn pid(&self) -> u32 {
        self.identity.pid
    }

    /// Waits for the process to end, and kills what it left in its process group.
    pub async fn wait(&mut self) -> Exit {
        let status = match &mut self.child {
            Some(child) => child.wait().await.ok(),
            None => {
                self.identity.ended(Duration::from_millis(100)).await;
                None
            }
        };
        let _ = killpg(self.target(), Signal::SIGKILL);
        let known = status.and_then(|status| {
            status
                .code()
                .map(Exit::Code)
                .or(status.signal().map(Exit::Signal))
        });
        known.unwrap_or(Exit::Unknown)
    }

    pub async fn stop(mut self, unit: &Unit) {
        self.signal(Signal::SIGTERM);
        let time_limit = Duration::from_secs(unit.stop_timeout_seconds);
        if tokio::time::timeout(time_limit, self.wait()).await.is_err() {
            tracing::warn!(
                "{} did not stop within {} s and is killed",
                unit.name,
                unit.stop_timeout_seconds
            );
            self.signal(Signal::SIGKILL);
            self.wait().await;
        }
    }

    fn signal(&self, signal: Signal) {
        if self.identity.is_alive() {
            let _ = kill(self.target(), signal);
        }
    }

    fn target(&self) -> Pid {
        Pid::from_raw(self.identity.pid.cast_signed())
    }
}

/// Holds the kernel's boot ID, then the process's `stat` line: both in the kernel's format.
pub(super) fn record_path(home: &Home, name: &str) -> PathBuf {
    super::directory(home).join(format!("{name}.pid"))
}

/// Records the unit's process again, if its record is gone or cannot be read.
pub(super) fn restore_record(home: &Home, name: &str, pid: u32) -> io::Result<()> {
    if recorded(home, name).is_some() {
        return Ok(());
    }
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    fs::write(record_path(home, name), boot_id() + &stat)
}

fn recorded(home: &Home, name: &str) -> Option<Identity> {
    let record = fs::read(record_path(home, name)).ok()?;
    Identity::from_stat(String::from_utf8_lossy(&record).strip_prefix(&boot_id())?)
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn is_inherited(name: &str) -> bool {
    INHERITED.contains(&name)
        || INHERITED_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
        || name.to_ascii_lowercase().ends_with("_proxy")
}
