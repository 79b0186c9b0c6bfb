//! A cluster's instances, as EC2 describes them.

use aws_sdk_ec2::types::{self as ec2, InstanceStateName};
use hostel_api::aws_machine;
use hostel_api::capi::{AddressType, MachineAddress};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_machines::{Instance, InstanceState, MachineId};
use kube::ResourceExt;

use super::accounts::infra_id;
use crate::error::{Class, Result, call, unless};
use crate::session::Aws;
use crate::tags::{self, Tags};

/// Tag `namespace/name/uid`.
const MACHINE: &str = "hostel.dev/machine";
/// Tag with the UID of the HostedCluster. A restored cluster has another, so the two never take
/// each other's instances for strays.
const LAUNCHED_BY: &str = "hostel.dev/launched-by";

/// An instance that was launched for a Machine.
pub(super) struct Owned {
    pub machine: MachineId,
    pub id: String,
    pub described: ec2::Instance,
}

/// The tags by which [`list`] knows the instance of `machine`.
pub(super) fn own_tags(cluster: &HostedCluster, machine: &MachineId) -> Result<Tags> {
    let mut own = tags::owned(infra_id(cluster)?);
    own.insert(MACHINE.to_owned(), format!("{machine}/{}", machine.uid));
    own.insert(LAUNCHED_BY.to_owned(), cluster.uid().unwrap_or_default());
    Ok(own)
}

/// With those that were terminated in the last hour or so.
pub(super) async fn list(aws: &Aws, cluster: &HostedCluster) -> Result<Vec<Owned>> {
    let request = aws
        .ec2()
        .describe_instances()
        .filters(tags::owned_filter(infra_id(cluster)?));
    let pages = request.into_paginator().page_size(1000).items();
    let reservations = call("DescribeInstances", pages.send().try_collect()).await?;
    let instances = reservations
        .into_iter()
        .flat_map(|it| it.instances.unwrap_or_default());
    Ok(instances.filter_map(Owned::of).collect())
}

/// The instance of `machine`, whatever its tags. Its client token cannot be changed.
pub(super) async fn launched_for(aws: &Aws, machine: &MachineId) -> Result<Option<Owned>> {
    let request = aws
        .ec2()
        .describe_instances()
        .filters(tags::filter("client-token", [&machine.uid]));
    let reservations = call(
        "DescribeInstances",
        request.into_paginator().items().send().try_collect(),
    )
    .await?;
    let mut instances = reservations
        .into_iter()
        .flat_map(|it| it.instances.unwrap_or_default());
    Ok(instances.find_map(|described| {
        Some(Owned {
            machine: machine.clone(),
            id: described.instance_id.clone()?,
            described,
        })
    }))
}

/// Gives a running instance the metadata options that a new one gets.
pub(super) async fn shield_metadata(aws: &Aws, id: &str) -> Result<()> {
    let request = (aws.ec2().modify_instance_metadata_options().instance_id(id))
        .http_tokens(ec2::HttpTokensState::Required)
        .http_put_response_hop_limit(1);
    call("ModifyInstanceMetadataOptions", request.send())
        .await
        .map(drop)
}

/// One that EC2 does not know is no error.
pub(super) async fn terminate(aws: &Aws, id: &str) -> Result<()> {
    let request = aws.ec2().terminate_instances().instance_ids(id);
    unless(
        Class::Gone,
        call("TerminateInstances", request.send()).await,
    )
    .map(drop)
}

impl Owned {
    fn of(described: ec2::Instance) -> Option<Self> {
        let mut parts = tag(&described, MACHINE)?.split('/').map(str::to_owned);
        let machine = MachineId {
            namespace: parts.next()?,
            name: parts.next()?,
            uid: parts.next()?,
        };
        Some(Self {
            machine,
            id: described.instance_id.clone()?,
            described,
        })
    }

    pub fn is(&self, state: InstanceStateName) -> bool {
        self.described.state().and_then(|it| it.name()) == Some(&state)
    }

    pub fn shows_metadata_to_pods(&self) -> bool {
        self.described.metadata_options().is_some_and(|it| {
            it.http_tokens != Some(ec2::HttpTokensState::Required)
                || it.http_put_response_hop_limit != Some(1)
        })
    }

    /// Whether it is still there, and this very object launched it.
    pub fn is_held_by(&self, cluster: &HostedCluster) -> bool {
        !self.is(InstanceStateName::Terminated)
            && tag(&self.described, LAUNCHED_BY) == cluster.metadata.uid.as_deref()
    }

    /// The instance, and the volumes and interfaces that were made with it.
    pub fn resources(&self) -> Vec<String> {
        let root = self.described.block_device_mappings().iter();
        let root = root.filter(|it| it.device_name == self.described.root_device_name);
        let volumes = root.filter_map(|it| it.ebs()?.volume_id());
        let first = self.described.network_interfaces().iter();
        let first = first.filter(|it| it.attachment().and_then(|it| it.device_index) == Some(0));
        let interfaces = first.filter_map(|it| it.network_interface_id());
        [self.id.as_str()]
            .into_iter()
            .chain(volumes)
            .chain(interfaces)
            .map(str::to_owned)
            .collect()
    }
}

fn tag<'a>(instance: &'a ec2::Instance, key: &str) -> Option<&'a str> {
    instance
        .tags()
        .iter()
        .find(|tag| tag.key() == Some(key))?
        .value()
}

pub(super) fn report(described: &ec2::Instance) -> Instance {
    let id = described.instance_id().unwrap_or_default();
    let zone = described.placement().and_then(|it| it.availability_zone());
    let addresses = [
        (AddressType::InternalIP, described.private_ip_address()),
        (AddressType::InternalDNS, described.private_dns_name()),
        (AddressType::ExternalIP, described.public_ip_address()),
        (AddressType::ExternalDNS, described.public_dns_name()),
    ];
    let addresses = addresses.into_iter().filter_map(|(kind, address)| {
        Some(MachineAddress::new(
            kind,
            address.filter(|address| !address.is_empty())?,
        ))
    });
    let state = match described.state().and_then(|it| it.name()) {
        Some(InstanceStateName::Running) => InstanceState::Running,
        Some(InstanceStateName::Pending) | None => {
            InstanceState::Starting(format!("instance {id} is pending"))
        }
        Some(state) => {
            let why = described.state_reason().and_then(|it| it.message());
            let why = why.map(|why| format!(": {why}")).unwrap_or_default();
            InstanceState::Failed(format!("instance {id} is {}{why}", state.as_str()))
        }
    };
    Instance {
        provider_id: aws_machine::provider_id(zone.unwrap_or_default(), id),
        node_name: id.to_owned(),
        addresses: addresses.collect(),
        state,
    }
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{management, named, opens_whole, text};

    use super::*;

    /// An instance that is not recognised would be launched again.
    #[test]
    fn a_tagged_instance_is_its_machines_and_needs_no_other_tags() {
        let frozen: Tags = opens_whole(&text("transcribed/instance-tags.json"));
        let described = ec2::Instance::builder().instance_id("i-1");
        let owned = Owned::of(described.set_tags(Some(tags::to_ec2(&frozen))).build()).unwrap();
        let cluster: HostedCluster = named(management(), "cloud");
        assert!(owned.is_held_by(&cluster));

        let users = [("team".to_owned(), "vision".to_owned())].into();
        let own = own_tags(&cluster, &owned.machine).unwrap();
        assert_eq!(crate::machines::retag::wanted(users, own), frozen);
    }

    #[test]
    fn an_aws_machine_keeps_its_instance() {
        use hostel_api::aws_machine::{AWSMachine, provider_id};

        let stored: AWSMachine = opens_whole(&text("transcribed/aws-machine.json"));
        let reported = provider_id("eu-west-1a", "i-0123456789abcdef0");
        assert_eq!(stored.spec.provider_id, Some(reported));
    }
}
