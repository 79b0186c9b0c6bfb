//! The work in a hosted cluster that a rotation's phases need.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use hostel_api::{keys::SIMULATED, reported::node_is_ready};
use hostel_reconcile::{Connection, Object, describe};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::json;

use crate::{
    CONTROLLER, Keys, RuntimeError,
    planner::{Need, Stop},
};

const AT_ONCE: usize = 16;
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// This many of the largest Secrets still fit the limit on a hosted cluster's answer.
const PAGE: u32 = 20;
/// A kubelet that restarts shows its pods as unready for a moment, so one node in this many does.
const NODES_PER_RESTART: usize = 10;

pub(super) async fn meet(need: Need, guest: &Connection, keys: &Keys) -> Result<(), Stop> {
    match need {
        Need::NodesFollow => nodes_follow(guest, keys).await,
        // The API server stores a Secret again if it has read it with a key that is not the first.
        Need::SecretsRewritten => {
            patch_secrets(guest, ListParams::default(), |_| Some(json!({}))).await
        }
        Need::TokenSecretsRenewed => {
            let trust = keys.trust();
            let tokens = ListParams::default().fields("type=kubernetes.io/service-account-token");
            // The token controller fills in a missing token.
            let clear = |secret: &Secret| {
                let token = secret.data.as_ref()?.get("token")?;
                trust
                    .outdates_token(&token.0)
                    .then(|| json!({"data": {"token": null}}))
            };
            patch_secrets(guest, tokens, clear).await
        }
    }
}

fn waiting(what: String) -> Stop {
    RuntimeError::Waiting(what).into()
}

async fn within_limit<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    match tokio::time::timeout(TIME_LIMIT, request).await {
        Ok(answer) => answer.map_err(|error| describe(&error)),
        Err(_) => Err("no answer in time".to_owned()),
    }
}

/// The next page of a list. `None` after the last.
async fn page<K: Object + std::fmt::Debug>(
    guest: &Connection,
    rest: &mut Option<ListParams>,
) -> Result<Option<Vec<K>>, Stop> {
    let Some(params) = rest.take() else {
        return Ok(None);
    };
    let listed = within_limit(Api::<K>::all(guest.client().clone()).list(&params)).await;
    let listed =
        listed.map_err(|why| waiting(format!("cannot list the {}: {why}", K::plural(&()))))?;
    *rest = (listed.metadata.continue_.filter(|it| !it.is_empty()))
        .map(|it| params.continue_token(&it));
    Ok(Some(listed.items))
}

async fn patch_secrets(
    guest: &Connection,
    params: ListParams,
    patch_of: impl Fn(&Secret) -> Option<serde_json::Value>,
) -> Result<(), Stop> {
    let mut rest = Some(params.limit(PAGE));
    while let Some(secrets) = page::<Secret>(guest, &mut rest).await? {
        let patches = Vec::from_iter(
            secrets
                .iter()
                .filter_map(|it| Some(guest.patch(it, patch_of(it)?))),
        );
        for outcome in futures::future::join_all(patches).await {
            match outcome {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                _ => {}
            }
        }
    }
    Ok(())
}

async fn nodes_follow(guest: &Connection, keys: &Keys) -> Result<(), Stop> {
    let trust = keys.trust();
    let (mut real, mut lagging) = (Vec::new(), Vec::new());
    let mut rest = Some(ListParams::default().limit(PAGE * 10));
    while let Some(nodes) = page::<Node>(guest, &mut rest).await? {
        for node in nodes {
            if !trust.is_taken_up_by(&node) {
                lagging.push((node.name_any(), node_is_ready(&node)));
            }
            real.extend((!node.labels().contains_key(SIMULATED)).then(|| node.name_any()));
        }
    }
    // A node that is down takes no turn from the others.
    let turn = lagging
        .iter()
        .filter(|(name, is_ready)| *is_ready && real.binary_search(name).is_ok());
    let turn = Vec::from_iter(
        turn.take(real.len().div_ceil(NODES_PER_RESTART))
            .map(|it| it.0.clone()),
    );
    guest.ensure(&trust.config_map(CONTROLLER, &turn)).await?;
    if let Some((first, _)) = lagging.first() {
        return Err(waiting(format!(
            "nodes still to follow: {}, next {}. If one never does, bring it back, refresh its pool or delete its Machine",
            lagging.len(),
            turn.first().unwrap_or(first)
        )));
    }
    let checks = Vec::from_iter(real.into_iter().map(|node| reach_kubelet(guest, node)));
    stream::iter(checks).buffered(AT_ONCE).try_collect().await
}

/// Logs and exec take this way, with the same certificates; webhooks take the same tunnel.
async fn reach_kubelet(guest: &Connection, node: String) -> Result<(), Stop> {
    let request = kube::core::Request::new("/api/v1/nodes").get_subresource("proxy/healthz", &node);
    let answer = match request {
        Ok(request) => within_limit(guest.client().request_text(request))
            .await
            .map(drop),
        Err(error) => Err(error.to_string()),
    };
    answer.map_err(|why| {
        waiting(format!(
            "the API server cannot reach the kubelet of {node}: {why}"
        ))
    })
}
