//! What a pod takes of a node.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

use super::resources::{BadQuantity, CPU, MEMORY, Resources, STORAGE, is_device};

/// What a kubelet may take from single NUMA zones, container by container.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pinned {
    pub(super) running: Vec<Resources>,
    /// Init containers hand theirs on when they end.
    pub(super) passing: Vec<Resources>,
}

impl Pinned {
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.passing.is_empty()
    }
}

/// The most that the pod needs at any time of its life, and what of that can be pinned.
pub fn needs(spec: &PodSpec) -> Result<(Resources, Pinned), BadQuantity> {
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    let mut pinned = Pinned::default();
    // The kubelet pins no CPUs or memory of a pod that has resources of its own.
    let mut is_guaranteed = spec
        .resources
        .as_ref()
        .is_none_or(|it| *it == Default::default());
    let first = spec.init_containers.iter().flatten();
    let first = first.map(|it| (it, it.restart_policy.as_deref() == Some("Always")));
    for (container, stays) in first.chain(spec.containers.iter().map(|it| (it, true))) {
        let (requests, limits) = requests_and_limits(container.resources.as_ref())?;
        is_guaranteed &= [CPU, MEMORY]
            .iter()
            .all(|it| limits.get(it) > 0 && limits.get(it) == requests.get(it));
        if stays {
            running.add(&requests);
            pinned.running.push(requests);
        } else {
            let mut now = running.clone();
            now.add(&requests);
            peak.raise_to(&now);
            pinned.passing.push(requests);
        }
    }
    peak.raise_to(&running);
    for containers in [&mut pinned.running, &mut pinned.passing] {
        containers.retain_mut(|requests| {
            requests.retain(|name, amount| match name {
                CPU => is_guaranteed && amount.is_multiple_of(1000),
                STORAGE => false,
                _ => is_guaranteed || is_device(name),
            });
            !requests.is_empty()
        });
    }
    // A request of the whole pod replaces its containers'. A limit only stands in where they have none.
    let asked = spec.resources.as_ref().and_then(|it| it.requests.as_ref());
    for (name, amount) in requests_and_limits(spec.resources.as_ref())?.0.iter() {
        if asked.is_some_and(|asked| asked.contains_key(name)) || peak.get(name) == 0 {
            peak.set(name, amount);
        }
    }
    peak.add(&parse(spec.overhead.as_ref())?);
    Ok((peak, pinned))
}

/// A limit without a request is a request too. The API server fills that in for pods, but not for templates.
fn requests_and_limits(
    resources: Option<&ResourceRequirements>,
) -> Result<(Resources, Resources), BadQuantity> {
    let asked = resources.and_then(|it| it.requests.as_ref());
    let limits = parse(resources.and_then(|it| it.limits.as_ref()))?;
    let mut requests = parse(asked)?;
    for (name, amount) in limits.iter() {
        if !asked.is_some_and(|asked| asked.contains_key(name)) {
            requests.set(name, amount);
        }
    }
    Ok((requests, limits))
}

fn parse(amounts: Option<&BTreeMap<String, Quantity>>) -> Result<Resources, BadQuantity> {
    amounts.map_or(Ok(Resources::default()), Resources::parse)
}
