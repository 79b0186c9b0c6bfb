//! What Cluster API needs before it runs a HostedCluster's Machines: a Cluster, a control plane
//! object that says it is up, and a kubeconfig.

use hostel_api::capi::{
    CLUSTER_NAME_LABEL, Cluster, ClusterSpec, ControlPlaneInitialization, HostelControlPlane,
    HostelControlPlaneSpec, HostelControlPlaneStatus, ObjectRef, condition,
};
use hostel_api::conditions::{self, Conditions};
use hostel_api::hosted_cluster::{HostedCluster, HostedClusterStatus};
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::{
    Cache, Controller, Filter, Guests, Next, ObjectKey, OfCluster, Referenced, Result, plane_of,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::api::ObjectMeta;

use crate::objects::{is_deleting, leaves_orphans};
use crate::world::{FEW_WORKERS, World};

const MANAGER: &str = "machines";

struct Reconciler<'a> {
    world: &'a World,
    pools: Cache<NodePool>,
    clusters: Cache<Cluster>,
    planes: Cache<HostelControlPlane>,
    secrets: Referenced<Secret>,
}

pub async fn run(world: &World) {
    let ours = || Filter::labels(format!("{}={MANAGER}", keys::MANAGED_BY));
    let reconciler = Reconciler {
        world,
        pools: world.management.cache(),
        clusters: world.management.cache_where(ours()),
        planes: world.management.cache_where(ours()),
        secrets: world.management.referenced(),
    };
    let hosted = world.clusters.clone();
    Controller::new("cluster")
        .reconciles(&world.clusters)
        .owns(&reconciler.clusters, keys::CLUSTER)
        .owns(&reconciler.planes, keys::CLUSTER)
        .watches_changes(&reconciler.pools, |old, new| {
            let ending = new.or(old).filter(|_| new.is_none_or(is_deleting));
            ending.map(NodePool::cluster)
        })
        .references(&reconciler.secrets, move |secret| {
            let copies = hosted.by_place().keys_of_groups_in(&secret.namespace);
            copies
                .into_iter()
                .chain(hosted.by_kubeconfig().keys(secret))
        })
        .sharded(world.shard(), world.clusters.tenancy())
        .workers(FEW_WORKERS)
        .run(|key| reconciler.reconcile(key))
        .await;
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        if let Some(hosted) = self.world.clusters.find(&key) {
            if !is_deleting(&*hosted) {
                self.publish(&key, &hosted).await?;
            } else if !leaves_orphans(&*hosted) {
                self.withdraw(&key).await?;
            }
        }
        Ok(Next::Idle)
    }

    /// Cluster API drains no node of a Cluster that is being deleted. The rest goes with the namespace.
    async fn withdraw(&self, key: &ObjectKey) -> Result<()> {
        // A pool that is staying would make its MachineDeployment anew, which without a Cluster never goes.
        if (self.pools.of_cluster(key).iter()).all(|pool| is_deleting(&**pool)) {
            for cluster in self.clusters.in_namespace(&plane_of(key)) {
                if ObjectKey::annotated(&*cluster, keys::CLUSTER).as_ref() == Some(key) {
                    self.world.management.delete_guarded(&*cluster).await?;
                }
            }
        }
        Ok(())
    }

    async fn publish(&self, key: &ObjectKey, hosted: &HostedCluster) -> Result<()> {
        // A cluster has these only once the control plane namespace is known to be its own.
        let (Some(name), Some(status)) = (&hosted.spec.infra_id, &hosted.status) else {
            return Ok(());
        };
        let kubeconfig = Guests::kubeconfig(&self.secrets, hosted).await?;
        let (Some(endpoint), Some(kubeconfig)) = (&status.control_plane_endpoint, kubeconfig)
        else {
            return Ok(());
        };
        let (management, namespace) = (&self.world.management, plane_of(key));
        let metadata = ObjectMeta {
            namespace: Some(namespace.clone()),
            name: Some(name.clone()),
            labels: Some(
                [
                    (keys::MANAGED_BY, MANAGER),
                    (CLUSTER_NAME_LABEL, name.as_str()),
                ]
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .into(),
            ),
            annotations: Some([(keys::CLUSTER.to_owned(), key.to_string())].into()),
            ..ObjectMeta::default()
        };

        let secret_name = format!("{name}-kubeconfig");
        let live = self.secrets.get(&namespace, &secret_name).await?;
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(secret_name),
                ..metadata.clone()
            },
            type_: Some("cluster.x-k8s.io/secret".to_owned()),
            data: Some([("value".to_owned(), k8s_openapi::ByteString(kubeconfig))].into()),
            ..Secret::default()
        };
        management.apply(&secret, live.as_deref()).await?;

        let live = self.planes.get(&namespace, name);
        let plane = HostelControlPlane {
            metadata: metadata.clone(),
            spec: HostelControlPlaneSpec {
                control_plane_endpoint: endpoint.clone(),
            },
            status: None,
        };
        let written = management.apply(&plane, live.as_deref()).await?;
        if let Some(plane) = written.as_ref().or(live.as_deref()) {
            let status = plane_status(plane, status, Timestamp::now());
            management.patch_status(plane, &status).await?;
        }

        let reference = ObjectRef {
            api_group: HostelControlPlane::group(&()).into(),
            kind: HostelControlPlane::kind(&()).into(),
            name: name.clone(),
        };
        let spec = ClusterSpec {
            control_plane_ref: Some(reference.clone()),
            // A Cluster without one never counts as Available.
            infrastructure_ref: Some(reference),
            control_plane_endpoint: Some(endpoint.clone()),
        };
        let live = self.clusters.get(&namespace, name);
        management
            .apply(&Cluster { metadata, spec }, live.as_deref())
            .await?;
        Ok(())
    }
}

fn plane_status(
    plane: &HostelControlPlane,
    hosted: &HostedClusterStatus,
    now: Timestamp,
) -> HostelControlPlaneStatus {
    let before = plane.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&before.conditions, plane.metadata.generation, now);
    let available = conditions::is_true(&hosted.conditions, condition::AVAILABLE);
    if let Some(source) = conditions::find(&hosted.conditions, condition::AVAILABLE) {
        conditions.set(
            condition::AVAILABLE,
            available,
            &source.reason,
            &source.message,
        );
    }
    let was_initialized = before.initialization.unwrap_or_default();
    let version = hosted.version.as_ref();
    HostelControlPlaneStatus {
        conditions: conditions.into_vec(),
        initialization: Some(ControlPlaneInitialization {
            control_plane_initialized: available || was_initialized.control_plane_initialized,
            provisioned: true,
        }),
        external_managed_control_plane: Some(true),
        version: version.map(|version| format!("v{}", version.current())),
    }
}
