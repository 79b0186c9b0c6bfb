//! One pool: a tile for each machine, so that a rollout can be watched.

use std::collections::BTreeMap;

use anyhow::Result;
use hostel_api::{
    keys::NODE_POOL,
    node_pool::{NodePool, UpgradeType},
    node_update::NodeUpdate,
};
use hostel_fleet::{MachineView, State};
use hostel_nodepool::tokens::{self, TOKEN_SELECTOR, Token};
use hostel_reconcile::{Filter, ObjectKey, OfCluster, plane_of};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;
use maud::{Markup, html};

use super::{Context, Page, cluster::events, cluster_path, trail_to};
use crate::{
    source::in_time,
    view::{self, Tone, section, text},
};

const TILES: usize = 500;

pub(super) async fn page(context: &Context<'_>, key: &ObjectKey) -> Option<Page> {
    let (pool, object) = (context.overview.pool(key)?, context.feed.pool(key)?);
    let cluster = object.cluster();
    let (tokens, updates, events) = tokio::join!(
        in_time(tokens_of(context, &object)),
        in_time(updates_of(context, &object)),
        in_time(events(context, key, "NodePool")),
    );
    let target = tokens
        .as_ref()
        .ok()
        .and_then(tokens::target)
        .map(|it| it.revision.clone());
    let updates = updates.unwrap_or_default();
    let mut revisions = BTreeMap::<_, Vec<_>>::new();
    for machine in &pool.machines {
        let update = machine.node.as_ref().and_then(|it| updates.get(it));
        let revision = update
            .and_then(|it| it.current.clone())
            .or(machine.revision.clone());
        revisions
            .entry((revision == target, revision))
            .or_default()
            .push((machine, update));
    }
    let on_target = revisions
        .iter()
        .filter(|(it, _)| it.0)
        .flat_map(|(_, it)| it);
    let done = on_target
        .filter(|it| it.0.standing.state == State::Ready)
        .count();
    let all = pool.machines.len();
    let machines = html! {
        @if all == 0 {
            (view::empty(if pool.makes_machines { "It has no machines now." } else { "It has no machines. `hostel node invite` adds one." }))
        } @else if target.is_some() {
            p #progress { strong { (done) " of " (all) } " machines are ready on the target revision." }
            (view::bar(all as u64, &[("good", done as u64)]))
        }
        @for ((is_target, revision), mut machines) in revisions {
            h3 {
                "Revision " code { (view::said(revision.as_deref().unwrap_or("unknown"))) }
                @if target.is_some() { span.muted { @if is_target { " target" } @else { " outdated" } } }
            }
            @let () = machines.sort_by_key(|it| Tone::of(it.0.standing.state));
            ul.tiles.outdated[!is_target && target.is_some()] {
                @for (machine, update) in machines.iter().take(TILES) { (tile(context, &cluster, machine, *update)) }
            }
            @if machines.len() > TILES { p.muted { "And " (machines.len() - TILES) " more." } }
        }
    };
    let body = html! {
        (view::notices(&pool.standing))
        (view::facts([
            ("Version", text(pool.version.as_deref().unwrap_or_default())),
            ("Nodes", view::nodes([pool])),
            ("Autoscaling", html! { @if let Some(it) = pool.auto_scaling { (it.min) " to " (it.max) } }),
            ("Updates", text(if is_in_place(&object) { "In place" } else { "By replacement" })),
            ("Instance type", text(object.named_instance_type().unwrap_or_default())),
            ("Kept for", html! { @if let Some(it) = &pool.workload { (it.kind) " " (it.namespace) "/" (it.name) } }),
        ]))
        (section("Machines", machines))
        (section("What changed", view::part(tokens.and_then(|it| changes(&it)))))
        (section("Recent events", view::part(events)))
        (section("Conditions", view::conditions(object.status.as_ref().map_or(&[], |it| &it.conditions))))
    };
    let badge = Some(view::state(pool.standing.state));
    Some(Page {
        title: format!("Pool {}", key.name),
        trail: trail_to(&cluster),
        badge,
        body,
        ..Page::default()
    })
}

fn tile(
    context: &Context,
    cluster: &ObjectKey,
    machine: &MachineView,
    update: Option<&NodeUpdate>,
) -> Markup {
    let (standing, update) = (&machine.standing, update.filter(|it| it.is_under_way()));
    let state = if update.is_some() && standing.state == State::Ready {
        State::Updating
    } else {
        standing.state
    };
    let why = update
        .map(|it| &it.reason)
        .filter(|it| !it.is_empty())
        .or(standing.waiting_for.as_ref());
    let path = match &machine.node {
        Some(node) => format!("{}/nodes/{node}", cluster_path(cluster)),
        None => format!("{}/logs/{}", cluster_path(cluster), standing.name),
    };
    html! {
        li.(Tone::of(state).class()) {
            (context.params.link(&path, &standing.name))
            (view::state(state))
            @if let Some(why) = why { small { (view::said(why)) } }
        }
    }
}

fn is_in_place(pool: &NodePool) -> bool {
    pool.spec.management.upgrade_type == UpgradeType::InPlace
}

/// The newest first.
async fn tokens_of(context: &Context<'_>, pool: &NodePool) -> Result<Vec<Token>> {
    let filter = Filter::labels(TOKEN_SELECTOR).in_namespace(plane_of(&pool.cluster()));
    let secrets = context.source.management.list::<Secret>(filter).await?;
    let own = secrets
        .iter()
        .filter(|it| ObjectKey::annotated(*it, NODE_POOL) == Some(ObjectKey::of(pool)));
    let mut tokens = Vec::from_iter(own.filter_map(|it| Token::from_secret(it).ok()));
    tokens.sort_by_key(|it| std::cmp::Reverse(it.generated_at));
    Ok(tokens)
}

/// By Node. Only an update in place takes a node off the revision that it booted from.
async fn updates_of(
    context: &Context<'_>,
    pool: &NodePool,
) -> Result<BTreeMap<String, NodeUpdate>> {
    let Some(cluster) = context
        .feed
        .cluster(&pool.cluster())
        .filter(|_| is_in_place(pool))
    else {
        return Ok(BTreeMap::new());
    };
    let filter = Filter::labels(format!("{NODE_POOL}={}", pool.name_any()));
    let nodes = context
        .source
        .guest(&cluster)
        .await?
        .list::<Node>(filter)
        .await?;
    Ok(nodes
        .iter()
        .map(|it| (it.name_any(), NodeUpdate::of(it)))
        .collect())
}

/// In the words of `hostel plan`, which name a file or a key and never show what is in it.
fn changes(tokens: &[Token]) -> Result<Markup> {
    let mut rows = Vec::new();
    if let Some(target) = tokens::target(tokens) {
        let new = target.revision_inputs()?;
        for earlier in tokens.iter().filter(|it| it.revision != target.revision) {
            let old = earlier.revision_inputs()?;
            let (from, to) = (old.kubernetes_version, new.kubernetes_version);
            let version = (from != to).then(|| format!("Kubernetes {from} -> {to}"));
            let lines = version.into_iter().chain(
                old.config
                    .diff(&new.config)
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>(),
            );
            rows.push([
                html! { code { (earlier.revision) } " to " code { (target.revision) } },
                html! { @for line in lines { div { (view::said(&line)) } } },
            ]);
        }
    }
    Ok(view::table(
        ["Revisions", "Differences"],
        rows,
        "It keeps no earlier revision to compare with.",
    ))
}
