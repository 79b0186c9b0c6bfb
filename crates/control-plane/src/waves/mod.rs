//! Upgrades in waves. This controller only writes `status.upgrade`; control planes and pools wait
//! for that by themselves, through [`HostedCluster::awaits_wave`].

mod plan;

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{
    cluster_policy::{ClusterPolicy, governing},
    conditions::{self, Condition},
    hosted_cluster::{
        HostedCluster, UpdateState,
        policies::{UpgradeState, UpgradeStatus},
        sleep::SleepState,
    },
    node_pool::NodePool,
    pause::Pause,
    version::{KubeVersion, Release},
};
use hostel_reconcile::{
    Connection, Controller, Event, Object, ObjectKey, Plan, Severity, Tenancy, Write,
};
use jiff::Timestamp;
use kube::ResourceExt;

pub use self::plan::Member;

/// Reasons of a pool's `RolloutBlocked` that do not pass by themselves.
const STUCK: [&str; 5] = [
    "InvalidConfiguration",
    "ProgramsUnavailable",
    "InplaceUpgradeFailed",
    "DeletionBlocked",
    "MachineNotReady",
];

/// Every shard plans for all clusters of a namespace, in the same order, and writes to its own.
pub(crate) async fn run(management: &Connection) {
    let (clusters, pools, policies) = (
        management.cache::<HostedCluster>(),
        management.cache::<NodePool>(),
        management.cache::<ClusterPolicy>(),
    );
    fn namespace(object: &impl Object) -> ObjectKey {
        ObjectKey::new("", object.namespace().unwrap_or_default())
    }
    let known = policies.clone();
    let has_policy = move |namespace: &ObjectKey| !known.in_namespace(&namespace.name).is_empty();
    let is_governed = has_policy.clone();
    let reconcile = async |key: ObjectKey| {
        let (clusters, now) = (clusters.in_namespace(&key.name), Timestamp::now());
        let member = |it: &Arc<HostedCluster>| {
            (
                it.clone(),
                Member::of(it, &pools.of_cluster(&ObjectKey::of(&**it)), now),
            )
        };
        let members = Vec::from_iter(clusters.iter().map(member));
        let (statuses, due) = statuses(members, &policies.in_namespace(&key.name), now);
        let mut plan: Plan = Plan {
            due,
            ..Plan::default()
        };
        for (cluster, upgrade) in statuses {
            if management.shard().serves(&Tenancy::of_cluster(&cluster)) {
                plan.independent.push(write(&cluster, upgrade));
            }
        }
        plan.apply(management).await
    };
    Controller::new("waves")
        .watches(&policies, |it| [namespace(it)])
        .watches(&clusters, move |it| {
            Some(namespace(it)).filter(|key| it.upgrade().is_some() || has_policy(key))
        })
        .watches(&pools, move |it| Some(namespace(it)).filter(&is_governed))
        .rate_limited()
        .run(&reconcile)
        .await;
}

type Statuses = Vec<(Arc<HostedCluster>, Option<UpgradeStatus>)>;

/// What `status.upgrade` of each cluster is to be, and when time alone will change one.
pub fn statuses(
    clusters: Vec<(Arc<HostedCluster>, Member)>,
    policies: &[Arc<ClusterPolicy>],
    now: Timestamp,
) -> (Statuses, Option<Timestamp>) {
    let (mut all, mut due, mut groups) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (cluster, member) in clusters {
        let takes_part = cluster.metadata.deletion_timestamp.is_none() && !cluster.has_moved();
        match governing(policies, &cluster, |it| &it.upgrade).filter(|_| takes_part) {
            Some((policy, section)) => groups
                .entry(ObjectKey::of(policy))
                .or_insert((section, Vec::new()))
                .1
                .push((cluster, member)),
            None => all.push((cluster, None)),
        }
    }
    for (policy, (section, mut group)) in groups {
        // A sleeping cluster boots no node and serves nobody, so it would prove little for those after it.
        group.sort_by_cached_key(|(cluster, member)| {
            (
                cluster.sleep_state() == SleepState::Asleep,
                member.name.clone(),
            )
        });
        let (clusters, members): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        let waves = plan::plan(&policy.name, section, &members, now);
        all.extend(clusters.into_iter().zip(waves.statuses));
        due.extend(waves.due);
    }
    (all, due.into_iter().min())
}

fn write(cluster: &Arc<HostedCluster>, upgrade: Option<UpgradeStatus>) -> Option<Write> {
    if cluster.upgrade() == upgrade.as_ref() {
        return None;
    }
    let changed = upgrade.as_ref().filter(|it| {
        cluster
            .upgrade()
            .is_none_or(|before| before.state != it.state)
    });
    let event = changed.map(|it| {
        let severity = if it.state == UpgradeState::Failed {
            Severity::Warning
        } else {
            Severity::Normal
        };
        Event::new(
            &**cluster,
            severity,
            &format!("Wave{:?}", it.state),
            format!("wave {}: {}", it.wave, it.message),
        )
    });
    let mut status = cluster.status.clone()?;
    status.upgrade = upgrade;
    Some(Write::status(cluster, status)?.announcing(event))
}

impl Member {
    pub fn of(cluster: &HostedCluster, pools: &[Arc<NodePool>], now: Timestamp) -> Self {
        let wanted = |image: &str| image.parse().ok().map(|it: Release| it.version);
        let is_paused = |until: &Option<String>| Pause::of(until.as_deref(), now).is_active();
        let when = |all: &[Condition], kind, status| {
            conditions::find(all, kind)
                .filter(|it| it.status == status)
                .cloned()
        };
        let own = cluster.status.as_ref().map_or(&[][..], |it| &it.conditions);
        let mut member = Self {
            name: cluster.name_any(),
            status: cluster.upgrade().cloned(),
            ..Self::default()
        };
        // One that has never run has nothing to upgrade, and a paused one must not hold up the others.
        let history = cluster
            .status
            .iter()
            .flat_map(|it| &it.version)
            .flat_map(|it| &it.history);
        if !history.clone().any(|it| it.state == UpdateState::Completed)
            || is_paused(&cluster.spec.paused_until)
        {
            return member;
        }
        let newest = history
            .take(1)
            .find(|it| it.state == UpdateState::Completed);
        if newest.and_then(|it| it.version.parse().ok()) != wanted(&cluster.spec.release.image) {
            member.behind = Some("the control plane".to_owned());
        }
        let verdicts = [
            ("ValidReleaseImage", "False"),
            ("ValidConfiguration", "False"),
            ("Degraded", "True"),
        ];
        member.failure = verdicts
            .into_iter()
            .find_map(|(kind, status)| Some(when(own, kind, status)?.message));
        let is_awake = cluster.sleep_state() == SleepState::Awake;
        member.unready = when(own, "Available", "False")
            .filter(|_| is_awake)
            .map(|it| format!("the control plane ({})", it.message));
        for pool in pools.iter().filter(|it| {
            !is_paused(&it.spec.paused_until) && it.metadata.deletion_timestamp.is_none()
        }) {
            let (Some(status), name) = (&pool.status, pool.name_any()) else {
                continue;
            };
            let runs = status
                .version
                .as_ref()
                .and_then(|it| it.parse::<KubeVersion>().ok());
            if runs.is_some() && runs != wanted(&pool.spec.release.image) {
                member
                    .behind
                    .get_or_insert_with(|| format!("NodePool {name}"));
            }
            let blocked = when(&status.conditions, "RolloutBlocked", "True")
                .filter(|it| STUCK.contains(&&*it.reason));
            let broken =
                when(&status.conditions, "Ready", "False").filter(|it| it.reason == "MachineStuck");
            if let Some(condition) = blocked.or(broken) {
                member
                    .failure
                    .get_or_insert(format!("NodePool {name}: {}", condition.message));
            }
        }
        member
    }
}
