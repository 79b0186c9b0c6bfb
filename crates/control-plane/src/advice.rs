//! Tells a hosted cluster's users why a claim or a load balancer stays pending, where the platform
//! has nothing that would serve it.

use std::{collections::HashSet, time::Duration};

use hostel_api::hosted_cluster::{HostedCluster, controls::AddOn};
use hostel_reconcile::{Cache, Connection, Filter, Guest, Guests, Object, Severity};
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Service},
    storage::v1::StorageClass,
};
use kube::ResourceExt;
use tokio::time::sleep;

use crate::components::Cloud;

/// Time for a controller that the user has installed to show itself.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

const NO_STORAGE: &str = "this cluster has no StorageClass; install a CSI driver for its nodes, such as \
    aws-ebs-csi-driver on AWS or local-path-provisioner on machines of your own, and mark its class as the default";
const NO_BALANCER: &str = "nothing has given this Service an address; install a load balancer controller, \
    such as MetalLB or kube-vip, or use type NodePort";

/// Runs until dropped.
pub async fn advise(management: Connection, guests: Guests, is_orchestrated: bool) {
    let clusters = management.cache::<HostedCluster>();
    guests
        .for_each(|guest| advise_one(guest, clusters.clone(), is_orchestrated))
        .await;
}

async fn advise_one(guest: Guest, clusters: Cache<HostedCluster>, is_orchestrated: bool) {
    let api = &guest.connection;
    let (claims, classes) = (
        api.cache::<PersistentVolumeClaim>(),
        api.cache::<StorageClass>(),
    );
    let services = api.cache_where::<Service>(Filter::fields("spec.type=LoadBalancer"));
    let lacks = |add_on| {
        clusters.find(&guest.key).is_some_and(|cluster| {
            let has_cloud = is_orchestrated && matches!(Cloud::of(&cluster), Ok(Some(_)));
            !(cluster.has_local(add_on) || has_cloud && add_on == AddOn::LoadBalancer)
        })
    };
    let has_no_class = |claim: &PersistentVolumeClaim| {
        claim.spec.as_ref().is_some_and(|it| {
            it.volume_name.is_none() && it.storage_class_name.as_deref() != Some("")
        }) && classes.is_ready()
            && classes.all().is_empty()
            && lacks(AddOn::Storage)
    };
    let has_no_address = |service: &Service| {
        let given =
            (service.status.as_ref()).and_then(|it| it.load_balancer.as_ref()?.ingress.as_ref());
        let is_anothers = service
            .spec
            .as_ref()
            .is_some_and(|it| it.load_balancer_class.is_some());
        given.is_none_or(Vec::is_empty) && !is_anothers && lacks(AddOn::LoadBalancer)
    };
    tokio::join!(
        warn(api, &claims, has_no_class, "NoStorage", NO_STORAGE),
        warn(
            api,
            &services,
            has_no_address,
            "NoLoadBalancer",
            NO_BALANCER
        ),
    );
}

/// Each object that stays stuck gets one event.
async fn warn<K: Object>(
    api: &Connection,
    cache: &Cache<K>,
    is_stuck: impl Fn(&K) -> bool,
    reason: &str,
    message: &str,
) {
    let (mut changes, mut told) = (cache.changes(), HashSet::new());
    cache.ready().await;
    let stuck = || Vec::from_iter(cache.all().into_iter().filter(|it| is_stuck(it)));
    loop {
        let before = HashSet::<_>::from_iter(stuck().iter().map(|it| it.uid()));
        sleep(GRACE_PERIOD).await;
        told.retain(|uid| before.contains(uid));
        let mut is_settled = true;
        for object in stuck() {
            is_settled &= before.contains(&object.uid());
            if before.contains(&object.uid()) && told.insert(object.uid()) {
                api.event(&*object, Severity::Warning, reason, message);
            }
        }
        if is_settled {
            changes.next().await;
        }
    }
}
