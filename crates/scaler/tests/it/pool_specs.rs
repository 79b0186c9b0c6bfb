//! Pools as the scaler asks a back end for them.

use hostel_api::node_pool::{Taint, TaintEffect};
use hostel_scaler::{backend::PoolSpec, claim};

pub fn pool(name: &str, instance_type: &str, replicas: u32, workload: &str) -> PoolSpec {
    let labels = [
        (claim::POOL, name),
        (claim::WORKLOAD, workload),
        (workload, workload),
    ];
    PoolSpec {
        name: name.to_owned(),
        instance_type: instance_type.to_owned(),
        replicas,
        labels: labels
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into(),
        taints: vec![Taint {
            key: claim::WORKLOAD.to_owned(),
            value: Some(workload.to_owned()),
            effect: TaintEffect::PreferNoSchedule,
        }],
    }
}
