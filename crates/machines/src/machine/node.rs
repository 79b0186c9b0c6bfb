//! Which Node is a Machine's, and what it says about itself.

use hostel_api::capi::{AddressType, Machine};
use hostel_api::reported::node_condition;
use k8s_openapi::api::core::v1::{Node, NodeSystemInfo};

/// The longest text that is copied from a Node.
const MAX_TEXT: usize = 256;

/// A Machine's Node, as far as its cluster can be asked.
#[derive(Clone, Copy, Debug)]
pub enum NodeObservation<'a> {
    /// The cluster does not answer, but only just: the operator or its API server may be starting.
    Awaited,
    Unreachable,
    Absent,
    Present(&'a Node),
}

/// The only name under which the Machine's host may join. It comes from the provider.
pub fn expected_name(machine: &Machine) -> Option<&str> {
    let named = |kind| {
        machine
            .addresses()
            .iter()
            .find(|address| address.type_ == kind)
    };
    let address = named(AddressType::Hostname).or_else(|| named(AddressType::InternalDNS));
    machine
        .node_name()
        .or(address.map(|address| address.address.as_str()))
}

/// A kubelet chooses its provider ID freely, but its name is fixed by its certificate. Requiring
/// both keeps a Node from claiming another's Machine.
pub fn belongs_to(node: &Node, machine: &Machine) -> bool {
    let provider_id = node
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_ref());
    provider_id.is_some()
        && provider_id == machine.spec.provider_id.as_ref()
        && node.metadata.name.as_deref() == expected_name(machine)
}

/// `None` while the kubelet does not report.
pub fn readiness(node: &Node) -> Option<bool> {
    match node_condition(node, "Ready")?.status.as_str() {
        "True" => Some(true),
        "False" => Some(false),
        _ => None,
    }
}

pub fn bounded(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}

pub fn system_info(node: &Node) -> Option<NodeSystemInfo> {
    let info = node.status.as_ref()?.node_info.as_ref()?;
    let copy = |text: &str| bounded(text).to_owned();
    Some(NodeSystemInfo {
        architecture: copy(&info.architecture),
        boot_id: copy(&info.boot_id),
        container_runtime_version: copy(&info.container_runtime_version),
        kernel_version: copy(&info.kernel_version),
        kube_proxy_version: copy(&info.kube_proxy_version),
        kubelet_version: copy(&info.kubelet_version),
        machine_id: copy(&info.machine_id),
        operating_system: copy(&info.operating_system),
        os_image: copy(&info.os_image),
        system_uuid: copy(&info.system_uuid),
        ..NodeSystemInfo::default()
    })
}
