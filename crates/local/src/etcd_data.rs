//! Keeps a local etcd from ever starting empty in place of one that had data.
//!
//! The supervisor restarts etcd while no operator runs, so the check is part of etcd's unit.

use std::{
    fs,
    path::{Path, PathBuf},
};

use hostel_control_plane::{StoredData, store};

use crate::{
    home::{self, Error},
    supervisor::{Exit, Unit, UnitState},
};

const DATA: &str = "data";
/// Exists from when a cluster is new, or is to be filled by a restore, until etcd has written its log.
const PERMIT: &str = "may-start-empty";
const REFUSED: i32 = 66;

/// The etcd data in one plane's directory.
pub(crate) struct EtcdData(pub PathBuf);

impl EtcdData {
    pub fn path(&self) -> PathBuf {
        self.0.join(DATA)
    }

    /// Whatever is left counts, so that a new cluster never starts on top of it.
    pub fn stored(&self) -> Option<StoredData> {
        let data = self.path();
        data.join("member").exists().then(|| StoredData {
            first_revision: store::began_at(&data).ok().filter(|first| *first > 0),
            etcd_ca: fs::read_to_string(self.0.join("etcd/etcd-ca.crt")).ok(),
        })
    }

    /// Whether etcd has its data, or was permitted to start without.
    pub fn can_start(&self) -> bool {
        // In this order, because the permit goes only after the data has come.
        self.0.join(PERMIT).exists() || store::holds_data(&self.path())
    }

    /// Grants or withdraws the permit. Data that is there needs none.
    pub fn permit_empty_start(&self, permitted: bool) -> Result<(), Error> {
        let permit = self.0.join(PERMIT);
        if permitted && !store::holds_data(&self.path()) {
            home::write_atomic(&permit, b"", 0o600)
        } else if permit.exists() {
            fs::remove_file(&permit).map_err(home::failed_to("remove", &permit))
        } else {
            Ok(())
        }
    }

    /// Has `unit` make the check of [`Self::can_start`] at each start.
    pub fn guard(&self, unit: &mut Unit) {
        let script = format!(
            r#"member=$0/{DATA}/member
            for log in "$member"/wal/*.wal; do [ -e "$log" ] && [ -s "$member/snap/db" ] && exec "$@"; done
            [ -e "$0/{PERMIT}" ] && exec "$@"
            echo "etcd does not start without its data in $0/{DATA}" >&2
            exit {REFUSED}"#
        );
        let text = |path: &Path| path.display().to_string();
        let etcd = std::mem::replace(&mut unit.program, "/bin/sh".into());
        let shell = ["-c".to_owned(), script, text(&self.0), text(&etcd)];
        unit.args.splice(0..0, shell);
    }
}

/// Whether the unit's process is etcd itself, rather than the check on its way to another refusal.
pub(crate) fn is_serving(etcd: &UnitState) -> bool {
    etcd.running && etcd.last_exit != Some(Exit::Code(REFUSED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unit_and_the_runtime_agree_on_when_etcd_may_start() {
        for present in 0..8 {
            let directory = tempfile::Builder::new().prefix("a $b *").tempdir().unwrap();
            let data = EtcdData(directory.path().to_owned());
            fs::create_dir_all(data.path().join("member/wal")).unwrap();
            let files = [PERMIT, "data/member/wal/0.wal", "data/member/snap/db"];
            for (_, file) in (0..)
                .zip(files)
                .filter(|(bit, _)| present & (1 << bit) != 0)
            {
                home::write_atomic(&data.0.join(file), b"x", 0o600).unwrap();
            }
            let mut unit = Unit::new("etcd", "true");
            data.guard(&mut unit);
            let mut shell = std::process::Command::new(unit.program);
            let started = shell.args(unit.args).output().unwrap().status.success();
            let expected = present & 1 != 0 || present == 6;
            assert_eq!([started, data.can_start()], [expected; 2], "{present}");
        }
    }
}
