//! A workload that a release has served. If a test here fails, an upgrade would take its nodes away.

use std::sync::Arc;

use hostel_api::node_pool::NodePool;
use hostel_reconcile::ObjectKey;
use hostel_testkit::released::{Stored, hosted, management, named, now};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::{
    Claim, Terms,
    backend::{Pool, node_pool},
    controller::nodes,
    demand::provisioning_request::ProvisioningRequest,
    planner::{self, Input},
    pool_nodes::stored_settings,
    record::{Record, State},
};

fn shared<K: Stored>(objects: Vec<K>) -> Vec<Arc<K>> {
    objects.into_iter().map(Arc::new).collect()
}

fn scalers_pool() -> Pool {
    let (pools, cluster) = (management::<NodePool>(), ObjectKey::new("clusters", "demo"));
    let mut pools = node_pool::read_all(&shared(pools), &shared(management()), &cluster);
    assert_eq!(pools.len(), 1);
    pools.remove(0)
}

#[test]
fn a_served_workload_keeps_its_record_and_its_pool() {
    let request: ProvisioningRequest = named(hosted(), "train");
    let template = |name: &str| Some(Arc::new(named(hosted(), name)));
    let workload = request.workload(template).unwrap();
    let record = workload.record.clone().unwrap();
    assert_eq!(record.state, State::Provisioned);
    let mut annotations = request.annotations().clone();
    Record::store(Some(&record), &workload.id, &mut annotations);
    assert_eq!(&annotations, request.annotations());

    let pools = vec![scalers_pool()];
    let plan = planner::plan(&Input {
        now: now(),
        terms: Terms::default(),
        nodes: nodes::count(&pools, &shared(hosted()), &[], &Default::default()),
        workloads: vec![workload],
        pools,
        ..Input::default()
    });
    assert_eq!(plan.sweep, []);
    for step in plan.steps {
        assert_eq!((step.changes, step.record), (vec![], Some(record.clone())));
    }
}

#[test]
fn a_claim_opens_whole_and_a_later_one_is_left_alone() {
    let mut spec = scalers_pool().spec;
    let claim = Claim::from_labels(&spec.labels).unwrap();
    assert_eq!(claim.to_labels(&spec.name), spec.labels);
    (spec.labels).insert("hostel.dev/scaler-format".to_owned(), "1000".to_owned());
    assert_eq!(Claim::from_labels(&spec.labels), None);
}

#[test]
fn a_pools_settings_are_read_from_its_token() {
    let mut secrets = management::<Secret>().into_iter();
    let token = secrets.find(|it| it.name_any().starts_with("token-batch-"));
    let settings = stored_settings(&token.unwrap()).unwrap();
    assert_eq!(settings.kubelet["maxPods"], 50);
    assert_eq!(settings.kernel_arguments, ["transparent_hugepage=never"]);
}
