//! Reports of simulated nodes. They can run no exporter, and may write only their own Node.

use hostel_api::{
    keys::SIMULATED,
    numa::{Attribute, NodeResourceTopology, SIMULATED_REPORT, SimulatedReport},
};
use k8s_openapi::api::core::v1::Node;
use kube::{Resource, ResourceExt};

use super::{FINGERPRINT_ATTRIBUTE, Fingerprinting, fingerprint, mark, report::METHOD_ATTRIBUTE};

pub(crate) fn note_of(node: &Node) -> Option<&String> {
    node.labels().get(SIMULATED)?;
    node.annotations().get(SIMULATED_REPORT)
}

pub(crate) fn report(node: &Node, pool: String) -> Option<NodeResourceTopology> {
    let SimulatedReport { mut topology, pods } = serde_json::from_str(note_of(node)?).ok()?;
    let pods = fingerprint(
        pods.iter()
            .map(|(namespace, name)| (namespace.as_str(), name.as_str())),
    );
    let attributes = [
        (FINGERPRINT_ATTRIBUTE, pods),
        (METHOD_ATTRIBUTE, Fingerprinting::All.name().to_owned()),
    ];
    (topology.attributes).extend(attributes.map(|(name, value)| Attribute {
        name: name.to_owned(),
        value,
    }));
    let mut report = NodeResourceTopology::new(&node.name_any(), topology);
    report.metadata.annotations = None;
    mark(&mut report, node.owner_ref(&()), Some(pool));
    Some(report)
}
