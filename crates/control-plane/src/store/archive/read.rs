//! Reads a backup in one pass, holding one member at a time. Nothing in it is trusted.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;
use prost::Message;
use serde::de::DeserializeOwned;

use super::{
    Backup, Error, FORMAT, MANIFEST, MAX_PAGES, MAX_RECORDS, MAX_REVISION, Manifest, OBJECTS,
    Record, SUMS, Tally, Versioned, check_values, page_name, sha256,
};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// What precedes each record of a [`Page`](super::Page): field 1, with a length.
const RECORD_TAG: u8 = 0x0a;
/// tar pads its end with zeros, up to a block of this size.
const MAX_PADDING: u64 = 10 << 10;

/// Hands the records to `take` as it goes. They are known to be sound only once this returns, so a
/// caller that acts on them reads the backup twice.
pub fn read(
    input: impl Read,
    mut take: impl FnMut(Vec<Record>) -> io::Result<()>,
) -> Result<Backup, Error> {
    let mut input = BufReader::new(input);
    if !input.fill_buf()?.starts_with(&GZIP_MAGIC) {
        return Err(Error::NotABackup);
    }
    let mut tar = tar::Archive::new(GzDecoder::new(input));
    let mut members = Members {
        // Otherwise a long name, of any size, would be read into memory.
        entries: tar.entries()?.raw(true),
        tally: Tally::default(),
    };
    let manifest = manifest(&members.next(&[MANIFEST])?.1)?;
    let (_, objects) = members.next(&[OBJECTS])?;
    check_values(&objects)?;

    let (mut records, mut last_key) = (0, Vec::new());
    let mut pages = 0..=MAX_PAGES;
    let checksum = loop {
        let page = page_name(
            pages
                .next()
                .ok_or_else(|| damaged("it has too many pages"))?,
        );
        let sums = members.tally.sums.clone();
        match members.next(&[&page, SUMS])? {
            (SUMS, listed) if listed == sums => break sha256(&listed),
            (SUMS, _) => return Err(damaged("its checksums do not match")),
            (name, contents) => {
                let page = decode(contents, &mut last_key)
                    .ok_or_else(|| damaged(format!("{name} does not hold keys in order")))?;
                records += page.len() as u64;
                take(page)?;
            }
        }
    };
    if members
        .entries
        .next()
        .transpose()
        .map_err(unpacking)?
        .is_some()
    {
        return Err(damaged(format!("something follows {SUMS}")));
    }
    read_end(tar.into_inner())?;
    Ok(Backup {
        manifest,
        objects: json(OBJECTS, &objects)?,
        records,
        checksum,
    })
}

struct Members<'a, R: Read> {
    entries: tar::Entries<'a, R>,
    tally: Tally,
}

impl<R: Read> Members<'_, R> {
    /// The next member, which must have one of `names`.
    fn next<'n>(&mut self, names: &[&'n str]) -> Result<(&'n str, Bytes), Error> {
        let missing = || match names {
            [MANIFEST] => Error::NotABackup,
            _ => damaged(format!("{} is missing", names.join(" or "))),
        };
        let entry = self.entries.next().ok_or_else(missing)?;
        let mut entry = entry.map_err(unpacking)?;
        let name = *(names.iter())
            .find(|name| name.as_bytes() == &*entry.path_bytes())
            .ok_or_else(missing)?;
        self.tally.admit(name, entry.size())?;
        let mut contents = Vec::with_capacity(entry.size() as usize);
        entry.read_to_end(&mut contents).map_err(unpacking)?;
        if contents.len() as u64 != entry.size() {
            return Err(damaged(format!("{name} is cut short")));
        }
        self.tally.add(name, &contents);
        Ok((name, contents.into()))
    }
}

fn manifest(contents: &[u8]) -> Result<Manifest, Error> {
    #[derive(serde::Deserialize)]
    struct Anything {}
    let Versioned::<Anything> { format, .. } = json(MANIFEST, contents)?;
    if format > FORMAT {
        return Err(Error::Newer(format));
    }
    let manifest: Manifest = json(MANIFEST, contents)?;
    if !(1..MAX_REVISION).contains(&manifest.revision) {
        return Err(damaged("its revision is out of range"));
    }
    Ok(manifest)
}

/// `None` unless each key follows the one before it, which also rules out repeats.
/// Records are checked one by one, because millions of empty ones fit in a page.
fn decode(mut contents: Bytes, last_key: &mut Vec<u8>) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    while contents.has_remaining() {
        if contents.get_u8() != RECORD_TAG || records.len() == MAX_RECORDS {
            return None;
        }
        let record = Record::decode_length_delimited(&mut contents).ok()?;
        if record.key <= *last_key {
            return None;
        }
        last_key.clone_from(&record.key);
        records.push(record);
    }
    (!records.is_empty()).then_some(records)
}

/// gzip's own checksum is verified only at its end.
fn read_end(mut gzip: GzDecoder<impl BufRead>) -> Result<(), Error> {
    let mut padding = Vec::new();
    let read = gzip
        .by_ref()
        .take(MAX_PADDING + 1)
        .read_to_end(&mut padding);
    if read.map_err(unpacking)? as u64 > MAX_PADDING
        || padding.iter().any(|byte| *byte != 0)
        || !gzip.into_inner().fill_buf()?.is_empty()
    {
        return Err(damaged("something follows its end"));
    }
    Ok(())
}

/// The parser's own words could quote a key.
fn json<T: DeserializeOwned>(name: &str, contents: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(contents).map_err(|_| damaged(format!("{name} cannot be read")))
}

fn damaged(how: impl Into<String>) -> Error {
    Error::Damaged(how.into())
}

/// Tells a failing disk from bad contents, whose errors can quote them.
fn unpacking(error: io::Error) -> Error {
    match error.kind() {
        _ if error.raw_os_error().is_some() => Error::Io(error),
        ErrorKind::UnexpectedEof => damaged("it ends early"),
        _ => damaged("it cannot be unpacked"),
    }
}
