//! Users' files, from their syntax to a plan.

use hostel_api::{
    hosted_cluster::{HostedCluster, HostedClusterSpec},
    manifest::{self, Document},
    node_pool::{NodePool, NodePoolSpec},
};
use hostel_control_plane::planner::{self, Observed};
use hostel_plan::{Baseline, Input, admission::Admission};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::input::{has_fraction, json};

const FLEET: &str = include_str!("../../../examples/plan/before/fleet.yaml");

fn documents(input: &[u8]) -> Option<Vec<Document>> {
    manifest::parse("input", input).ok()
}

/// Each object reads the same after `write`.
fn round_trip(input: &[u8], write: fn(&Value) -> String) -> Option<()> {
    for Document { value, .. } in documents(input)? {
        if !has_fraction(&value) {
            let again = manifest::parse("output", write(&value).as_bytes()).unwrap();
            assert_eq!(
                Vec::from_iter(again.into_iter().map(|it| it.value)),
                [value]
            );
        }
    }
    Some(())
}

pub fn manifest(input: &[u8]) -> Option<()> {
    round_trip(input, Value::to_string)
}

/// The operator copies a pool's tuning in this way.
pub fn yaml_copy(input: &[u8]) -> Option<()> {
    round_trip(input, |value| serde_saphyr::to_string(value).unwrap())
}

/// What is admitted can be read, and the operator's checks can judge it.
pub fn admission(input: &[u8]) -> Option<()> {
    let both: Value = json(input)?;
    let cluster = admit::<HostedClusterSpec>(Admission::hosted_clusters(), &both["cluster"]);
    let pool = admit::<NodePoolSpec>(Admission::node_pools(), &both["pool"]);
    let cluster: HostedCluster = serde_json::from_value(cluster?).ok()?;
    let pool: NodePool = serde_json::from_value(pool?).ok()?;
    let mut problems = planner::check(&Observed::without_runtime(
        cluster.clone().into(),
        Vec::new(),
    ))
    .refusals();
    problems.extend(hostel_nodepool::checks::problems(&cluster, &pool));
    assert!(problems.iter().all(|problem| !problem.is_empty()));
    Some(())
}

fn admit<Spec: DeserializeOwned>(admission: &Admission, object: &Value) -> Option<Value> {
    let mut object = object.clone();
    admission.default(&mut object);
    let mut again = object.clone();
    admission.default(&mut again);
    assert_eq!(again, object);
    if !admission.problems(&object, None).is_empty() {
        return None;
    }
    Spec::deserialize(object.get("spec")?).unwrap();
    Some(object)
}

pub fn plan(input: &[u8]) -> Option<()> {
    thread_local! {
        static BASELINE: Baseline = {
            let fleet = Input::new(documents(FLEET.as_bytes()).unwrap(), "clusters");
            Baseline::offline(fleet.unwrap()).unwrap()
        };
    }
    let input = Input::new(documents(input)?, "clusters").ok()?;
    let plan = BASELINE.with(|baseline| hostel_plan::plan(&input, baseline, Timestamp::UNIX_EPOCH));
    let plan = plan.ok()?;
    assert!(serde_json::to_value(&plan).unwrap().is_object());
    assert!(!plan.to_string().is_empty());
    plan.first_problem().is_none().then_some(())
}
