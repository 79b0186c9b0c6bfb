//! One node: its NUMA zones, and what became of each tuning setting.

use anyhow::{Context as _, Result};
use hostel_api::{
    keys::NODE_POOL,
    name_syntax::is_subdomain,
    numa::{
        NodeResourceTopology, POLICY_ATTRIBUTE, SIMULATED_REPORT, SimulatedReport, Zone,
        ZoneResource,
    },
    reported::node_is_ready,
    tuned::{self, Profile, SettingState},
};
use hostel_reconcile::{Connection, ObjectKey};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use maud::{Markup, html};

use super::{Context, Page, cluster_path, trail_to};
use crate::{
    source::in_time,
    view::{self, Tone, said, section},
};

/// Up to this many CPUs or devices are drawn one by one.
const CELLS: u64 = 128;

pub(super) async fn page(context: &Context<'_>, cluster: &ObjectKey, name: &str) -> Option<Page> {
    let object = context.feed.cluster(cluster)?;
    let mut page = Page {
        title: format!("Node {name}"),
        trail: trail_to(cluster),
        ..Page::default()
    };
    let found = async {
        let guest = context.source.guest(&object).await?;
        let node = in_time(guest.get::<Node>("", name)).await?;
        anyhow::Ok((
            node.context("the cluster has no such Node; it may have been replaced")?,
            guest,
        ))
    };
    let (node, guest) = match found.await {
        Ok(found) => found,
        Err(error) => {
            return Some(Page {
                body: view::part(Err(error)),
                ..page
            });
        }
    };
    let pool = node.labels().get(NODE_POOL).filter(|it| is_subdomain(it));
    page.trail
        .extend(pool.map(|it| (it.clone(), format!("/pools/{}/{it}", cluster.namespace))));
    page.badge = Some(if node_is_ready(&node) {
        Tone::Good.badge("Ready")
    } else {
        Tone::Bad.badge("Not ready")
    });
    let (zones, tuning) =
        tokio::join!(in_time(zones(&guest, &node)), in_time(tuning(&guest, name)));
    let status = node.status.unwrap_or_default();
    let info = status.node_info.unwrap_or_default();
    let conditions = status.conditions.into_iter().flatten();
    let conditions = conditions.map(|it| {
        [
            said(&it.type_),
            said(&it.status),
            said(&it.message.unwrap_or_default()),
        ]
    });
    let machines = context
        .overview
        .cluster(cluster)?
        .pools
        .iter()
        .flat_map(|it| &it.machines);
    let machine = machines
        .filter(|it| it.node.as_deref() == Some(name))
        .map(|it| &it.standing.name)
        .next();
    let known = |text: &str| {
        if text.is_empty() {
            html! {}
        } else {
            said(text)
        }
    };
    page.body = html! {
        (view::facts([
            ("Kubelet", known(&info.kubelet_version)),
            ("Kernel", known(&info.kernel_version)),
            ("Architecture", known(&info.architecture)),
            ("Log", machine.map(|it| context.params.link(&format!("{}/logs/{it}", cluster_path(cluster)), it)).unwrap_or_default()),
        ]))
        (section("NUMA zones", view::part(zones)))
        (section("Tuning", view::part(tuning)))
        (section("Conditions", view::table(["Condition", "Status", "Message"], conditions, "It has reported none.")))
    };
    Some(page)
}

async fn zones(guest: &Connection, node: &Node) -> Result<Markup> {
    let reported = guest
        .get::<NodeResourceTopology>("", &node.name_any())
        .await?
        .map(|it| it.spec);
    let simulated = || {
        serde_json::from_str(node.annotations().get(SIMULATED_REPORT)?)
            .ok()
            .map(|it: SimulatedReport| it.topology)
    };
    let Some(topology) = reported.or_else(simulated) else {
        return Ok(view::empty(
            "It does not report its zones. A `NUMAResourcesOperator` in the cluster names the pools that should.",
        ));
    };
    let policy = topology
        .attributes
        .iter()
        .find(|it| it.name == POLICY_ATTRIBUTE);
    Ok(html! {
        p.legend {
            span.key.free {} "free" span.key.taken {} "taken" span.key.reserved {} "reserved"
            @if let Some(policy) = policy { span.muted { "Topology manager: " (said(&policy.value)) } }
        }
        div.zones { @for it in &topology.zones { (zone(it)) } }
    })
}

fn zone(zone: &Zone) -> Markup {
    html! { div.zone { h3 { (said(&zone.name)) } @for it in &zone.resources { (resource(it)) } } }
}

fn resource(resource: &ZoneResource) -> Markup {
    let [capacity, allocatable, available] = resource.units();
    let (reserved, taken) = (
        capacity.saturating_sub(allocatable),
        allocatable.saturating_sub(available),
    );
    let parts = [
        ("reserved", reserved),
        ("taken", taken),
        ("free", available),
    ];
    let is_in_bytes = ZoneResource::is_in_bytes(&resource.name);
    let amount = |units: u64| match (is_in_bytes, units >> 30) {
        (false, _) => units.to_string(),
        (true, 0) => format!("{} MiB", units >> 20),
        (true, _) => format!("{:.1} GiB", units as f64 / f64::from(1 << 30)),
    };
    let whole = reserved.saturating_add(taken).saturating_add(available);
    html! {
        div.resource {
            p {
                strong { (said(&resource.name)) } " "
                span { (amount(available)) " free, " (amount(taken)) " taken" @if reserved > 0 { ", " (amount(reserved)) " reserved" } }
            }
            @if is_in_bytes || whole > CELLS {
                (view::bar(whole, &parts))
            } @else {
                div.cells aria-hidden="true" { @for (class, count) in parts { @for _ in 0..count { span.key.(class) {} } } }
            }
        }
    }
}

async fn tuning(guest: &Connection, node: &str) -> Result<Markup> {
    let status = guest
        .get::<Profile>(tuned::NAMESPACE, node)
        .await?
        .and_then(|it| it.status)
        .unwrap_or_default();
    let mut settings = status.settings;
    settings.sort_by_key(|it| it.state == SettingState::Applied);
    let rows = settings.iter().map(|it| {
        let state = match it.state {
            SettingState::Applied => Tone::Good.badge("Applied"),
            SettingState::AwaitingReboot => Tone::Busy.badge("Waiting for a reboot"),
            SettingState::Refused => Tone::Bad.badge("Refused"),
        };
        let name = html! { (said(&it.name)) small { (said(&it.plugin)) } };
        [
            name,
            html! { code { (said(&it.value)) } },
            state,
            said(it.reason.as_deref().unwrap_or_default()),
        ]
    });
    Ok(view::table(
        ["Setting", "Value", "State", "Reason"],
        rows,
        "It reports no setting. A pool gets tuning through `spec.tuningConfig`.",
    ))
}
