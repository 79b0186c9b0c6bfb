//! Credentials, a region and endpoints, and the SDK's clients for them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use hostel_api::hosted_cluster::AwsServiceEndpoint;

use crate::error::{Class, Error, Result, call, required};
use crate::poller::Poller;

const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// One identity in one region. Clones share their clients.
#[derive(Clone)]
pub struct Aws {
    config: SdkConfig,
    endpoints: BTreeMap<String, String>,
    first_pause: Duration,
    clients: Arc<Clients>,
}

#[derive(Default)]
struct Clients {
    ec2: OnceLock<aws_sdk_ec2::Client>,
    elb: OnceLock<aws_sdk_elasticloadbalancing::Client>,
    elb_v2: OnceLock<aws_sdk_elasticloadbalancingv2::Client>,
    iam: OnceLock<aws_sdk_iam::Client>,
    route53: OnceLock<aws_sdk_route53::Client>,
    s3: OnceLock<aws_sdk_s3::Client>,
    sts: OnceLock<aws_sdk_sts::Client>,
}

/// Whose credentials these are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub account: String,
    /// `aws`, `aws-cn` or `aws-us-gov`.
    pub partition: String,
}

macro_rules! client {
    ($name:ident, $sdk:ident, $service:literal) => {
        pub(crate) fn $name(&self) -> &$sdk::Client {
            self.clients.$name.get_or_init(|| {
                let mut config = $sdk::config::Builder::from(&self.config);
                if let Some(url) = self.endpoints.get($service) {
                    config = config.endpoint_url(url);
                }
                $sdk::Client::from_conf(config.build())
            })
        }
    };
}

impl Aws {
    /// With the SDK's usual sources of credentials and endpoints, or with the credentials of `credentials_file` alone.
    pub async fn from_environment(region: &str, credentials_file: Option<&Path>) -> Self {
        let mut loader = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(region.to_owned()))
            .retry_config(retries(FIRST_PAUSE))
            .timeout_config(timeouts());
        if let Some(path) = credentials_file {
            loader = loader.credentials_provider(credentials_in(path, region));
        }
        Self::new(Box::pin(loader.load()).await, FIRST_PAUSE)
    }

    /// With made-up keys and hardly a pause, for an imitation of AWS at `endpoint`.
    pub fn at(endpoint: &str, region: &str) -> Self {
        let first_pause = Duration::from_millis(1);
        let keys = Credentials::new("testing", "testing", None, None, "made up");
        let mut config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(region.to_owned()))
            .endpoint_url(endpoint)
            .credentials_provider(SharedCredentialsProvider::new(keys))
            .retry_config(retries(first_pause))
            .timeout_config(timeouts());
        // Assuming a role needs a clock.
        config.set_time_source(Some(Default::default()));
        Self::new(config.build(), first_pause)
    }

    fn new(config: SdkConfig, first_pause: Duration) -> Self {
        Self {
            config,
            endpoints: BTreeMap::new(),
            first_pause,
            clients: Arc::default(),
        }
    }

    fn with(&self, config: SdkConfig) -> Self {
        Self {
            endpoints: self.endpoints.clone(),
            ..Self::new(config, self.first_pause)
        }
    }

    pub fn in_region(&self, region: &str) -> Self {
        if region == self.region() {
            return self.clone();
        }
        self.with(
            self.config
                .to_builder()
                .region(Region::new(region.to_owned()))
                .build(),
        )
    }

    pub fn with_credentials(&self, provider: impl ProvideCredentials + 'static) -> Self {
        // A cache of its own, since a shared one never forgets a provider.
        let config = self
            .config
            .to_builder()
            .identity_cache(aws_config::identity::IdentityCache::lazy().build())
            .credentials_provider(SharedCredentialsProvider::new(provider));
        self.with(config.build())
    }

    /// Its requests to S3 are not signed.
    pub(crate) fn anonymous(&self) -> Self {
        let mut config = self.config.to_builder();
        config.set_credentials_provider(None);
        self.with(config.build())
    }

    pub fn with_endpoints(&self, endpoints: &[AwsServiceEndpoint]) -> Self {
        let mut changed = self.with(self.config.clone());
        let pairs = endpoints
            .iter()
            .map(|endpoint| (endpoint.name.clone(), endpoint.url.clone()));
        changed.endpoints.extend(pairs);
        changed
    }

    /// Acts under a role that the present credentials may assume.
    pub async fn assuming(&self, role_arn: &str) -> Self {
        let provider = aws_config::sts::AssumeRoleProvider::builder(role_arn)
            .session_name("hostel")
            .configure(&self.config);
        self.with_credentials(Box::pin(provider.build()).await)
    }

    pub fn region(&self) -> &str {
        self.config.region().map_or("", AsRef::as_ref)
    }

    /// Fails unless AWS accepts the credentials.
    pub async fn caller(&self) -> Result<Caller> {
        let identity = call("GetCallerIdentity", self.sts().get_caller_identity().send())
            .await
            .map_err(|error| match error.class {
                Class::NotAllowed => Error::new(
                    Class::NotAllowed,
                    format!("no usable AWS credentials; give --aws-creds FILE, or set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY ({error})"),
                ),
                _ => error.about(format_args!("cannot reach AWS in region {}", self.region())),
            })?;
        let partition = identity.arn().and_then(|arn| arn.split(':').nth(1));
        Ok(Caller {
            partition: required(partition, "ARN")?.to_owned(),
            account: required(identity.account, "account")?,
        })
    }

    pub(crate) fn poller(&self, limit: Duration) -> Poller {
        Poller::new(self.first_pause, limit)
    }

    client!(ec2, aws_sdk_ec2, "ec2");
    client!(elb, aws_sdk_elasticloadbalancing, "elasticloadbalancing");
    client!(
        elb_v2,
        aws_sdk_elasticloadbalancingv2,
        "elasticloadbalancing"
    );
    client!(iam, aws_sdk_iam, "iam");
    client!(route53, aws_sdk_route53, "route53");
    client!(s3, aws_sdk_s3, "s3");
    client!(sts, aws_sdk_sts, "sts");
}

fn retries(first_pause: Duration) -> RetryConfig {
    RetryConfig::standard()
        .with_max_attempts(6)
        .with_initial_backoff(first_pause)
}

fn timeouts() -> TimeoutConfig {
    TimeoutConfig::builder()
        .connect_timeout(Duration::from_secs(10))
        .operation_attempt_timeout(Duration::from_secs(60))
        .build()
}

// The new names of these types are in a crate that the SDK does not re-export.
#[expect(deprecated)]
fn credentials_in(path: &Path, region: &str) -> impl ProvideCredentials + 'static {
    use aws_config::profile::ProfileFileCredentialsProvider;
    use aws_config::profile::profile_file::{ProfileFileKind, ProfileFiles};
    use aws_config::provider_config::ProviderConfig;

    let files = ProfileFiles::builder()
        .with_file(ProfileFileKind::Credentials, path)
        .build();
    ProfileFileCredentialsProvider::builder()
        .configure(&ProviderConfig::default().with_region(Some(Region::new(region.to_owned()))))
        .profile_files(files)
        .build()
}
