//! From the descriptions of a network and of roles to a HostedCluster and its pools.

use anyhow::{Context as _, Result, ensure};
use hostel_api::hosted_cluster::{
    AwsCloudProviderConfig, AwsCluster, AwsClusterTag, NetworkEntry, PlatformType, Proxy,
};
use hostel_api::{keys::PUBLIC_IPS, names};
use hostel_aws::{iam, infra};
use hostel_control_plane::planner::{self, Observed};
use kube::ResourceExt;

use super::ClusterFlags;
use super::nodes::by_id;
use crate::commands::create::cluster::Flags;
use crate::commands::create::manifests::{FOR_INFRA, platform_alone};
use crate::commands::create::node_pool;
use crate::commands::create::submit::Manifests;

impl ClusterFlags {
    /// Fills in the platform, and adds a pool for each zone.
    pub(super) fn complete(
        &self,
        shared: &Flags,
        mut all: Manifests,
        network: &infra::Description,
        identity: &iam::Description,
    ) -> Result<Manifests> {
        let mut cluster = all.cluster.take().context("there is no cluster")?;
        let first = network.zones.first().context("the network has no zone")?;
        cluster
            .labels_mut()
            .insert(FOR_INFRA.to_owned(), network.infra_id.clone());
        if network.public_only {
            cluster
                .annotations_mut()
                .insert(PUBLIC_IPS.to_owned(), "true".to_owned());
        }
        let spec = &mut cluster.spec;
        spec.infra_id = Some(network.infra_id.clone());
        spec.issuer_url = Some(identity.issuer_url.clone());
        spec.networking.get_or_insert_default().machine_network = vec![NetworkEntry {
            cidr: network.machine_cidr.clone(),
        }];
        if !network.proxy_addr.is_empty() {
            let address = Some(network.proxy_addr.clone());
            spec.configuration.get_or_insert_default().proxy = Some(Proxy {
                http_proxy: address.clone(),
                https_proxy: address,
                ..Proxy::default()
            });
        }
        let tags = self
            .tags
            .get()?
            .into_iter()
            .map(|(key, value)| AwsClusterTag {
                key,
                value,
                override_policy: None,
            });
        spec.platform.aws = Some(AwsCluster {
            region: network.region.clone(),
            roles_ref: Some(identity.roles_ref()),
            cloud_provider_config: Some(AwsCloudProviderConfig {
                vpc: network.vpc_id.clone(),
                subnet: Some(by_id(&first.subnet_id)),
                zone: Some(first.name.clone()),
            }),
            resource_tags: tags.collect(),
            ..AwsCluster::default()
        });
        let problems = planner::check(&Observed::without_runtime(
            cluster.clone().into(),
            Vec::new(),
        ))
        .refusals();
        ensure!(
            problems.is_empty(),
            "cluster {} could not work: {}",
            shared.key(),
            problems.join("; ")
        );
        for zone in &network.zones {
            if let Some(mut pool) = shared.pool(
                &names::shorten(&cluster.name_any(), &zone.name, 63),
                platform_alone(PlatformType::Aws),
            ) {
                pool.labels_mut()
                    .insert(FOR_INFRA.to_owned(), network.infra_id.clone());
                self.instances.place(
                    &mut pool,
                    by_id(&zone.subnet_id),
                    identity.profile_name.clone(),
                    network.security_group_id.as_slice(),
                );
                node_pool::check(&cluster, &pool)?;
                all.pools.push(pool);
            }
        }
        all.cluster = Some(cluster);
        Ok(all)
    }
}
