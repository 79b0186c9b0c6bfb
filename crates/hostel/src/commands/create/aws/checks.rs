//! What would fail only after AWS has begun to bill.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, bail, ensure};
use hostel_aws::{Aws, Class, IssuerBucket, infra, roles::Issuer};
use hostel_reconcile::Connection;
use ipnet::Ipv4Net;

use crate::commands::create::submit::Manifests;
use crate::{context::Context, local_plane::LocalPlane, output};

/// Carriers' and clouds' shared addresses.
const SHARED: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);

/// A check that could not be made stops nothing, since it may need rights that the work itself does not.
pub fn unless_unknown(subject: &str, outcome: hostel_aws::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.class != Class::Invalid => {
            output::note(format_args!("{subject} could not be checked: {error}"));
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}

/// Only a local operator is this program. An installed one has the programs of its image.
pub(super) async fn of_architecture(
    management: &Connection,
    context: &Context,
    draft: &Manifests,
) -> Result<()> {
    if let Some(pool) = draft.pools.first()
        && LocalPlane::behind(context, management).await.is_some()
    {
        pool.foreign_programs().map_err(anyhow::Error::msg)?;
    }
    Ok(())
}

pub(super) async fn of_account(aws: &Aws, draft: &Manifests) -> Result<()> {
    // All of them have the same instances.
    if let Some(pool) = draft.pools.first() {
        unless_unknown(
            "The instance type and the image",
            hostel_aws::check_pool(aws, pool).await,
        )?;
    }
    if let Some(Issuer { bucket, region, .. }) = draft
        .cluster
        .as_ref()
        .and_then(|it| Issuer::parse(it.spec.issuer_url()))
    {
        unless_unknown(
            "The bucket",
            IssuerBucket {
                name: bucket,
                region,
            }
            .check(aws)
            .await,
        )?;
    }
    Ok(())
}

/// Nodes of a `new` VPC have only the internet. `is_connected` says that the user will see to more.
pub(super) async fn of_control_plane(
    management: &Connection,
    context: &Context,
    new: &infra::Description,
    is_connected: bool,
) -> Result<()> {
    let addresses = match LocalPlane::behind(context, management).await {
        Some(plane) => vec![
            hostel_local::network::Network::load(&plane.home)?
                .map_or(Ipv4Addr::LOCALHOST, |it| it.gateway()),
        ],
        None => installed_addresses(management).await?,
    };
    judge(&addresses, new.machine_cidr.parse()?, is_connected)
}

/// Control planes are published as the Ignition server is. Empty if that cannot be told.
async fn installed_addresses(management: &Connection) -> Result<Vec<Ipv4Addr>> {
    let address = match hostel_install::ignition::installed_address(management).await {
        Ok(Some(Some(address))) => address,
        Ok(Some(None)) => bail!(
            "no machine could boot, since Service hostel-ignition has no address; see its events, or install with --node-address"
        ),
        Ok(None) => return Ok(Vec::new()),
        Err(error) => {
            output::note(format_args!(
                "The control plane's address could not be checked: {error}"
            ));
            return Ok(Vec::new());
        }
    };
    let Ok(found) = tokio::net::lookup_host(&address).await else {
        output::note(format_args!(
            "{address} does not resolve from here. Nodes must be able to reach it."
        ));
        return Ok(Vec::new());
    };
    Ok(found
        .filter_map(|it| match it.ip() {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        })
        .collect())
}

fn judge(addresses: &[Ipv4Addr], vpc: Ipv4Net, is_connected: bool) -> Result<()> {
    for address in addresses {
        ensure!(
            !vpc.contains(address),
            "the new VPC's range {vpc} holds the control plane's address {address}; give another --vpc-cidr"
        );
        let is_private = address.is_private()
            || address.is_loopback()
            || address.is_link_local()
            || SHARED.contains(address);
        ensure!(
            is_connected || !is_private,
            "nodes in a new VPC could not reach the control plane at {address}; publish it on a public address, \
             use a VPC that reaches it with --infra-json, or give --private-control-plane and connect the new VPC yourself"
        );
    }
    Ok(())
}
