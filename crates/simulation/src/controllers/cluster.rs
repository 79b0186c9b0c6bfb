//! The HostedCluster controller, over the processes of [`crate::control_plane`].

use std::sync::Arc;
use std::time::Duration;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys::{CLUSTER_CA_CONFIG_MAP, OPERATOR_KUBECONFIG_SECRET};
use hostel_control_plane::planner::{self, Desired, HEALTH_INTERVAL, Need, Observed, Stop};
use hostel_control_plane::reconcile::{Environment, reconcile, tear_down};
use hostel_control_plane::{Component, ComponentState, Keys, Plane, RuntimeError, Site, Verdict};
use hostel_machines::simulation::is_deleting;
use hostel_reconcile::Next;
use jiff::Timestamp;

use crate::api::Api;
use crate::fixtures::{CLUSTER, HOME, KEYS, KUBECONFIG, NAMESPACE};
use crate::jobs::Role;
use crate::kinds::Kind;
use crate::store::{Failure, Result};
use crate::world::World;

pub async fn cluster(api: &Api, name: &str) -> Result {
    api.catch_up(NAMESPACE).await?;
    let Some(cluster) = api.find::<HostedCluster>(name) else {
        return Ok(());
    };
    let mut observed = Observed {
        namespace: cached_or_stored(api, HOME).await?,
        keys: cached_or_stored(api, KEYS).await?,
        kubeconfig: api.find(KUBECONFIG),
        operator_kubeconfig: api.find(OPERATOR_KUBECONFIG_SECRET),
        cluster_ca: api.find(CLUSTER_CA_CONFIG_MAP),
        cluster,
        ..Observed::default()
    };
    let next = if is_deleting(&*observed.cluster) {
        observed.namespace = api.get(HOME).await?;
        tear_down(&observed, Default::default(), api, api).await
    } else {
        if planner::may_have_left_data(&observed) {
            observed.left_data = Some(api.has_data(HOME).await);
        }
        reconcile(&observed, api, api).await
    };
    // A rest gives every job another reconcile, which stands for the slower timers.
    if matches!(next, Ok(Next::After(wait)) if wait < HEALTH_INTERVAL) {
        api.world().wake(Role::Cluster, name);
    }
    next.map(drop).map_err(|_| Failure::NoAnswer)
}

async fn cached_or_stored<K: Kind>(api: &Api, name: &str) -> Result<Option<Arc<K>>> {
    match api.find(name) {
        None => api.get(name).await,
        cached => Ok(cached),
    }
}

type Answer<T, E = RuntimeError> = std::result::Result<T, E>;

async fn ask<T>(api: &Api, call: impl FnOnce(&mut World) -> T) -> Answer<T> {
    let answer = api.call("the control plane", call).await;
    answer.map_err(|failure| RuntimeError::Failed(format!("{failure:?}")))
}

impl Environment for Api {
    fn now(&self) -> Timestamp {
        Api::now(self)
    }

    fn latest(&self) -> Option<Arc<HostedCluster>> {
        self.find(CLUSTER)
    }

    async fn site(&self, _: &Plane) -> Answer<Site> {
        let addresses = [6443, 8132, 2379, 2380].map(|port| ([127, 0, 0, 1], port).into());
        ask(self, |_| Site::on_one_machine(addresses, "/plane".into())).await
    }

    async fn run(&self, plane: &Plane, component: &Component) -> Answer<ComponentState> {
        ask(self, |world| world.run_component(plane, component)).await
    }

    async fn try_out(&self, _: &Plane, _: &Component) -> Answer<Verdict> {
        panic!("no component has settings of the user's here")
    }

    async fn meet(&self, _: Need, _: &str, _: &Desired) -> Answer<(), Stop> {
        panic!("nothing is rotated here")
    }

    async fn renew(&self, _: &Plane, _: &Keys) -> Answer<()> {
        ask(self, |_| ()).await
    }

    async fn stop_from(&self, _: &str, _: hostel_control_plane::Role) -> Answer<bool> {
        panic!("nothing sleeps here, or is restored from a backup")
    }

    async fn hold_requests(&self, _: &Desired) -> Answer<()> {
        panic!("nothing sleeps here")
    }

    async fn release_requests(&self, _: &Plane, _: bool) -> Answer<()> {
        Ok(())
    }

    async fn has_data(&self, _: &str) -> Answer<bool> {
        ask(self, |world| world.control_plane.has_data).await
    }

    async fn remove(&self, _: &str) -> Answer<()> {
        ask(self, World::remove_control_plane).await
    }

    fn maintain_etcd(&self, _: &Desired) {}

    async fn probe(&self, _: &str, _: Duration) -> Answer<bool, Stop> {
        Ok(ask(self, |world| world.control_plane.serves()).await?)
    }

    async fn kube_system_uid(&self, _: &str) -> Answer<Option<String>, Stop> {
        panic!("etcd is managed here")
    }

    async fn install_add_ons(&self, _: &str, _: &Desired) -> Answer<(), Stop> {
        Ok(ask(self, |_| ()).await?)
    }
}
