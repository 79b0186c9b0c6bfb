//! Decides everything about one pool from plain data and the time.

mod machines;
mod status;
pub(crate) mod teardown;

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use hostel_api::tuning_status::{Gate, VALID_TUNING_CONFIG};
use hostel_api::{keys, names};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};

use crate::capi::fleet::{self, Blueprint, Fleet, State};
use crate::capi::{Scope, health, infra_id, platform};
use crate::checks::{self, Consequence, Finding, Pause};
use crate::condition;
use crate::config::{self, Config, ConfigError, Sources};
use crate::mirror::{ConfigCopy, Mirror, Role};
use crate::owned::{Owned, boots_from};
use crate::owner::{PoolRef, annotate};
use crate::revision::PackedRevision;
use crate::tokens::lifecycle::{self, Endpoint, Keeper, Usage};
use crate::tokens::{self, Credential, Token};
use crate::tuning::{self, TuningError};
use crate::write::Writes;

/// Annotations on a pool that name what its last finished rollout brought.
const CURRENT_CONFIG: &str = "hypershift.openshift.io/nodePoolCurrentConfig";
const CURRENT_REVISION: &str = crate::capi::handshake::CURRENT;
const CURRENT_TEMPLATE: &str = "hypershift.openshift.io/nodePoolPlatformMachineTemplate";

/// The user's ConfigMaps, parsed. This is the costly part, so it is kept between passes.
pub(crate) struct Inputs {
    pub config: Result<Config, ConfigError>,
    pub tuning: Result<Vec<ConfigCopy>, TuningError>,
}

impl Inputs {
    pub fn read(cluster: &HostedCluster, pool: &NodePool, sources: &Sources) -> Self {
        Self {
            config: Config::read(cluster, pool, sources),
            tuning: tuning::copies(pool, sources),
        }
    }

    pub fn copies(&self) -> impl Iterator<Item = &ConfigCopy> {
        self.config
            .iter()
            .flat_map(|config| &config.copies)
            .chain(self.tuning.iter().flatten())
    }
}

pub(crate) struct Observed {
    pub pool: Arc<NodePool>,
    pub cluster: Arc<HostedCluster>,
    pub ignition_ca: Option<String>,
    pub inputs: Arc<Inputs>,
    pub owned: Owned,
    /// The names of [`Inputs::copies`] that a ConfigMap of any pool has.
    pub taken_names: BTreeSet<String>,
}

/// What to do, in the order of the fields.
pub(crate) struct Plan {
    /// The pool's metadata. It comes first: nothing may exist before the finalizer does.
    pub metadata: ObjectMeta,
    /// Each needs the one before it to have worked.
    pub ordered: Writes,
    pub independent: Writes,
    pub status: NodePoolStatus,
    /// When to plan again although nothing has changed.
    pub due: Option<Timestamp>,
}

pub(crate) fn control_plane_namespace(pool: &NodePool) -> String {
    names::control_plane_namespace(
        &pool.namespace().unwrap_or_default(),
        &pool.spec.cluster_name,
    )
}

/// Why the pool stays on the revision that it has.
#[derive(Clone, Debug)]
struct Hold {
    reason: &'static str,
    message: String,
}

/// What new machines get.
#[derive(Clone)]
struct Target {
    /// `None` only if the pool is held on a revision whose token Secret was removed.
    revision: Option<PackedRevision>,
    /// `None` where users bring the machines.
    blueprint: Option<Blueprint>,
}

impl Target {
    fn identity(&self) -> (Option<&String>, Option<&Blueprint>) {
        (
            self.revision.as_ref().map(|revision| &revision.id),
            self.blueprint.as_ref(),
        )
    }

    /// Lets a held pool get back a token that was deleted, if its inputs still describe it.
    fn or_revision_of(self, wanted: Option<Self>) -> Self {
        let id = self.blueprint.as_ref().map(|blueprint| &blueprint.revision);
        let again = wanted
            .and_then(|it| it.revision)
            .filter(|it| Some(&it.id) == id);
        Self {
            revision: self.revision.or(again),
            ..self
        }
    }
}

/// The decisions that both the writes and the status follow from.
struct Pass<'a> {
    scope: Scope<'a>,
    inputs: &'a Inputs,
    now: Timestamp,
    fleet: &'static dyn Fleet,
    state: Option<State<'a>>,
    tokens: Vec<Token>,
    endpoint: Option<Endpoint>,
    findings: Vec<Finding>,
    gate: Gate,
    pause: Pause,
    hold: Option<Hold>,
    /// `None` for a pool that has never been able to start.
    target: Option<Target>,
}

pub(crate) fn plan(
    observed: &Observed,
    now: Timestamp,
    mint: &mut dyn FnMut() -> Credential,
) -> Plan {
    let Observed {
        pool,
        cluster,
        inputs,
        owned,
        ..
    } = observed;
    let owner = &PoolRef::of(&pool.metadata);
    let namespace = &control_plane_namespace(pool);
    let platform = platform::of(cluster, pool);
    let scope = Scope {
        cluster,
        pool,
        owner,
        namespace,
        platform: &*platform,
        owned,
    };
    let pass = Pass::new(scope, observed, now);

    let (mut ordered, mut independent) = (Writes::default(), Writes::default());
    // Only the CA shows that the control plane's namespace exists.
    if observed.ignition_ca.is_some() {
        let taken = observed.taken_names.clone();
        let mut mirror = Mirror {
            pool: owner,
            namespace,
            live: &owned.config_maps,
            taken,
        };
        if let Ok(copies) = &inputs.tuning {
            mirror.reflect(Role::TUNING, copies, &mut independent);
        }
        if let Ok(config) = &inputs.config {
            mirror.reflect(Role::CONFIG, &config.copies, &mut independent);
        }
    }
    if pass.pause.active {
        fleet::set_paused(owned, &owner.name, true, &mut independent);
    }
    let tokens_due = pass.write_target(mint, &mut ordered, &mut independent);

    let metadata = pass.metadata();
    let (status, status_due) = pass.status(&metadata);
    let due = [tokens_due, status_due, pass.pause.ends]
        .into_iter()
        .flatten()
        .min();
    Plan {
        metadata,
        ordered,
        independent,
        status,
        due,
    }
}

/// The plan for a pool whose cluster is missing or being deleted: say so, and change nothing.
pub(crate) fn without_cluster(pool: &NodePool, now: Timestamp) -> Plan {
    let cluster = &pool.spec.cluster_name;
    let message = format!("HostedCluster {cluster} does not exist, or is being deleted");
    Plan {
        metadata: pool.metadata.clone(),
        ordered: Writes::default(),
        independent: Writes::default(),
        status: status::with(pool, now, condition::READY, "ClusterNotFound", &message),
        due: None,
    }
}

/// The pool's last status, with the news that a write did not work.
pub(crate) fn failed(pool: &NodePool, now: Timestamp, error: &str) -> NodePoolStatus {
    status::with(
        pool,
        now,
        condition::RECONCILIATION_SUCCEEDED,
        "WriteFailed",
        error,
    )
}

impl<'a> Pass<'a> {
    fn new(scope: Scope<'a>, observed: &'a Observed, now: Timestamp) -> Self {
        let Scope {
            cluster,
            pool,
            platform,
            owned,
            ..
        } = scope;
        let inputs = &*observed.inputs;
        let mut findings = checks::of_spec(cluster, pool);
        findings.push(Finding::validated(
            condition::VALID_MACHINE_CONFIG,
            &inputs.config,
        ));
        findings.extend(platform.findings());
        let endpoint = endpoint(observed)
            .map_err(|finding| findings.push(finding))
            .ok();
        let copies = inputs.tuning.as_deref().ok();
        let fleet = fleet::of(pool.spec.management.upgrade_type);
        let mut pass = Self {
            scope,
            inputs,
            now,
            fleet,
            state: fleet.state(scope),
            tokens: lifecycle::read(&owned.secrets).flatten().collect(),
            endpoint,
            findings,
            gate: tuning::gate(
                cluster,
                copies,
                platform.instance_type(),
                &owned.config_maps,
            ),
            pause: Pause::of(cluster, pool, now),
            hold: None,
            target: None,
        };
        let (wanted, running) = (pass.wanted(), pass.running());
        let settled = wanted.as_ref().zip(running.as_ref());
        let settled = settled.is_some_and(|(wanted, now)| wanted.identity() == now.identity());
        pass.hold = pass
            .reason_to_hold(running.is_none())
            .filter(|_| !settled || pass.is_refused());
        let held = pass.hold.is_some() || pass.pause.active;
        pass.target = if held {
            running.map(|it| it.or_revision_of(wanted))
        } else {
            wanted
        };
        pass.findings
            .push(Finding::validated(VALID_TUNING_CONFIG, &inputs.tuning));
        pass
    }

    fn is_refused(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.consequence == Consequence::Refuse)
    }

    fn wanted(&self) -> Option<Target> {
        let revision = self.inputs.config.as_ref().ok()?.revision.clone()?;
        let blueprint = self.scope.platform.template().map(|template| Blueprint {
            revision: revision.id.clone(),
            version: revision.kubernetes_version.to_string(),
            template,
        });
        Some(Target {
            revision: Some(revision),
            blueprint,
        })
    }

    /// What the last pass that was not held left new machines to get.
    fn running(&self) -> Option<Target> {
        if self.scope.platform.template().is_none() {
            let revision = Some(tokens::target(&self.tokens)?.packed.clone());
            return Some(Target {
                revision,
                blueprint: None,
            });
        }
        let blueprint = self.state.as_ref()?.blueprint(&self.scope.owner.name)?;
        let revision = self
            .token(&blueprint.revision)
            .map(|token| token.packed.clone());
        Some(Target {
            revision,
            blueprint: Some(blueprint),
        })
    }

    fn token(&self, revision: &str) -> Option<&Token> {
        self.tokens.iter().find(|token| token.revision == revision)
    }

    fn reason_to_hold(&self, first: bool) -> Option<Hold> {
        let hold = |reason, message: &str| {
            Some(Hold {
                reason,
                message: message.to_owned(),
            })
        };
        let finding = |wanted| self.findings.iter().find(|it| it.consequence == wanted);
        if let Some(finding) = finding(Consequence::Refuse) {
            return hold("InvalidConfiguration", &finding.message);
        }
        let cluster = self.scope.cluster;
        let available = cluster
            .status
            .as_ref()
            .is_some_and(|it| it.kubeconfig.is_some());
        if !available || infra_id(cluster).is_empty() {
            return hold(
                "WaitingForControlPlane",
                "the control plane is not available yet",
            );
        }
        if let Some(finding) = finding(Consequence::Wait) {
            return hold("WaitingForControlPlane", &finding.message);
        }
        // A pool that runs keeps its last good tuning. A first machine would only be replaced.
        match (&self.inputs.tuning, &self.gate) {
            (Err(error), _) if first => hold("InvalidConfiguration", &error.to_string()),
            (_, Gate::Waiting(_)) => hold(
                "WaitingForTuning",
                "the tuning controller has not judged spec.tuningConfig yet",
            ),
            (_, Gate::Judged(verdict)) if first && !verdict.bootable => hold(
                "InvalidConfiguration",
                "spec.tuningConfig is not valid; see ValidTuningConfig",
            ),
            _ => None,
        }
    }

    /// Returns when the tokens next need attention.
    fn write_target(
        &self,
        mint: &mut dyn FnMut() -> Credential,
        ordered: &mut Writes,
        independent: &mut Writes,
    ) -> Option<Timestamp> {
        let (scope, target) = (self.scope, self.target.as_ref()?);
        let mut keeper = Keeper {
            pool: scope.owner,
            namespace: scope.namespace,
            secrets: &scope.owned.secrets,
            endpoint: self.endpoint.as_ref(),
            now: self.now,
            mint,
            due: None,
        };
        if let Some(revision) = &target.revision {
            keeper.activate(revision, ordered);
        }
        if let Some(blueprint) = target.blueprint.as_ref().filter(|_| !self.pause.active) {
            if scope.platform.template().as_ref() == Some(&blueprint.template) {
                scope.platform.write_template(scope, ordered);
            }
            self.fleet.write(scope, blueprint, ordered);
            fleet::prune_templates(scope.owned, &blueprint.template, ordered);
            health::write(scope, self.repairs() == Some(true), independent);
            self.fleet.write_marks(scope, independent);
        }
        if let Some(revision) = &target.revision {
            let usage = Usage {
                launching: self.fleet.still_launching(scope.owned),
                launched: scope
                    .owned
                    .machines
                    .iter()
                    .filter_map(|it| boots_from(&it.spec))
                    .collect(),
            };
            keeper.retire_others(&revision.id, &usage, ordered);
        }
        keeper.due
    }

    /// Whether unhealthy machines are to be replaced; `None` while that has to wait.
    fn repairs(&self) -> Option<bool> {
        let scope = self.scope;
        if !scope.pool.spec.management.auto_repair || scope.platform.template().is_none() {
            return Some(false);
        }
        // Until one machine has got through, a replacement would fail in the same way. After a
        // restore no machine asks for its payload again, so one that has joined is proof too.
        let proven = health::repair_check(scope).is_some()
            || self.tokens.iter().any(|token| token.reached)
            || scope
                .owned
                .machines
                .iter()
                .any(|machine| machine.node_name().is_some());
        proven.then_some(true)
    }

    /// The target, if every node runs it.
    fn finished(&self) -> Option<&Target> {
        let target = self.target.as_ref()?;
        let finished = match (&target.blueprint, &self.state) {
            (None, _) => true,
            (Some(_), None) => self.fleet.updates_in_place(),
            (Some(wanted), Some(state)) => {
                let live = state.blueprint(&self.scope.owner.name)?;
                let same = live == *wanted
                    || (self.fleet.updates_in_place() && live.revision == wanted.revision);
                state.finished && same
            }
        };
        finished.then_some(target)
    }

    fn metadata(&self) -> ObjectMeta {
        let mut meta = self.scope.pool.metadata.clone();
        let finalizers = meta.finalizers.get_or_insert_default();
        if !finalizers.iter().any(|held| held == keys::FINALIZER) {
            finalizers.push(keys::FINALIZER.to_owned());
        }
        if let Some(cluster) = self.scope.cluster.owner_ref(&()) {
            let owners = meta.owner_references.get_or_insert_default();
            if !owners.iter().any(|owner| owner.uid == cluster.uid) {
                owners.retain(|owner| owner.kind != cluster.kind);
                owners.push(cluster);
            }
        }
        if let Some(Target {
            revision: Some(revision),
            blueprint,
        }) = self.finished()
        {
            annotate(&mut meta, CURRENT_CONFIG, revision.config_id.clone());
            annotate(&mut meta, CURRENT_REVISION, revision.id.clone());
            annotate(
                &mut meta,
                CURRENT_TEMPLATE,
                blueprint.clone().map(|it| it.template.name),
            );
        }
        meta
    }
}

fn endpoint(observed: &Observed) -> Result<Endpoint, Finding> {
    let wait =
        |reason, message| Finding::wait(condition::IGNITION_ENDPOINT_AVAILABLE, reason, message);
    let address = observed
        .cluster
        .status
        .as_ref()
        .and_then(|it| it.ignition_endpoint.clone());
    Ok(Endpoint {
        address: address
            .filter(|address| !address.is_empty())
            .ok_or_else(|| {
                wait(
                    "IgnitionEndpointMissing",
                    "the cluster has no Ignition endpoint yet",
                )
            })?,
        ca_pem: observed.ignition_ca.clone().ok_or_else(|| {
            wait(
                "IgnitionCACertMissing",
                "the cluster has no Ignition CA certificate yet",
            )
        })?,
        proxy: config::proxy(&observed.cluster),
    })
}
