//! Platform AWS: a pool's options as an AWSMachineTemplate.

use std::collections::BTreeMap;

use crate::owner::annotate;
use hostel_api::aws_machine::{
    AWSMachineSpec, AWSMachineTemplate, CloudInit, Filter, MetadataOptions, Reference, SpotOptions,
    Volume,
};
use hostel_api::capi::ObjectRef;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys::REFRESHED;
use hostel_api::keys::{IMDS_TOKENS, PUBLIC_IPS, SPOT};
use hostel_api::node_pool::{AwsPlatform, AwsResourceRef, NodePool, PlatformType};
use hostel_reconcile::{AnyObject, Write, Writes};
use serde_json::{Value, json};

use super::platform::{Platform, template_ref};
use super::{Scope, infra_id};
use crate::checks::Finding;
use crate::condition::{self, VALIDATION_FAILED};
use crate::config::Config;
use crate::owned::Owned;
use crate::owner::annotation;

const DEFAULT_VOLUME_GIB: i64 = 16;

pub(super) struct Aws<'a> {
    cluster: &'a HostedCluster,
    pool: &'a NodePool,
    options: AwsPlatform,
}

impl<'a> Aws<'a> {
    pub fn new(cluster: &'a HostedCluster, pool: &'a NodePool) -> Self {
        Self {
            cluster,
            pool,
            options: pool.spec.platform.aws.clone().unwrap_or_default(),
        }
    }

    fn default_group(&self) -> Option<String> {
        let aws = self
            .cluster
            .status
            .as_ref()?
            .platform
            .as_ref()?
            .aws
            .as_ref()?;
        given(&aws.default_worker_security_group_id)
    }

    fn is_spot(&self) -> bool {
        self.options
            .placement
            .iter()
            .any(|it| it.market_type.as_deref() == Some("Spot"))
    }

    /// The instances' tags, and the keys of the pool's tags that lost to the cluster's.
    fn tags(&self) -> (BTreeMap<String, String>, Vec<&str>) {
        let own = &self.options.resource_tags;
        let mut tags: BTreeMap<_, _> = own
            .iter()
            .map(|tag| (tag.key.clone(), tag.value.clone()))
            .collect();
        let mut overruled = Vec::new();
        for tag in self
            .cluster
            .spec
            .platform
            .aws
            .iter()
            .flat_map(|aws| &aws.resource_tags)
        {
            if let Some(value) = tags.get(&tag.key) {
                if *value == tag.value || tag.override_policy.as_deref() == Some("Allow") {
                    continue;
                }
                overruled.push(tag.key.as_str());
            }
            tags.insert(tag.key.clone(), tag.value.clone());
        }
        let ownership = format!("kubernetes.io/cluster/{}", infra_id(self.cluster));
        tags.entry(ownership).or_insert_with(|| "owned".to_owned());
        if self.is_interruptible() {
            tags.insert(
                "aws-node-termination-handler/managed".to_owned(),
                String::new(),
            );
        }
        (tags, overruled)
    }

    fn machine(&self) -> AWSMachineSpec {
        let options = &self.options;
        let text = |value: &str| Some(value.to_owned());
        let placement = options.placement.clone().unwrap_or_default();
        let reservation = placement.capacity_reservation.unwrap_or_default();
        let market = placement.market_type.or(reservation.market_type);
        let imdsv2 = annotation(&self.pool.metadata, IMDS_TOKENS) == Some("required");
        let volume = options.root_volume.as_ref().map(|volume| Volume {
            size: volume.size,
            type_: text(&volume.type_),
            iops: volume.iops.filter(|iops| *iops > 0),
            encrypted: volume.encrypted,
            encryption_key: given(&volume.encryption_key),
        });
        AWSMachineSpec {
            provider_id: None,
            instance_type: options.instance_type.clone(),
            ami: given(&options.ami).map(by_id),
            iam_instance_profile: given(&options.instance_profile)
                .or_else(|| Some(format!("{}-worker-profile", infra_id(self.cluster)))),
            subnet: Some(reference(&options.subnet)),
            additional_security_groups: (options.security_groups.iter().map(reference))
                .chain(self.default_group().map(by_id))
                .collect(),
            additional_tags: self.tags().0,
            root_volume: volume.or(Some(Volume {
                size: DEFAULT_VOLUME_GIB,
                ..Volume::default()
            })),
            public_ip: (annotation(&self.cluster.metadata, PUBLIC_IPS) == Some("true"))
                .then_some(true),
            instance_metadata_options: Some(MetadataOptions {
                http_endpoint: text("enabled"),
                http_protocol_ipv6: text("disabled"),
                // These two are HyperShift's. hostel's provider launches with one hop, and requires tokens.
                http_put_response_hop_limit: Some(2),
                http_tokens: text(if imdsv2 { "required" } else { "optional" }),
                instance_metadata_tags: text("disabled"),
            }),
            tenancy: given(&placement.tenancy),
            market_type: match market.as_deref() {
                Some("CapacityBlocks") => text("CapacityBlock"),
                Some("OnDemand") => text("OnDemand"),
                _ => None,
            },
            spot_market_options: self.is_spot().then(|| SpotOptions {
                max_price: placement.spot.and_then(|it| it.max_price),
            }),
            capacity_reservation_id: given(&reservation.id),
            capacity_reservation_preference: given(&reservation.preference),
            uncompressed_user_data: Some(true),
            cloud_init: Some(CloudInit {
                insecure_skip_secrets_manager: Some(true),
                secure_secrets_backend: text("secrets-manager"),
            }),
            other: [("hostAffinity".to_owned(), json!("default"))].into(),
        }
    }

    fn reference(&self, machine: &AWSMachineSpec) -> ObjectRef {
        template_ref::<AWSMachineTemplate>(self.pool, &identity(machine))
    }
}

impl Platform for Aws<'_> {
    fn findings(&self) -> Vec<Finding> {
        let options = if self.pool.spec.platform.aws.is_none() {
            Err("platform AWS needs spec.platform.aws")
        } else if self.cluster.spec.platform.type_ != PlatformType::Aws {
            Err("a pool on AWS needs a HostedCluster on AWS")
        } else if self.options.instance_type.len() < 2 {
            Err("spec.platform.aws.instanceType must name an instance type, such as m5.large")
        } else {
            Ok(())
        };
        let kind = condition::VALID_PLATFORM_IMAGE;
        let image = match given(&self.options.ami)
            .as_deref()
            .or(self.pool.default_ami())
        {
            _ if self.options.image_type.as_deref() == Some("Windows") => {
                Finding::refuse(kind, VALIDATION_FAILED, "hostel has no Windows nodes")
            }
            Some(ami) => Finding::fine(kind, format!("machines boot from {ami}")),
            None => Finding::wait(
                kind,
                "DefaultImagePending",
                "the default image has not been looked up yet; without the controller for that, set spec.platform.aws.ami",
            ),
        };
        let kind = condition::AWS_SECURITY_GROUP_AVAILABLE;
        let group = match self.default_group() {
            Some(_) => Finding::fine(kind, ""),
            None => Finding::wait(
                kind,
                "DefaultSGNotReady",
                "the cluster has no security group yet",
            ),
        };
        let kind = condition::AWS_RESOURCE_TAG_CONFLICT;
        let tags = match self.tags().1.join(", ") {
            keys if keys.is_empty() => Finding::new(kind, false, "NoTagConflict", ""),
            keys => {
                let message = format!("the cluster's values win for these tags: {keys}");
                Finding::new(kind, true, "TagConflictDetected", message)
            }
        };
        vec![
            Finding::validated(condition::VALID_PLATFORM_CONFIG, &options),
            image,
            group,
            tags,
        ]
    }

    fn unsupported(&self, _: Option<&Config>) -> Vec<String> {
        let tokens = annotation(&self.pool.metadata, IMDS_TOKENS);
        let unknown = tokens.filter(|value| *value != "required");
        let unknown = unknown.map(|_| format!("{IMDS_TOKENS} (instances always require IMDSv2)"));
        Vec::from_iter(unknown)
    }

    fn template(&self) -> Option<ObjectRef> {
        Some(self.reference(&self.machine()))
    }

    fn write_template(&self, scope: Scope, writes: &mut Writes) {
        let machine = self.machine();
        let name = self.reference(&machine).name;
        let live = scope.owned.template::<AWSMachineTemplate>(&name);
        let new = || scope.owner.child(scope.namespace, &name);
        writes.push(Write::ensure(live.as_ref(), new, |template| {
            // The default image is no part of the name, and stays until the next refresh.
            let refresh = self.pool.refresh();
            let is_kept = annotation(&template.metadata, REFRESHED) == refresh;
            annotate(
                &mut template.metadata,
                REFRESHED,
                refresh.map(str::to_owned),
            );
            let spec = &mut template.spec.template.spec;
            let pinned = spec.ami.take_if(|_| machine.ami.is_none());
            if identity(spec) == identity(&machine) {
                spec.additional_tags = machine.additional_tags;
            } else {
                *spec = machine;
            }
            let default = self.pool.default_ami().map(|id| by_id(id.to_owned()));
            let default = match is_kept {
                true => pinned.or(default),
                false => default.or(pinned),
            };
            spec.ami = spec.ami.take().or(default);
        }));
        // Machines follow the tags of the template that they were made from.
        let earlier = scope.owned.templates.iter().filter(|it| it.name() != name);
        for live in earlier.filter_map(AnyObject::downcast::<AWSMachineTemplate>) {
            writes.push(Write::edit(&live, |it| {
                it.spec.template.spec.additional_tags = self.tags().0
            }));
        }
    }

    fn describes_nodes(&self, owned: &Owned) -> bool {
        let template = owned.template::<AWSMachineTemplate>(&self.reference(&self.machine()).name);
        template.is_some_and(|it| it.status.iter().any(|status| !status.capacity.is_empty()))
    }

    fn is_interruptible(&self) -> bool {
        self.is_spot() || annotation(&self.pool.metadata, SPOT).is_some()
    }
}

fn given(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

fn by_id(id: String) -> Reference {
    Reference {
        id: Some(id),
        filters: Vec::new(),
    }
}

fn reference(resource: &AwsResourceRef) -> Reference {
    let filters = resource.filters.iter();
    Reference {
        id: given(&resource.id),
        filters: filters
            .map(|it| Filter {
                name: it.name.clone(),
                values: it.values.clone(),
            })
            .collect(),
    }
}

/// What replaces a machine when it changes, without the order of lists.
///
/// Every struct is taken apart without `..`, so a new field does not compile until it is classed.
fn identity(machine: &AWSMachineSpec) -> Vec<(&'static str, Value)> {
    let AWSMachineSpec {
        instance_type,
        ami,
        iam_instance_profile,
        subnet,
        additional_security_groups,
        root_volume,
        public_ip,
        instance_metadata_options,
        tenancy,
        market_type,
        spot_market_options,
        capacity_reservation_id,
        capacity_reservation_preference,
        // Tags reach running instances.
        additional_tags: _,
        // No pool chooses these, and a release that changes them must roll nothing.
        uncompressed_user_data: _,
        cloud_init: _,
        other: _,
        // Only a launched instance has one.
        provider_id: _,
    } = machine;
    let Volume {
        size,
        type_,
        iops,
        encrypted,
        encryption_key,
    } = root_volume.clone().unwrap_or_default();
    let MetadataOptions {
        http_tokens,
        // No pool chooses these either.
        http_endpoint: _,
        http_protocol_ipv6: _,
        http_put_response_hop_limit: _,
        instance_metadata_tags: _,
    } = instance_metadata_options.clone().unwrap_or_default();
    let spot = (spot_market_options.as_ref()).map(|SpotOptions { max_price }| [max_price]);

    fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
        Vec::from_iter(std::collections::BTreeSet::from_iter(items))
    }
    let resource = |Reference { id, filters }: &Reference| {
        let filter = |Filter { name, values }: &Filter| (name.clone(), sorted(values.clone()));
        (id.clone(), sorted(filters.iter().map(filter)))
    };
    let groups = sorted(additional_security_groups.iter().map(resource));
    vec![
        ("instanceType", json!(instance_type)),
        ("ami", json!(ami.as_ref().map(resource))),
        ("instanceProfile", json!(iam_instance_profile)),
        ("subnet", json!(subnet.as_ref().map(resource))),
        ("groups", json!(groups)),
        ("volumeSize", json!(size)),
        ("volumeType", json!(type_)),
        ("volumeIops", json!(iops)),
        ("volumeEncrypted", json!(encrypted)),
        ("volumeKey", json!(encryption_key)),
        ("publicIP", json!(public_ip)),
        ("httpTokens", json!(http_tokens)),
        (
            "tenancy",
            json!(tenancy.as_ref().filter(|it| *it != "default")),
        ),
        (
            "market",
            json!(market_type.as_ref().filter(|it| *it != "OnDemand")),
        ),
        ("spot", json!(spot)),
        ("reservation", json!(capacity_reservation_id)),
        (
            "reservationPreference",
            json!(capacity_reservation_preference),
        ),
    ]
}
