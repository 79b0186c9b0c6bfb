//! Where backups are kept: a folder, or a prefix in an S3 bucket.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Seek},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};

/// Keys are relative paths.
pub struct Store {
    pub(crate) destination: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    /// With a prefix that is empty or ends in a slash.
    #[cfg(feature = "aws")]
    Bucket(hostel_aws::Bucket, String),
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Store {
    pub async fn open(destination: &str) -> Result<Self> {
        let place = match destination
            .split_once("://")
            .unwrap_or(("file", destination))
        {
            ("file", path) => Place::Folder(std::path::absolute(path)?),
            #[cfg(feature = "aws")]
            ("s3", rest) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let prefix = prefix
                    .split('/')
                    .filter(|it| !it.is_empty())
                    .map(|it| format!("{it}/"))
                    .collect();
                Place::Bucket(hostel_aws::Bucket::new(bucket).await, prefix)
            }
            _ => anyhow::bail!(
                "{destination} is no store; give a folder, or s3://BUCKET/PREFIX to a hostel that was built with AWS"
            ),
        };
        Ok(Self {
            destination: destination.trim_end_matches('/').to_owned(),
            place,
        })
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self.place, Place::Folder(_))
    }

    pub(crate) fn locate(&self, key: &str) -> String {
        format!("{}/{key}", self.destination)
    }

    /// The key has either all of `file` or none of it.
    pub(crate) async fn put(&self, key: &str, file: &File) -> Result<()> {
        let put = match &self.place {
            Place::Folder(folder) => {
                let (file, path) = (file.try_clone()?, folder.join(key));
                tokio::task::spawn_blocking(move || copy_to(file, &path)).await?
            }
            #[cfg(feature = "aws")]
            Place::Bucket(bucket, prefix) => bucket
                .put(&format!("{prefix}{key}"), file)
                .await
                .map_err(Into::into),
        };
        put.with_context(|| format!("cannot write to {}", self.destination))
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<File>> {
        let get = async {
            anyhow::Ok(match &self.place {
                Place::Folder(folder) => unless_missing(File::open(folder.join(key)))?,
                #[cfg(feature = "aws")]
                Place::Bucket(bucket, prefix) => {
                    let mut file = tempfile::tempfile()?;
                    let exists = bucket.get(&format!("{prefix}{key}"), &mut file).await?;
                    file.rewind()?;
                    exists.then_some(file)
                }
            })
        };
        get.await
            .with_context(|| format!("cannot read from {}", self.destination))
    }

    /// The keys below `directory`, which is empty or ends in a slash.
    pub(crate) async fn list(&self, directory: &str) -> Result<Vec<String>> {
        let list = async {
            anyhow::Ok(match &self.place {
                Place::Folder(folder) if !folder.join(directory).try_exists()? => Vec::new(),
                Place::Folder(folder) => {
                    let entries = walkdir::WalkDir::new(folder.join(directory)).max_depth(3);
                    let entries = entries.into_iter().collect::<Result<Vec<_>, _>>()?;
                    entries
                        .iter()
                        .filter_map(|it| {
                            Some(it.path().strip_prefix(folder).ok()?.to_str()?.to_owned())
                        })
                        .collect()
                }
                #[cfg(feature = "aws")]
                Place::Bucket(bucket, prefix) => {
                    let keys = bucket.list(&format!("{prefix}{directory}")).await?;
                    keys.iter()
                        .filter_map(|it| Some(it.strip_prefix(prefix)?.to_owned()))
                        .collect()
                }
            })
        };
        list.await
            .with_context(|| format!("cannot list {}", self.destination))
    }

    pub(crate) async fn delete(&self, key: &str) -> Result<()> {
        let deleted: Result<()> = match &self.place {
            Place::Folder(folder) => unless_missing(fs::remove_file(folder.join(key)))
                .map(drop)
                .map_err(Into::into),
            #[cfg(feature = "aws")]
            Place::Bucket(bucket, prefix) => bucket
                .delete(&format!("{prefix}{key}"))
                .await
                .map_err(Into::into),
        };
        deleted.with_context(|| format!("cannot delete from {}", self.destination))
    }
}

fn copy_to(mut file: File, path: &Path) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)?;
    let mut copy = tempfile::tempfile_in(directory)?;
    file.rewind()?;
    io::copy(&mut file, &mut copy)?;
    crate::file::name(&copy, path, true)
}
