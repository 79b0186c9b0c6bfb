//! Debian's Ignition boots from our user data, into a scratch directory.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use hostel_machine_config::PULL_SECRET_PATH;
use hostel_testkit::{debian_package, require_root};
use tempfile::TempDir;
use tokio::process::Command;

use super::*;

struct Machine {
    package: PathBuf,
    scratch: TempDir,
}

impl Machine {
    fn new(package: &Path, user_data: &UserData) -> Self {
        let machine = Self {
            package: package.to_owned(),
            scratch: tempfile::tempdir().unwrap(),
        };
        machine.write("user-data.json", &user_data.to_json());
        // Debian's build relabels what it wrote, and fails without these two.
        machine.write("root/etc/selinux/config", b"SELINUXTYPE=targeted\n");
        machine.write("bin/setfiles", b"#!/bin/sh\nwhile read -r _; do :; done\n");
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn write(&self, name: &str, contents: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    async fn stage(&self, stage: &str) {
        let mut command = Command::new(
            self.package
                .join("usr/lib/dracut/modules.d/30ignition/ignition"),
        );
        command.env_clear().env("PATH", self.path("bin"));
        command.env("IGNITION_CONFIG_FILE", self.path("user-data.json"));
        command.env("IGNITION_SYSTEM_CONFIG_DIR", self.path("none"));
        command.args([
            "-platform",
            "file",
            "-stage",
            stage,
            "-log-to-stdout",
            "-fetch-timeout",
            "60s",
        ]);
        for flag in ["root", "config-cache", "state-file", "neednet"] {
            command.arg(format!("-{flag}")).arg(self.path(flag));
        }
        let output = command.kill_on_drop(true).output().await.unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stdout)
        );
    }

    /// The validator exits with 0 after a warning, so it must also have said nothing.
    async fn validate(&self, name: &str) {
        let mut command = Command::new(self.package.join("usr/bin/ignition-validate"));
        let output = command.arg(self.path(name)).output().await.unwrap();
        assert!(
            output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn ignition_fetches_the_payload_and_writes_its_files() {
    let Some(package) = debian_package("ignition").await else {
        return;
    };
    let site = Site::start().await;
    site.put(motd("hello%20there")).await;
    let token = site.pool("p", with_config()).await;
    let machine = Machine::new(&package, &site.user_data(&token).await);
    machine.validate("user-data.json").await;
    machine.stage("fetch").await;
    site.token("p", |token| token.reached).await;

    let payload = site.payload(&token, |_| true).await;
    machine.write("payload.json", &payload.to_json());
    machine.validate("payload.json").await;

    // Ignition gives its files to root.
    if !require_root() {
        return;
    }
    machine.stage("files").await;
    let written = |path: &str| machine.path(&format!("root{path}"));
    assert_eq!(
        fs::read_to_string(written("/etc/motd")).unwrap(),
        "hello there"
    );
    for (path, entry) in payload.entries() {
        if let Some(contents) = entry.contents() {
            assert_eq!(
                fs::read(written(&path)).ok().as_deref(),
                Some(contents),
                "{path}"
            );
        }
    }
    for (path, mode) in [
        ("/etc/motd", 0o640),
        (PULL_SECRET_PATH, 0o600),
        ("/etc/hostel/registration.json", 0o600),
    ] {
        assert_eq!(
            fs::metadata(written(path)).unwrap().permissions().mode() & 0o777,
            mode,
            "{path}"
        );
    }
    assert!(written("/etc/systemd/system/hello.service").is_file());
}
