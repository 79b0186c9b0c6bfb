//! File contents as Ignition carries them: data URLs, perhaps compressed, perhaps with a hash.

use std::io::Read;

use base64::{Engine, engine::general_purpose::STANDARD};
use data_url::DataUrl;
use flate2::read::MultiGzDecoder;
use ignition_config::v3_3::Resource;
use sha2::{Digest, Sha256, Sha512};

use crate::error::{Error, Result};

/// How many more bytes may be decoded. Shared by all files, so that many small archives cannot
/// add up to a large one.
pub(crate) struct Budget {
    limit: usize,
    left: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: limit }
    }

    pub fn spend(&mut self, bytes: usize, place: &str) -> Result<()> {
        self.left = self.left.checked_sub(bytes).ok_or_else(|| {
            let problem = format!(
                "files and units exceed {} MiB in all; ship large files in a container image",
                self.limit >> 20
            );
            Error::at(place, problem)
        })?;
        Ok(())
    }
}

pub(crate) fn inline(bytes: &[u8]) -> Resource {
    Resource {
        source: Some(format!("data:text/plain;base64,{}", STANDARD.encode(bytes))),
        compression: None,
        http_headers: None,
        verification: None,
    }
}

pub(crate) fn decode(resource: &Resource, place: &str, budget: &mut Budget) -> Result<Vec<u8>> {
    let mut bytes = match resource.source.as_deref() {
        None | Some("") => Vec::new(),
        Some(url) => data(url).map_err(|problem| Error::at(format!("{place}.source"), problem))?,
    };
    match resource.compression.as_deref() {
        None | Some("") => {}
        Some("gzip") => {
            let mut plain = Vec::new();
            MultiGzDecoder::new(bytes.as_slice())
                .take(budget.left as u64 + 1)
                .read_to_end(&mut plain)
                .map_err(|error| Error::at(place, format!("is not gzip data: {error}")))?;
            bytes = plain;
        }
        Some(_) => {
            return Err(Error::at(
                format!("{place}.compression"),
                "must be gzip or empty",
            ));
        }
    }
    budget.spend(bytes.len(), place)?;
    if let Some(hash) = resource
        .verification
        .as_ref()
        .and_then(|v| v.hash.as_deref())
    {
        verify(&bytes, hash).map_err(|p| Error::at(format!("{place}.verification.hash"), p))?;
    }
    Ok(bytes)
}

fn data(url: &str) -> std::result::Result<Vec<u8>, &'static str> {
    let parsed = DataUrl::process(url).map_err(|_| {
        "must be a data URL such as data:,text or data:;base64,dGV4dA==, because a revision \
         cannot pin what a server sends"
    })?;
    let (bytes, fragment) = parsed.decode_to_vec().map_err(|_| "is not valid base64")?;
    // URL parsers drop both of these without a word, which would corrupt the file.
    if fragment.is_some() {
        return Err("contains \"#\"; write it as %23, or use base64");
    }
    let is_base64 = url
        .split_once(',')
        .is_some_and(|(header, _)| header.ends_with("base64"));
    if !is_base64 && url.trim_end().contains(['\n', '\r', '\t']) {
        return Err("contains a line break or tab; write it as %0A or %09, or use base64");
    }
    Ok(bytes)
}

fn verify(bytes: &[u8], hash: &str) -> std::result::Result<(), &'static str> {
    let (actual, expected) = match hash.split_once('-') {
        Some(("sha256", expected)) => (hex::encode(Sha256::digest(bytes)), expected),
        Some(("sha512", expected)) => (hex::encode(Sha512::digest(bytes)), expected),
        _ => return Err("must start with sha256- or sha512-"),
    };
    if actual.eq_ignore_ascii_case(expected) {
        Ok(())
    } else {
        Err("does not match the contents")
    }
}
