//! Removing what a cluster has on AWS.

use std::fmt;

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_aws::Aws;
use hostel_aws::destroy::{Destruction, Outcome};
use hostel_reconcile::one_line;
use hostel_reconcile::{Connection, Filter, ObjectKey};
use kube::ResourceExt;
use serde::Serialize;

use super::{ClusterFlags, IamFlags, InfraFlags, Options};
use crate::commands::create::aws::{default_infra_id, refuse_other_users, show_progress};
use crate::commands::destroy::{
    HOLD, Target, left_of_cluster, protection, release, remove_all_attachments,
};
use crate::confirm::Confirmation;
use crate::context::{Context, Intent};
use crate::output::{self, OutputArgs};
use hostel_fleet::{Feed, Look};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(rename = "infraID")]
    infra_id: String,
    region: String,
    dry_run: bool,
    /// `namespace/name`, if there was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    #[serde(flatten)]
    outcome: Outcome,
}

impl Options {
    fn ask(&self, confirmation: Confirmation, question: fmt::Arguments) -> Result<()> {
        if self.dry_run {
            return Ok(());
        }
        confirmation.ask(question)
    }

    fn destruction(&self, infra_id: &str, delete_volumes: bool) -> Destruction {
        Destruction {
            infra_id: infra_id.to_owned(),
            delete_volumes,
            dry_run: self.dry_run,
            grace_period: self.aws_infra_grace_period,
        }
    }
}

impl Report {
    fn new(destruction: Destruction, region: String, outcome: Outcome) -> Self {
        Self {
            infra_id: destruction.infra_id,
            region,
            dry_run: destruction.dry_run,
            cluster: None,
            outcome,
        }
    }

    fn finish(&self, output: OutputArgs) -> Result<()> {
        output.print(self)?;
        ensure!(
            self.outcome.left.is_empty(),
            "not everything is known to be gone; deal with the reasons above, and run the same command again"
        );
        Ok(())
    }
}

pub async fn destroy_infra(flags: InfraFlags, _: &Context) -> Result<()> {
    let IamFlags {
        infra_id,
        confirmation,
        output,
        options,
    } = flags.common;
    let (destruction, region) = (
        options.destruction(&infra_id, flags.leftovers.delete_volumes),
        options.account.region(None)?,
    );
    let (aws, _) = options.account.connect(&region).await?;
    refuse_wrong_region(&destruction, &aws).await?;
    options.ask(
        confirmation,
        format_args!("Remove the network and the instances of infra ID {infra_id} in {region}?"),
    )?;
    let outcome = destruction.of_infra(&aws, &show_progress).await?;
    Report::new(destruction, region, outcome).finish(output)
}

pub async fn destroy_iam(
    IamFlags {
        infra_id,
        confirmation,
        output,
        options,
    }: IamFlags,
    _: &Context,
) -> Result<()> {
    let (destruction, region) = (
        options.destruction(&infra_id, false),
        options.account.region(None)?,
    );
    options.ask(
        confirmation,
        format_args!("Remove the roles and the OIDC provider of infra ID {infra_id}?"),
    )?;
    let outcome = destruction
        .of_iam(&options.account.connect(&region).await?.0, &show_progress)
        .await?;
    Report::new(destruction, region, outcome).finish(output)
}

pub(in crate::commands::destroy) async fn destroy_cluster(
    (target, flags): (Target, ClusterFlags),
    context: &Context,
) -> Result<()> {
    let (key, options) = (target.key(), &flags.options);
    let management = context
        .management(if options.dry_run {
            Intent::Read
        } else {
            Intent::Change
        })
        .await?;
    // Before anything else, since --force goes on to AWS whatever the API server answers.
    protection::check_cluster(&management, &key).await?;
    let cluster = management
        .get::<HostedCluster>(&key.namespace, &key.name)
        .await?;
    let platform = (cluster.as_ref())
        .map(|it| {
            it.spec
                .platform
                .aws
                .as_ref()
                .with_context(|| format!("cluster {key} is not on AWS; leave out `aws`"))
        })
        .transpose()?;
    let infra_id = match (
        &flags.infra_id,
        cluster.as_ref().and_then(|it| it.spec.infra_id.as_ref()),
    ) {
        (Some(given), Some(own)) if given != own => {
            bail!("--infra-id is {given}, but cluster {key} has {own}")
        }
        (Some(id), _) | (_, Some(id)) => id.clone(),
        (None, None) => default_infra_id(Some(&management), &key).await?,
    };
    ensure!(
        cluster.is_some() || options.account.region.is_some() || target.ignore_not_found,
        "there is no cluster {key}; to remove what it left on AWS, give --region, and --infra-id if it was created with one"
    );
    refuse_other_users(&management, &key, &infra_id).await?;
    let region = options
        .account
        .region(platform.map(|it| it.region.as_str()))?;
    let (aws, caller) = options.account.connect(&region).await?;
    // In another account there would be nothing to find, and that would be taken for success.
    let role = platform.and_then(|it| it.roles_ref.as_ref()?.node_pool_management.as_deref());
    if let Some(account) = role
        .and_then(|arn| arn.split(':').nth(4))
        .filter(|account| *account != caller.account)
    {
        bail!(
            "cluster {key} is in AWS account {}, but the credentials are for {}",
            one_line(account),
            caller.account
        );
    }

    let destruction = options.destruction(&infra_id, flags.leftovers.delete_volumes);
    refuse_wrong_region(&destruction, &aws).await?;
    options.ask(
        target.confirmation,
        format_args!(
            "Destroy cluster {key} with its data, and all that infra ID {infra_id} has in {region}?"
        ),
    )?;

    let mut is_unfinished = false;
    if cluster.is_some() && !options.dry_run {
        output::note(format_args!("The infra ID is {infra_id}"));
        match delete_and_hold(&management, &target).await {
            Err(error) if flags.force => {
                output::note(format_args!("Going on, although: {error}"));
                is_unfinished = true;
            }
            outcome => outcome?,
        }
    }
    let mut outcome = destruction.of_infra(&aws, &show_progress).await?;
    if is_unfinished {
        target
            .output
            .print(&Report::new(destruction, region, outcome))?;
        bail!(
            "cluster {key} and its roles stay, since the operator needs the roles to finish; run the same command again"
        );
    }
    if !flags.preserve_iam {
        outcome.extend(destruction.of_iam(&aws, &show_progress).await?);
    }
    let mut existed = cluster.is_some() || outcome != Outcome::default();
    if !options.dry_run && outcome.left.is_empty() {
        existed |= remove_all_attachments(&management, &key).await? > 0;
        release(&management, &key).await?;
    }
    ensure!(
        existed || target.ignore_not_found,
        "there is no cluster {key}, and nothing with infra ID {infra_id} in {region}; if it was created with another, give --infra-id"
    );
    Report {
        cluster: cluster.map(|_| key.to_string()),
        ..Report::new(destruction, region, outcome)
    }
    .finish(target.output)
}

/// Finding nothing in the wrong region would be taken for success. A failure to look is reported by the destruction itself.
async fn refuse_wrong_region(destruction: &Destruction, aws: &Aws) -> Result<()> {
    match destruction.other_region(aws).await {
        Ok(Some(region)) => bail!(
            "the network of infra ID {} is not in {}; give --region {}",
            destruction.infra_id,
            aws.region(),
            one_line(&region)
        ),
        _ => Ok(()),
    }
}

/// Waits for the operator. The object stays until AWS is clear, so that a rerun needs only its name.
async fn delete_and_hold(management: &Connection, target: &Target) -> Result<()> {
    let key = target.key();
    while let Some(cluster) = management
        .get::<HostedCluster>(&key.namespace, &key.name)
        .await?
    {
        if cluster.metadata.deletion_timestamp.is_some() {
            break;
        }
        match management.add_finalizer(&cluster, HOLD).await {
            Ok(held) => management.delete(&held).await?,
            Err(error) if error.is_conflict() => {}
            Err(error) => return Err(error.into()),
        }
    }
    let feed = Feed::open(management, Some(&key.namespace)).await?;
    let clusters = management.cache_where::<HostedCluster>(Filter::namespace(&key.namespace));
    clusters.ready().await;
    let is_busy = |key: &ObjectKey| {
        clusters
            .find(key)
            .is_some_and(|it| it.finalizers().iter().any(|finalizer| finalizer != HOLD))
    };
    feed.wait(target.timeout, crate::output::note, |overview| {
        Ok(left_of_cluster(overview, &key)
            .filter(|_| is_busy(&key))
            .map_or(Look::Done, Look::Waiting))
    })
    .await
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome {
            removed,
            kept,
            left,
        } = &self.outcome;
        if self.dry_run {
            self.cluster
                .iter()
                .try_for_each(|key| writeln!(f, "Would destroy cluster {key}"))?;
            removed
                .iter()
                .try_for_each(|entry| writeln!(f, "Would remove {entry}"))?;
        } else if let Some(key) = self.cluster.as_ref().filter(|_| left.is_empty()) {
            writeln!(f, "Destroyed cluster {key}.")?;
        }
        kept.iter()
            .try_for_each(|entry| writeln!(f, "Kept without --delete-volumes: {entry}"))?;
        left.iter()
            .try_for_each(|entry| writeln!(f, "Left: {}", one_line(&entry.to_string())))?;
        let (verb, count) = (
            if self.dry_run { "Found" } else { "Removed" },
            removed.len(),
        );
        write!(
            f,
            "{verb} {count} resource{} of infra ID {} in {}.",
            if count == 1 { "" } else { "s" },
            self.infra_id,
            self.region
        )
    }
}
