//! `create bucket aws`, `create infra aws` and `create iam aws`.

use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use hostel_aws::iam::IssuerSource;
use hostel_aws::roles::BUCKET_CONFIG_MAP;
use hostel_aws::tags::Tags;
use hostel_aws::{Aws, Caller, IssuerBucket, Preview, iam, infra};
use hostel_reconcile::Connection;
use hostel_reconcile::one_line;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;

use super::{Account, BucketFlags, Described, ExtraTags, IamFlags, InfraFlags, Issuer, Network};
use crate::context::{Context, Intent};
use crate::output;

const DEFAULT_REGION: &str = "us-east-1";
const NAME_THE_BUCKET: &str =
    "give --oidc-storage-provider-s3-bucket-name and --oidc-storage-provider-s3-region";
pub(super) const HOW_TO_GO_ON: &str =
    "not finished (run the same command to go on, or `hostel destroy` to remove what was made)";

pub fn show_progress(line: &str) {
    output::note(format_args!("  {}", one_line(line)));
}

impl Account {
    /// `known` is the region that a description or a cluster names.
    pub fn region(&self, known: Option<&str>) -> Result<String> {
        match (self.region.as_deref(), known) {
            (Some(given), Some(known)) if given != known => {
                bail!("--region is {given}, but the cluster's network is in {known}")
            }
            (given, known) => Ok(given.or(known).unwrap_or(DEFAULT_REGION).to_owned()),
        }
    }

    /// Fails unless AWS accepts the credentials.
    pub async fn connect(&self, region: &str) -> Result<(Aws, Caller)> {
        if let Some(path) = &self.aws_creds {
            let about = || format!("--aws-creds {}", path.display());
            let file = std::fs::metadata(path).with_context(about)?;
            ensure!(
                file.is_file() && file.len() <= 1 << 20,
                "{}: this is not a credentials file",
                about()
            );
        }
        let mut aws = Aws::from_environment(region, self.aws_creds.as_deref()).await;
        if let Some(role) = &self.role_arn {
            aws = aws.assuming(role).await;
        }
        let caller = aws.caller().await?;
        output::note(format_args!(
            "Using AWS account {} in {region}",
            caller.account
        ));
        Ok((aws, caller))
    }
}

impl ExtraTags {
    pub(super) fn get(&self) -> Result<Tags> {
        let tags: Tags = self.additional_tags.iter().cloned().collect();
        ensure!(
            tags.len() == self.additional_tags.len(),
            "--additional-tags: a key is given twice"
        );
        hostel_aws::check_user_tags(&tags)?;
        Ok(tags)
    }
}

impl Network {
    pub(super) fn request(&self, infra_id: &str, name: &str, tags: Tags) -> Result<infra::Request> {
        let request = infra::Request {
            infra_id: infra_id.to_owned(),
            name: name.to_owned(),
            base_domain: self.base_domain.clone().unwrap_or_default(),
            base_domain_prefix: self
                .base_domain_prefix
                .clone()
                .filter(|prefix| !prefix.is_empty()),
            zones: self.zones.clone(),
            cidr: self.vpc_cidr,
            tags,
            single_nat_gateway: self.single_nat_gateway,
            public_only: self.public_only,
            private_zones: self.private_zones,
        };
        request.check()?;
        Ok(request)
    }
}

impl Issuer {
    /// As far as the flags alone say.
    pub(super) fn given(&self) -> Option<IssuerSource> {
        let bucket = || {
            Some(IssuerSource::Bucket {
                name: self.bucket.clone()?,
                region: self.bucket_region.clone()?,
            })
        };
        self.oidc_issuer_url
            .clone()
            .map(IssuerSource::Existing)
            .or_else(bucket)
    }

    pub(super) async fn or_the_operators(&self, management: &Connection) -> Result<IssuerSource> {
        if let Some(given) = self.given() {
            return Ok(given);
        }
        let (namespace, name) = BUCKET_CONFIG_MAP;
        let mut installed = management
            .get::<ConfigMap>(namespace, name)
            .await?
            .and_then(|map| map.data)
            .unwrap_or_default();
        let mut or_installed = |given: &Option<String>, key: &str| {
            given.clone().or_else(|| installed.remove(key)).with_context(|| format!("the operator has no bucket for token issuers; {NAME_THE_BUCKET} to `hostel install`"))
        };
        Ok(IssuerSource::Bucket {
            name: or_installed(&self.bucket, "name")?,
            region: or_installed(&self.bucket_region, "region")?,
        })
    }
}

pub async fn create_bucket(BucketFlags { name, account }: BucketFlags, _: &Context) -> Result<()> {
    let bucket = IssuerBucket {
        name,
        region: account.region(None)?,
    };
    let (aws, caller) = account.connect(&bucket.region).await?;
    bucket.create(&aws, &caller).await?;
    let flag = "--oidc-storage-provider-s3";
    output::print(format_args!(
        "The bucket is ready. Give `hostel install` {flag}-bucket-name {} {flag}-region {}",
        bucket.name, bucket.region
    ))
}

pub async fn create_infra(flags: InfraFlags, _: &Context) -> Result<()> {
    let described = &flags.described;
    let request = flags
        .network
        .request(&described.infra_id, &flags.name, described.tags.get()?)?;
    let (aws, caller) = flags.account.connect(&flags.account.region(None)?).await?;
    let plan = request.plan(&aws, &caller).await?;
    described
        .carry_out(plan.preview.clone(), plan.create(&aws, &show_progress))
        .await
}

pub async fn create_iam(flags: IamFlags, context: &Context) -> Result<()> {
    let described = &flags.described;
    let issuer = match flags.issuer.given() {
        Some(given) => given,
        None => {
            let management = context.management(Intent::Read).await;
            flags
                .issuer
                .or_the_operators(&management.with_context(|| {
                    format!("{NAME_THE_BUCKET}, as the operator's cannot be read")
                })?)
                .await?
        }
    };
    let request = iam::Request {
        infra_id: described.infra_id.clone(),
        issuer,
        vpc: flags.vpc_id.clone(),
        ecr_pull: flags.workers.ecr_pull,
        tags: described.tags.get()?,
    };
    request.check()?;
    let (aws, caller) = flags.account.connect(&flags.account.region(None)?).await?;
    let plan = request.plan(&aws, &caller).await?;
    if !plan.has_network() {
        output::note(
            "This infra ID has no VPC yet, so the roles can launch nothing until `create cluster aws` or a rerun with --vpc-id gives them one.",
        );
    }
    described
        .carry_out(plan.preview.clone(), plan.create(&aws, &show_progress))
        .await
}

impl Described {
    async fn carry_out<T: Serialize>(
        &self,
        preview: Preview,
        creation: hostel_aws::Task<'_, T>,
    ) -> Result<()> {
        if self.dry_run {
            return self.output.print(&Foreseen(preview));
        }
        let about = |path: &Path| format!("--output-file {}", path.display());
        // Opened first, so that a bad path costs nothing, and emptied last, so that a failure loses nothing.
        let open = |path: &Path| {
            std::fs::File::options()
                .create(true)
                .append(true)
                .open(path)
                .with_context(|| about(path))
        };
        let file = self.output_file.as_deref().map(open).transpose()?;
        let description = creation.await.context(HOW_TO_GO_ON)?;
        let Some((mut file, path)) = file.zip(self.output_file.as_deref()) else {
            return output::print_json(&description);
        };
        if file.metadata().is_ok_and(|file| file.is_file()) {
            file.set_len(0).with_context(|| about(path))?;
        }
        writeln!(file, "{}", serde_json::to_string_pretty(&description)?)
            .with_context(|| about(path))?;
        output::note(format_args!("Wrote {}", path.display()));
        Ok(())
    }
}

#[derive(Serialize)]
pub(super) struct Foreseen(pub Preview);

impl fmt::Display for Foreseen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .existing
            .iter()
            .try_for_each(|entry| writeln!(f, "Would keep {entry}"))?;
        self.0
            .create
            .iter()
            .try_for_each(|entry| writeln!(f, "Would create {entry}"))
    }
}
