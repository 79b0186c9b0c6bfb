//! The real runtime and hosted cluster, as one reconcile reaches them.

use std::{sync::Arc, time::Duration};

use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;

use super::Reconciler;
use crate::{
    Component, ComponentState, Keys, Plane, Role, RuntimeError, Site, Verdict, api_server,
    planner::{Desired, Need, Stop},
    reconcile::Environment,
};

pub(super) struct OneCluster<'a> {
    pub reconciler: &'a Reconciler,
    pub key: &'a ObjectKey,
}

impl Environment for OneCluster<'_> {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn latest(&self) -> Option<Arc<HostedCluster>> {
        self.reconciler.clusters.find(self.key)
    }

    async fn site(&self, plane: &Plane) -> Result<Site, RuntimeError> {
        self.reconciler.runtime.site(plane).await
    }

    async fn run(
        &self,
        plane: &Plane,
        component: &Component,
    ) -> Result<ComponentState, RuntimeError> {
        self.reconciler.runtime.run(plane, component).await
    }

    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict, RuntimeError> {
        self.reconciler.runtime.try_out(plane, component).await
    }

    async fn meet(&self, need: Need, kubeconfig: &str, desired: &Desired) -> Result<(), Stop> {
        let guest = self.reconciler.guest(self.key, kubeconfig).await?;
        super::rotation::meet(need, &guest.connection, &desired.keys).await
    }

    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<(), RuntimeError> {
        self.reconciler.runtime.renew(plane, keys).await
    }

    async fn stop_from(&self, plane: &str, first: Role) -> Result<bool, RuntimeError> {
        self.reconciler.guests.lock().remove(self.key);
        self.reconciler.upkeep.forget(self.key);
        let mut ended = true;
        for role in Role::ALL.into_iter().rev().filter(|it| *it >= first) {
            ended &= self.reconciler.runtime.stop(plane, role).await?;
        }
        Ok(ended)
    }

    async fn hold_requests(&self, desired: &Desired) -> Result<(), RuntimeError> {
        self.reconciler.wakers.hold(self.key, desired).await
    }

    async fn release_requests(&self, plane: &Plane, takes_over: bool) -> Result<(), RuntimeError> {
        if self
            .reconciler
            .wakers
            .release(self.key, plane, takes_over)
            .await?
        {
            // Its connection leads through the waker.
            self.reconciler.guests.lock().remove(self.key);
        }
        Ok(())
    }

    async fn has_data(&self, plane: &str) -> Result<bool, RuntimeError> {
        Ok(self.reconciler.runtime.stored_data(plane).await?.is_some())
    }

    async fn remove(&self, plane: &str) -> Result<(), RuntimeError> {
        self.reconciler.runtime.remove(plane).await
    }

    fn maintain_etcd(&self, desired: &Desired) {
        let members = desired.site.members.iter().map(|it| it.client.to_string());
        (self.reconciler.upkeep).visit(self.key, members.collect(), &desired.keys);
    }

    async fn probe(&self, kubeconfig: &str, grace: Duration) -> Result<bool, Stop> {
        let guest = self.reconciler.guest(self.key, kubeconfig).await?;
        Ok(api_server::becomes_ready(&guest.connection, grace).await)
    }

    async fn kube_system_uid(&self, kubeconfig: &str) -> Result<Option<String>, Stop> {
        let guest = self.reconciler.guest(self.key, kubeconfig).await?;
        let found = guest.connection.get::<Namespace>("", "kube-system").await?;
        Ok(found.and_then(|namespace| namespace.metadata.uid))
    }

    async fn install_add_ons(&self, kubeconfig: &str, desired: &Desired) -> Result<(), Stop> {
        let guest = self.reconciler.guest(self.key, kubeconfig).await?;
        self.reconciler
            .install_add_ons(self.key, &guest, desired)
            .await
    }
}
