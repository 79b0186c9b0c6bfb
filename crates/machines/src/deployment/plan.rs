//! Decides which MachineSets a MachineDeployment has, and how large they are.

use hostel_api::capi::{
    CLUSTER_NAME_LABEL, DEPLOYMENT_NAME_LABEL, Machine, MachineDeployment, MachineDeploymentStatus,
    MachineSet, MachineSetSpec, MachineSpec, TEMPLATE_HASH_LABEL, condition,
};
use hostel_api::conditions::{Conditions, find};
use hostel_api::names;
use jiff::Timestamp;
use kube::ResourceExt;

use super::rollout::{Size, Strategy, resize};
use crate::objects::{
    child_name, child_of, count, counter, created, flag, flag_paused, is_deleting, is_paused,
    label_value, leaves_orphans, propagate,
};
use crate::set::plan::{NO_CREATE_ANNOTATION, SUPERSEDED_ANNOTATION, members};
use crate::summary::{self, WRITE_REFUSED, how_many, is_available, is_ready};
use crate::unsupported;

/// A MachineSet with its Machines.
pub struct Owned<'a> {
    pub set: &'a MachineSet,
    pub machines: Vec<&'a Machine>,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    /// Each set as it is and as it should be. Old sets come first, and all before `create`.
    pub update: Vec<(&'a MachineSet, MachineSet)>,
    pub create: Option<MachineSet>,
    pub delete: Vec<&'a MachineSet>,
    pub status: MachineDeploymentStatus,
}

/// `sets` are the deployment's own; `taken` knows the name of every MachineSet in the namespace.
pub fn plan<'a>(
    deployment: &MachineDeployment,
    sets: &[Owned<'a>],
    taken: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Plan<'a> {
    let mut old: Vec<_> = sets.iter().collect();
    old.sort_by_key(|owned| (created(owned.set), owned.set.name_any()));
    let wanted = revision(&deployment.spec.template.spec);
    let current = old
        .iter()
        .position(|owned| {
            !is_deleting(owned.set) && revision(&owned.set.spec.template.spec) == wanted
        })
        .map(|index| old.remove(index));

    let strategy = Strategy::of(&deployment.spec);
    let mut plan = Plan {
        status: status(deployment, &strategy, current, &old, now),
        ..Plan::default()
    };
    if is_deleting(deployment) {
        let remaining = sets
            .iter()
            .filter(|owned| !is_deleting(owned.set) && !leaves_orphans(deployment));
        plan.delete = remaining.map(|owned| owned.set).collect();
        return plan;
    }
    let (Ok(strategy), false) = (strategy, paused(deployment)) else {
        return plan;
    };

    let mut current_size = current.map(size).unwrap_or_default();
    let mut old_sizes: Vec<_> = old.iter().copied().map(size).collect();
    resize(
        strategy,
        count(deployment.spec.replicas),
        &mut current_size,
        &mut old_sizes,
    );

    for (owned, size) in old
        .iter()
        .zip(&old_sizes)
        .filter(|(owned, _)| !is_deleting(owned.set))
    {
        if count(owned.set.spec.replicas) == 0 && owned.machines.is_empty() && !size.unsettled {
            plan.delete.push(owned.set);
        } else {
            let set = as_old(deployment, owned.set.clone(), size, strategy);
            plan.update
                .extend((set != *owned.set).then_some((owned.set, set)));
        }
    }
    match current {
        Some(owned) => {
            let set = as_current(deployment, owned.set.clone(), &current_size);
            plan.update
                .extend((set != *owned.set).then_some((owned.set, set)));
        }
        None => {
            let mut names = (0..=u32::MAX)
                .map(|attempt| child_name(deployment, &format!("{wanted}/{attempt}")));
            plan.create = names
                .find(|name| !taken(name))
                .map(|name| new_set(deployment, name, &current_size));
        }
    }
    plan
}

pub(super) fn new_set(deployment: &MachineDeployment, name: String, size: &Size) -> MachineSet {
    let mut metadata = child_of(deployment, name);
    metadata.finalizers = Some(vec![crate::set::FINALIZER.to_owned()]);
    let set = MachineSet {
        metadata,
        spec: MachineSetSpec::default(),
        status: None,
    };
    as_current(deployment, set, size)
}

/// The fields whose change needs new hosts.
fn revision(spec: &MachineSpec) -> String {
    let MachineSpec {
        cluster_name,
        bootstrap,
        infrastructure_ref: infrastructure,
        version,
        failure_domain,
        provider_id: _,
        min_ready_seconds: _,
        deletion: _,
        other: _,
    } = spec;
    let reference = [
        &infrastructure.api_group,
        &infrastructure.kind,
        &infrastructure.name,
    ];
    serde_json::json!([
        cluster_name,
        bootstrap.data_secret_name,
        reference,
        version,
        failure_domain
    ])
    .to_string()
}

pub fn paused(deployment: &MachineDeployment) -> bool {
    is_paused(deployment) || deployment.spec.paused == Some(true)
}

fn size(owned: &Owned) -> Size {
    let Owned { set, machines } = owned;
    let members: Vec<_> = members(set, machines)
        .into_iter()
        .map(is_available)
        .collect();
    let observed = set
        .status
        .as_ref()
        .and_then(|status| status.observed_generation);
    Size {
        desired: if is_deleting(*set) {
            0
        } else {
            count(set.spec.replicas)
        },
        leaving: machines.len() - members.len(),
        members,
        unsettled: observed < set.metadata.generation,
    }
}

fn as_current(deployment: &MachineDeployment, mut set: MachineSet, size: &Size) -> MachineSet {
    let spec = &deployment.spec;
    let hash = (
        TEMPLATE_HASH_LABEL.to_owned(),
        names::fnv32(&set.name_any()),
    );
    let mut template = spec.template.clone();
    template.metadata.labels.extend([
        hash.clone(),
        (CLUSTER_NAME_LABEL.to_owned(), spec.cluster_name.clone()),
        (
            DEPLOYMENT_NAME_LABEL.to_owned(),
            label_value(&deployment.name_any()),
        ),
    ]);
    propagate(&template.metadata, &mut set.metadata);
    set.annotations_mut()
        .retain(|key, _| key != SUPERSEDED_ANNOTATION && key != NO_CREATE_ANNOTATION);
    set.spec.cluster_name.clone_from(&spec.cluster_name);
    set.spec.selector.clone_from(&spec.selector);
    set.spec
        .selector
        .match_labels
        .get_or_insert_default()
        .extend([hash]);
    set.spec.template = template;
    set.spec.deletion.clone_from(&spec.deletion);
    set.spec.replicas = counter(size.desired);
    set
}

fn as_old(
    deployment: &MachineDeployment,
    mut set: MachineSet,
    size: &Size,
    strategy: Strategy,
) -> MachineSet {
    let annotations = set.annotations_mut();
    annotations.insert(SUPERSEDED_ANNOTATION.to_owned(), "true".to_owned());
    match strategy {
        Strategy::OnDelete => {
            annotations.insert(NO_CREATE_ANNOTATION.to_owned(), "true".to_owned())
        }
        Strategy::Rolling { .. } => annotations.remove(NO_CREATE_ANNOTATION),
    };
    // It is the old Machines that a rollout drains, so a new timeout must reach them.
    set.spec
        .template
        .spec
        .deletion
        .clone_from(&deployment.spec.template.spec.deletion);
    set.spec.deletion.clone_from(&deployment.spec.deletion);
    set.spec.replicas = counter(size.desired);
    set
}

fn status(
    deployment: &MachineDeployment,
    strategy: &Result<Strategy, String>,
    current: Option<&Owned>,
    old: &[&Owned],
    now: Timestamp,
) -> MachineDeploymentStatus {
    let new = current.map_or(&[][..], |owned| &owned.machines);
    let all: Vec<_> = old
        .iter()
        .flat_map(|owned| &owned.machines)
        .chain(new)
        .copied()
        .collect();
    let outdated = all.len() - new.len();
    let desired = if is_deleting(deployment) {
        0
    } else {
        count(deployment.spec.replicas)
    };
    let available = how_many(&all, is_available);

    let before = deployment.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&before.conditions, deployment.metadata.generation, now);
    summary::set_conditions(&mut conditions, desired, &all, is_deleting(deployment));
    flag_paused(&mut conditions, paused(deployment));
    let spec = &deployment.spec;
    let ignored = [
        unsupported::under("spec", &spec.other),
        spec.rollout
            .iter()
            .flat_map(|rollout| unsupported::under("spec.rollout", &rollout.other))
            .collect(),
        unsupported::in_machine("spec.template.spec", &spec.template.spec),
    ];
    unsupported::report(&mut conditions, &ignored);

    let scaling_up = current.and_then(|owned| {
        find(
            &owned.set.status.as_ref()?.conditions,
            condition::SCALING_UP,
        )
    });
    if let Some(refusal) = scaling_up.filter(|scaling_up| scaling_up.reason == WRITE_REFUSED) {
        conditions.set(condition::SCALING_UP, true, WRITE_REFUSED, &refusal.message);
    }

    let floor = strategy
        .as_ref()
        .map_or(desired, |strategy| strategy.floor(desired));
    if available >= floor {
        conditions.set(condition::AVAILABLE, true, "Available", "");
    } else {
        let message = format!("{available} Machines are available, and {floor} should be");
        conditions.set(condition::AVAILABLE, false, "NotAvailable", message);
    }

    let progress = (outdated > 0).then(|| {
        let how = if *strategy == Ok(Strategy::OnDelete) {
            " when they are deleted"
        } else {
            ""
        };
        let message = format!(
            "{outdated} of {} Machines are still to be replaced{how}",
            all.len()
        );
        summary::with_troubles(message, all.iter().copied())
    });
    match &progress {
        Some(message) => conditions.set(
            condition::MACHINES_UP_TO_DATE,
            false,
            "NotUpToDate",
            message,
        ),
        None => conditions.set(condition::MACHINES_UP_TO_DATE, true, "UpToDate", ""),
    }
    match strategy {
        Ok(_) => flag(&mut conditions, condition::ROLLING_OUT, progress),
        Err(why) => conditions.set(condition::ROLLING_OUT, None, "InvalidStrategy", why),
    }

    let phase = match strategy {
        Err(_) => "Failed",
        Ok(_) if available < desired => "ScalingUp",
        Ok(_) if all.len() > desired => "ScalingDown",
        Ok(_) => "Running",
    };
    MachineDeploymentStatus {
        conditions: conditions.into_vec(),
        replicas: counter(all.len()),
        ready_replicas: counter(how_many(&all, is_ready)),
        available_replicas: counter(available),
        up_to_date_replicas: counter(how_many(new, |machine| !is_deleting(machine))),
        phase: Some(phase.to_owned()),
        selector: summary::selector_text(&deployment.spec.selector),
        observed_generation: deployment.metadata.generation,
        other: before.other,
    }
}
