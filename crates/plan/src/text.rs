//! A plan for a terminal. Colours appear only where standard output shows them.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use console::Style;

use crate::report::{Action, Plan, PoolPlan, Reason};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for cluster in self
            .clusters
            .iter()
            .filter(|it| it.action != Action::None || !it.notes.is_empty())
        {
            let title = format!("HostedCluster {}/{}", cluster.namespace, cluster.name);
            let extent = match (cluster.action, cluster.restarts.len()) {
                (Action::Update, 0) => ", restarts nothing".to_owned(),
                (Action::Update, many) => format!(", restarts {}", count(many as u64, "component")),
                _ => String::new(),
            };
            let restarts = (cluster.restarts.iter()).map(|it| {
                (
                    "restarts",
                    format!("{}, for {}", it.component, it.fields.join(", ")),
                )
            });
            block(
                f,
                &title,
                cluster.action,
                &extent,
                &cluster.reasons,
                restarts.chain(cluster.notes.iter().map(|note| ("note", note.clone()))),
            )?;
        }
        let mut pools: Vec<_> = self.pools.iter().collect();
        pools.sort_by_key(|pool| Reverse(pool.action));
        for pool in pools {
            let title = format!("NodePool {}/{}", pool.namespace, pool.name);
            block(
                f,
                &title,
                pool.action,
                &extent(pool),
                &pool.reasons,
                pool.notes.iter().map(|note| ("note", note.clone())),
            )?;
        }
        for waves in self
            .waves
            .chunk_by(|a, b| (&a.namespace, &a.policy) == (&b.namespace, &b.policy))
        {
            let Some(first) = waves.first() else { continue };
            let title = Style::new().bold().apply_to(printable(&format!(
                "ClusterPolicy {}/{}",
                first.namespace, first.policy
            )));
            writeln!(
                f,
                "{title}: upgrades in {}",
                count(waves.len() as u64, "wave")
            )?;
            for wave in waves {
                writeln!(
                    f,
                    "  {:<8}  {}",
                    format!("wave {}", wave.number),
                    printable(&wave.clusters.join(", "))
                )?;
            }
            if let Some(why) = &first.waits_for {
                writeln!(f, "  note      {}", printable(why))?;
            }
            writeln!(f)?;
        }
        if let Some(why) = &self.waves_unknown {
            writeln!(f, "The waves are not shown: {}", printable(why))?;
        }
        for object in &self.skipped {
            writeln!(
                f,
                "Skipped {}: not a kind that pools use.",
                printable(object)
            )?;
        }
        for object in &self.unlisted {
            writeln!(
                f,
                "Only in --from, and kept without --prune: {}",
                printable(object)
            )?;
        }
        for object in &self.pruned {
            writeln!(f, "Pruned: {}", printable(object))?;
        }
        self.summary(f)
    }
}

impl Plan {
    /// The first reason why something is invalid, as one line.
    pub fn first_problem(&self) -> Option<String> {
        let clusters = (self.clusters.iter()).map(|it| ("HostedCluster", &it.name, &it.reasons));
        let pools = (self.pools.iter()).map(|it| ("NodePool", &it.name, &it.reasons));
        clusters.chain(pools).find_map(|(kind, name, reasons)| {
            let reason = reasons.iter().find(|it| it.action == Action::Invalid)?;
            Some(printable(&format!(
                "{kind} {name} is invalid: {}",
                reason.text
            )))
        })
    }

    fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pools.is_empty() {
            return writeln!(f, "No pool is named or affected.");
        }
        let mut tally = BTreeMap::<Action, u64>::new();
        let mut disturbed = 0;
        for pool in &self.pools {
            *tally.entry(pool.action).or_default() += 1;
            if pool.waves > 0 {
                disturbed += u64::from(pool.nodes);
            }
        }
        let tally = tally.iter().rev().map(|(action, pools)| match action {
            Action::None => format!("{pools} unchanged"),
            _ => format!("{pools} {}", action.as_str()),
        });
        let removed = match self.pools.iter().map(|pool| u64::from(pool.removed)).sum() {
            0 => String::new(),
            nodes => format!(" {} removed.", count(nodes, "node")),
        };
        writeln!(
            f,
            "{}: {}. Rollouts disturb {}.{removed}",
            count(self.pools.len() as u64, "pool"),
            tally.collect::<Vec<_>>().join(", "),
            count(disturbed, "node"),
        )
    }
}

fn block(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    action: Action,
    extent: &str,
    reasons: &[Reason],
    remarks: impl Iterator<Item = (&'static str, String)>,
) -> fmt::Result {
    let title = Style::new().bold().apply_to(printable(title));
    writeln!(
        f,
        "{title}: {}{extent}",
        style(action).apply_to(action.as_str())
    )?;
    for Reason { action, text } in reasons {
        let tag = style(*action).apply_to(action.as_str());
        writeln!(f, "  {tag:<8}  {}", printable(text))?;
    }
    for (tag, text) in remarks {
        writeln!(f, "  {tag:<8}  {}", printable(&text))?;
    }
    writeln!(f)
}

fn extent(pool: &PoolPlan) -> String {
    let nodes = count(pool.nodes.into(), "node");
    match (pool.action, pool.nodes, pool.waves) {
        (Action::None | Action::Invalid, ..) | (Action::Update, 0, _) => String::new(),
        (Action::Update, ..) => format!(", reaches {nodes}"),
        (Action::Scale, ..) => match (pool.added, pool.removed) {
            (_, 0) => format!(" up by {nodes}"),
            (0, _) => format!(" down by {nodes}"),
            _ => format!(" up or down by {nodes}"),
        },
        (_, _, 0) => format!(", {nodes}"),
        (_, _, waves) => format!(", {nodes} in {}", count(waves.into(), "wave")),
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn style(action: Action) -> Style {
    match action {
        Action::None => Style::new().dim(),
        Action::Update | Action::Scale | Action::Create => Style::new().green(),
        Action::InPlace => Style::new().yellow(),
        Action::Replace | Action::Delete | Action::Invalid => Style::new().red(),
    }
}

/// Text from a manifest must not be able to move the cursor or forge a line of the plan.
fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}
