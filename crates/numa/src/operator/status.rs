//! The status of a NUMAResourcesOperator. No I/O.

use hostel_api::{
    conditions::Conditions,
    numa::{
        MachineConfigPoolStatus, NamespacedName, NodeGroupConfig, NodeGroupStatus, NumaOperator,
        NumaOperatorStatus, RelatedObject,
    },
};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use super::check::unsupported;
use crate::{
    objects::{TOPOLOGIES, TOPOLOGY_GROUP, is_observed},
    platform::Pool,
    progress::{Fault, Progress, UNSUPPORTED},
};

const POOL_PAUSED: &str = "MachineConfigPoolPaused";

/// A pool whose exporter has been written.
pub(super) struct Served {
    pub pool: Pool,
    pub config: NodeGroupConfig,
    /// As the server has it.
    pub daemon_set: DaemonSet,
}

impl Served {
    /// `None` until the DaemonSet's controller has seen its spec.
    fn current_and_desired(&self) -> Option<(i32, i32)> {
        let status = self.daemon_set.status.as_ref()?;
        let current = status
            .number_ready
            .min(status.updated_number_scheduled.unwrap_or_default());
        is_observed(&self.daemon_set.metadata, status.observed_generation)
            .then_some((current, status.desired_number_scheduled))
    }

    fn is_ready(&self) -> bool {
        self.current_and_desired()
            .is_some_and(|(current, desired)| current >= desired)
    }

    fn name(&self) -> NamespacedName {
        NamespacedName {
            namespace: self.daemon_set.namespace().unwrap_or_default(),
            name: self.daemon_set.name_any(),
        }
    }
}

/// The exporters were left alone, and so is what the status says of them.
pub(super) fn refused(operator: &NumaOperator, fault: Fault, now: Timestamp) -> NumaOperatorStatus {
    let mut status = operator.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&status.conditions, operator.metadata.generation, now);
    Progress::Degraded(fault).record(&mut conditions);
    if conditions.get(POOL_PAUSED).is_none() {
        record_pauses(&[], &mut conditions);
    }
    status.conditions = conditions.into_vec();
    status
}

pub(super) fn deployed(
    operator: &NumaOperator,
    namespace: &str,
    served: &[Served],
    tolerated: Option<Fault>,
    now: Timestamp,
) -> NumaOperatorStatus {
    let before = operator.status.as_ref().map(|it| it.conditions.as_slice());
    let mut conditions = Conditions::new(
        before.unwrap_or_default(),
        operator.metadata.generation,
        now,
    );
    tolerated
        .map_or_else(|| progress(served), Progress::Degraded)
        .record(&mut conditions);
    record_pauses(served, &mut conditions);
    match unsupported(&operator.spec).as_slice() {
        [] => conditions.remove(UNSUPPORTED),
        fields => conditions.set(
            UNSUPPORTED,
            true,
            UNSUPPORTED,
            format!("these have no effect: {}", fields.join(", ")),
        ),
    }

    let ready = || served.iter().filter(|it| it.is_ready());
    let group = |it: &Served| NodeGroupStatus {
        selector: it.pool.name.clone(),
        daemonsets: it.name(),
        config: it.config.clone(),
    };
    let machine_config_pool = |it: &Served| {
        it.pool.paused.map(|_| MachineConfigPoolStatus {
            name: it.pool.name.clone(),
            config: Some(it.config.clone()),
        })
    };
    let mut related_objects = vec![
        RelatedObject::new("", "namespaces", None, namespace),
        RelatedObject::new(TOPOLOGY_GROUP, TOPOLOGIES, None, ""),
    ];
    related_objects.extend(
        served
            .iter()
            .map(|it| RelatedObject::new("apps", "daemonsets", Some(namespace), &it.name().name)),
    );
    NumaOperatorStatus {
        daemonsets: ready().map(Served::name).collect(),
        node_groups: ready().map(group).collect(),
        machineconfigpools: served.iter().filter_map(machine_config_pool).collect(),
        related_objects,
        conditions: conditions.into_vec(),
    }
}

fn progress(served: &[Served]) -> Progress {
    if let Some(waiting) = served.iter().find(|it| !it.is_ready()) {
        let NamespacedName { namespace, name } = waiting.name();
        let state = match waiting.current_and_desired() {
            Some((current, desired)) => {
                format!("has {current} of {desired} pods ready and current")
            }
            None => "is being updated".to_owned(),
        };
        return Progress::Progressing {
            reason: "DaemonSetIsUpdating",
            message: format!("DaemonSet {namespace}/{name} {state}"),
        };
    }
    let message = match pools(served, |it| {
        it.current_and_desired()
            .is_some_and(|(_, desired)| desired == 0)
    }) {
        Some(empty) => format!("no node of these pools takes an exporter at present: {empty}"),
        None => String::new(),
    };
    Progress::Available { message }
}

fn record_pauses(served: &[Served], conditions: &mut Conditions) {
    let paused = pools(served, |it| it.pool.paused == Some(true));
    let applies = served.iter().any(|it| it.pool.paused.is_some());
    let status = applies.then_some(paused.is_some());
    let message = paused.map(|names| format!("these pools are paused: {names}"));
    conditions.set(
        POOL_PAUSED,
        status,
        POOL_PAUSED,
        message.unwrap_or_default(),
    );
}

fn pools(served: &[Served], wanted: impl Fn(&Served) -> bool) -> Option<String> {
    let names: Vec<&str> = served
        .iter()
        .filter(|it| wanted(it))
        .map(|it| it.pool.name.as_str())
        .collect();
    (!names.is_empty()).then(|| names.join(", "))
}
