//! A simulated machine's Node and Lease.

use std::time::Duration;

use hostel_api::{
    names,
    node_model::{NodeModel, NodeSettings},
    shapes::Shape,
};
use hostel_reconcile::{Cache, Connection, Controller, Next, Result};
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::{Node, NodeAddress, NodeCondition, NodeSpec, NodeStatus, NodeSystemInfo},
    },
    apimachinery::pkg::apis::meta::v1::{MicroTime, Time},
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde_json::json;

use super::{Image, disk::Stored, provider_id};

/// These two are the kubelet's defaults.
const LEASE_RENEWAL: Duration = Duration::from_secs(10);
const LEASE_SECONDS: i32 = 40;

/// Type, status and reason.
const HEALTHY: [(&str, &str, &str); 4] = [
    ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
    ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
    ("PIDPressure", "False", "KubeletHasSufficientPID"),
    ("Ready", "True", "KubeletReady"),
];

pub(super) fn model(stored: &Stored, shape: Shape, image: &Image) -> NodeModel {
    let settings = NodeSettings {
        kubelet: image.spec.kubelet.clone(),
        kernel_arguments: image.spec.kernel_arguments.clone(),
    };
    NodeModel::simulated(
        &stored.instance_type,
        shape,
        &stored.hardware.clone().unwrap_or_default(),
        &settings,
    )
}

/// The Node that the machine registers, without conditions.
pub(super) fn describe(stored: &Stored, shape: Shape, image: &Image) -> Node {
    let name = &stored.id.name;
    let NodeModel {
        mut labels,
        capacity,
        allocatable,
        ..
    } = model(stored, shape, image);
    labels.insert("kubernetes.io/hostname".to_owned(), name.clone());
    labels.extend(image.registration.labels.clone());

    let node_info = NodeSystemInfo {
        architecture: shape.arch.to_owned(),
        // A restart of the operator is no reboot; an update is.
        boot_id: names::digest(
            format!("{}{}", stored.id.uid, image.spec.revision).as_bytes(),
            32,
        ),
        machine_id: stored.id.uid.replace('-', ""),
        container_runtime_version: "simulated://1".to_owned(),
        kubelet_version: format!("v{}", image.spec.kubernetes_version),
        operating_system: "linux".to_owned(),
        os_image: "hostel simulated node".to_owned(),
        ..NodeSystemInfo::default()
    };
    Node {
        metadata: ObjectMeta {
            name: Some(name.clone()),
            labels: Some(labels),
            ..ObjectMeta::default()
        },
        spec: Some(NodeSpec {
            provider_id: Some(provider_id(&stored.id)),
            taints: Some(image.registration.taints.clone()),
            ..NodeSpec::default()
        }),
        status: Some(NodeStatus {
            addresses: Some(vec![NodeAddress {
                type_: "Hostname".to_owned(),
                address: name.clone(),
            }]),
            allocatable: Some(allocatable.quantities()),
            capacity: Some(capacity.quantities()),
            node_info: Some(node_info),
            ..NodeStatus::default()
        }),
    }
}

/// Creates the Node or, like a kubelet, updates only the status of one that exists.
pub(super) async fn register(connection: &Connection, mut node: Node) -> Result<()> {
    match connection.get::<Node>("", &node.name_any()).await? {
        Some(existing) => {
            // Huge pages of an earlier configuration go only if the patch has null for them.
            let mut status = json!(node.status);
            let held = existing
                .status
                .iter()
                .flat_map(|it| it.capacity.iter().flatten());
            for (name, _) in
                held.filter(|(name, _)| name.starts_with(hostel_api::node_model::HUGE_PAGES))
            {
                for amounts in ["capacity", "allocatable"] {
                    status[amounts][name] = status[amounts][name].clone();
                }
            }
            connection
                .patch_subresource(&existing, "status", json!({"status": status}))
                .await?
        }
        None => {
            node.status.get_or_insert_default().conditions =
                Some(healthy(Vec::new(), Timestamp::now()));
            connection.create(&node).await?
        }
    };
    Ok(())
}

/// Renews the Lease, and makes the Node Ready again when it was marked as lost while we were away.
pub(super) async fn keep_alive(connection: &Connection, own: &Cache<Node>, name: &str) {
    Controller::new("simulated-node")
        .watches_changes(own, |old, new| {
            (old.is_none() || new.and_then(recovered).is_some()).then_some("heartbeat")
        })
        .run(|_| heartbeat(connection, own, name))
        .await;
}

async fn heartbeat(connection: &Connection, own: &Cache<Node>, name: &str) -> Result<Next> {
    // A deleted Node stays deleted until the next boot, as with a kubelet.
    let Some(node) = own.get("", name) else {
        return Ok(Next::Idle);
    };
    connection.apply(&lease(&node), None).await?;
    if let Some(status) = recovered(&node) {
        connection.patch_status(&*node, &status).await?;
    }
    Ok(Next::After(LEASE_RENEWAL))
}

fn lease(node: &Node) -> Lease {
    Lease {
        metadata: ObjectMeta {
            namespace: Some("kube-node-lease".to_owned()),
            name: node.metadata.name.clone(),
            owner_references: node.owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        },
        spec: Some(LeaseSpec {
            holder_identity: node.metadata.name.clone(),
            lease_duration_seconds: Some(LEASE_SECONDS),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }),
    }
}

/// The status of a healthy Node, if this one's differs.
fn recovered(node: &Node) -> Option<NodeStatus> {
    let status = node.status.clone().unwrap_or_default();
    let conditions = Some(healthy(
        status.conditions.clone().unwrap_or_default(),
        Timestamp::now(),
    ));
    (conditions != status.conditions).then_some(NodeStatus {
        conditions,
        ..status
    })
}

fn healthy(mut conditions: Vec<NodeCondition>, now: Timestamp) -> Vec<NodeCondition> {
    for (kind, status, reason) in HEALTHY {
        if !conditions
            .iter()
            .any(|held| held.type_ == kind && held.status == status)
        {
            conditions.retain(|held| held.type_ != kind);
            conditions.push(NodeCondition {
                type_: kind.to_owned(),
                status: status.to_owned(),
                reason: Some(reason.to_owned()),
                message: Some("The node is simulated".to_owned()),
                last_heartbeat_time: Some(Time(now)),
                last_transition_time: Some(Time(now)),
            });
        }
    }
    conditions
}
