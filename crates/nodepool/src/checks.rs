//! Judges a pool's spec against its cluster. Each finding becomes one condition.

use hostel_api::conditions::AS_EXPECTED;
use hostel_api::hosted_cluster::{HostedCluster, recovery};
use hostel_api::keys::SKIP_RELEASE_VALIDATION;
use hostel_api::node_pool::{IntOrString, NodePool, UpgradeStrategy, UpgradeType};
use hostel_api::platform::Hardware;
use hostel_api::version::{KubeVersion, MAX_SKEW, Release};
use hostel_api::{duration, pause, shapes};
use jiff::Timestamp;

use crate::capi::{self, platform};
use crate::condition::{self, VALIDATION_FAILED};
use crate::owner::annotation;

/// What a finding means for a new revision. None of them stops a pool from scaling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Consequence {
    None,
    /// No rollout until something else has happened.
    Wait,
    /// No rollout until the user changes something.
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Finding {
    pub kind: &'static str,
    pub status: Option<bool>,
    pub reason: &'static str,
    pub message: String,
    pub consequence: Consequence,
}

impl Finding {
    pub fn new(
        kind: &'static str,
        status: impl Into<Option<bool>>,
        reason: &'static str,
        message: impl ToString,
    ) -> Self {
        let (status, message) = (status.into(), message.to_string());
        Self {
            kind,
            status,
            reason,
            message,
            consequence: Consequence::None,
        }
    }

    pub fn fine(kind: &'static str, message: impl ToString) -> Self {
        Self::new(kind, true, AS_EXPECTED, message)
    }

    pub fn wait(kind: &'static str, reason: &'static str, message: impl ToString) -> Self {
        Self {
            consequence: Consequence::Wait,
            ..Self::new(kind, false, reason, message)
        }
    }

    pub fn refuse(kind: &'static str, reason: &'static str, message: impl ToString) -> Self {
        Self {
            consequence: Consequence::Refuse,
            ..Self::new(kind, false, reason, message)
        }
    }

    pub fn validated<T>(kind: &'static str, result: &Result<T, impl ToString>) -> Self {
        match result {
            Ok(_) => Self::fine(kind, ""),
            Err(problem) => Self::refuse(kind, VALIDATION_FAILED, problem.to_string()),
        }
    }
}

/// Why the operator would refuse to roll `pool` out, its ConfigMaps aside.
pub fn problems(cluster: &HostedCluster, pool: &NodePool) -> Vec<String> {
    let findings = of_spec(cluster, pool, None)
        .into_iter()
        .chain(platform::of(cluster, pool).findings());
    findings
        .filter(|it| it.consequence == Consequence::Refuse)
        .map(|it| it.message)
        .collect()
}

/// `just_finished` is the version of a rollout that the pool's status may not show yet.
pub(crate) fn of_spec(
    cluster: &HostedCluster,
    pool: &NodePool,
    just_finished: Option<&str>,
) -> Vec<Finding> {
    let finished = just_finished.or_else(|| pool.status.as_ref()?.version.as_deref());
    vec![
        Finding::validated(condition::UPDATE_MANAGEMENT_ENABLED, &management(pool)),
        Finding::validated(
            condition::VALID_RELEASE_IMAGE,
            &release(cluster, pool, finished),
        ),
        arch(cluster, pool),
        skew(cluster, pool),
    ]
}

pub(crate) fn management(pool: &NodePool) -> Result<(), String> {
    let spec = &pool.spec;
    for (field, timeout) in [
        ("nodeDrainTimeout", &spec.node_drain_timeout),
        ("nodeVolumeDetachTimeout", &spec.node_volume_detach_timeout),
    ] {
        if let Some(Err(error)) = timeout.as_deref().map(duration::parse) {
            return Err(format!("spec.{field}: {error}"));
        }
    }
    let management = &spec.management;
    let budget = |field: &str, value: IntOrString| {
        capi::share(&value, 100).ok_or_else(|| {
            format!("{field} of spec.management must be a count or a percentage such as 25%")
        })
    };
    let unavailable = budget("maxUnavailable", management.max_unavailable())?;
    if management.upgrade_type == UpgradeType::InPlace
        || management.strategy() == UpgradeStrategy::OnDelete
    {
        return Ok(());
    }
    if management
        .replace
        .iter()
        .any(|it| it.strategy.is_some() && it.rolling_update.is_none())
    {
        return Err(
            "strategy RollingUpdate needs spec.management.replace.rollingUpdate, \
                    such as {maxSurge: 1, maxUnavailable: 0}"
                .to_owned(),
        );
    }
    if budget("maxSurge", management.max_surge())? == 0 && unavailable == 0 {
        return Err(
            "with maxSurge and maxUnavailable both 0 no machine could ever be replaced; \
                    raise one of them"
                .to_owned(),
        );
    }
    Ok(())
}

/// The version that the control plane has reached, or else the one that it is being given.
fn control_plane_version(cluster: &HostedCluster) -> Option<KubeVersion> {
    let reported = cluster
        .status
        .as_ref()
        .and_then(|status| status.version.as_ref());
    let reported = reported.and_then(|version| version.current().parse().ok());
    reported.or_else(|| Some(cluster.spec.release.image.parse::<Release>().ok()?.version))
}

fn release(cluster: &HostedCluster, pool: &NodePool, finished: Option<&str>) -> Result<(), String> {
    let release = pool.spec.release.image.parse::<Release>();
    let version = release
        .map_err(|error| format!("spec.release.image: {error}"))?
        .version;
    if annotation(&cluster.metadata, SKIP_RELEASE_VALIDATION).is_some() {
        return Ok(());
    }
    if let Some(control_plane) = control_plane_version(cluster)
        && version.minor > control_plane.minor
    {
        return Err(format!(
            "Kubernetes {version} is newer than the control plane's {control_plane}; \
             upgrade the HostedCluster first"
        ));
    }
    match finished.and_then(|version| version.parse::<KubeVersion>().ok()) {
        Some(finished) if version.minor < finished.minor => Err(format!(
            "nodes cannot go back a minor version, from {finished} to {version}; make a new pool"
        )),
        _ => Ok(()),
    }
}

fn skew(cluster: &HostedCluster, pool: &NodePool) -> Finding {
    let kind = condition::SUPPORTED_VERSION_SKEW;
    let version = pool
        .spec
        .release
        .image
        .parse::<Release>()
        .map(|release| release.version);
    let (Ok(version), Some(control_plane)) = (version, control_plane_version(cluster)) else {
        let message = "the pool's or the cluster's release is not a Kubernetes version";
        return Finding::new(kind, None, VALIDATION_FAILED, message);
    };
    let relation = if version > control_plane {
        "newer than".to_owned()
    } else if control_plane.minor.saturating_sub(version.minor) > MAX_SKEW {
        format!("more than {MAX_SKEW} minor versions behind")
    } else {
        return Finding::fine(kind, "");
    };
    let message = format!("Kubernetes {version} is {relation} the control plane's {control_plane}");
    Finding::new(kind, false, "UnsupportedSkew", message)
}

fn arch(cluster: &HostedCluster, pool: &NodePool) -> Finding {
    let arch = pool.spec.arch.as_str();
    let refuse = |but: String| {
        let message = format!("spec.arch is {arch}, but {but}");
        Finding::refuse(
            condition::VALID_ARCH_PLATFORM,
            "InvalidArchPlatform",
            message,
        )
    };
    if let Some(payload) = cluster
        .status
        .as_ref()
        .and_then(|it| it.payload_arch.as_deref())
        && !["", "Multi", arch]
            .iter()
            .any(|fits| fits.eq_ignore_ascii_case(payload))
    {
        return refuse(format!("the cluster's release is for {payload} alone"));
    }
    if let Hardware::VirtualMachine { instance_type, .. } = pool.hardware()
        && let Some(shape) = shapes::for_pool(pool, instance_type).filter(|it| it.arch != arch)
    {
        return refuse(format!("instance type {instance_type} is {}", shape.arch));
    }
    Finding::fine(condition::VALID_ARCH_PLATFORM, "")
}

/// Whether the pool's machines are to be left as they are.
pub(crate) struct Pause {
    pub active: bool,
    pub ends: Option<Timestamp>,
    pub finding: Finding,
}

impl Pause {
    /// A cluster that is paused, is being restored or has moved pauses its pools.
    pub fn of(cluster: &HostedCluster, pool: &NodePool, now: Timestamp) -> Self {
        let stop = match (cluster.is_restoring(), cluster.has_moved()) {
            (_, true) => Some(("Moved", recovery::AFTER_MOVING)),
            (true, _) => Some(("Restoring", recovery::WHILE_RESTORING)),
            _ => None,
        };
        if let Some((reason, message)) = stop {
            return Self {
                active: true,
                ends: None,
                finding: Finding::new(condition::RECONCILIATION_ACTIVE, false, reason, message),
            };
        }
        let own = pause::Pause::of(pool.spec.paused_until.as_deref(), now);
        let inherited = pause::Pause::of(cluster.spec.paused_until.as_deref(), now);
        let (pause, whose) = if inherited.is_active() && !own.is_active() {
            (inherited, "its cluster")
        } else {
            (own, "the pool")
        };
        let (active, (reason, message)) = (pause.is_active(), pause.explain(whose));
        Self {
            active,
            ends: match pause {
                pause::Pause::On(end) => end,
                pause::Pause::Off | pause::Pause::Invalid => None,
            },
            finding: Finding::new(condition::RECONCILIATION_ACTIVE, !active, reason, message),
        }
    }
}
