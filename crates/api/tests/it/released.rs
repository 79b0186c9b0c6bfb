//! The resources and node files that a release stored open whole.

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capacity_policy::CapacityPolicy;
use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::{LocalMachine, LocalMachineTemplate};
use hostel_api::node_pool::NodePool;
use hostel_api::node_spec::{self, MachineIdentity, NodeSpec, Registration};
use hostel_api::node_update::{NodeUpdate, State};
use hostel_api::shapes::{self, Described};
use hostel_api::tuned::{Profile, Tuned};
use hostel_api::tuning_status::{VERDICT_KEY, Verdict};
use hostel_testkit::released::{self, hosted, management, named, opens_whole_until_later, text};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;

#[test]
fn every_kind_opens_whole() {
    management::<HostedCluster>();
    management::<NodePool>();
    management::<CapacityPolicy>();
    management::<MachineDeployment>();
    management::<MachineSet>();
    management::<Machine>();
    management::<MachineHealthCheck>();
    management::<LocalMachineTemplate>();
    management::<LocalMachine>();
    management::<AWSMachineTemplate>();
    hosted::<Tuned>();
    hosted::<Profile>();
    hosted::<hostel_api::numa::NumaOperator>();
}

#[test]
fn a_nodes_files_open_whole() {
    let file = |path| text(&format!("node{path}"));
    opens_whole_until_later::<NodeSpec>(&file(node_spec::NODE_SPEC_PATH));
    opens_whole_until_later::<Registration>(&file(node_spec::REGISTRATION_PATH));
    opens_whole_until_later::<MachineIdentity>(&text("node/run/machine/machine.json"));
}

#[test]
fn an_update_under_way_is_known_as_one() {
    let node: Node = released::opens_whole(&text("update/node.json"));
    let update = NodeUpdate::of(&node);
    assert_eq!(update.state, State::Working);
    assert!(update.current.is_some() && update.desired.is_some());
    assert_ne!(update.current, update.desired);
}

#[test]
fn a_verdict_opens_whole_and_a_later_one_is_not_acted_on() {
    let mut map: ConfigMap = named(management(), "hostel-tuning-fast");
    let frozen = map.data.as_ref().unwrap()[VERDICT_KEY].clone();
    assert_eq!(Verdict::read(&map), Some(released::opens_whole(&frozen)));
    map.data = Some([(VERDICT_KEY.to_owned(), released::later(&frozen))].into());
    assert_eq!(Verdict::read(&map), None);
}

#[test]
fn described_shapes_open_whole() {
    let frozen = text("transcribed/instance-shapes.json");
    opens_whole_until_later::<Described>(&frozen);
    let mut pool: NodePool = named(management(), "cloud");
    (pool.annotations_mut()).insert("hostel.dev/instance-shapes".to_owned(), frozen);
    let shape = shapes::for_pool(&pool, "g6.xlarge").unwrap();
    assert_eq!((shape.cpus, shape.memory_mib, shape.gpus), (4, 16384, 1));
}
