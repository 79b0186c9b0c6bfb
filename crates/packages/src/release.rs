//! Programs from the Kubernetes project's release downloads, for the versions that have no pinned package.

use std::{fs, io, os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use hostel_api::version::KubeVersion;
use reqwest::StatusCode;
use url::Url;

use crate::{
    Error, Toolchain,
    cache::Entry,
    channel::{Channel, printable},
    download::Download,
    error::{failed_to, root_cause},
};

pub(crate) const MIRROR: &str = "HOSTEL_KUBERNETES_MIRROR";
pub(crate) const OFFICIAL: &str = "https://dl.k8s.io/release";
const LARGEST_PROGRAM: u64 = 1 << 30;
const CHECKSUM_TIME: Duration = Duration::from_secs(10);

/// The program's directory in the cache.
pub(crate) fn entry_name(program: &str, version: KubeVersion, arch: &str) -> String {
    format!("{program}-{version}-{arch}")
}

fn url_of(mirror: &Channel, version: KubeVersion, arch: &str, file: &str) -> Url {
    mirror.url_of(&format!("v{version}/bin/linux/{arch}"), file)
}

/// The start of a small file. `None` if the server has no such file.
async fn first_bytes(mirror: &Channel, url: &Url) -> Result<Option<Vec<u8>>, Error> {
    let failed = |reason| Error::Download {
        url: printable(url),
        reason,
    };
    if let ("file", Ok(path)) = (url.scheme(), url.to_file_path()) {
        return match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| failed(error.to_string())),
        };
    }
    let request = mirror.client()?.get(url.clone()).timeout(CHECKSUM_TIME);
    let answer = async {
        let response = request.send().await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let (mut response, mut bytes) = (response.error_for_status()?, Vec::new());
        while bytes.len() < 64
            && let Some(chunk) = response.chunk().await?
        {
            bytes.extend(chunk);
        }
        Ok(Some(bytes))
    };
    answer
        .await
        .map_err(|error: reqwest::Error| failed(root_cause(&error.without_url())))
}

impl Toolchain {
    fn mirror(&self, version: KubeVersion) -> Result<Channel, Error> {
        let address = self
            .kubernetes_mirror
            .as_ref()
            .ok_or(Error::UnknownVersion { version })?;
        Channel::at(MIRROR.to_owned(), address)
    }

    pub(crate) async fn published_checksum(
        &self,
        program: &str,
        version: KubeVersion,
        arch: &str,
    ) -> Result<String, Error> {
        let mirror = self.mirror(version)?;
        let url = url_of(&mirror, version, arch, &format!("{program}.sha256"));
        let bytes = first_bytes(&mirror, &url)
            .await?
            .ok_or(Error::UnknownVersion { version })?;
        let digest = bytes.get(..64).and_then(|digits| hex::decode(digits).ok());
        digest.map(hex::encode).ok_or_else(|| Error::Checksum {
            url: printable(&url),
            reason: "it holds no SHA-256 checksum".to_owned(),
        })
    }

    pub(crate) fn downloaded(
        &self,
        program: &str,
        version: KubeVersion,
        arch: &str,
    ) -> Option<PathBuf> {
        let directory = self
            .cache
            .entries()
            .join(entry_name(program, version, arch));
        Some(directory.join(program)).filter(|it| it.exists())
    }

    pub(crate) async fn released(
        &self,
        program: &str,
        version: KubeVersion,
        arch: &str,
    ) -> Result<PathBuf, Error> {
        if let Some(cached) = self.downloaded(program, version, arch) {
            return Ok(cached);
        }
        // First, so that a version that does not exist leaves nothing in the cache.
        let sha256 = self.published_checksum(program, version, arch).await?;
        let claim = match self
            .cache
            .entry(&entry_name(program, version, arch))
            .await?
        {
            Entry::Ready(directory) => return Ok(directory.join(program)),
            Entry::Missing(claim) => claim,
        };
        let mirror = self.mirror(version)?;
        let download = Download {
            sha256,
            url: url_of(&mirror, version, arch, program),
            archive: claim.scratch().join(program),
            size: LARGEST_PROGRAM,
            bar: self
                .progress
                .step(format!("Downloading {program} {version}"), None),
        };
        download.run(&mirror).await?;
        let name = program.to_owned();
        let filled = claim.fill(move |directory| {
            download.verify()?;
            let path = directory.join(name);
            fs::set_permissions(&download.archive, fs::Permissions::from_mode(0o755))
                .and_then(|()| fs::rename(&download.archive, &path))
                .map_err(failed_to("write", &path))
        });
        Ok(filled.await?.join(program))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use hostel_api::node_model::own_arch;
    use sha2::{Digest, Sha256};

    use super::*;

    /// Has the kubelet of 1.36.2, and for 1.36.1 one that is not what its checksum says.
    fn mirror() -> String {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/release/", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let path = head[0].replace(&format!("/bin/linux/{}/", own_arch()), " ");
                let (status, body) = match Vec::from_iter(path.split(' '))[1..3] {
                    ["/release/v1.36.2", "kubelet"] => (200, "good".to_owned()),
                    ["/release/v1.36.1", "kubelet"] => (200, "evil".to_owned()),
                    ["/release/v1.36.2" | "/release/v1.36.1", _] => {
                        (200, hex::encode(Sha256::digest("good")))
                    }
                    _ => (404, String::new()),
                };
                write!(
                    stream,
                    "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}"
                )
                .unwrap();
            }
        });
        address
    }

    #[tokio::test]
    async fn a_release_is_checked_against_its_published_checksum_and_then_needs_no_mirror() {
        let cache = tempfile::tempdir().unwrap();
        let mut toolchain = Toolchain::new(cache.path());
        toolchain.kubernetes_mirror = Some(mirror());
        let [good, altered, typo] = [2, 1, 99].map(|patch| KubeVersion::new(1, 36, patch));

        toolchain.check_version(good).await.unwrap();
        let refusal = toolchain.check_version(typo).await.unwrap_err();
        assert!(matches!(refusal, Error::UnknownVersion { .. }), "{refusal}");
        let refusal = toolchain
            .released("kubelet", altered, own_arch())
            .await
            .unwrap_err();
        assert!(matches!(refusal, Error::Checksum { .. }), "{refusal}");

        toolchain
            .released("kubelet", good, own_arch())
            .await
            .unwrap();
        let kubelet = Toolchain::new(cache.path())
            .released("kubelet", good, own_arch())
            .await
            .unwrap();
        assert_eq!(fs::read(&kubelet).unwrap(), b"good");
        assert_eq!(
            kubelet.metadata().unwrap().permissions().mode() & 0o777,
            0o755
        );
    }
}
