//! Inputs that the unit tests share.

use hostel_api::{hosted_cluster::HostedCluster, version::KubeVersion};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{PodNetwork, Settings, Site};

pub fn now() -> Timestamp {
    "2027-01-01T00:00:00Z".parse().unwrap()
}

pub fn settings() -> Settings {
    let pods = PodNetwork {
        network: "10.132.0.0/14".parse().unwrap(),
        host_prefix: 24,
    };
    Settings {
        pods: Some(pods),
        options: crate::options::Options::of(&cluster(json!({})), &crate::settings::unread)
            .unwrap(),
        ..Settings::management(KubeVersion::new(1, 34, 3))
    }
}

pub fn site() -> Site {
    let addresses = [
        "10.0.0.1:6443",
        "10.0.0.1:8132",
        "127.0.0.1:2379",
        "127.0.0.1:2380",
    ];
    Site::on_one_machine(addresses.map(|it| it.parse().unwrap()), "/plane".into())
}

/// A Local cluster on 1.34.3, with `fields` set in its spec.
pub fn cluster(fields: Value) -> HostedCluster {
    let mut spec = json!({"release": {"image": "1.34.3"}, "platform": {"type": "Local"}});
    spec.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    serde_json::from_value(json!({"metadata": {"namespace": "clusters", "name": "demo", "generation": 1}, "spec": spec})).unwrap()
}
