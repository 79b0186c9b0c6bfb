//! What needs me? Every cluster, trouble first.

use hostel_fleet::{ClusterView, State};
use maud::{Markup, html};

use super::{Context, Page, cluster_path};
use crate::view::{self, Tone};

const PAGE: usize = 100;
const STATES: [State; 8] = [
    State::Blocked,
    State::Degraded,
    State::Pending,
    State::Updating,
    State::Deleting,
    State::Waiting,
    State::Asleep,
    State::Ready,
];
const TROUBLE: &str = "trouble";

/// The worst that a cluster or one of its pools has to say.
fn worst(cluster: &ClusterView) -> (Tone, Option<String>) {
    let own = &cluster.standing;
    let pools = cluster
        .pools
        .iter()
        .filter(|it| it.standing.state != State::Asleep);
    let pool = pools.min_by_key(|it| Tone::of(it.standing.state));
    let failure = cluster.backup.as_ref().and_then(|it| it.failure.as_ref());
    let candidates = [
        Some((
            Tone::of(own.state),
            own.waiting_for
                .clone()
                .or_else(|| own.warnings.first().cloned()),
        )),
        pool.map(|it| (Tone::of(it.standing.state), it.explain())),
        failure.map(|why| {
            (
                Tone::Warning,
                Some(format!("the last backup failed: {why}")),
            )
        }),
    ];
    candidates
        .into_iter()
        .flatten()
        .min_by_key(|it| it.0)
        .unwrap_or((Tone::Good, None))
}

fn has_word(cluster: &ClusterView, word: &str) -> bool {
    let names = [&cluster.standing.name, &cluster.standing.namespace].into_iter();
    let mut names = names
        .chain(&cluster.version)
        .chain(cluster.pools.iter().map(|it| &it.standing.name));
    names.any(|it| it.contains(word)) || cluster.platform.to_string().eq_ignore_ascii_case(word)
}

pub(super) fn page(context: &Context) -> Page {
    let (params, clusters) = (context.params, &context.overview.clusters);
    let mut rows = Vec::from_iter(clusters.iter().map(|it| (worst(it), it)));
    let in_trouble = rows
        .iter()
        .filter(|(worst, _)| worst.0 <= Tone::Warning)
        .count();
    let words = params.q.to_lowercase();
    rows.retain(|((tone, _), it)| {
        let has_state = match params.state.as_str() {
            "" => true,
            TROUBLE => *tone <= Tone::Warning,
            state => state == format!("{:?}", it.standing.state),
        };
        let has_version = params.version.is_empty() || it.version.as_ref() == Some(&params.version);
        has_state && has_version && words.split([' ', '/']).all(|word| has_word(it, word))
    });
    // A cluster that sleeps or waits needs nobody, so it stands among the ready ones.
    rows.sort_by_key(|((tone, _), it)| {
        (
            (*tone).min(Tone::Quiet),
            &it.standing.namespace,
            &it.standing.name,
        )
    });

    let found = rows.len();
    let page = params.page.min(found.saturating_sub(1) / PAGE);
    let row = |((tone, why), it): ((Tone, Option<String>), &ClusterView)| {
        let key = it.standing.key();
        let note = html! {
            @if tone < Tone::of(it.standing.state) && tone <= Tone::Warning { (tone.badge("Needs you")) " " }
            @if let Some(why) = why.filter(|_| tone <= Tone::Busy || it.standing.state != State::Asleep) { (view::said(&why)) }
        };
        let name = html! { strong { (params.link(&cluster_path(&key), &key.name)) } small { (key.namespace) " · " (it.platform) } };
        [
            name,
            view::state(it.standing.state),
            view::version(it),
            view::nodes(&it.pools),
            view::backup(it),
            view::wave(it),
            note,
        ]
    };
    let if_none = match clusters.is_empty() {
        true => "There are no clusters yet. `hostel create cluster` makes one.",
        false => "No cluster matches. Try fewer words, or another filter.",
    };
    let count = |state| {
        clusters
            .iter()
            .filter(|it| it.standing.state == state)
            .count()
    };
    let ready_nodes: i64 = clusters
        .iter()
        .flat_map(|it| &it.pools)
        .map(|it| i64::from(it.ready_replicas))
        .sum();
    let body = html! {
        (view::facts([
            ("Need you", html! { span.figure { (in_trouble) } }),
            ("Clusters", html! { span.figure { (clusters.len()) } }),
            ("Asleep", html! { span.figure { (count(State::Asleep)) } }),
            ("Upgrading or waiting", html! { span.figure { (clusters.iter().filter(|it| it.upgrade.is_some()).count()) } }),
            ("Ready nodes", html! { span.figure { (ready_nodes) } }),
        ]))
        @for pool in context.overview.pools_without_cluster.iter().take(PAGE) {
            @let key = pool.standing.key().to_string();
            p.notice.warning { "The cluster of pool " (params.link(&format!("/pools/{key}"), &key)) " is missing." }
        }
        div.fleet {
            (view::table(
                ["Cluster", "State", "Version", "Nodes", "Last backup", "Upgrade", "Note"],
                rows.into_iter().skip(page * PAGE).take(PAGE).map(row),
                if_none,
            ))
        }
        @if found > PAGE {
            nav.pager aria-label="Pages" {
                button #previous form="filter" name="page" value=(page.saturating_sub(1)) disabled[page == 0] { "Previous" }
                span { (page * PAGE + 1) " to " (found.min((page + 1) * PAGE)) " of " (found) }
                button #next form="filter" name="page" value=(page + 1) disabled[(page + 1) * PAGE >= found] { "Next" }
            }
        }
    };
    Page {
        title: "Fleet".to_owned(),
        controls: Some(controls(context)),
        body,
        ..Page::default()
    }
}

fn controls(context: &Context) -> Markup {
    let params = context.params;
    let versions = std::collections::BTreeSet::from_iter(
        context.overview.clusters.iter().flat_map(|it| &it.version),
    );
    html! {
        form #filter role="search" {
            input type="hidden" name="token" value=(params.token);
            label.wide { "Search" input type="search" name="q" value=(params.q) placeholder="Cluster, namespace or pool" autocomplete="off"; }
            label { "State" select name="state" {
                option value="" { "Any" }
                option value=(TROUBLE) selected[params.state == TROUBLE] { "Needs you" }
                @for state in STATES.map(|it| format!("{it:?}")) { option selected[params.state == state] { (state) } }
            } }
            label { "Version" select name="version" {
                option value="" { "Any" }
                @for version in versions { option selected[params.version == *version] { (version) } }
            } }
        }
    }
}
