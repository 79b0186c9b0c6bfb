//! Log files of bounded size.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// A longer log is emptied, and this much of its end is kept in `NAME.log.1`.
pub(super) const MAX_BYTES: u64 = 8 << 20;
const TAIL_BYTES: u64 = 4096;
const TAIL_LINES: usize = 20;

pub(super) fn open(path: &Path) -> io::Result<File> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

pub(super) fn tail(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = last_bytes(path, TAIL_BYTES).and_then(|mut end| end.read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// Copies and truncates, because the process keeps the file open.
pub(super) fn trim(path: &Path) {
    if path.metadata().is_ok_and(|found| found.len() > MAX_BYTES) {
        let _ = fs::remove_file(older(path));
        // On a full disk the copy fails, and emptying the log matters all the more.
        let _ = last_bytes(path, MAX_BYTES)
            .and_then(|mut end| io::copy(&mut end, &mut open(&older(path))?));
        let _ = open(path).and_then(|file| file.set_len(0));
    }
}

pub(super) fn remove(path: &Path) {
    let _ = fs::remove_file(path);
    let _ = fs::remove_file(older(path));
}

fn older(path: &Path) -> PathBuf {
    path.with_extension("log.1")
}

fn last_bytes(path: &Path, count: u64) -> io::Result<impl Read> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(count),
    ))?;
    Ok(file.take(count))
}
