//! `create cluster aws`: every check, then the network and the roles that are not given, then the objects.

use std::fmt;

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::hosted_cluster::{HostedCluster, PlatformType};
use hostel_api::names;
use hostel_aws::iam::IssuerSource;
use hostel_aws::{Caller, Preview, iam, infra};
use hostel_reconcile::{Connection, Filter, ObjectKey};
use k8s_openapi::api::core::v1::Namespace;
use serde::Serialize;

use super::resources::{Foreseen, HOW_TO_GO_ON, show_progress};
use super::{ClusterFlags, checks};
use crate::commands::create::cluster::Flags;
use crate::commands::create::submit::Created;
use crate::context::Context;
use crate::output;

/// What the user brings, and what is therefore not made.
struct UserProvided {
    network: Option<infra::Description>,
    identity: Option<iam::Description>,
    region: String,
    infra_id: Option<String>,
}

enum Source<Description, Request> {
    UserProvided(Description),
    New(Request),
}

impl UserProvided {
    fn read(shared: &Flags, flags: &ClusterFlags) -> Result<Self> {
        let network = flags
            .infra_json
            .as_deref()
            .map(infra::Description::read)
            .transpose()?;
        let identity = flags
            .iam_json
            .as_deref()
            .map(iam::Description::read)
            .transpose()?;
        let named = [
            ("--infra-id", shared.infra_id.as_ref()),
            ("--infra-json", network.as_ref().map(|it| &it.infra_id)),
            ("--iam-json", identity.as_ref().map(|it| &it.infra_id)),
        ];
        let named: Vec<_> = named
            .into_iter()
            .filter_map(|(flag, id)| Some((flag, id?.clone())))
            .collect();
        if let Some([(one, first), (other, second)]) =
            named.array_windows().find(|[a, b]| a.1 != b.1)
        {
            bail!(
                "{one} names infra ID {first}, but {other} names {second}; they must be the same"
            );
        }
        Ok(Self {
            region: flags
                .account
                .region(network.as_ref().map(|it| it.region.as_str()))?,
            infra_id: named.into_iter().next().map(|(_, id)| id),
            network,
            identity,
        })
    }
}

pub async fn create_cluster(shared: Flags, flags: ClusterFlags, context: &Context) -> Result<()> {
    let (key, submit, tags) = (shared.key(), &shared.submit, flags.tags.get()?);
    ensure!(
        flags.issuer.oidc_issuer_url.is_none() || flags.sa_token_issuer_private_key_path.is_some(),
        "--oidc-issuer-url needs that issuer's key; give --sa-token-issuer-private-key-path"
    );
    let provided = UserProvided::read(&shared, &flags)?;
    let region = &provided.region;
    // Read once, since a file may be a pipe.
    let base = shared.without_pools(
        PlatformType::Aws,
        flags.sa_token_issuer_private_key_path.as_deref(),
    )?;
    let manifests =
        |network: &_, identity: &_| flags.complete(&shared, base.clone(), network, identity);

    let management = if submit.render {
        None
    } else {
        Some(submit.connect(context).await?)
    };
    let infra_id = match provided.infra_id {
        Some(id) => id,
        None => default_infra_id(management.as_ref(), &key).await?,
    };
    let network = match provided.network {
        Some(description) => Source::UserProvided(description),
        None => Source::New(flags.network.request(&infra_id, &key.name, tags.clone())?),
    };
    let identity = match provided.identity {
        Some(description) => Source::UserProvided(description),
        None => {
            let issuer = match &management {
                Some(management) => flags.issuer.or_the_operators(management).await?,
                None => flags.issuer.given().unwrap_or(IssuerSource::Bucket {
                    name: "bucket-to-be-chosen".to_owned(),
                    region: region.clone(),
                }),
            };
            let request = iam::Request {
                infra_id: infra_id.clone(),
                issuer,
                vpc: None,
                ecr_pull: flags.workers.ecr_pull,
                tags,
            };
            request.check()?;
            Source::New(request)
        }
    };

    let Some(management) = management else {
        if flags.infra_json.is_none() || flags.iam_json.is_none() {
            output::note(
                "Nothing was created, so these manifests hold stand-ins for IDs. For ones to apply, give --infra-json and --iam-json.",
            );
        }
        let network = match network {
            Source::UserProvided(description) => description,
            Source::New(request) => request.outline(region),
        };
        let identity = match identity {
            Source::UserProvided(description) => description,
            Source::New(request) => request.outline(
                region,
                &Caller {
                    account: "0".repeat(12),
                    partition: "aws".to_owned(),
                },
            ),
        };
        return submit.render(&manifests(&network, &identity)?);
    };

    refuse_other_users(&management, &key, &infra_id).await?;
    let (aws, caller) = &flags.account.connect(region).await?;
    let mut preview = Preview::default();
    let (network, network_plan) = match network {
        Source::UserProvided(description) => description
            .verify(aws)
            .await
            .map(|()| (description.clone(), None))?,
        Source::New(request) => request
            .plan(aws, caller)
            .await
            .map(|plan| (plan.description.clone(), Some(plan)))?,
    };
    let (identity, roles) = match identity {
        Source::UserProvided(description) => (description, None),
        Source::New(mut request) => {
            request.vpc = network_plan.is_none().then(|| network.vpc_id.clone());
            let plan = request.clone().plan(aws, caller).await?;
            preview.extend(plan.preview);
            (plan.description, Some(request))
        }
    };
    network_plan
        .iter()
        .for_each(|plan| preview.extend(plan.preview.clone()));

    let draft = manifests(&network, &identity)?;
    if network_plan.is_some() {
        checks::of_control_plane(&management, context, &network, flags.private_control_plane)
            .await?;
    }
    checks::of_architecture(&management, context, &draft).await?;
    checks::of_account(aws, &draft).await?;
    submit.admit(&draft, &management, context).await?;
    if submit.dry_run {
        return submit.output.print(&DryRun {
            aws: Foreseen(preview),
            objects: submit.result(&draft),
        });
    }

    let make = async {
        let network = match network_plan {
            Some(plan) => plan.create(aws, &show_progress).await?,
            None => network,
        };
        // The roles come second, since they name the VPC and its subnets.
        match roles {
            Some(request) => {
                let request = iam::Request {
                    vpc: Some(network.vpc_id.clone()),
                    ..request
                };
                request
                    .plan(aws, caller)
                    .await?
                    .create(aws, &show_progress)
                    .await?;
            }
            None => identity.adopt_network(aws, caller, &network.vpc_id).await?,
        }
        Ok::<_, hostel_aws::Error>(network)
    };
    output::note(format_args!("The infra ID is {infra_id}"));
    let network = make.await.context(HOW_TO_GO_ON)?;
    submit
        .send(&manifests(&network, &identity)?, &management)
        .await
}

/// Derived, so that a rerun finds what an interrupted run made, and salted, so that two management clusters differ.
pub async fn default_infra_id(
    management: Option<&Connection>,
    cluster: &ObjectKey,
) -> Result<String> {
    let mut salt = String::new();
    if let Some(management) = management {
        const REMEDY: &str =
            "cannot derive an infra ID from namespace kube-system; give --infra-id";
        let system = management
            .get::<Namespace>("", "kube-system")
            .await
            .context(REMEDY)?;
        salt = system.and_then(|it| it.metadata.uid).context(REMEDY)?;
    }
    let stem: String = cluster.name.chars().take(21).collect();
    Ok(format!(
        "{stem}-{}",
        names::digest(format!("{salt}/{cluster}").as_bytes(), 8)
    ))
}

/// Destroying either of two clusters with one infra ID would take the other's machines.
pub async fn refuse_other_users(
    management: &Connection,
    cluster: &ObjectKey,
    infra_id: &str,
) -> Result<()> {
    let all = match management.list::<HostedCluster>(Filter::default()).await {
        Err(error) if error.code == Some(403) => {
            management
                .list(Filter::namespace(&cluster.namespace))
                .await?
        }
        all => all?,
    };
    let shares = |other: &&HostedCluster| {
        other.spec.platform.type_ == PlatformType::Aws
            && other.spec.infra_id.as_deref() == Some(infra_id)
    };
    match all
        .iter()
        .filter(shares)
        .map(ObjectKey::of)
        .find(|other| other != cluster)
    {
        Some(other) => bail!(
            "infra ID {infra_id} belongs to cluster {other}; each cluster needs its own, even in a shared VPC"
        ),
        None => Ok(()),
    }
}

#[derive(Serialize)]
struct DryRun {
    #[serde(flatten)]
    objects: Created,
    aws: Foreseen,
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.aws, self.objects)
    }
}
