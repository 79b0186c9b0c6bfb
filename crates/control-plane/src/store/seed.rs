//! An empty etcd database that starts at a chosen revision.
//!
//! A client that watches from a revision which the restored cluster has yet to reach would miss
//! every change until then, without an error. If revisions jump ahead instead, it is told that its
//! own has expired, and lists again. etcd's API cannot make that jump, but on start-up it resumes
//! from the revision of its last compaction, so a database that holds only that number does it.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

const MEMBER: &str = "member";
const UNFINISHED: &str = "member.new";
/// Inside the member's directory, so that neither outlives the other.
const MARK: &str = "first-revision";

const PAGE_SIZE: u32 = 4096;
const PAGES: u64 = 5;
const FREE_LIST_PAGE: u64 = 2;
const ROOT_PAGE: u64 = 3;
const BUCKET_PAGE: u64 = 4;

/// Whether the data in `data_dir` began at `revision`, or at a later restore's.
pub fn is_seeded(data_dir: &Path, revision: i64) -> bool {
    began_at(data_dir).is_ok_and(|began| began >= revision)
}

/// Whether etcd would resume from `data_dir`. Without its log or its database it would begin anew.
pub fn holds_data(data_dir: &Path) -> bool {
    let member = data_dir.join(MEMBER);
    let mut logs = fs::read_dir(member.join("wal"))
        .into_iter()
        .flatten()
        .flatten();
    logs.any(|log| log.path().extension().is_some_and(|it| it == "wal"))
        && fs::metadata(member.join("snap/db")).is_ok_and(|database| database.len() > 0)
}

/// Replaces data from before `revision` with an empty database. etcd must not be running.
pub fn seed(data_dir: &Path, revision: i64) -> io::Result<()> {
    if began_at(data_dir)? >= revision {
        return Ok(());
    }
    let (member, unfinished) = (data_dir.join(MEMBER), data_dir.join(UNFINISHED));
    for directory in [&unfinished, &member] {
        match fs::remove_dir_all(directory) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    let snap = unfinished.join("snap");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&snap)?;
    write(&snap.join("db"), &database(revision))?;
    write(&unfinished.join(MARK), revision.to_string().as_bytes())?;
    File::open(snap)?.sync_all()?;
    File::open(&unfinished)?.sync_all()?;
    fs::rename(unfinished, member)?;
    File::open(data_dir)?.sync_all()
}

/// 0 for data that was never restored. A mark that cannot be read must not be taken for none.
pub fn began_at(data_dir: &Path) -> io::Result<i64> {
    let path = data_dir.join(MEMBER).join(MARK);
    match fs::read_to_string(&path) {
        Ok(text) => (text.trim().parse())
            .map_err(|_| io::Error::other(format!("{} does not hold a number", path.display()))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        Err(error) => Err(error),
    }
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(contents)?;
    file.sync_all()
}

/// A bbolt file, format 2, with one bucket. Its own numbers are in the machine's byte order.
fn database(revision: i64) -> Vec<u8> {
    const META: u16 = 0x04;
    const FREE_LIST: u16 = 0x10;
    let compacted = [&revision.to_be_bytes()[..], b"_", &[0; 8]].concat();
    let bucket = [BUCKET_PAGE, 0].map(u64::to_ne_bytes).concat();
    [
        page(0, META, 0, &meta(0)),
        page(1, META, 0, &meta(1)),
        page(FREE_LIST_PAGE, FREE_LIST, 0, &[]),
        leaf(ROOT_PAGE, true, &["meta"], &bucket),
        leaf(
            BUCKET_PAGE,
            false,
            &["finishedCompactRev", "scheduledCompactRev"],
            &compacted,
        ),
    ]
    .concat()
}

fn page(id: u64, kind: u16, count: u16, body: &[u8]) -> Vec<u8> {
    let overflow = [0; 4];
    let mut page = [
        &id.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &count.to_ne_bytes(),
        &overflow,
        body,
    ]
    .concat();
    page.resize(PAGE_SIZE as usize, 0);
    page
}

fn meta(transaction: u64) -> Vec<u8> {
    let (magic, format, flags, sequence) = (0xED0C_DAED, 2, 0, 0);
    let mut meta = [magic, format, PAGE_SIZE, flags]
        .map(u32::to_ne_bytes)
        .concat();
    let pages = [ROOT_PAGE, sequence, FREE_LIST_PAGE, PAGES, transaction];
    meta.extend(pages.map(u64::to_ne_bytes).concat());
    let fnv = meta.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    meta.extend(fnv.to_ne_bytes());
    meta
}

/// Gives each of the sorted `keys` the same value.
fn leaf(id: u64, are_buckets: bool, keys: &[&str], value: &[u8]) -> Vec<u8> {
    const LEAF: u16 = 0x02;
    const HEADER: usize = 16;
    let (mut headers, mut data) = (Vec::new(), Vec::new());
    for (index, key) in keys.iter().enumerate() {
        let offset = (keys.len() - index) * HEADER + data.len();
        let header = [usize::from(are_buckets), offset, key.len(), value.len()];
        headers.extend(header.map(|field| (field as u32).to_ne_bytes()).concat());
        data.extend([key.as_bytes(), value].concat());
    }
    page(id, LEAF, keys.len() as u16, &[headers, data].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_restore_wipes_data() {
        let directory = tempfile::tempdir().unwrap();
        let data = directory.path().join("data");
        let log = data.join("member/wal");
        seed(&data, 100).unwrap();
        fs::create_dir(&log).unwrap();
        for revision in [100, 99] {
            assert!(is_seeded(&data, revision));
            seed(&data, revision).unwrap();
            assert!(log.exists());
        }
        assert!(!is_seeded(&data, 101));
        seed(&data, 101).unwrap();
        assert!(!log.exists());

        fs::create_dir(&log).unwrap();
        fs::write(data.join(MEMBER).join(MARK), "garbled").unwrap();
        assert!(seed(&data, 101).is_err());
        assert!(log.exists());
    }
}
