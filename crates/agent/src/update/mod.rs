//! The node's half of an in-place update: fetch, check, cordon, drain, install, reboot, report, uncordon.
//!
//! Each reconcile starts from what the Node's annotations say, so the agent may die at any step.

mod host;
mod offer;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use host::{Host, HostError, Installed, RealHost};
use hostel_api::node_update::{CURRENT, NodeUpdate, REASON, STATE, State};
use hostel_reconcile::{Connection, Filter, describe, drain, quote};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use offer::Offer;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

/// Present if this update, and not someone else, cordoned the Node.
const CORDONED: &str = "hostel.dev/update-cordoned";
/// When the drain began.
const DRAINING_SINCE: &str = "hostel.dev/update-draining-since";
/// The revision on disk, or [`PARTIAL`]. Absent as long as the disk is untouched.
const ON_DISK: &str = "hostel.dev/update-on-disk";
const PARTIAL: &str = "partial";

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a reboot may take to end this process before it counts as failed.
const REBOOT_GRACE_PERIOD: Duration = Duration::from_secs(120);
/// How long the kubelet may take to report Ready on the new revision.
const READY_GRACE_PERIOD: Duration = Duration::from_secs(300);

/// Why a reconcile did not get to the end.
#[derive(Debug, thiserror::Error)]
enum UpdateError {
    #[error("{0}")]
    Waiting(String),
    /// Degrades the node, which halts its pool.
    #[error("{0}")]
    Failed(String),
    /// There is no point in writing this one to the API server.
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
}

impl From<HostError> for UpdateError {
    fn from(error: HostError) -> Self {
        Self::Failed(error.0)
    }
}

/// Reports the node's revision and carries out its updates, until dropped.
pub async fn run(connection: Connection, node_name: String, host: impl Host) {
    let nodes = connection.cache_where::<Node>(Filter::name(&node_name));
    let mut changes = nodes.changes();
    let mut updater = Updater {
        connection,
        host,
        offer: None,
        drain: drain::Drain::default(),
        reboot_is_due: false,
        unready_since: None,
    };
    let mut retry = FIRST_RETRY;
    loop {
        let outcome = match nodes.get("", &node_name) {
            Some(node) => updater
                .reconcile(&node)
                .await
                .map_err(|error| (node, error)),
            None => Ok(()),
        };
        let Err((before, error)) = outcome else {
            retry = FIRST_RETRY;
            changes.next().await;
            continue;
        };
        let desired = NodeUpdate::of(&before).desired;
        let node = nodes.get("", &node_name).unwrap_or(before);
        let delay = match updater.report(&node, &error).await {
            Ok(()) if matches!(error, UpdateError::Failed(_)) => RETRY_AFTER_FAILURE,
            _ => retry,
        };
        retry = LONGEST_RETRY.min(retry * 2);
        // A corrected configuration need not wait for the next retry.
        let is_retargeted = || {
            nodes
                .get("", &node_name)
                .is_some_and(|n| NodeUpdate::of(&n).desired != desired)
        };
        let retargeted = async {
            while !is_retargeted() {
                changes.next().await;
            }
        };
        let _ = timeout(delay, retargeted).await;
    }
}

struct Updater<H> {
    connection: Connection,
    host: H,
    /// The last that the host was prepared for.
    offer: Option<Offer>,
    drain: drain::Drain,
    reboot_is_due: bool,
    unready_since: Option<Instant>,
}

fn annotations(values: Value) -> Value {
    json!({"metadata": {"annotations": values}})
}

/// `state` as the agent takes it up: a degraded node stays so until it is done.
fn working(update: &NodeUpdate) -> State {
    if update.state == State::Degraded {
        State::Degraded
    } else {
        State::Working
    }
}

impl<H: Host> Updater<H> {
    async fn reconcile(&mut self, node: &Node) -> Result<(), UpdateError> {
        let update = NodeUpdate::of(node);
        let running = self.host.revision();
        let desired = update.desired.clone().unwrap_or_else(|| running.clone());
        let disk_agrees = node
            .annotations()
            .get(ON_DISK)
            .is_none_or(|disk| *disk == desired);
        if desired == running && disk_agrees && !self.reboot_is_due {
            return self.finish(node, &update, running).await;
        }
        self.unready_since = None;
        // These come first, so that a node is not emptied for a revision that it cannot get or run.
        let offer = Offer::obtain(&self.connection, node, &desired, self.offer.as_ref()).await?;
        if self.offer.as_ref().is_none_or(|it| it.revision != desired) {
            self.host.prepare(&offer.payload).await?;
        }
        self.offer = Some(offer.clone());
        let node = self.cordon(node, &update).await?;
        self.drain(&node, &update, offer.drain_timeout).await?;
        self.install(&node, offer).await
    }

    /// Fails if the Node has changed, so that a withdrawn update is not begun.
    async fn cordon(&self, node: &Node, update: &NodeUpdate) -> Result<Node, UpdateError> {
        let schedulable = node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true);
        let since = node.annotations().get(DRAINING_SINCE);
        if !schedulable && since.is_some() {
            return Ok(node.clone());
        }
        let since = since
            .cloned()
            .unwrap_or_else(|| Timestamp::now().to_string());
        let ours = (schedulable || node.annotations().contains_key(CORDONED)).then_some("true");
        let noted = json!({STATE: working(update).as_str(), DRAINING_SINCE: since, CORDONED: ours});
        let patch = json!({"metadata": {"annotations": noted}, "spec": {"unschedulable": true}});
        Ok(self.connection.patch_unchanged(node, patch).await?)
    }

    async fn drain(
        &mut self,
        node: &Node,
        update: &NodeUpdate,
        limit: Option<SignedDuration>,
    ) -> Result<(), UpdateError> {
        let (name, options) = (
            node.name_any(),
            drain::Options {
                unreachable: !update.ready,
            },
        );
        let attempt = timeout(
            REQUEST_TIMEOUT,
            self.drain
                .attempt(self.connection.client(), &name, &options),
        );
        let obstacle = match attempt.await {
            Ok(Ok(progress)) if progress.is_done() => return Ok(()),
            Ok(Ok(progress)) => progress.to_string(),
            Ok(Err(error)) => describe(&error),
            Err(_) => "the API server does not answer".to_owned(),
        };
        let since = node
            .annotations()
            .get(DRAINING_SINCE)
            .and_then(|time| time.parse().ok());
        let spent = since.map(|since| Timestamp::now().duration_since(since));
        if spent
            .zip(limit)
            .is_some_and(|(spent, limit)| spent >= limit)
        {
            tracing::warn!("going on after nodeDrainTimeout, although {obstacle}");
            return Ok(());
        }
        Err(UpdateError::Waiting(format!("draining: {obstacle}")))
    }

    async fn install(&mut self, node: &Node, offer: Offer) -> Result<(), UpdateError> {
        let Offer {
            revision, payload, ..
        } = offer;
        let node = self
            .connection
            .patch_unchanged(node, annotations(json!({ON_DISK: PARTIAL})))
            .await?;
        let installed = self.host.install(&payload).await?;
        self.reboot_is_due |= installed == Installed::NeedsReboot;
        let reason = if self.reboot_is_due {
            "rebooting"
        } else {
            "installed"
        };
        self.connection
            .patch(
                &node,
                annotations(json!({ON_DISK: revision, REASON: reason})),
            )
            .await?;
        if !self.reboot_is_due {
            tracing::info!("revision {revision} is in effect, with no need to reboot");
            return Ok(());
        }
        tracing::info!("rebooting into revision {revision}");
        self.withdraw_readiness(&node).await?;
        self.host.reboot().await?;
        sleep(REBOOT_GRACE_PERIOD).await;
        Err(UpdateError::Failed("the machine did not reboot".to_owned()))
    }

    /// A quick reboot would leave the old kubelet's `Ready` standing. The update would be taken for a
    /// success with a kubelet that cannot start, and go on to the next node.
    async fn withdraw_readiness(&self, node: &Node) -> Result<(), UpdateError> {
        let condition = json!({
            "type": "Ready",
            "status": "False",
            "reason": "Rebooting",
            "message": "rebooting for an in-place update",
            "lastTransitionTime": Timestamp::now().strftime("%FT%TZ").to_string(),
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        let (nodes, name) = (
            Api::<Node>::all(self.connection.client().clone()),
            node.name_any(),
        );
        let params = PatchParams::default();
        let problem =
            match timeout(REQUEST_TIMEOUT, nodes.patch_status(&name, &params, &patch)).await {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(error)) => describe(&error),
                Err(elapsed) => elapsed.to_string(),
            };
        Err(UpdateError::Waiting(format!(
            "cannot announce the reboot: {problem}"
        )))
    }

    async fn finish(
        &mut self,
        node: &Node,
        update: &NodeUpdate,
        running: String,
    ) -> Result<(), UpdateError> {
        (self.offer, self.drain) = (None, drain::Drain::default());
        let noted = |key| node.annotations().contains_key(key);
        if noted(ON_DISK) {
            self.host.verify()?;
        }
        if noted(ON_DISK) && !update.ready {
            return Err(
                match self
                    .unready_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                {
                    waited if waited < READY_GRACE_PERIOD => {
                        UpdateError::Waiting("waiting for the kubelet to be Ready".into())
                    }
                    _ => UpdateError::Failed(format!(
                        "the kubelet is not Ready on revision {running}"
                    )),
                },
            );
        }
        self.unready_since = None;
        let reported = update.current.as_ref() == Some(&running) && update.state == State::Done;
        if reported && !noted(DRAINING_SINCE) {
            return Ok(());
        }
        let mut patch = annotations(json!({
            CURRENT: running,
            STATE: State::Done.as_str(),
            REASON: null,
            CORDONED: null,
            DRAINING_SINCE: null,
            ON_DISK: null,
        }));
        if noted(CORDONED) {
            patch["spec"] = json!({"unschedulable": null});
        }
        self.connection.patch_unchanged(node, patch).await?;
        Ok(())
    }

    /// Says on the Node what holds the update up, if that is news.
    async fn report(&self, node: &Node, error: &UpdateError) -> hostel_reconcile::Result<()> {
        let update = NodeUpdate::of(node);
        let state = match error {
            UpdateError::Request(error) => {
                tracing::debug!("the update is interrupted: {error}");
                return Ok(());
            }
            UpdateError::Waiting(_) => working(&update),
            UpdateError::Failed(_) => State::Degraded,
        };
        let reason = quote(&error.to_string());
        if (state, &reason) != (update.state, &update.reason) {
            tracing::info!("update is {}: {reason}", state.as_str());
            let patch = annotations(json!({STATE: state.as_str(), REASON: reason}));
            self.connection.patch_unchanged(node, patch).await?;
        }
        Ok(())
    }
}
