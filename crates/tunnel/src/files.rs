//! The tunnel's keys on disk, which are renewed under it.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;

use super::{Tls, tls::TlsError};

pub(super) const REREAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct KeyFiles {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum KeyFileError {
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    #[error("cannot use {} with key {} under authority {}", .0.certificate.display(), .0.key.display(), .0.authority.display())]
    Unusable(KeyFiles, #[source] Box<TlsError>),
}

impl KeyFiles {
    pub(super) fn read(&self) -> Result<[Vec<u8>; 3], KeyFileError> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|cause| KeyFileError::Read(path.into(), cause))
        };
        Ok([
            read(&self.authority)?,
            read(&self.certificate)?,
            read(&self.key)?,
        ])
    }

    pub fn load(&self) -> Result<Tls, KeyFileError> {
        let [authority, certificate, key] = self.read()?;
        Tls::from_pem(&authority, &certificate, &key)
            .map_err(|cause| KeyFileError::Unusable(self.clone(), cause.into()))
    }

    /// Keeps `current` equal to the files. While they are half written, the old keys stay.
    pub async fn follow(&self, current: &watch::Sender<Tls>) -> Infallible {
        let mut was_usable = true;
        loop {
            tokio::time::sleep(REREAD_INTERVAL).await;
            let loaded = self.load().map(|tls| current.send_replace(tls));
            if let (Err(error), true) = (&loaded, was_usable) {
                tracing::warn!("{}", hostel_reconcile::describe(error));
            }
            was_usable = loaded.is_ok();
        }
    }
}
