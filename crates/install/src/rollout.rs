//! Waiting for the operator's pods.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use hostel_reconcile::Filter;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;

use super::shards::Operator;
use crate::live::Installation;

const NODES_LIMIT: Duration = Duration::from_secs(15);
const STOP_LIMIT: Duration = Duration::from_secs(60);

/// Returns once every replica runs the new template and is ready. Says each new obstacle meanwhile.
pub async fn wait(
    installation: &Installation,
    operator: Operator<'_>,
    limit: Duration,
) -> Result<()> {
    let Installation {
        cluster,
        namespace,
        say,
        ..
    } = installation;
    let name = operator.name();
    let nodes = cluster.cache::<Node>();
    let listed = tokio::time::timeout(limit.min(NODES_LIMIT), nodes.ready()).await;
    if listed.is_ok() && nodes.all().is_empty() {
        say("This cluster has no nodes; the operator will start when it has one".to_owned());
        return Ok(());
    }
    let deployments =
        cluster.cache_where::<Deployment>(Filter::name(&name).in_namespace(namespace));
    let pods = cluster.cache_where::<Pod>(operator.pods(namespace));
    let (mut on_deployment, mut on_pod) = (deployments.changes(), pods.changes());
    let mut said = None;
    match operator {
        Operator::First => say("Waiting for the operator's pods".to_owned()),
        Operator::Shard(shard) => say(format!("Waiting for the pods of shard {shard}")),
    }
    let finished = tokio::time::timeout(limit, async {
        loop {
            if let Some(deployment) = deployments.get(namespace, &name) {
                if is_rolled_out(&deployment) {
                    return;
                }
                let of_pods = pods.all().iter().find_map(|pod| pod_obstacle(pod));
                let obstacle = refusal(&deployment).or(of_pods);
                if let Some(obstacle) = obstacle.filter(|it| Some(it) != said.as_ref()) {
                    say(format!("  {obstacle}"));
                    said = Some(obstacle);
                }
            }
            tokio::select! {
                () = on_deployment.next() => {}
                () = on_pod.next() => {}
            }
        }
    });
    if finished.await.is_err() {
        bail!(
            "the operator is not ready after {} s{}. Deployment {name} is applied; `kubectl -n {namespace} describe pods` says more",
            limit.as_secs(),
            said.map(|said| format!(": {said}")).unwrap_or_default(),
        );
    }
    Ok(())
}

pub async fn wait_for_pods_to_go(
    installation: &Installation,
    operator: Operator<'_>,
) -> Result<()> {
    let Installation {
        cluster,
        namespace,
        say,
        ..
    } = installation;
    let pods = cluster.cache_where::<Pod>(operator.pods(namespace));
    let mut changes = pods.changes();
    let gone = tokio::time::timeout(STOP_LIMIT, async {
        pods.ready().await;
        if !pods.all().is_empty() {
            say("Waiting for the operator's pods to stop".to_owned());
        }
        while !pods.all().is_empty() {
            changes.next().await;
        }
    });
    gone.await.with_context(|| {
        format!("the operator's pods in namespace {namespace} do not stop; run this again when they have")
    })
}

fn is_rolled_out(deployment: &Deployment) -> bool {
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    deployment.status.as_ref().is_some_and(|status| {
        status.observed_generation >= deployment.metadata.generation
            && [
                status.replicas,
                status.updated_replicas,
                status.available_replicas,
            ] == [wanted; 3]
    })
}

/// Why pods cannot be made at all, as with a quota or an admission policy.
fn refusal(deployment: &Deployment) -> Option<String> {
    let conditions = deployment.status.as_ref()?.conditions.as_ref()?;
    let failure = conditions.iter().find(|it| it.type_ == "ReplicaFailure")?;
    failure.message.clone()
}

fn pod_obstacle(pod: &Pod) -> Option<String> {
    let status = pod
        .status
        .as_ref()
        .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
    let mut conditions = status.conditions.iter().flatten();
    let unscheduled = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let why = unscheduled.and_then(|it| it.message.clone()).or_else(|| {
        let container = status
            .container_statuses
            .as_ref()?
            .first()
            .filter(|it| !it.ready)?;
        let crash = container
            .last_state
            .as_ref()
            .and_then(|it| it.terminated.as_ref());
        let last_words = crash.and_then(|it| Some(it.message.as_ref()?.lines().last()?.to_owned()));
        last_words.or(container.state.as_ref()?.waiting.as_ref()?.message.clone())
    })?;
    Some(format!("pod {}: {why}", pod.name_any()))
}
