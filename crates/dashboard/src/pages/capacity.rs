//! Who holds which nodes, who waits, and how much room is left under each CapacityPolicy.

use std::collections::BTreeMap;

use futures::future::join_all;
use hostel_api::{capacity_policy::CapacityPolicy, node_pool::NodePool, shapes};
use hostel_reconcile::{Filter, ObjectKey, OfCluster};
use hostel_scaler::{Applicant, Claim, applicants};
use kube::ResourceExt;
use maud::{Markup, html};

use super::{Context, Page, cluster_path};
use crate::{
    source::in_time,
    view::{self, Tone, said, text},
};

/// Each costs requests to a hosted cluster.
const SHOWN: usize = 10;

pub(super) async fn page(context: &Context<'_>) -> Page {
    let (source, params) = (context.source, context.params);
    let body = async {
        let filter = source
            .namespace
            .as_ref()
            .map(Filter::namespace)
            .unwrap_or_default();
        let mut policies = in_time(source.management.list::<CapacityPolicy>(filter)).await?;
        let if_none = match policies.is_empty() {
            true => {
                "No cluster has a `CapacityPolicy`. With one, its workloads get nodes of their own when they ask."
            }
            false => "No cluster of that name has a CapacityPolicy.",
        };
        policies.retain(|it| it.cluster().to_string().contains(params.q.trim()));
        policies.sort_by_key(|it| it.spec.max_nodes.saturating_sub(used(it)));
        let sections = join_all(policies.iter().take(SHOWN).map(|it| policy(context, it))).await;
        Ok(html! {
            @if policies.is_empty() { (view::empty(if_none)) }
            @for section in sections { (section) }
            @if policies.len() > SHOWN { p.muted { "These have the least room. Search to see the other " (policies.len() - SHOWN) "." } }
        })
    };
    let controls = html! {
        form #filter role="search" {
            input type="hidden" name="token" value=(params.token);
            label.wide { "Search" input type="search" name="q" value=(params.q) placeholder="Cluster or namespace" autocomplete="off"; }
        }
    };
    Page {
        title: "Capacity".to_owned(),
        controls: Some(controls),
        body: view::part(body.await),
        ..Page::default()
    }
}

fn used(policy: &CapacityPolicy) -> i32 {
    policy.status.as_ref().map_or(0, |it| it.nodes)
}

fn nodes(pool: &NodePool) -> u64 {
    pool.spec.replicas.unwrap_or_default().unsigned_abs().into()
}

fn gpus(pool: &NodePool) -> u64 {
    let shape = pool
        .named_instance_type()
        .and_then(|it| shapes::for_pool(pool, it));
    nodes(pool) * shape.map_or(0, |it| u64::from(it.gpus))
}

async fn policy(context: &Context<'_>, policy: &CapacityPolicy) -> Markup {
    let key = policy.cluster();
    let applicants = match context.feed.cluster(&key) {
        Some(cluster) => {
            async { in_time(applicants(&context.source.guest(&cluster).await?)).await }.await
        }
        None => Err(anyhow::anyhow!("there is no cluster {key}")),
    };
    let pools = context
        .overview
        .cluster(&key)
        .into_iter()
        .flat_map(|it| &it.pools);
    let (mut held, mut warm) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for pool in pools.filter_map(|it| context.feed.pool(&it.standing.key())) {
        match Claim::from_labels(&pool.spec.node_labels) {
            Some(Claim::Held(it)) => held
                .entry((it.namespace, it.name, it.kind, it.id))
                .or_default()
                .push(pool),
            Some(Claim::Warm { since }) => warm.push((since, pool)),
            None => {}
        }
    }
    let row = |who: Markup, pools: &[std::sync::Arc<NodePool>], since: Markup| {
        let links = html! { @for it in pools { div { (context.params.link(&format!("/pools/{}", ObjectKey::of(&**it)), &it.name_any())) } } };
        let sum = |count: fn(&NodePool) -> u64| text(pools.iter().map(|it| count(it)).sum::<u64>());
        [who, sum(nodes), sum(gpus), links, since]
    };
    let holders = held.iter().map(|((namespace, name, kind, id), pools)| {
        let told = applicants.iter().flatten().find(|it| it.id == *id);
        let since =
            html! { @if let Some(it) = told { (view::time(it.since)) small { (it.state) } } };
        row(
            html! { (said(name)) small { (said(kind)) " in " (said(namespace)) } },
            pools,
            since,
        )
    });
    let kept = warm.iter().map(|(since, pool)| {
        row(
            html! { span.muted { "Warm, for the next one" } },
            std::slice::from_ref(pool),
            view::time(*since),
        )
    });
    let holders = view::table(
        ["Workload", "Nodes", "GPUs", "Pools", "Since"],
        holders.chain(kept),
        "No workload holds a node.",
    );
    let (used, most) = (
        u64::from(used(policy).unsigned_abs()),
        u64::from(policy.spec.max_nodes.unsigned_abs()),
    );
    html! {
        section {
            h2 { (context.params.link(&cluster_path(&key), &key.to_string())) " " span.muted { "policy " (policy.name_any()) } }
            p { strong { (used) " of " (most) } " nodes are in use, which leaves room for " strong { (most.saturating_sub(used)) } "." }
            (view::bar(most, &[("taken", used.min(most))]))
            h3 { "Holding nodes" }
            (holders)
            h3 { "Waiting" }
            (view::part(applicants.map(waiting)))
        }
    }
}

fn waiting(applicants: Vec<Applicant>) -> Markup {
    let rows = applicants.iter().filter(|it| it.waits).map(|it| {
        let name =
            html! { (said(&it.key.name)) small { (it.kind) " in " (said(&it.key.namespace)) } };
        [
            name,
            Tone::Busy.badge(&it.state),
            said(&it.message),
            view::time(it.since),
        ]
    });
    view::table(["Workload", "State", "Why", "Since"], rows, "Nobody waits.")
}
