//! Reports a simulated Node's pods as a kubelet would.

use std::{collections::HashSet, sync::Arc, time::Duration};

use hostel_api::{node_model::NodeModel, numa::SIMULATED_REPORT, reported::is_final};
use hostel_reconcile::{Cache, Connection, Controller, Filter, Next, ObjectKey};
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Preconditions},
};
use parking_lot::Mutex;
use serde_json::json;

use super::{pod_plan, zones::TopologyManager};

const REQUEST_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Status(#[from] hostel_reconcile::Error),
    #[error("cannot finish deleting the pod: {0}")]
    Delete(String),
}

pub(super) async fn run(connection: &Connection, own: &Cache<Node>, name: &str, model: NodeModel) {
    let topology = TopologyManager::of(model).map(Mutex::new);
    let pods = connection.cache_where::<Pod>(Filter::fields(format!("spec.nodeName={name}")));
    let all = pods.clone();
    // One worker, so that no address is given out twice.
    Controller::new("simulated-pods")
        .reconciles(&pods)
        .watches_changes(own, move |old, new| {
            let matters = old.and_then(pod_network) != new.and_then(pod_network);
            let pods =
                (matters.then(|| all.all()).into_iter().flatten()).map(|pod| ObjectKey::of(&*pod));
            // No pod has the empty key. It brings the zones of a node without pods up to date.
            pods.chain(old.is_none().then(ObjectKey::default))
        })
        .run(|key| reconcile(connection, &pods, own.get("", name), topology.as_ref(), key))
        .await;
}

async fn reconcile(
    connection: &Connection,
    pods: &Cache<Pod>,
    node: Option<Arc<Node>>,
    topology: Option<&Mutex<TopologyManager>>,
    key: ObjectKey,
) -> Result<Next, Error> {
    // Read first, so that the topology manager has seen it.
    let pod = pods.find(&key);
    let report = topology.map(|it| json!(it.lock().follow(pods.all())).to_string());
    if let Some(node) = node
        .as_deref()
        .filter(|it| it.annotations().get(SIMULATED_REPORT) != report.as_ref())
    {
        connection
            .patch(
                node,
                json!({"metadata": {"annotations": {SIMULATED_REPORT: report}}}),
            )
            .await?;
    }
    let Some(pod) = pod else {
        return Ok(Next::Idle);
    };
    let address = || free_address(pods, pod_network(node.as_deref()?)?);
    let (status, wake) = match topology.and_then(|it| it.lock().refusal(&pod)) {
        Some(refusal) => (refusal, None),
        None => pod_plan::status(&pod, address, Timestamp::now()),
    };
    connection.patch_status(&*pod, &status).await?;
    // With no grace period left, only finalizers hold the pod.
    if pod
        .metadata
        .deletion_grace_period_seconds
        .is_some_and(|seconds| seconds > 0)
    {
        remove(connection, &pod).await?;
    }
    Ok(Next::at(wake))
}

async fn remove(connection: &Connection, pod: &Pod) -> Result<(), Error> {
    let api = Api::<Pod>::namespaced(
        connection.client().clone(),
        &pod.namespace().unwrap_or_default(),
    );
    let same_pod = Preconditions {
        uid: pod.uid(),
        resource_version: None,
    };
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(same_pod);
    match tokio::time::timeout(REQUEST_TIME, api.delete(&pod.name_any(), &params)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Ok(()),
        Ok(Err(error)) => Err(Error::Delete(error.to_string())),
        Err(elapsed) => Err(Error::Delete(elapsed.to_string())),
    }
}

fn pod_network(node: &Node) -> Option<IpNet> {
    node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok()
}

fn free_address(pods: &Cache<Pod>, network: IpNet) -> Option<String> {
    let statuses = pods.all().into_iter().filter_map(|pod| pod.status.clone());
    let taken: HashSet<_> = statuses
        .filter(|status| !is_final(status))
        .filter_map(|status| status.pod_ip)
        .collect();
    // A real node keeps the first for its bridge.
    network
        .hosts()
        .skip(1)
        .map(|address| address.to_string())
        .find(|address| !taken.contains(address))
}
