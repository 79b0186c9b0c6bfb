//! The bucket that holds the clusters' issuer documents: making it, and trying it as STS will.

use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CreateBucketConfiguration, PublicAccessBlockConfiguration};
use serde_json::{Value, json};

use crate::error::{Class, Error, call, unless};
use crate::permissions;
use crate::resource::Task;
use crate::roles::Issuer;
use crate::session::{Aws, Caller};

/// S3 refuses to be told of this region by name.
const FIRST_REGION: &str = "us-east-1";
/// Time for a new policy to come into force.
const POLICY_DELAY: std::time::Duration = std::time::Duration::from_secs(30);

pub struct IssuerBucket {
    pub name: String,
    pub region: String,
}

impl IssuerBucket {
    fn issuer(&self, infra_id: String) -> Issuer {
        Issuer {
            bucket: self.name.clone(),
            region: self.region.clone(),
            infra_id,
        }
    }

    /// Anyone may read the issuers' two documents, and nothing else.
    fn policy(&self, caller: &Caller) -> Value {
        let documents = self
            .issuer("*".to_owned())
            .documents()
            .map(|key| format!("arn:{}:s3:::{}/{key}", caller.partition, self.name));
        permissions::document(vec![
            json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": documents}),
        ])
    }

    /// A bucket that exists keeps a policy that it has.
    pub fn create<'a>(&'a self, aws: &'a Aws, caller: &'a Caller) -> Task<'a, ()> {
        Box::pin(async move {
            self.issuer(String::new()).check_bucket()?;
            let (s3, name) = (aws.s3(), &self.name);
            let place = CreateBucketConfiguration::builder()
                .location_constraint(self.region.as_str().into());
            let place = (self.region != FIRST_REGION).then(|| place.build());
            match call(
                "CreateBucket",
                s3.create_bucket()
                    .bucket(name)
                    .set_create_bucket_configuration(place)
                    .send(),
            )
            .await
            {
                Err(error) if error.code == "BucketAlreadyOwnedByYou" => {}
                Err(error) if error.class == Class::Exists => {
                    return Err(error.about("another account has a bucket of this --name"));
                }
                made => drop(made?),
            }
            if unless(
                Class::Gone,
                call(
                    "GetBucketPolicy",
                    s3.get_bucket_policy().bucket(name).send(),
                )
                .await,
            )?
            .is_none()
            {
                let only_acls = PublicAccessBlockConfiguration::builder()
                    .block_public_acls(true)
                    .ignore_public_acls(true);
                let request = s3
                    .put_public_access_block()
                    .bucket(name)
                    .public_access_block_configuration(only_acls.build());
                aws.once_known(|| call("PutPublicAccessBlock", request.clone().send()))
                    .await?;
                let written = call(
                    "PutBucketPolicy",
                    s3.put_bucket_policy()
                        .bucket(name)
                        .policy(self.policy(caller).to_string())
                        .send(),
                )
                .await;
                written.map_err(|error| {
                    error.about("the account must not block public bucket policies")
                })?;
            }
            let mut poller = aws.poller(POLICY_DELAY);
            loop {
                match self.check(aws).await {
                    Err(_) if poller.pause().await => {}
                    outcome => return outcome,
                }
            }
        })
    }

    /// Publishes a document, reads it without credentials, and removes it. The class of an error is
    /// [`Class::Invalid`] if the bucket would not serve, and another if that could not be found out.
    pub fn check<'a>(&'a self, aws: &'a Aws) -> Task<'a, ()> {
        Box::pin(async move {
            let Self { name, region } = self;
            let remedy = format!(
                "`hostel create bucket aws --name {name} --region {region}` makes or opens it"
            );
            let aws = aws.in_region(region);
            // No infra ID has an underscore.
            let [key, _] = self
                .issuer(format!("check_{}", jiff::Timestamp::now().as_nanosecond()))
                .documents();
            let request = aws
                .s3()
                .put_object()
                .bucket(name)
                .key(&key)
                .body(ByteStream::from_static(b"{}"));
            match call("PutObject", request.send()).await {
                Err(error) if error.class == Class::Gone || error.code == "PermanentRedirect" => {
                    return Err(Error::invalid(format!(
                        "there is no bucket {name} in {region}; {remedy}"
                    )));
                }
                written => written?,
            };
            let read = call(
                "GetObject",
                aws.anonymous()
                    .s3()
                    .get_object()
                    .bucket(name)
                    .key(&key)
                    .send(),
            )
            .await;
            call(
                "DeleteObject",
                aws.s3().delete_object().bucket(name).key(&key).send(),
            )
            .await?;
            let closed = || {
                Error::invalid(format!(
                    "STS reads bucket {name} without credentials, and would be refused; let its policy allow that, or if it has none, {remedy}"
                ))
            };
            unless(Class::NotAllowed, read)?
                .map(drop)
                .ok_or_else(closed)
        })
    }
}
