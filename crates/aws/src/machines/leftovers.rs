//! What a deleted cluster still has on AWS once its Machines are gone.

use aws_sdk_ec2::types::InstanceStateName;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::{ObjectKey, Severity};

use super::accounts::{Accounts, infra_id};
use super::{instances, issuer};
use crate::error::{Class, Error, Result, call, unless};
use crate::resource::{Found, Kind};
use crate::roles::{self, Role};
use crate::session::Aws;
use crate::{balancers, inventory};

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Those whose Machines were removed by force.
    Instances,
    /// Those that its Services made.
    Balancers,
    /// The nodes' group, whose rules name the load balancers' groups.
    Group,
    BalancerGroups,
    /// They hold data, so they are only named.
    Volumes,
    /// They go last, since no role can be assumed without them.
    Documents,
}

impl Step {
    pub const ALL: [Self; 6] = [
        Self::Instances,
        Self::Balancers,
        Self::Group,
        Self::BalancerGroups,
        Self::Volumes,
        Self::Documents,
    ];

    pub async fn take(self, accounts: &Accounts, cluster: &HostedCluster) -> Result<()> {
        let role = match self {
            Self::Instances => Role::NodePool,
            Self::Balancers | Self::BalancerGroups => Role::CloudController,
            Self::Group => Role::ControlPlaneOperator,
            Self::Volumes => Role::Storage,
            Self::Documents => return issuer::withdraw(accounts, cluster).await,
        };
        // A role that is not named has made nothing.
        let Some(aws) = unless(Class::Invalid, accounts.acting_as(cluster, role).await)? else {
            return Ok(());
        };
        let (aws, id) = (&aws, infra_id(cluster)?);
        match self {
            Self::Instances => terminate_strays(aws, cluster).await,
            Self::Balancers => remove_balancers(aws, id).await,
            Self::Group => super::security_group::delete(aws, cluster).await,
            Self::BalancerGroups => remove_balancer_groups(aws, id).await,
            Self::Volumes | Self::Documents => name_volumes(accounts, aws, cluster).await,
        }
    }
}

async fn terminate_strays(aws: &Aws, cluster: &HostedCluster) -> Result<()> {
    let mut strays = instances::list(aws, cluster).await?;
    strays.retain(|it| it.is_held_by(cluster));
    for stray in strays
        .iter()
        .filter(|it| !it.is(InstanceStateName::ShuttingDown))
    {
        instances::terminate(aws, &stray.id).await?;
    }
    strays.first().map_or(Ok(()), |stray| {
        Err(Error::new(
            Class::InUse,
            format!("instance {} is shutting down", stray.id),
        ))
    })
}

async fn remove_balancers(aws: &Aws, infra_id: &str) -> Result<()> {
    for kind in [
        Kind::ClassicLoadBalancer,
        Kind::LoadBalancer,
        Kind::TargetGroup,
    ] {
        for found in balancers::owned(aws, infra_id, kind).await? {
            unless(Class::Gone, balancers::remove(aws, &found).await)?;
        }
    }
    Ok(())
}

async fn remove_balancer_groups(aws: &Aws, infra_id: &str) -> Result<()> {
    let groups = Box::pin(inventory::list(aws, infra_id, Kind::SecurityGroup)).await?;
    // Others with the cluster's tag belong to its network, which outlives the object.
    for group in groups
        .iter()
        .filter(|it| it.name.starts_with("k8s-") && it.name != roles::default_group(infra_id))
    {
        unless(
            Class::Gone,
            call(
                "DeleteSecurityGroup",
                aws.ec2().delete_security_group().group_id(&group.id).send(),
            )
            .await,
        )?;
    }
    Ok(())
}

async fn name_volumes(accounts: &Accounts, aws: &Aws, cluster: &HostedCluster) -> Result<()> {
    let id = infra_id(cluster)?;
    let volumes = Box::pin(inventory::list(aws, id, Kind::Volume)).await?;
    let names = Vec::from_iter(
        volumes
            .iter()
            .filter(|it| it.is_usable())
            .map(|Found { id, .. }| id.as_str()),
    );
    if !names.is_empty() {
        let message = format!(
            "`hostel destroy infra aws --infra-id {id} --delete-volumes` removes the EBS volumes that stay: {}",
            names.join(", ")
        );
        tracing::warn!("HostedCluster {}: {message}", ObjectKey::of(cluster));
        accounts
            .management()
            .event(cluster, Severity::Warning, "VolumesLeft", message);
    }
    Ok(())
}
