//! Files in an S3 bucket, for backups.

use std::{fs::File, io::Write, os::fd::AsRawFd};

use aws_sdk_s3::{
    Client,
    config::{RequestChecksumCalculation, timeout::TimeoutConfig},
    primitives::ByteStream,
};
use tokio::sync::OnceCell;

use crate::{
    Aws,
    error::{Class, Error, Result, call},
};

/// With the credentials, the region and the endpoint of this process's environment.
pub struct Bucket {
    client: Client,
    name: String,
}

fn broke(error: impl std::fmt::Display) -> Error {
    Error::new(
        Class::Unavailable,
        format!("the transfer broke off: {error}"),
    )
}

async fn client() -> Client {
    let variable = |names: [&str; 2]| names.into_iter().find_map(|it| std::env::var(it).ok());
    let region = variable(["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let aws = Aws::from_environment(region.as_deref().unwrap_or("us-east-1"), None).await;
    let config = aws.s3().config().to_builder();
    // Other servers than AWS's seldom have a DNS name for each bucket, or take checksums as trailers.
    let config = config
        .force_path_style(variable(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]).is_some())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .timeout_config(
            TimeoutConfig::builder()
                .operation_attempt_timeout(std::time::Duration::from_secs(1800))
                .build(),
        );
    Client::from_conf(config.build())
}

impl Bucket {
    pub async fn new(name: &str) -> Self {
        static CLIENT: OnceCell<Client> = OnceCell::const_new();
        Self {
            client: CLIENT.get_or_init(client).await.clone(),
            name: name.to_owned(),
        }
    }

    pub async fn put(&self, key: &str, file: &File) -> Result<()> {
        // By a path, so that a retry can read it again.
        let body = ByteStream::from_path(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .await
            .map_err(broke)?;
        call(
            "PutObject",
            self.client
                .put_object()
                .bucket(&self.name)
                .key(key)
                .body(body)
                .send(),
        )
        .await
        .map(drop)
    }

    /// Returns whether there is such a file.
    pub async fn get(&self, key: &str, output: &mut (impl Write + Send)) -> Result<bool> {
        let mut body = match call(
            "GetObject",
            self.client.get_object().bucket(&self.name).key(key).send(),
        )
        .await
        {
            Err(error) if error.code == "NoSuchKey" => return Ok(false),
            found => found?.body,
        };
        while let Some(bytes) = body.try_next().await.map_err(broke)? {
            output.write_all(&bytes).map_err(broke)?;
        }
        Ok(true)
    }

    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let (mut keys, mut token) = (Vec::new(), None);
        loop {
            let request = self
                .client
                .list_objects_v2()
                .bucket(&self.name)
                .prefix(prefix)
                .set_continuation_token(token);
            let page = call("ListObjectsV2", request.send()).await?;
            keys.extend(page.contents.into_iter().flatten().filter_map(|it| it.key));
            token = page.next_continuation_token.filter(|it| !it.is_empty());
            if token.is_none() {
                return Ok(keys);
            }
        }
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        call(
            "DeleteObject",
            self.client
                .delete_object()
                .bucket(&self.name)
                .key(key)
                .send(),
        )
        .await
        .map(drop)
    }
}
