//! Checks an image archive while it is copied, so that what is no image fills neither memory nor disk.

use std::{
    cell::Cell,
    io::{self, BufRead, BufReader, Read, Write},
};

use flate2::bufread::MultiGzDecoder;
use sha2::{Digest, Sha256};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// Of the headers before one member. The tar crate holds them in memory, long names and all.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Programs shrink to about a third, and zeros to a thousandth.
const MAX_RATIO: u64 = 100;
/// Up to this size, any ratio will do.
const SMALL_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub(crate) enum Fault {
    Io(io::Error),
    NotAnImage(&'static str),
    /// It unpacks to more than so many times its size.
    Swells(u64),
}

/// Copies the archive, unpacked if it is gzipped, and returns the digest of its manifests. They name
/// every blob by its digest, so theirs identifies the archive. A pipe has no `size`.
pub(crate) fn copy(source: impl Read, size: Option<u64>, to: impl Write) -> Result<String, Fault> {
    let mut source = BufReader::new(source);
    let start = source.fill_buf().map_err(Fault::Io)?;
    let from: Box<dyn Read> = match start.starts_with(&GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(source)),
        false => Box::new(source),
    };
    let header_room = Cell::new(None);
    let mut tee = Tee {
        from,
        to,
        room: size.map_or(u64::MAX, |size| {
            size.saturating_mul(MAX_RATIO).max(SMALL_BYTES)
        }),
        header_room: &header_room,
        fault: None,
    };
    let digest = manifest_digest(&mut tee, &header_room);
    // The tar crate's own complaints quote the bytes that it could not read.
    digest.map_err(|reason| tee.fault.unwrap_or(Fault::NotAnImage(reason)))
}

fn manifest_digest(
    archive: impl Read,
    header_room: &Cell<Option<u64>>,
) -> Result<String, &'static str> {
    const NOT_TAR: &str = "it is not a tar file";
    let mut archive = tar::Archive::new(archive);
    let mut entries = archive.entries().map_err(|_| NOT_TAR)?;
    let mut manifests = Vec::new();
    loop {
        header_room.set(Some(MAX_HEADER_BYTES));
        let entry = entries.next();
        header_room.set(None);
        let Some(mut entry) = entry.transpose().map_err(|_| NOT_TAR)? else {
            break;
        };
        // Its holes would be read as zeros, of which a header can promise exabytes.
        if entry.header().entry_type().is_gnu_sparse() {
            return Err("it holds a sparse file");
        }
        let path = entry.path_bytes().into_owned();
        if let b"index.json" | b"manifest.json" = path.strip_prefix(b"./").unwrap_or(&path) {
            // An archive may have both, or many of each.
            let room = MAX_MANIFEST_BYTES.min(2 * MAX_MANIFEST_BYTES - manifests.len());
            let read = entry.by_ref().take(room as u64).read_to_end(&mut manifests);
            read.map_err(|_| NOT_TAR)?;
        }
        io::copy(&mut entry, &mut io::sink()).map_err(|_| NOT_TAR)?;
    }
    if manifests.is_empty() {
        return Err("it has neither index.json nor manifest.json");
    }
    // gzip's checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(|_| NOT_TAR)?;
    Ok(hex::encode(Sha256::digest(manifests)))
}

/// Writes what is read through it.
struct Tee<'a, R, W> {
    from: R,
    to: W,
    room: u64,
    /// Set while headers are read.
    header_room: &'a Cell<Option<u64>>,
    /// Why reading stopped, which the tar crate does not pass on.
    fault: Option<Fault>,
}

impl<R: Read, W: Write> Tee<'_, R, W> {
    fn pass(&mut self, buffer: &mut [u8]) -> Result<usize, Fault> {
        let length = self.from.read(buffer).map_err(Fault::Io)?;
        let less = |room: u64| room.checked_sub(length as u64);
        self.room = less(self.room).ok_or(Fault::Swells(MAX_RATIO))?;
        if let Some(room) = self.header_room.get() {
            let too_long = Fault::NotAnImage("the name of a file in it is too long");
            self.header_room.set(Some(less(room).ok_or(too_long)?));
        }
        self.to.write_all(&buffer[..length]).map_err(Fault::Io)?;
        Ok(length)
    }
}

impl<R: Read, W: Write> Read for Tee<'_, R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.pass(buffer).map_err(|fault| {
            self.fault = Some(fault);
            io::ErrorKind::Other.into()
        })
    }
}
