//! `hostel plan` for manifests that are pasted. Nothing is applied.

use anyhow::{Result, ensure};
use hostel_api::manifest;
use hostel_packages::Toolchain;
use hostel_plan::{Action, Baseline, Input, Plan, PoolPlan, Reason};
use hostel_reconcile::describe;
use maud::{Markup, html};

use super::{Context, Page, Params};
use crate::{
    source::Source,
    view::{self, Tone, said, section, text},
};

/// A longer rollout is only counted.
const WAVES_DRAWN: u32 = 40;

pub(super) fn page(context: &Context) -> Page {
    let namespace = context.source.namespace.as_deref().unwrap_or("clusters");
    let controls = html! {
        form #plan {
            label.wide {
                "Manifests"
                textarea name="manifests" rows="12" spellcheck="false" required placeholder="Paste YAML or JSON, or drop files here" {}
            }
            label { "Or choose files" input type="file" multiple accept=".yaml,.yml,.json"; }
            label { "Namespace, where none is named" input name="namespace" value=(namespace) required; }
            button.primary { "Show the plan" }
        }
        div #result aria-live="polite" { (view::empty("See what a change would replace before you apply it. Nothing is changed from here.")) }
    };
    Page {
        title: "Plan".to_owned(),
        controls: Some(controls),
        ..Page::default()
    }
}

pub async fn result(source: &Source, params: &Params, manifests: &[u8]) -> Markup {
    match make(source, params, manifests).await {
        Ok(plan) => show(&plan),
        Err(error) => html! { p.notice.bad { (said(&describe(error.as_ref()))) } },
    }
}

async fn make(source: &Source, params: &Params, manifests: &[u8]) -> Result<Plan> {
    let documents = manifest::parse("the manifests", manifests)?;
    ensure!(
        !documents.is_empty(),
        "the manifests hold no objects; paste a NodePool, a HostedCluster or a ConfigMap"
    );
    let input =
        Input::new(documents, params.namespace.trim())?.checking_backups(hostel_backup::check)?;
    let baseline = Baseline::live(&source.management, &input)
        .await?
        .with_programs(&Toolchain::from_env()?, &input)
        .await;
    Ok(hostel_plan::plan(
        &input,
        &baseline,
        jiff::Timestamp::now(),
    )?)
}

fn action(action: Action) -> Markup {
    let tone = match action {
        Action::None => Tone::Quiet,
        Action::Update | Action::Scale | Action::Create => Tone::Good,
        Action::InPlace | Action::Replace => Tone::Warning,
        Action::Delete | Action::Invalid => Tone::Bad,
    };
    tone.badge(action.as_str())
}

fn reasons(reasons: &[Reason], notes: &[String]) -> Markup {
    html! { @for it in reasons { div { (said(&it.text)) } } @for note in notes { small { (said(note)) } } }
}

fn extent(pool: &PoolPlan) -> Markup {
    html! {
        @if pool.nodes > 0 { (pool.nodes) }
        @if pool.waves > 0 { " in " (pool.waves) @if pool.waves == 1 { " wave" } @else { " waves" } }
        @if (1..=WAVES_DRAWN).contains(&pool.waves) {
            div.waves aria-hidden="true" { @for wave in 1..=pool.waves { span { (wave) } } }
        }
    }
}

fn show(plan: &Plan) -> Markup {
    let name =
        |namespace: &str, name: &str| html! { strong { (said(name)) } small { (said(namespace)) } };
    let mut pools = Vec::from_iter(&plan.pools);
    pools.sort_by_key(|it| std::cmp::Reverse(it.action));
    let total = |count: fn(&PoolPlan) -> u32| html! { span.figure { (plan.pools.iter().map(|it| u64::from(count(it))).sum::<u64>()) } };
    let pools = pools.into_iter().map(|it| {
        [
            name(&it.namespace, &it.name),
            action(it.action),
            extent(it),
            reasons(&it.reasons, &it.notes),
        ]
    });
    let clusters = plan.clusters.iter().map(|it| {
        let restarts =
            Vec::from_iter(it.restarts.iter().map(|it| it.component.as_str())).join(", ");
        [
            name(&it.namespace, &it.name),
            action(it.action),
            text(restarts),
            reasons(&it.reasons, &it.notes),
        ]
    });
    let waves = plan.waves.iter().map(|it| {
        let begins = said(it.waits_for.as_deref().unwrap_or("at once"));
        [
            text(it.number),
            name(&it.namespace, &it.policy),
            said(&it.clusters.join(", ")),
            begins,
        ]
    });
    html! {
        @if let Some(problem) = plan.first_problem() { p.notice.bad { (problem) } }
        (view::facts([
            ("Nodes replaced", total(|it| if it.action == Action::Replace { it.nodes } else { 0 })),
            ("Updated in place", total(|it| if it.action == Action::InPlace { it.nodes } else { 0 })),
            ("Added", total(|it| it.added)),
            ("Removed", total(|it| it.removed)),
        ]))
        (section("Pools", view::table(["Pool", "Action", "Nodes", "Why"], pools, "No pool is named or affected.")))
        @if !plan.clusters.is_empty() { (section("Control planes", view::table(["Cluster", "Action", "Restarts", "Why"], clusters, ""))) }
        @if !plan.waves.is_empty() { (section("Upgrade waves", view::table(["Wave", "Policy", "Clusters", "Begins"], waves, ""))) }
        @if let Some(why) = &plan.waves_unknown { p.notice.warning { "The waves are not shown: " (said(why)) } }
        @for object in &plan.skipped { p.muted { "Skipped " (said(object)) ": not a kind that pools use." } }
    }
}
