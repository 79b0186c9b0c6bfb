//! Standard error, with a bounded copy on a node's disk. The kubelet serves that copy, so
//! `hostel logs` needs no access to the machine.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

pub const DIRECTORY: &str = "/var/log/hostel";
/// In [`DIRECTORY`], the older first.
pub const FILES: [&str; 2] = ["node.log.1", "node.log"];
const MAX_BYTES: u64 = 4 << 20;

static KEEPS_COPY: AtomicBool = AtomicBool::new(false);

pub fn keep_copy() {
    fs::create_dir_all(DIRECTORY).ok();
    KEEPS_COPY.store(true, Ordering::Relaxed);
}

pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut stderr = io::stderr().lock();
        if KEEPS_COPY.load(Ordering::Relaxed) {
            // A full disk must not cost the journal its lines.
            append(line).ok();
        }
        stderr.write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn append(line: &[u8]) -> io::Result<()> {
    let [older, current] = FILES.map(|name| Path::new(DIRECTORY).join(name));
    let mut file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(&current)?;
    file.write_all(line)?;
    if file.metadata()?.len() > MAX_BYTES {
        fs::rename(current, older)?;
    }
    Ok(())
}
