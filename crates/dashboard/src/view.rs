//! The pieces that pages are made of.

use anyhow::Result;
use hostel_api::{conditions::Condition, version::KubeVersion};
use hostel_fleet::{ClusterView, PoolView, Standing, State};
use hostel_reconcile::{describe, one_line};
use jiff::{Timestamp, tz::TimeZone};
use maud::{Markup, html};

/// Each has a sign beside its colour.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Warning,
    Busy,
    Quiet,
    Good,
}

impl Tone {
    pub fn of(state: State) -> Self {
        match state {
            State::Blocked => Self::Bad,
            State::Degraded => Self::Warning,
            State::Pending | State::Updating | State::Deleting => Self::Busy,
            State::Waiting | State::Asleep => Self::Quiet,
            State::Ready => Self::Good,
        }
    }

    pub fn class(self) -> &'static str {
        self.class_and_sign().0
    }

    fn class_and_sign(self) -> (&'static str, &'static str) {
        match self {
            Self::Bad => ("bad", "✕"),
            Self::Warning => ("warning", "▲"),
            Self::Busy => ("busy", "◐"),
            Self::Quiet => ("quiet", "○"),
            Self::Good => ("good", "✓"),
        }
    }

    pub fn badge(self, word: &str) -> Markup {
        let (class, sign) = self.class_and_sign();
        html! { span.badge.(class) { span aria-hidden="true" { (sign) } " " (word) } }
    }
}

pub fn state(state: State) -> Markup {
    Tone::of(state).badge(&format!("{state:?}"))
}

/// Text that came from a cluster, without the characters that would reorder or hide what is around it.
pub fn said(text: &str) -> Markup {
    html! { bdi.said { (one_line(text)) } }
}

pub fn section(title: &str, body: Markup) -> Markup {
    html! { section { h2 { (title) } (body) } }
}

pub fn empty(text: &str) -> Markup {
    // What stands between backticks is a command.
    html! { p.empty { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } } }
}

/// The part, or why it cannot be shown.
pub fn part(body: Result<Markup>) -> Markup {
    body.unwrap_or_else(|error| {
        let is_forbidden = error.downcast_ref::<hostel_reconcile::Error>().is_some_and(|it| it.code == Some(403));
        html! {
            p.empty {
                "This cannot be shown: " (said(&describe(error.as_ref()))) "."
                @if is_forbidden { " Ask an administrator for that right, or start the dashboard with another kubeconfig." }
            }
        }
    })
}

/// On a narrow screen each row becomes a card, whose cells are named by `data-label`.
pub fn table<const N: usize>(
    columns: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
    if_none: &str,
) -> Markup {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return empty(if_none);
    }
    html! {
        table {
            thead { tr { @for column in columns { th scope="col" { (column) } } } }
            tbody { @for row in rows { tr { @for (cell, column) in row.into_iter().zip(columns) { td data-label=(column) { (cell) } } } } }
        }
    }
}

pub fn facts(facts: impl IntoIterator<Item = (&'static str, Markup)>) -> Markup {
    html! { dl.facts { @for (name, value) in facts { @if !value.0.is_empty() { div { dt { (name) } dd { (value) } } } } } }
}

pub fn text(text: impl ToString) -> Markup {
    html! { (text.to_string()) }
}

/// How long ago, or how soon.
pub fn time(time: Timestamp) -> Markup {
    let seconds = Timestamp::now().as_second() - time.as_second();
    let span = match seconds.unsigned_abs() {
        ..60 => "under a minute".to_owned(),
        span @ ..7200 => format!("{} min", span / 60),
        span @ ..172_800 => format!("{} hours", span / 3600),
        span @ ..63_072_000 => format!("{} days", span / 86_400),
        span => format!("{} years", span / 31_536_000),
    };
    html! { time datetime=(time) title=(time) { @if seconds < 0 { "in " (span) } @else { (span) " ago" } } }
}

/// What it waits for, and its warnings.
pub fn notices(standing: &Standing) -> Markup {
    html! {
        @if let Some(why) = &standing.waiting_for { p.notice.(Tone::of(standing.state).class()) { (said(why)) } }
        @for warning in &standing.warnings { p.notice.warning { strong { "Warning: " } (said(warning)) } }
    }
}

pub fn conditions(all: &[Condition]) -> Markup {
    let rows = all.iter().map(|it| {
        let changed = time(it.last_transition_time.0);
        [
            text(&it.type_),
            html! { (it.status) @if it.reason != "AsExpected" { small { (it.reason) } } },
            said(&it.message),
            changed,
        ]
    });
    table(
        ["Condition", "Status", "Message", "Since"],
        rows,
        "The operator has reported nothing yet. Check that it runs.",
    )
}

/// Each of `parts` has a class and an amount. What is left of `whole` stays empty.
pub fn bar(whole: u64, parts: &[(&str, u64)]) -> Markup {
    let mut end = 0.0;
    let rectangles = parts.iter().map(|(class, amount)| {
        let (start, width) = (end, *amount as f64 * 100.0 / whole.max(1) as f64);
        end += width;
        html! { rect.(class) x=(format!("{start:.2}%")) width=(format!("{width:.2}%")) height="100%" {} }
    });
    html! { svg.bar aria-hidden="true" { @for rectangle in rectangles { (rectangle) } } }
}

pub fn version(cluster: &ClusterView) -> Markup {
    let Some(version) = cluster
        .version
        .as_ref()
        .and_then(|it| it.parse::<KubeVersion>().ok())
    else {
        return html! {};
    };
    let has_ended = version.has_ended(TimeZone::UTC.to_datetime(Timestamp::now()).date());
    html! { (version) @if has_ended { small { "past end of life" } } @else if let Some(end) = version.end_of_life() { small { "until " (end) } } }
}

pub fn nodes<'a>(pools: impl IntoIterator<Item = &'a PoolView>) -> Markup {
    let count = |(ready, wanted): (i64, i64), it: &PoolView| {
        (
            ready + i64::from(it.ready_replicas),
            wanted + i64::from(it.replicas.unwrap_or(it.ready_replicas)),
        )
    };
    let (ready, wanted) = pools.into_iter().fold((0, 0), count);
    html! { @if ready == 0 && wanted == 0 { span.muted { "None" } } @else { (ready) " of " (wanted) } }
}

pub fn backup(cluster: &ClusterView) -> Markup {
    html! {
        @match &cluster.backup {
            None => span.muted { "Not scheduled" },
            Some(backup) => {
                @if let Some(last) = &backup.last { (time(last.0)) } @else { "None yet" }
                @if backup.failure.is_some() { " " (Tone::Bad.badge("Failing")) }
            }
        }
    }
}

pub fn wave(cluster: &ClusterView) -> Markup {
    html! { @if let Some(upgrade) = &cluster.upgrade { "Wave " (upgrade.wave) small { (format!("{:?}", upgrade.state)) } } }
}
