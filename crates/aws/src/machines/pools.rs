//! What only EC2 can tell about a pool, noted on it: its default image, a newer one, its zone, and unknown hardware.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use aws_sdk_ec2::types::{ArchitectureType, InstanceTypeInfo, Subnet};
use hostel_api::aws_machine::{DEFAULT_AMI, NEWEST_AMI};
use hostel_api::capacity_policy::{CapacityPolicy, DeclaredShape};
use hostel_api::common::AwsResourceRef;
use hostel_api::conditions::{AS_EXPECTED, Conditions};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_model::{REGION, ZONE};
use hostel_api::node_pool::{Arch, NodePool};
use hostel_api::shapes::{self, Described};
use hostel_reconcile::{Cache, Controller, Next, ObjectKey, Queue};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Map, json};

use super::accounts::{self, Accounts};
use crate::error::{Class, Error, Result, call, required};
use crate::images;
use crate::roles::Role;
use crate::session::Aws;
use crate::tags::filter;

const FOUND: &str = "AWSResourcesFound";
const WORKERS: usize = 64;
/// For what does not exist: AWS adds instance types and images, but not often.
const RECHECK: Duration = Duration::from_secs(600);
/// How often a pool looks for a newer image, and for how long the pools of a region share an answer.
const IMAGE_INTERVAL: Duration = Duration::from_hours(6);

type RegionAndArch = (String, &'static str);

struct Reconciler<'a> {
    accounts: &'a Accounts,
    pools: Cache<NodePool>,
    policies: Cache<CapacityPolicy>,
    /// With the time of the answer.
    images: Mutex<HashMap<RegionAndArch, (String, Instant)>>,
}

pub(super) async fn run(accounts: &Accounts) {
    let management = accounts.management();
    let reconciler = Reconciler {
        accounts,
        pools: management.cache(),
        policies: management.cache(),
        images: Mutex::default(),
    };
    // A reconcile waits for a token from its cluster, which may hang.
    let pools = reconciler.pools.clone();
    let queue = Queue::fair_by("aws-pool", move |key: &ObjectKey| {
        let cluster = pools.find(key).map(|pool| pool.spec.cluster_name.clone());
        (key.namespace.clone(), cluster)
    });
    // Not waited for: an operator without the scaler may have no such kind.
    queue.follow(&reconciler.policies, |old, new| {
        new.filter(|new| old.is_none_or(|old| old.spec != new.spec))
            .map(template_of)
    });
    let of_pool = |it: &NodePool| {
        let noted = [DEFAULT_AMI, shapes::DESCRIBED].map(|key| it.annotations().contains_key(key));
        (it.uid(), it.spec.platform.aws.clone(), noted)
    };
    let of_cluster = |it: &HostedCluster| {
        (
            it.metadata.generation,
            accounts::default_group(it).is_some(),
        )
    };
    let pools = reconciler.pools.clone();
    Controller::on(queue)
        .watches_changes(&reconciler.pools, move |old, new| {
            let pool = new.filter(|new| {
                new.spec.platform.aws.is_some() && old.map(of_pool) != Some(of_pool(new))
            });
            pool.map(ObjectKey::of)
        })
        .watches_changes(&accounts.clusters(), move |old, new| {
            let matters = old.map(of_cluster) != new.map(of_cluster);
            let cluster = new.filter(|new| matters && accounts::options(new).is_some());
            let concerned = cluster.map(|it| pools.of_cluster(&ObjectKey::of(it)));
            concerned
                .into_iter()
                .flatten()
                .map(|pool| ObjectKey::of(&*pool))
        })
        .sharded(management.shard(), reconciler.pools.tenancy())
        .workers(WORKERS)
        .run(|key| reconciler.reconcile(key))
        .await;
}

fn template_of(policy: &CapacityPolicy) -> ObjectKey {
    ObjectKey::new(
        policy.namespace().unwrap_or_default(),
        &policy.spec.template,
    )
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Some(pool) = self
            .pools
            .find(&key)
            .filter(|pool| pool.metadata.deletion_timestamp.is_none())
        else {
            return Ok(Next::Idle);
        };
        // The group shows that the cluster's roles can be assumed.
        let cluster = self
            .accounts
            .clusters()
            .get(&key.namespace, &pool.spec.cluster_name);
        let Some(cluster) = cluster.filter(|it| accounts::default_group(it).is_some()) else {
            return Ok(Next::Idle);
        };
        let mut notes = Map::new();
        let outcome = self.look_up(&cluster, &pool, &mut notes).await;
        let management = self.accounts.management();
        if !notes.is_empty() {
            management
                .patch(&*pool, json!({"metadata": {"annotations": notes}}))
                .await?;
        }
        if let Some(pool) = self.pools.find(&key) {
            let mut status = pool.status.clone().unwrap_or_default();
            let mut conditions = Conditions::new(&status.conditions, None, Timestamp::now());
            match &outcome {
                Ok(()) => conditions.set(FOUND, true, AS_EXPECTED, ""),
                Err(error) => conditions.set(FOUND, false, "AWSError", error.to_string()),
            }
            status.conditions = conditions.into_vec();
            management.patch_status(&*pool, &status).await?;
        }
        match outcome {
            Ok(()) => Ok(Next::After(IMAGE_INTERVAL)),
            Err(error) if error.class == Class::Gone => Ok(Next::After(RECHECK)),
            Err(error) => Err(error),
        }
    }

    async fn recent_image(&self, aws: &Aws, arch: Arch) -> Result<String> {
        let key = (aws.region().to_owned(), arch.as_str());
        let known = self.images.lock().get(&key).cloned();
        if let Some((image, _)) = known.filter(|(_, at)| at.elapsed() < IMAGE_INTERVAL) {
            return Ok(image);
        }
        let image = required(images::newest(aws, arch).await?.image_id, "image ID")?;
        (self.images.lock()).insert(key, (image.clone(), Instant::now()));
        Ok(image)
    }

    /// Adds to `notes` the annotations that the pool lacks.
    async fn look_up(
        &self,
        cluster: &HostedCluster,
        pool: &NodePool,
        notes: &mut Map<String, serde_json::Value>,
    ) -> Result<()> {
        let Some(options) = &pool.spec.platform.aws else {
            return Ok(());
        };
        let policies =
            (self.policies.index("template", |it| vec![template_of(it)])).get(&ObjectKey::of(pool));
        let offered = policies.iter().flat_map(|policy| {
            let spec = &policy.spec;
            spec.instance_types
                .iter()
                .filter(|name| !spec.shapes.contains_key(*name))
        });
        let mut unknown: BTreeSet<_> = offered.chain([&options.instance_type]).collect();
        unknown.retain(|name| shapes::for_pool(pool, name).is_none());

        // Before the image, which lets the first machine start: tuning wants to know its CPUs.
        let aws = self.accounts.acting_as(cluster, Role::NodePool).await?;
        let mut described = Described::on(pool);
        described.labels = place(&aws, cluster, &options.subnet).await?;
        if !unknown.is_empty() {
            let request = aws
                .ec2()
                .describe_instance_types()
                .filters(filter("instance-type", unknown.iter().copied()));
            let found = call(
                "DescribeInstanceTypes",
                request.into_paginator().items().send().try_collect(),
            )
            .await?;
            described.shapes.extend(
                found
                    .iter()
                    .filter_map(shape)
                    .filter(|(name, _)| unknown.remove(name)),
            );
        }
        if described != Described::on(pool) {
            notes.insert(
                shapes::DESCRIBED.to_owned(),
                json!(described).to_string().into(),
            );
        }
        if options.ami.as_deref().is_none_or(str::is_empty) {
            let newest = self.recent_image(&aws, pool.spec.arch).await?;
            let noted = |key| pool.annotations().get(key);
            if noted(DEFAULT_AMI).is_none() {
                notes.insert(DEFAULT_AMI.to_owned(), newest.into());
            } else if noted(NEWEST_AMI).or(noted(DEFAULT_AMI)) != Some(&newest) {
                notes.insert(NEWEST_AMI.to_owned(), newest.into());
            }
        }
        unknown.first().map_or(Ok(()), |name| {
            Err(Error::new(
                Class::Gone,
                format!("region {} has no instance type {name}", aws.region()),
            ))
        })
    }
}

pub(super) async fn subnets(
    aws: &Aws,
    cluster: &HostedCluster,
    subnet: &AwsResourceRef,
) -> Result<Vec<Subnet>> {
    let filters = match &subnet.id {
        Some(id) => vec![filter("subnet-id", [id])],
        None => (subnet.filters.iter().map(|it| filter(&it.name, &it.values)))
            .chain([filter("vpc-id", [accounts::vpc(cluster)?])])
            .collect(),
    };
    let request = aws.ec2().describe_subnets().set_filters(Some(filters));
    call(
        "DescribeSubnets",
        request.into_paginator().items().send().try_collect(),
    )
    .await
}

/// The labels that say where the instances of `subnet` are. Filters may match subnets of several zones.
async fn place(
    aws: &Aws,
    cluster: &HostedCluster,
    subnet: &AwsResourceRef,
) -> Result<BTreeMap<String, String>> {
    let found = subnets(aws, cluster, subnet).await?;
    let mut zones = BTreeSet::from_iter(found.into_iter().filter_map(|it| it.availability_zone));
    let zone = zones.pop_first().filter(|_| zones.is_empty());
    let region = (REGION.to_owned(), aws.region().to_owned());
    Ok(zone
        .map(|it| (ZONE.to_owned(), it))
        .into_iter()
        .chain([region])
        .collect())
}

fn shape(info: &InstanceTypeInfo) -> Option<(String, DeclaredShape)> {
    let is_arm = info
        .processor_info()?
        .supported_architectures()
        .contains(&ArchitectureType::Arm64);
    let gpus = info.gpu_info().into_iter().flat_map(|it| it.gpus());
    let shape = DeclaredShape {
        cpus: info.v_cpu_info()?.default_v_cpus?,
        memory_mib: info.memory_info()?.size_in_mib?,
        gpus: gpus
            .filter(|it| it.manufacturer() == Some("NVIDIA"))
            .filter_map(|it| it.count)
            .sum(),
        arch: if is_arm { Arch::Arm64 } else { Arch::Amd64 },
    };
    Some((info.instance_type()?.as_str().to_owned(), shape))
}
