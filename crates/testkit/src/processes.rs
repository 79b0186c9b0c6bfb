//! Child processes and a directory that go away with the test process, however that ends.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Cleans up when its input closes. A static is never dropped, and a parent-death signal follows a thread, not the process.
const JANITOR: &str = r#"while read -r pid; do pids="$pids $pid"; done; kill -9 $pids; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;

pub(crate) struct Processes {
    directory: PathBuf,
    janitor: Child,
    children: Vec<(&'static str, Child)>,
}

impl Processes {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new()
            .prefix("hostel-test-")
            .tempdir()
            .unwrap()
            .keep();
        let mut janitor = Command::new("sh");
        janitor
            .args(["-c", JANITOR, "sh"])
            .arg(&directory)
            .process_group(0);
        let janitor = janitor
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            directory,
            janitor,
            children: Vec::new(),
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Runs in the directory, so arguments can name its files briefly.
    pub fn start(&mut self, name: &'static str, command: &mut Command) {
        let log = File::create(self.directory.join(format!("{name}.log"))).unwrap();
        command
            .current_dir(&self.directory)
            .env_clear()
            .envs(std::env::var_os("GOGC").map(|it| ("GOGC", it)))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        writeln!(self.janitor.stdin.as_mut().unwrap(), "{}", child.id()).unwrap();
        self.children.push((name, child));
    }

    pub fn pid(&self, name: &str) -> u32 {
        let found = self.children.iter().find(|(known, _)| *known == name);
        found.expect("a process of that name").1.id()
    }

    /// The end of the log of a process that has ended, if any has.
    pub fn failure(&self) -> Option<String> {
        use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
        // Not reaped, so that the janitor cannot hit a reused pid.
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        let is_running = |child: &Child| {
            waitid(
                Id::Pid(nix::unistd::Pid::from_raw(child.id().cast_signed())),
                peek,
            ) == Ok(WaitStatus::StillAlive)
        };
        let (name, _) = self.children.iter().find(|(_, child)| !is_running(child))?;
        let log =
            fs::read_to_string(self.directory.join(format!("{name}.log"))).unwrap_or_default();
        let lines: Vec<&str> = log.lines().collect();
        Some(format!(
            "{name} ended:\n{}",
            lines[lines.len().saturating_sub(10)..].join("\n")
        ))
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // `wait` closes the janitor's input first.
        let _ = self.janitor.wait();
        for (_, child) in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
