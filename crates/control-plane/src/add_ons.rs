//! What hostel installs in every hosted cluster: its CRDs, the roles that nodes and administrators
//! need, DNS, metrics-server and the EBS driver.

mod dns;
mod ebs;
mod metrics;

use futures::future::{BoxFuture, FutureExt, try_join_all};
use hostel_api::{
    keys::{SYSTEM_NAMESPACE, TUNING_NAMESPACE},
    names,
};
use hostel_reconcile::{Connection, Object, Result, rbac};
use hostel_trust::certificates_in;
use k8s_openapi::api::core::v1 as core;
use kube::api::ObjectMeta;
use serde_json::json;

pub(crate) use self::{ebs::Ebs, metrics::HOST as METRICS_HOST};
use crate::{
    ADMIN_GROUP, AddOnImages, CONTROLLER, api_server,
    keys::{FRONT_PROXY_CA, KUBELET_CLIENT},
    planner::Desired,
};

/// Requests that run at once each take a TLS connection, which the client then keeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rollout {
    AllAtOnce,
    OneByOne,
}

type Step<'a> = BoxFuture<'a, Result<()>>;

/// Changes when the add-ons should not wait for their next check.
pub(crate) fn digest(desired: &Desired) -> String {
    let Desired { settings, keys, .. } = desired;
    let inputs = json!([
        settings.wants_dns,
        settings.wants_metrics,
        settings.ebs,
        keys.finished_rotations()
    ]);
    names::digest(inputs.to_string().as_bytes(), 16)
}

pub(crate) async fn install(
    guest: &Connection,
    desired: &Desired,
    images: &AddOnImages,
    rollout: Rollout,
) -> Result<()> {
    let bindings = [
        (
            "hostel:node-bootstrap",
            "system:node-bootstrapper",
            rbac::group("system:bootstrappers"),
        ),
        // kube-proxy and the agent's route table run under the kubelet's identity.
        (
            "hostel:node-proxy",
            "system:node-proxier",
            rbac::group("system:nodes"),
        ),
        (
            "hostel:kubelet-api",
            "system:kubelet-api-admin",
            rbac::user(KUBELET_CLIENT),
        ),
        (ADMIN_GROUP, "cluster-admin", rbac::group(ADMIN_GROUP)),
    ];
    let [system, tuning] = [SYSTEM_NAMESPACE, TUNING_NAMESPACE].map(|name| core::Namespace {
        metadata: metadata(None, name),
        ..Default::default()
    });
    let crds = hostel_api::crds::hosted().into_iter();
    let mut steps =
        Vec::from_iter(crds.map(|crd| api_server::install_crds(guest, vec![crd]).boxed()));
    for (name, role, subject) in bindings {
        steps.push(ensure(
            guest,
            rbac::cluster_binding(metadata(None, name), role, vec![subject]),
        ));
    }
    steps.push(ensure(guest, tuning));
    steps.push(Box::pin(async move {
        guest.ensure(&system).await?;
        // It lets a machine that has only its bootstrap token say why it cannot join.
        let (role, binding) = rbac::grant(
            metadata(Some(SYSTEM_NAMESPACE), "hostel:node-problems"),
            rbac::rule("", "events", "create patch"),
            rbac::group("system:bootstrappers"),
        );
        guest.ensure(&role).await?;
        guest.ensure(&binding).await.map(drop)
    }));
    steps.extend(trust(guest, desired));
    steps.extend(dns::steps(guest, &desired.settings, &images.dns));
    steps.push(metrics::step(guest, desired, images));
    steps.extend(desired.settings.ebs.iter().map(|it| it.step(guest, images)));
    if rollout == Rollout::AllAtOnce {
        return try_join_all(steps).await.map(drop);
    }
    let mut outcome = Ok(());
    for step in steps {
        outcome = outcome.and(step.await);
    }
    outcome
}

fn trust<'a>(guest: &'a Connection, desired: &'a Desired) -> Vec<Step<'a>> {
    let (role, binding) = rbac::shown_to_nodes(hostel_trust::metadata(CONTROLLER));
    let mut steps = vec![ensure(guest, role), ensure(guest, binding)];
    // During a rotation, nodes are told of a phase only once the components have it.
    if desired.rotations().next().is_none() {
        let trust = Some(desired.keys.trust()).filter(|it| it.generation > 0);
        steps.extend(trust.map(|it| ensure(guest, it.config_map(CONTROLLER, &[]))));
    }
    steps.push(Box::pin(drop_retired_authorities(guest, desired)));
    steps
}

/// Aggregated APIs take their authorities from this ConfigMap, to which the API server only adds.
async fn drop_retired_authorities(guest: &Connection, desired: &Desired) -> Result<()> {
    let Desired { keys, settings, .. } = desired;
    let found = guest.get::<core::ConfigMap>("kube-system", "extension-apiserver-authentication");
    let Some(live) = found.await? else {
        return Ok(());
    };
    for (entry, trusted) in [
        (
            "client-ca-file",
            keys.client_authorities(&settings.options.client_authorities),
        ),
        ("requestheader-client-ca-file", keys.bundle(FRONT_PROXY_CA)),
    ] {
        let parsed = |bundle: &str| {
            Vec::from_iter(certificates_in(bundle).filter_map(|it| pem::parse(it).ok()))
        };
        let listed = live
            .data
            .as_ref()
            .and_then(|it| it.get(entry))
            .map_or("", |it| it);
        let known = parsed(&trusted);
        if parsed(listed).iter().any(|it| !known.contains(it)) {
            guest
                .patch(&live, json!({"data": {entry: trusted}}))
                .await?;
        }
    }
    Ok(())
}

fn ensure<K: Object>(guest: &Connection, object: K) -> Step<'_> {
    keep(guest, object, true)
}

/// An add-on that is turned off is removed, so that the user's own can take its place.
fn keep<K: Object>(guest: &Connection, object: K, is_wanted: bool) -> Step<'_> {
    Box::pin(async move {
        match is_wanted {
            true => guest.ensure(&object).await.map(drop),
            false => guest.withdraw(&object).await,
        }
    })
}

pub(crate) fn metadata(namespace: Option<&str>, name: &str) -> ObjectMeta {
    rbac::metadata(CONTROLLER, namespace, name)
}

fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|item| (*item).to_owned()).collect()
}

/// A simulated node would report the pod as running, and nothing would answer.
fn on_real_nodes() -> core::Affinity {
    let real_nodes = core::NodeSelectorTerm {
        match_expressions: Some(vec![core::NodeSelectorRequirement {
            key: hostel_api::keys::SIMULATED.to_owned(),
            operator: "DoesNotExist".to_owned(),
            values: None,
        }]),
        match_fields: None,
    };
    core::Affinity {
        node_affinity: Some(core::NodeAffinity {
            required_during_scheduling_ignored_during_execution: Some(core::NodeSelector {
                node_selector_terms: vec![real_nodes],
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}
