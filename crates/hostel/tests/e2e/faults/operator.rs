//! `hostel operator` with all its controllers, as a child of the test, behind the proxy.

use std::{fs, path::PathBuf, process::ExitStatus};

use hostel_local::supervisor::log_path;
use hostel_testkit::eventually;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::{Child, Command};

use super::Rig;

pub const RUNNING: &str = "the operator is running";

pub struct Operator {
    command: Command,
    process: Child,
    log: PathBuf,
    /// Where in the log the present process begins.
    log_start: usize,
}

impl Operator {
    /// `name` is that of its log, and what the proxy knows it by.
    pub fn start(rig: &Rig, name: &str, flags: &str) -> Self {
        let kubeconfig = rig.host.scratch().join(format!("{name}.kubeconfig"));
        fs::write(&kubeconfig, rig.proxy.kubeconfig(name)).unwrap();
        let log = log_path(&rig.host.home, name);
        let mut command = rig.host.command(&format!("operator {flags}"));
        command
            .env("KUBECONFIG", kubeconfig)
            .stderr(fs::File::create(&log).unwrap())
            .kill_on_drop(true);
        Self {
            process: command.spawn().unwrap(),
            command,
            log,
            log_start: 0,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()[self.log_start..]).into_owned()
    }

    pub async fn says(&mut self, words: &str) {
        let (log, start) = (self.log.clone(), self.log_start);
        let said = eventually(words, || async {
            let text = fs::read(&log).unwrap();
            let text = String::from_utf8_lossy(&text[start..]);
            text.contains(words).then_some(())
        });
        tokio::select! {
            () = said => {}
            status = self.ends() => panic!("{status} before {words:?}:\n{}", self.log()),
        }
    }

    pub fn signal(&self, signal: Signal) {
        let pid = self.process.id().unwrap().try_into().unwrap();
        kill(Pid::from_raw(pid), signal).unwrap();
    }

    pub async fn ends(&mut self) -> ExitStatus {
        self.process.wait().await.unwrap()
    }

    /// `kill -9`, unless it has ended, and a new start.
    pub async fn restart(&mut self) {
        let _ = self.process.start_kill();
        self.ends().await;
        let log = self.log();
        assert!(!log.contains("panicked"), "{log}");
        self.log_start = fs::read(&self.log).unwrap().len();
        self.process = self.command.spawn().unwrap();
    }
}
