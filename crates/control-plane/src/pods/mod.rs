//! Control planes as pods of the management cluster, each in its own namespace.

mod divert;
mod egress;
mod etcd;
mod etcd_version;
mod health;
mod policies;
mod publish;
#[cfg(test)]
mod tests;
mod trial;
mod workloads;

use async_trait::async_trait;
use hostel_api::{keys, version::KubeVersion};
use hostel_reconcile::{Cache, Connection, Filter, Object, ObjectKey};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, Node, PersistentVolumeClaim, Pod, Secret, Service},
    discovery::v1::EndpointSlice,
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
    storage::v1::StorageClass,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde_json::json;
use std::{net::SocketAddr, sync::Arc};
use tokio::net::TcpListener;

pub use self::etcd::data_in_claims;
pub(crate) use self::publish::site;
pub(crate) use self::workloads::{OFFICIAL_REGISTRY, template};
use crate::{
    AddOnImages, CONTROLLER, Component, ComponentState, Files, Keys, Plane, Role, Runtime,
    RuntimeError, Site, StoredData, Verdict, add_ons, objects,
};

/// Label with the role.
const COMPONENT: &str = "hostel.dev/component";
/// Label with the component's name, which tells etcd's members apart.
const INSTANCE: &str = "hostel.dev/instance";
/// Annotation on a pod. A change makes its kubelet update its files now, not within minutes.
const FILES: &str = "hostel.dev/files";
/// Earlier API servers cannot open their probes alone to anonymous requests.
const OLDEST_MINOR: u32 = 32;

type Result<T, E = RuntimeError> = std::result::Result<T, E>;

#[derive(Clone, Debug, Default)]
pub struct PodOptions {
    /// Its pods may reach every component.
    pub operator_namespace: String,
    /// An image whose entry point is hostel.
    pub hostel_image: String,
    /// A mirror of the Kubernetes project's registry.
    pub registry: Option<String>,
    /// In place of the official CoreDNS.
    pub dns_image: Option<String>,
    /// Where the management cluster's nodes are reached. With it, new clusters that ask for a
    /// Route or for nothing get node ports instead of a load balancer.
    pub node_address: Option<String>,
}

pub struct PodRuntime {
    management: Connection,
    options: PodOptions,
    deployments: Cache<Deployment>,
    members: Cache<StatefulSet>,
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    services: Cache<Service>,
    slices: Cache<EndpointSlice>,
    secrets: Cache<Secret>,
    config_maps: Cache<ConfigMap>,
    budgets: Cache<PodDisruptionBudget>,
    policies: Cache<NetworkPolicy>,
    storage_classes: Cache<StorageClass>,
    nodes: Cache<Node>,
}

fn metadata(plane: &Plane, name: &str) -> ObjectMeta {
    ObjectMeta {
        annotations: Some([(keys::CLUSTER.to_owned(), plane.cluster.to_string())].into()),
        ..add_ons::metadata(Some(&plane.name), name)
    }
}

fn labelled<K: Object>(cache: &Cache<K>, plane: &str, label: &str, value: &str) -> Vec<Arc<K>> {
    let mut objects = cache.in_namespace(plane);
    objects.retain(|object| object.labels().get(label).is_some_and(|it| it == value));
    objects
}

impl PodRuntime {
    pub fn new(management: Connection, options: PodOptions) -> Self {
        let ours = || Filter::labels(format!("{}={CONTROLLER}", keys::MANAGED_BY));
        Self {
            options,
            deployments: management.cache_where(ours()),
            members: management.cache_where(ours()),
            pods: management.cache_where(ours()),
            claims: management.cache_where(ours()),
            services: management.cache_where(ours()),
            slices: management.cache_where(ours()),
            secrets: management.cache_where(ours()),
            config_maps: management.cache_where(ours()),
            budgets: management.cache_where(ours()),
            policies: management.cache_where(ours()),
            storage_classes: management.cache(),
            nodes: management.cache(),
            management,
        }
    }

    async fn ready(&self) {
        tokio::join!(
            self.deployments.ready(),
            self.members.ready(),
            self.pods.ready(),
            self.claims.ready(),
            self.services.ready(),
            self.slices.ready(),
            self.secrets.ready(),
            self.config_maps.ready(),
            self.budgets.ready(),
            self.policies.ready(),
            self.storage_classes.ready(),
            self.nodes.ready(),
        );
    }

    /// Returns the object as it now is.
    async fn apply<K: Object>(
        &self,
        cache: &Cache<K>,
        desired: K,
    ) -> hostel_reconcile::Result<Arc<K>> {
        let live = cache.find(&ObjectKey::of(&desired));
        let written = self.management.apply(&desired, live.as_deref()).await?;
        Ok((written.map(Arc::new).or(live)).unwrap_or_else(|| Arc::new(desired)))
    }

    async fn delete_all<K: Object>(&self, objects: Vec<Arc<K>>) -> Result<()> {
        for object in objects {
            self.management.delete(object.as_ref()).await?;
        }
        Ok(())
    }

    fn pods_of(&self, plane: &Plane, name: &str) -> Vec<Arc<Pod>> {
        labelled(&self.pods, &plane.name, INSTANCE, name)
    }

    async fn deliver_files(&self, plane: &Plane, component: &str, files: &Files) -> Result<()> {
        let secret = workloads::files(plane, component, files);
        self.apply(&self.secrets, secret).await?;
        let Some(digest) = files.reloaded_digest() else {
            return Ok(());
        };
        for pod in self.pods_of(plane, component) {
            if pod.meta().deletion_timestamp.is_some()
                || pod.annotations().get(FILES) == Some(&digest)
            {
                continue;
            }
            let patch = json!({"metadata": {"annotations": {FILES: digest}}});
            match self.management.patch(pod.as_ref(), patch).await {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}

pub(crate) fn supports(version: KubeVersion) -> Result<()> {
    if version.minor < OLDEST_MINOR {
        return Err(RuntimeError::Invalid(format!(
            "hostel does not run Kubernetes {version}; use 1.{OLDEST_MINOR} or later"
        )));
    }
    Ok(())
}

#[async_trait]
impl Runtime for PodRuntime {
    async fn supports(&self, version: KubeVersion) -> Result<()> {
        supports(version)
    }

    fn is_orchestrated(&self) -> bool {
        true
    }

    fn own_network(&self) -> Option<Ipv4Net> {
        None
    }

    fn add_on_images(&self, plane: &Plane) -> AddOnImages {
        let official = AddOnImages::official(Some(workloads::registry(plane, &self.options)));
        AddOnImages {
            dns: self.options.dns_image.clone().unwrap_or(official.dns),
            ..official
        }
    }

    async fn site(&self, plane: &Plane) -> Result<Site> {
        self.ready().await;
        for policy in policies::network_policies(plane, &self.options.operator_namespace) {
            self.apply(&self.policies, policy).await?;
        }
        self.apply(&self.policies, egress::policy(plane, &self.nodes.all()))
            .await?;
        if let Some(secret) = workloads::pull_secret(plane) {
            self.apply(&self.secrets, secret).await?;
        }
        self.publish(plane).await
    }

    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict> {
        self.run_trial(plane, component).await
    }

    async fn run(&self, plane: &Plane, component: &Component) -> Result<ComponentState> {
        self.end_trial(plane, component.role).await?;
        self.deliver_files(plane, &component.name(), &component.files)
            .await?;
        if plane.highly_available {
            let budget = policies::disruption_budget(plane, component.role);
            self.apply(&self.budgets, budget).await?;
        }
        if let Some(membership) = &component.membership {
            return self.run_member(plane, component, membership).await;
        }
        let mut deployment = workloads::deployment(plane, component, &self.options);
        if component.role == Role::ApiServer {
            let pod = deployment
                .spec
                .as_mut()
                .and_then(|it| it.template.spec.as_mut());
            self.add_member_addresses(plane, pod);
        }
        let deployment = self.apply(&self.deployments, deployment).await?;
        let pods = self.pods_of(plane, &component.name());
        Ok(health::of_deployment(&deployment, &pods, Timestamp::now()))
    }

    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<()> {
        self.ready().await;
        for secret in self.secrets.in_namespace(&plane.name) {
            let name = secret.name_any();
            let Some(component) = name.strip_suffix(workloads::FILES_SUFFIX) else {
                continue;
            };
            let files = Files(objects::texts(&secret)).renewed(component, keys);
            self.deliver_files(plane, component, &files).await?;
            let Some(deployment) = self.deployments.get(&plane.name, component) else {
                continue;
            };
            let pod = (deployment.spec.as_ref()).and_then(|it| it.template.metadata.as_ref());
            let running = pod.and_then(|it| it.annotations.as_ref()?.get(workloads::REVISION));
            if let Some(revision) = running.and_then(|it| files.revision_after_renewal(it)) {
                let pod = json!({"metadata": {"annotations": {workloads::REVISION: revision}}});
                let patch = json!({"spec": {"template": pod}});
                self.management.patch(deployment.as_ref(), patch).await?;
            }
        }
        Ok(())
    }

    async fn stored_data(&self, plane: &str) -> Result<Option<StoredData>> {
        Ok(data_in_claims(&self.management, plane).await?)
    }

    async fn stop(&self, plane: &str, role: Role) -> Result<bool> {
        self.ready().await;
        let role = role.to_string();
        let deployments = labelled(&self.deployments, plane, COMPONENT, &role);
        let members = labelled(&self.members, plane, COMPONENT, &role);
        // One that was there just now may have made a pod that the cache does not hold yet.
        let none_left = deployments.is_empty() && members.is_empty();
        self.delete_all(deployments).await?;
        self.delete_all(members).await?;
        let pods = labelled(&self.pods, plane, COMPONENT, &role);
        match health::stuck(&pods, Timestamp::now()) {
            Some(why) => Err(RuntimeError::Waiting(why)),
            None => Ok(none_left && pods.is_empty()),
        }
    }

    async fn listen_in_place(&self, plane: &Plane) -> Result<TcpListener> {
        self.listen(plane).await
    }

    async fn divert(&self, plane: &Plane, port: Option<u16>) -> Result<()> {
        self.lead_to(plane, port).await
    }

    fn api_servers(&self, plane: &str) -> Vec<SocketAddr> {
        self.api_server_pods(plane)
    }

    /// The rest goes with the namespace.
    async fn remove(&self, plane: &str) -> Result<()> {
        for role in Role::ALL.into_iter().rev() {
            self.stop(plane, role).await?;
        }
        let etcd = Role::Etcd.to_string();
        self.delete_all(labelled(&self.config_maps, plane, COMPONENT, &etcd))
            .await?;
        self.delete_all(self.claims.in_namespace(plane)).await?;
        if self.claims.in_namespace(plane).is_empty() {
            return Ok(());
        }
        Err(RuntimeError::Waiting(
            "etcd's volumes are being deleted".to_owned(),
        ))
    }
}
