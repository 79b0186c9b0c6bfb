//! Fetches a pinned package, checks it, and only then unpacks it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostel_api::backoff::Backoff;
use indicatif::ProgressBar;
use reqwest::StatusCode;
use url::Url;

use crate::bundle::sha256_of;
use crate::cache::{Cache, Entry};
use crate::channel::{Channel, printable};
use crate::error::{Error, failed_to, root_cause};
use crate::pins::Pin;
use crate::progress::Progress;

#[cfg(test)]
mod tests;

const ATTEMPTS: u32 = 3;

/// The package's directory in the cache. `channel` is consulted only if it is not there yet.
pub(crate) async fn package(
    cache: &Cache,
    pin: Pin<'_>,
    channel: impl FnOnce() -> Result<Channel, Error>,
    progress: &Progress,
) -> Result<PathBuf, Error> {
    let claim = match cache.entry(&pin.entry_name()).await? {
        Entry::Ready(directory) => return Ok(directory),
        Entry::Missing(claim) => claim,
    };
    let channel = channel()?;
    let bar = progress.step(
        format!("Downloading {} {}", pin.name, pin.version),
        Some(pin.size),
    );
    let download = Download {
        url: channel.url_of(pin.platform, pin.file),
        archive: claim.scratch().join(pin.file),
        size: pin.size,
        sha256: pin.sha256.to_owned(),
        bar,
    };
    download.run(&channel).await?;
    download
        .bar
        .set_message(format!("Unpacking {} {}", pin.name, pin.version));
    claim
        .fill(move |directory| {
            download.verify()?;
            unpack(&download.archive, directory).map_err(failed_to("unpack", &download.archive))
        })
        .await
}

pub(crate) struct Download {
    pub url: Url,
    pub archive: PathBuf,
    /// The most that it may be.
    pub size: u64,
    pub sha256: String,
    pub bar: ProgressBar,
}

enum Failure {
    Passing(String),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Passing(root_cause(&error.without_url()))
    }
}

impl Download {
    pub async fn run(&self, channel: &Channel) -> Result<(), Error> {
        match self.url.to_file_path() {
            Ok(source) if self.url.scheme() == "file" => self.copy(&source),
            _ => self.fetch(&channel.client()?).await,
        }
    }

    fn copy(&self, source: &Path) -> Result<(), Error> {
        let mut source = File::open(source).map_err(|cause| self.failed(cause.to_string()))?;
        let copied =
            File::create(&self.archive).and_then(|mut archive| io::copy(&mut source, &mut archive));
        copied.map(drop).map_err(failed_to("write", &self.archive))
    }

    async fn fetch(&self, client: &reqwest::Client) -> Result<(), Error> {
        let mut attempt = 1;
        let mut backoff = Backoff::new(Duration::from_millis(400), Duration::from_secs(3));
        loop {
            match self.fetch_the_rest(client).await {
                Ok(()) => return Ok(()),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(reason)) if attempt == ATTEMPTS => {
                    return Err(self.failed(reason));
                }
                Err(Failure::Passing(_)) => tokio::time::sleep(backoff.next_delay()).await,
            }
            attempt += 1;
        }
    }

    /// Goes on from wherever an earlier attempt, or an earlier process, stopped.
    async fn fetch_the_rest(&self, client: &reqwest::Client) -> Result<(), Failure> {
        let unwritable = || failed_to("write", &self.archive);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(&self.archive)
            .map_err(unwritable())?;
        let mut length = file.metadata().map_err(unwritable())?.len();
        if length >= self.size {
            return Ok(());
        }
        let mut request = client.get(self.url.clone());
        if length > 0 {
            request = request.header(reqwest::header::RANGE, format!("bytes={length}-"));
        }
        let mut response = request.send().await?;
        let status = response.status();
        let answered = format!("the server answered {status}");
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(Failure::Passing(answered));
        }
        if length > 0 && matches!(status, StatusCode::OK | StatusCode::RANGE_NOT_SATISFIABLE) {
            file.set_len(0).map_err(unwritable())?;
            length = 0;
        }
        if !status.is_success() {
            return Err(self.failed(answered).into());
        }
        while let Some(chunk) = response.chunk().await? {
            length += chunk.len() as u64;
            if length > self.size {
                return Err(self
                    .discard(format!("it is longer than {} bytes", self.size))
                    .into());
            }
            file.write_all(&chunk).map_err(unwritable())?;
            self.bar.set_position(length);
        }
        Ok(())
    }

    pub fn verify(&self) -> Result<(), Error> {
        let found = sha256_of(&self.archive).map_err(failed_to("read", &self.archive))?;
        if found == self.sha256 {
            return Ok(());
        }
        Err(self.discard(format!(
            "its SHA-256 checksum is {found}, not {}",
            self.sha256
        )))
    }

    fn failed(&self, reason: String) -> Error {
        Error::Download {
            url: printable(&self.url),
            reason,
        }
    }

    fn discard(&self, reason: String) -> Error {
        let _ = fs::remove_file(&self.archive);
        Error::Checksum {
            url: printable(&self.url),
            reason,
        }
    }
}

/// A `.conda` package is a zip file that holds its files as `pkg-*.tar.zst`. Older ones are `.tar.bz2`.
fn unpack(archive: &Path, directory: &Path) -> io::Result<()> {
    let file = File::open(archive)?;
    if archive.extension().is_some_and(|it| it == "bz2") {
        return tar::Archive::new(bzip2::read::MultiBzDecoder::new(file)).unpack(directory);
    }
    let name = archive.file_stem().unwrap_or_default().display();
    let mut zip = zip::ZipArchive::new(file)?;
    let files = zip.by_name(&format!("pkg-{name}.tar.zst"))?;
    tar::Archive::new(zstd::Decoder::new(files)?).unpack(directory)
}
