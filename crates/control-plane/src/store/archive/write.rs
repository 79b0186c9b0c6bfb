//! Writes a backup as its records arrive, holding one page at a time.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use prost::Message;
use serde::Serialize;
use serde_json::Value;

use super::{
    Error, FORMAT, FULL_PAGE, MANIFEST, Manifest, OBJECTS, Page, Record, SUMS, Tally, Versioned,
    check_values, page_name,
};

pub struct Writer<W: Write> {
    tar: tar::Builder<GzEncoder<W>>,
    modified: u64,
    tally: Tally,
    page: Vec<u8>,
    pages: usize,
}

fn json(value: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(value)?)
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, manifest: &Manifest, objects: &[Value]) -> Result<Self, Error> {
        let mut writer = Self {
            tar: tar::Builder::new(GzEncoder::new(output, Compression::fast())),
            modified: manifest.created.as_second().try_into().unwrap_or(0),
            tally: Tally::default(),
            page: Vec::new(),
            pages: 0,
        };
        let manifest = Versioned {
            format: FORMAT,
            rest: manifest,
        };
        writer.append(MANIFEST, &json(&manifest)?)?;
        let objects = json(&objects)?;
        check_values(&objects)?;
        writer.append(OBJECTS, &objects)?;
        Ok(writer)
    }

    /// Records must come in the order of their keys.
    pub fn add(&mut self, record: Record) -> Result<(), Error> {
        // Encoded pages, put end to end, are one page.
        let records = vec![record];
        self.page.extend(Page { records }.encode_to_vec());
        if self.page.len() >= FULL_PAGE {
            self.close_page()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W, Error> {
        if !self.page.is_empty() {
            self.close_page()?;
        }
        let sums = self.tally.sums.clone();
        self.append(SUMS, sums.as_bytes())?;
        Ok(self.tar.into_inner()?.finish()?)
    }

    fn close_page(&mut self) -> Result<(), Error> {
        let (name, page) = (page_name(self.pages), std::mem::take(&mut self.page));
        self.pages += 1;
        self.append(&name, &page)
    }

    fn append(&mut self, name: &str, contents: &[u8]) -> Result<(), Error> {
        self.tally.admit(name, contents.len() as u64)?;
        self.tally.add(name, contents);
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(contents.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.modified);
        Ok(self.tar.append_data(&mut header, name, contents)?)
    }
}
