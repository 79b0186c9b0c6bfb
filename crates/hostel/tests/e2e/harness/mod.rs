//! A machine to run hostel on.

mod cluster;
mod machine;
mod shell;
mod site;

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use hostel_api::version::KubeVersion;
use hostel_local::{home::Home, supervisor::Supervisor};
use hostel_packages::{DEFAULT_VERSION, Toolchain};
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid},
};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command, sync::Semaphore};

pub use self::{cluster::Cluster, machine::UsersMachine, site::Site};

/// The version that upgrades start from.
pub const OLDER_VERSION: KubeVersion = KubeVersion::new(1, 33, 4);

/// Two tests' control planes fill a small machine.
const AT_ONCE: u32 = 2;
static ROOM: Semaphore = Semaphore::const_new(AT_ONCE as usize);

/// The binary that was just built, or another, such as an installed one.
pub fn program_under_test() -> PathBuf {
    std::env::var_os("HOSTEL_UNDER_TEST").map_or(env!("CARGO_BIN_EXE_hostel").into(), PathBuf::from)
}

pub struct Host {
    directory: tempfile::TempDir,
    pub home: Home,
    pub toolchain: Toolchain,
    kubectl: PathBuf,
}

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts exit status 1 and a message that holds `words`.
    #[track_caller]
    pub fn failed_with(self, words: &str) {
        assert!(
            self.code == Some(1) && self.stderr.contains(words),
            "expected a failure with {words:?}: {self:#?}"
        );
    }
}

pub async fn run(command: &mut Command, input: &str) -> Ran {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that fails early does not read its input.
    let _ = child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .await;
    finish(child).await
}

pub async fn finish(child: tokio::process::Child) -> Ran {
    let output = child.wait_with_output().await.unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// What is in `directory`, down to `depth` levels.
pub fn walk(directory: &Path, depth: usize) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if depth > 1 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(walk(&entry.path(), depth - 1));
        }
        found.push(entry.path());
    }
    found
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(future)
}

impl Host {
    /// Runs a test that needs real nodes, or skips it without root.
    pub fn with_root(test: impl AsyncFnOnce(&Host) + Send) {
        if hostel_testkit::require_root() {
            Self::with(test);
        }
    }

    /// Like [`Self::with_root`], for a test that needs the whole machine.
    pub fn alone_with_root(test: impl AsyncFnOnce(&Host) + Send) {
        if hostel_testkit::require_root() {
            Self::taking(AT_ONCE, test);
        }
    }

    /// Runs `test` on a thread of its own. Under root, that thread and all that it starts are in a
    /// new network namespace with only loopback; otherwise hostel stays on loopback by itself.
    pub fn with(test: impl AsyncFnOnce(&Host) + Send) {
        Self::taking(1, test);
    }

    fn taking(places: u32, test: impl AsyncFnOnce(&Host) + Send) {
        let _room = block_on(ROOM.acquire_many(places)).unwrap();
        let (toolchain, kubectl) = block_on(fetch_programs());
        let name = std::thread::current().name().unwrap_or("test").to_owned();
        let outcome = std::thread::scope(|scope| {
            let body = || {
                if Uid::effective().is_root() {
                    unshare(CloneFlags::CLONE_NEWNET).unwrap();
                    assert!(
                        std::process::Command::new("ip")
                            .args(["link", "set", "lo", "up"])
                            .status()
                            .unwrap()
                            .success()
                    );
                }
                let host = Self::new(toolchain, kubectl);
                block_on(test(&host));
            };
            std::thread::Builder::new()
                .name(name)
                .stack_size(32 << 20)
                .spawn_scoped(scope, body)
                .unwrap()
                .join()
        });
        if let Err(panic) = outcome {
            std::panic::resume_unwind(panic);
        }
    }

    fn new(toolchain: Toolchain, kubectl: PathBuf) -> Self {
        let directory = tempfile::Builder::new()
            .prefix("hostel-e2e-")
            .tempdir()
            .unwrap();
        let home = Home::at(directory.path().join("home")).unwrap();
        let host = Self {
            directory,
            home,
            toolchain,
            kubectl,
        };
        // Outside the build directory, where a rebuild cannot change it under a running test.
        for name in ["hostel", "hostel-node"] {
            let (built, placed) = (program_under_test(), host.program().with_file_name(name));
            let built = if name == "hostel" {
                built
            } else {
                built.with_file_name(name)
            };
            if built.exists() && std::fs::hard_link(&built, &placed).is_err() {
                // A file that this process writes is busy for as long as another test's fork holds it open.
                let copied = std::process::Command::new("cp")
                    .arg(built)
                    .arg(placed)
                    .status();
                assert!(copied.unwrap().success());
            }
        }
        host
    }

    /// For the test's own files.
    pub fn scratch(&self) -> &Path {
        self.directory.path()
    }

    pub fn program(&self) -> PathBuf {
        self.scratch().join("hostel")
    }

    /// `hostel` with the words of `arguments`, for this home.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(&self.program(), arguments)
    }

    pub fn command_of(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.scratch());
        command
            .env("HOSTEL_HOME", self.home.path())
            .env("HOSTEL_CACHE", self.toolchain.cache())
            .env("HOSTEL_KUBERNETES_MIRROR", "file:///nonexistent")
            .env("HOSTEL_VM_ACCELERATOR", "tcg");
        // No default kubeconfig may be found, whatever the machine has.
        command
            .env("HOME", self.scratch())
            .env_remove("KUBECONFIG")
            .env_remove("KUBERNETES_SERVICE_HOST");
        command
    }

    pub async fn hostel(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments), "").await
    }

    /// `hostel up --isolated` with further flags. Returns its JSON result.
    pub async fn up(&self, flags: &str) -> Value {
        self.hostel(&format!("up --isolated -o json {flags}"))
            .await
            .json()
    }

    /// The management cluster; its default namespace is `clusters`.
    pub async fn management(&self) -> Cluster {
        Cluster::new(
            self,
            &std::fs::read_to_string(self.home.kubeconfig()).unwrap(),
            "management",
            "clusters",
        )
        .await
    }

    /// An Available hosted cluster of namespace `clusters`.
    pub async fn guest(&self, name: &str) -> Cluster {
        Cluster::new(
            self,
            &self
                .hostel(&format!("create kubeconfig --name {name}"))
                .await
                .ok(),
            name,
            "default",
        )
        .await
    }

    /// A cluster by its kubeconfig, which is kept in a file named after `name`.
    pub async fn cluster(&self, name: &str, kubeconfig: &str) -> Cluster {
        Cluster::new(self, kubeconfig, name, "default").await
    }

    /// The process of a unit such as `operator`, `kube-apiserver.clusters-demo` or `node.clusters-demo.MACHINE`.
    pub async fn pid(&self, unit: &str) -> Option<u32> {
        Supervisor::connect(&self.home)
            .await
            .unwrap()?
            .state(unit)
            .await
            .unwrap()?
            .pid
    }

    /// `kill -9`. Returns the pid that it ended.
    pub async fn kill(&self, unit: &str) -> u32 {
        let pid = self
            .pid(unit)
            .await
            .unwrap_or_else(|| panic!("{unit} is not running"));
        kill(Pid::from_raw(pid.try_into().unwrap()), Signal::SIGKILL).unwrap();
        pid
    }

    fn show_state(&self) {
        let status = self.command("status").as_std_mut().output().unwrap();
        eprintln!(
            "--- hostel status\n{}",
            String::from_utf8_lossy(&status.stdout)
        );
        let operator = hostel_local::supervisor::log_path(&self.home, "operator");
        for log in std::fs::read_dir(operator.parent().unwrap())
            .into_iter()
            .flatten()
            .flatten()
        {
            let text = String::from_utf8_lossy(&std::fs::read(log.path()).unwrap_or_default())
                .into_owned();
            let lines: Vec<_> = text.lines().collect();
            let shown = if log.path() == operator { 30 } else { 6 };
            eprintln!("--- {}", log.file_name().display());
            lines[lines.len().saturating_sub(shown)..]
                .iter()
                .for_each(|line| eprintln!("{line:.260}"));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_state();
        }
        let keep = std::thread::panicking() && std::env::var_os("HOSTEL_TEST_KEEP").is_some();
        self.directory.disable_cleanup(keep);
        let down = self
            .command(if keep { "down" } else { "down --purge" })
            .as_std_mut()
            .output()
            .unwrap();
        eprint!(
            "{}",
            String::from_utf8_lossy(if keep { &down.stdout } else { &down.stderr })
        );
        assert!(down.status.success() || std::thread::panicking());
    }
}

/// Downloads happen here, before the test loses its way out.
async fn fetch_programs() -> (Toolchain, PathBuf) {
    let toolchain = Toolchain::from_env().unwrap();
    for version in [DEFAULT_VERSION, OLDER_VERSION] {
        toolchain.server_programs(version).await.unwrap();
        toolchain.kubectl(version).await.unwrap();
        if Uid::effective().is_root() {
            toolchain.node_programs(version).await.unwrap();
        }
    }
    let kubectl = toolchain.kubectl(DEFAULT_VERSION).await.unwrap();
    (toolchain, kubectl)
}
