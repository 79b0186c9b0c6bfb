//! One cluster: its components, conditions, certificates, pools, events and logs.

use anyhow::{Context as _, Result};
use hostel_control_plane::{Role, store};
use hostel_fleet::{AUDIT, ClusterView, PlaneLogs, State};
use hostel_local::{runtime::unit_name, supervisor::Supervisor};
use hostel_reconcile::{Filter, ObjectKey, one_line, plane_of};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod, Secret};
use kube::ResourceExt;
use maud::{Markup, html};

use super::{Context, Page, cluster_path, trail_to};
use crate::{
    source::in_time,
    view::{self, Tone, section, text},
};

const EVENTS: usize = 15;
const LOG_LINES: usize = 300;

pub(super) async fn page(context: &Context<'_>, key: &ObjectKey) -> Option<Page> {
    let (cluster, object) = (context.overview.cluster(key)?, context.feed.cluster(key)?);
    let (components, certificates, events) = tokio::join!(
        in_time(components(context, key, cluster)),
        in_time(certificates(context, key)),
        in_time(events(context, key, "HostedCluster")),
    );
    let pools = cluster.pools.iter().map(|it| {
        let name = context
            .params
            .link(&format!("/pools/{}", it.standing.key()), &it.standing.name);
        let note = view::said(it.standing.waiting_for.as_deref().unwrap_or_default());
        [
            name,
            view::state(it.standing.state),
            text(it.version.as_deref().unwrap_or_default()),
            view::nodes([it]),
            note,
        ]
    });
    let body = html! {
        (view::notices(&cluster.standing))
        (view::facts([
            ("Version", view::version(cluster)),
            ("Platform", text(cluster.platform)),
            ("API server", text(cluster.endpoint.as_deref().unwrap_or_default())),
            ("Nodes", view::nodes(&cluster.pools)),
            ("Last backup", view::backup(cluster)),
            ("Upgrade", view::wave(cluster)),
        ]))
        (section("Pools", view::table(["Pool", "State", "Version", "Nodes", "Note"], pools, "It has no pools. `hostel create nodepool` makes one.")))
        div.columns {
            (section("Components", view::part(components)))
            (section("Certificates", view::part(certificates)))
        }
        (section("Recent events", view::part(events)))
        (section("Conditions", view::conditions(object.status.as_ref().map_or(&[], |it| &it.conditions))))
    };
    let mut trail = trail_to(key);
    trail.pop();
    Some(Page {
        title: key.name.clone(),
        trail,
        badge: Some(view::state(cluster.standing.state)),
        body,
        ..Page::default()
    })
}

async fn components(
    context: &Context<'_>,
    key: &ObjectKey,
    cluster: &ClusterView,
) -> Result<Markup> {
    let plane = plane_of(key);
    // Role, name, whether it runs, and its restarts.
    let mut found = Vec::new();
    if let Some(home) = &context.source.home {
        let units = Supervisor::connect(home)
            .await?
            .context("the local management plane is down")?
            .list()
            .await?;
        for role in Role::ALL {
            let unit = units.iter().find(|it| it.name == unit_name(&plane, role));
            found.extend(unit.map(|it| {
                (
                    role.to_string(),
                    role.to_string(),
                    it.running,
                    i64::from(it.restarts),
                )
            }));
        }
    } else {
        const COMPONENT: &str = "hostel.dev/component";
        for pod in context
            .source
            .management
            .list::<Pod>(Filter::labels(COMPONENT).in_namespace(&plane))
            .await?
        {
            let container = pod
                .status
                .as_ref()
                .and_then(|it| it.container_statuses.as_ref()?.first());
            let (is_ready, restarts) =
                container.map_or((false, 0), |it| (it.ready, it.restart_count.into()));
            found.push((
                pod.labels().get(COMPONENT).cloned().unwrap_or_default(),
                pod.name_any(),
                is_ready,
                restarts,
            ));
        }
    }
    let log = |what: &str, words| {
        context
            .params
            .link(&format!("{}/logs/{what}", cluster_path(key)), words)
    };
    let rows = found.into_iter().map(|(role, name, runs, restarts)| {
        let state = if runs { Tone::Good.badge("Running") } else { Tone::Bad.badge("Down") };
        let logs = html! { (log(&role, "Log")) @if role == Role::ApiServer.to_string() { ", " (log(AUDIT, "audit log")) } };
        [text(name), state, text(restarts), logs]
    });
    let if_none = match cluster.standing.state {
        State::Asleep => {
            "Nothing runs while it sleeps. Looking does not wake it; `hostel wake` does."
        }
        _ => "Nothing runs yet. The conditions below say why.",
    };
    Ok(view::table(
        ["Component", "State", "Restarts", "Logs"],
        rows,
        if_none,
    ))
}

/// Of the keys, only the names and ends of their certificates leave this function.
async fn certificates(context: &Context<'_>, key: &ObjectKey) -> Result<Markup> {
    let secret = context
        .source
        .management
        .get::<Secret>(&plane_of(key), store::KEYS_SECRET)
        .await?;
    let keys = secret
        .and_then(|it| store::stored_keys(&it))
        .unwrap_or_default();
    let mut by_day = std::collections::BTreeMap::<_, (i64, Vec<&str>)>::new();
    for (name, end) in keys.expiries() {
        by_day
            .entry(end / 86_400)
            .or_insert((end, Vec::new()))
            .1
            .push(name);
    }
    let rows = by_day.into_values().filter_map(|(end, names)| {
        Some([
            view::said(&names.join(", ")),
            view::time(Timestamp::from_second(end).ok()?),
        ])
    });
    Ok(view::table(
        ["Certificates", "Expire"],
        rows,
        "It has no keys yet.",
    ))
}

pub(super) async fn events(context: &Context<'_>, key: &ObjectKey, kind: &str) -> Result<Markup> {
    let filter = Filter::fields(format!(
        "involvedObject.kind={kind},involvedObject.name={}",
        key.name
    ));
    let mut events = context
        .source
        .management
        .list::<Event>(filter.in_namespace(&key.namespace))
        .await?;
    events.sort_by_key(|it| std::cmp::Reverse(it.creation_timestamp()));
    let rows = events.into_iter().take(EVENTS).map(|it| {
        let (when, reason) = (
            it.creation_timestamp().map(|it| view::time(it.0)),
            it.reason.unwrap_or_default(),
        );
        let reason = if it.type_.as_deref() == Some("Warning") {
            Tone::Warning.badge(&reason)
        } else {
            text(reason)
        };
        [
            reason,
            view::said(&it.message.unwrap_or_default()),
            when.unwrap_or_default(),
        ]
    });
    Ok(view::table(
        ["Event", "Message", "When"],
        rows,
        "Nothing has happened lately.",
    ))
}

pub(super) async fn log(context: &Context<'_>, key: &ObjectKey, what: &str) -> Option<Page> {
    let (cluster, source) = (context.feed.cluster(key)?, context.source);
    let read = async {
        let logs = PlaneLogs::of(&source.management, &cluster, source.home.clone()).await?;
        let mut parts = Vec::new();
        for (name, log) in logs.sources(Some(what)).await? {
            let lines = log.tail(LOG_LINES).await?;
            let lines =
                html! { pre { @for line in lines.lines().rev() { (one_line(line)) "\n" } } };
            parts.push(section(&name, lines));
        }
        anyhow::Ok(html! {
            p.muted { "The last " (LOG_LINES) " lines, newest first. " code { "hostel logs" } " prints all." }
            @if parts.is_empty() { (view::empty("There is no such log now.")) }
            @for part in parts { (part) }
        })
    };
    let body = view::part(in_time(read).await);
    Some(Page {
        title: format!("Log of {what}"),
        trail: trail_to(key),
        body,
        is_slow: true,
        ..Page::default()
    })
}
