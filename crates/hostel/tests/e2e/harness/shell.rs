//! A user's shell on the host.

use tokio::process::Command;

use super::Host;

impl Host {
    /// bash for this home, with hostel and kubectl on its PATH. It stops at the first failure.
    pub fn shell(&self, script: &str) -> Command {
        let mut shell = self.command_of("bash".as_ref(), "-euo pipefail -c");
        let inherited = std::env::var("PATH").unwrap();
        let (hostel, kubectl) = (self.scratch(), self.kubectl.parent().unwrap());
        let path = format!("{}:{}:{inherited}", hostel.display(), kubectl.display());
        shell.env("PATH", path).env("TMPDIR", self.scratch());
        shell.arg(script).kill_on_drop(true);
        shell
    }
}
