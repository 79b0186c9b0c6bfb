//! One reconcile of one HostedCluster: it asks the planner, and does what that says. It decides nothing.

use std::{sync::Arc, time::Duration};

use hostel_api::hosted_cluster::{HostedCluster, controls::Rotated};
use hostel_reconcile::{Next, Plan, Server, Write};
use jiff::Timestamp;

use crate::{
    Component, ComponentState, Keys, Plane, Role, RuntimeError, Site, Verdict, objects,
    planner::{
        self, Desired, HEALTH_INTERVAL, Need, Observed, Progress, Stage, Step, Stop, teardown,
    },
};

/// What a reconcile reaches besides the management cluster: the [`Runtime`](crate::Runtime), the
/// hosted cluster and the clock. The simulation has one of its own.
#[expect(async_fn_in_trait, reason = "the simulation's futures are not Send")]
pub trait Environment {
    fn now(&self) -> Timestamp;
    /// The HostedCluster as the cache now has it.
    fn latest(&self) -> Option<Arc<HostedCluster>>;

    async fn site(&self, plane: &Plane) -> Result<Site, RuntimeError>;
    async fn run(
        &self,
        plane: &Plane,
        component: &Component,
    ) -> Result<ComponentState, RuntimeError>;
    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict, RuntimeError>;
    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<(), RuntimeError>;
    /// Stops `first` and the roles after it. Returns whether they have all ended.
    async fn stop_from(&self, plane: &str, first: Role) -> Result<bool, RuntimeError>;
    async fn hold_requests(&self, desired: &Desired) -> Result<(), RuntimeError>;
    /// Once the API server `takes_over`, connections go to it directly again.
    async fn release_requests(&self, plane: &Plane, takes_over: bool) -> Result<(), RuntimeError>;
    async fn has_data(&self, plane: &str) -> Result<bool, RuntimeError>;
    async fn remove(&self, plane: &str) -> Result<(), RuntimeError>;
    fn maintain_etcd(&self, desired: &Desired);

    /// Whether the API server is ready, or becomes so within `grace`.
    async fn probe(&self, kubeconfig: &str, grace: Duration) -> Result<bool, Stop>;
    async fn kube_system_uid(&self, kubeconfig: &str) -> Result<Option<String>, Stop>;
    async fn install_add_ons(&self, kubeconfig: &str, desired: &Desired) -> Result<(), Stop>;
    /// Works towards `need`. The error says what is still in the way.
    async fn meet(&self, need: Need, kubeconfig: &str, desired: &Desired) -> Result<(), Stop>;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
    /// The status says the same.
    #[error("{0}")]
    Failed(String),
}

/// How a reconcile's work on the control plane ended.
enum Ended {
    /// With a write that the planner must see before it can go on, or report.
    Wrote,
    Waits(Duration),
}

pub async fn reconcile(
    observed: &Observed,
    server: &impl Server,
    environment: &impl Environment,
) -> Result<Next, Error> {
    let mut reconcile = Reconcile {
        observed,
        server,
        environment,
        progress: planner::check(observed),
    };
    let Ended::Waits(interval) = reconcile.run().await? else {
        return Ok(Next::After(Duration::ZERO));
    };
    let cluster = &observed.cluster;
    let is_same_spec = |latest: &Arc<HostedCluster>| {
        latest.metadata.uid == cluster.metadata.uid
            && latest.metadata.generation == cluster.metadata.generation
    };
    let latest = environment.latest().filter(is_same_spec);
    let report = planner::report(
        latest.as_ref().unwrap_or(cluster),
        &reconcile.progress,
        environment.now(),
    );
    report.apply(server).await?;
    reconcile
        .progress
        .failure
        .map_or(Ok(Next::After(interval)), |failure| {
            Err(Error::Failed(failure))
        })
}

/// For a cluster that is being deleted.
pub async fn tear_down(
    observed: &Observed,
    mut remains: teardown::Remains,
    server: &impl Server,
    environment: &impl Environment,
) -> Result<Next, Error> {
    loop {
        if let Some(plan) = teardown::plan(observed, &remains, environment.now()) {
            return Ok(plan.apply(server).await?);
        }
        let removed = environment
            .remove(&objects::plane_name(&observed.cluster))
            .await;
        remains.removal = Some(removed.map_err(|error| error.to_string()));
    }
}

struct Reconcile<'a, S, E> {
    observed: &'a Observed,
    server: &'a S,
    environment: &'a E,
    progress: Progress,
}

impl<S: Server, E: Environment> Reconcile<'_, S, E> {
    async fn run(&mut self) -> Result<Ended, hostel_reconcile::Error> {
        match planner::adopt(self.observed, &self.progress, self.environment.now()) {
            Ok(Some(write)) => return self.write(write).await,
            Ok(None) => {}
            Err(stop) => {
                self.progress.note(stop);
                return Ok(Ended::Waits(HEALTH_INTERVAL));
            }
        }
        if let Some(write) = planner::sleep::transition(self.observed, self.environment.now()) {
            return self.write(write).await;
        }
        if self.observed.cluster.has_moved() {
            let plane = objects::plane_name(&self.observed.cluster);
            return Ok(Ended::Waits(
                match self.environment.stop_from(&plane, Role::Etcd).await {
                    Ok(true) => planner::RESTING_INTERVAL,
                    _ => HEALTH_INTERVAL,
                },
            ));
        }
        match self.bring_up().await {
            Ok(Some(ended)) => return Ok(ended),
            Ok(None) => {}
            Err(stop) => match planner::interval_after(&stop, self.observed, &self.progress) {
                Some(interval) => return Ok(Ended::Waits(interval)),
                None => self.progress.note(stop),
            },
        }
        // What runs already is left as it is, but for its certificates, and its health is still reported.
        match self.renew_certificates().await {
            Ok(Some(ended)) => return Ok(ended),
            Ok(None) => {}
            Err(stop) => self.progress.note(stop),
        }
        self.check_health().await;
        Ok(Ended::Waits(HEALTH_INTERVAL))
    }

    async fn write(&self, write: Write) -> Result<Ended, hostel_reconcile::Error> {
        Plan::only(Some(write))
            .apply(self.server)
            .await
            .map(|_| Ended::Wrote)
    }

    /// `None` for a cluster that is paused or refused.
    async fn bring_up(&mut self) -> Result<Option<Ended>, Stop> {
        let (observed, environment) = (self.observed, self.environment);
        let prepared = match planner::prepare(observed, &self.progress, environment.now())? {
            None => return Ok(None),
            Some(Stage::Write(write)) => return Ok(Some(self.write(write).await?)),
            Some(Stage::Done(prepared)) => prepared,
        };
        let site = environment.site(&prepared.plane).await;
        let described = site.as_ref().map(|site| site.description.clone());
        self.progress.infrastructure = Some(described.map_err(RuntimeError::to_string));
        Ok(Some(
            match planner::provision(observed, prepared, site?, environment.now())? {
                Stage::Write(write) => self.write(write).await?,
                Stage::Done(desired) => self.take_steps(&desired).await?,
            },
        ))
    }

    async fn take_steps(&mut self, desired: &Desired) -> Result<Ended, Stop> {
        let (observed, server, environment) = (self.observed, self.server, self.environment);
        let (plane, kubeconfig) = (&desired.plane, desired.kubeconfig(observed));
        // An add-on that the cluster refuses must not cost it its other components.
        let mut add_ons = Ok(());
        loop {
            let progress = &mut self.progress;
            match desired.next_step(progress) {
                Step::StopFrom(role) => {
                    progress.have_ended = environment.stop_from(&plane.name, role).await?
                }
                Step::HoldRequests => environment.hold_requests(desired).await?,
                Step::ReleaseRequests => {
                    let takes_over = progress
                        .components
                        .contains(&(Role::ApiServer, ComponentState::Running));
                    environment.release_requests(plane, takes_over).await?;
                }
                Step::Run(role) => {
                    for component in &desired.components {
                        if component.role == role {
                            progress
                                .components
                                .push((role, environment.run(plane, component).await?));
                        }
                    }
                }
                Step::Try(role) => return self.try_out(desired, role).await,
                Step::Rotate => {
                    if let Some(write) = self.rotate(desired, &kubeconfig).await? {
                        return Ok(self.write(write).await?);
                    }
                }
                Step::MaintainEtcd => environment.maintain_etcd(desired),
                Step::PublishAccess => {
                    desired.access(observed).apply(server).await?;
                    progress.has_custom_kubeconfig =
                        Some(desired.settings.options.dns_name.is_some());
                    progress.api_server = Some(desired.site.api_server.published.clone());
                    progress.ignition_endpoint =
                        observed.ignition.as_ref().map(|it| it.address.clone());
                }
                Step::Probe(grace) => {
                    progress.api_ready = environment.probe(&kubeconfig, grace).await?
                }
                Step::IdentifyData => {
                    let found = environment.kube_system_uid(&kubeconfig).await?;
                    progress.data = Some(match desired.judge_data(observed, found) {
                        Ok(write) => {
                            Plan::only(write).apply(server).await?;
                            Ok(())
                        }
                        Err(loss) => Err(loss),
                    });
                }
                Step::InstallAddOns => {
                    add_ons = environment.install_add_ons(&kubeconfig, desired).await;
                    progress.add_ons_installed = add_ons.is_ok();
                }
                Step::Wait(interval) => return add_ons.map(|()| Ended::Waits(interval)),
            }
        }
    }

    async fn try_out(&mut self, desired: &Desired, role: Role) -> Result<Ended, Stop> {
        let verdict = match desired.trial(role) {
            Some(component) => self.environment.try_out(&desired.plane, &component).await?,
            None => Verdict::Accepted,
        };
        Ok(self
            .write(desired.judge_trial(self.observed, role, verdict)?)
            .await?)
    }

    async fn rotate(&mut self, desired: &Desired, kubeconfig: &str) -> Result<Option<Write>, Stop> {
        let mut ready = Vec::new();
        for credential in desired.rotations() {
            let mut obstacle =
                desired.obstacle_outside(self.observed, credential, self.environment.now());
            for need in desired.needs(credential) {
                if obstacle.is_none() {
                    let met = self.environment.meet(*need, kubeconfig, desired).await;
                    obstacle = met
                        .err()
                        .map(|stop| hostel_reconcile::quote(&stop.to_string()));
                }
            }
            match obstacle {
                Some(obstacle) => {
                    let rotating = self.progress.rotating.get_or_insert_default();
                    rotating.insert(credential, desired.describe_rotation(credential, &obstacle));
                }
                None => ready.push(credential),
            }
        }
        let advance = || desired.advance(self.observed, &ready, self.environment.now());
        (!ready.is_empty()).then(advance).transpose()
    }

    async fn renew_certificates(&mut self) -> Result<Option<Ended>, Stop> {
        let write = match planner::renewal(self.observed, self.environment.now())? {
            None => None,
            Some(Stage::Write(write)) => Some(write),
            Some(Stage::Done(renewal)) => {
                self.environment
                    .renew(&renewal.plane, &renewal.keys)
                    .await?;
                let mut rotated = renewal.keys.finished_rotations();
                rotated.retain(|credential, _| *credential == Rotated::Kubeconfigs.to_string());
                self.progress.rotated.extend(rotated);
                renewal.kubeconfig
            }
        };
        match write {
            Some(write) => Ok(Some(self.write(write).await?)),
            None => Ok(None),
        }
    }

    async fn check_health(&mut self) {
        let Self {
            observed,
            environment,
            progress,
            ..
        } = self;
        match observed.published_kubeconfig(environment.now()) {
            Some(Ok(kubeconfig)) if !progress.api_ready => {
                progress.api_ready = matches!(
                    environment.probe(&kubeconfig, Duration::ZERO).await,
                    Ok(true)
                );
            }
            Some(Err(expiry)) if !progress.api_ready => progress.expired = Some(expiry),
            _ => {}
        }
        if planner::doubts_data(observed, progress)
            && let Ok(false) = environment
                .has_data(&objects::plane_name(&observed.cluster))
                .await
        {
            progress.data = Some(Err(planner::loss_while_held()));
        }
    }
}
