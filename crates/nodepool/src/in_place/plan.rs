//! Which nodes of a pool may update now. Pure.

use hostel_api::node_update::{NodeUpdate, State};
use hostel_reconcile::quote;
use jiff::{SignedDuration, Timestamp};

/// How long a node may be down for its update before it is treated as broken.
const REBOOT_ALLOWANCE: SignedDuration = SignedDuration::from_mins(15);
const NODES_NAMED: usize = 3;

/// A pool that updates in place, as its MachineSet describes it.
#[derive(Clone, Debug)]
pub struct Pool {
    pub target: String,
    pub max_unavailable: usize,
    pub replicas: usize,
    pub paused: bool,
    /// Without the Machines that are being deleted.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// The Node's name, or until there is one the Machine's.
    pub name: String,
    /// Whether the Machine was made with the target's user data.
    pub boots_target: bool,
    pub node: Option<NodeUpdate>,
}

impl Member {
    fn is_updating(&self) -> bool {
        self.node.as_ref().is_some_and(NodeUpdate::is_under_way)
    }

    pub fn is_available(&self) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| node.ready && !node.is_under_way())
    }

    /// By the node's word, or until it has spoken by its Machine's.
    pub fn runs(&self, target: &str) -> bool {
        let reported = self.node.as_ref().and_then(|node| node.current.as_deref());
        !self.is_updating() && reported.map_or(self.boots_target, |current| current == target)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    InProgress(String),
    Halted(String),
}

/// Members are given by their index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Those to be told the target now.
    pub tell: Vec<usize>,
    /// Those that are updating once they are told, and so may read the target's user data.
    pub updating: Vec<usize>,
    /// Those that health checks must leave alone.
    pub shielded: Vec<usize>,
    pub outcome: Outcome,
    /// When a shield runs out.
    pub review_at: Option<Timestamp>,
}

pub fn plan(pool: &Pool, now: Timestamp) -> Plan {
    let nodes = pool.members.iter().enumerate();
    let nodes: Vec<_> = nodes
        .filter_map(|(i, member)| Some((i, member.node.as_ref()?)))
        .collect();
    let under_way = nodes.iter().filter(|(_, node)| node.is_under_way());

    // A node in mid-update is disturbed already, so it follows a new target even in a halted
    // pool. That is how a corrected or reverted configuration recovers it.
    let astray = under_way
        .clone()
        .filter(|(_, node)| node.desired.as_ref() != Some(&pool.target));
    let halted = nodes.iter().any(|(_, node)| node.state == State::Degraded);
    let starting = if halted || pool.paused {
        Vec::new()
    } else {
        choose(pool, &nodes)
    };
    let tell = astray
        .map(|(index, _)| *index)
        .chain(starting.iter().copied())
        .collect();
    let mut updating: Vec<_> = under_way.map(|(index, _)| *index).chain(starting).collect();
    updating.sort_unstable();

    let (mut shielded, mut review_at) = (Vec::new(), None);
    for (index, node) in nodes
        .iter()
        .filter(|(index, _)| updating.binary_search(index).is_ok())
    {
        let down_until = reboot_deadline(node, now);
        if node.ready || down_until.is_some() {
            shielded.push(*index);
        }
        review_at = review_at.into_iter().chain(down_until).min();
    }
    Plan {
        outcome: outcome(pool, &updating),
        tell,
        updating,
        shielded,
        review_at,
    }
}

/// The outdated nodes that the budget has room for.
fn choose(pool: &Pool, nodes: &[(usize, &NodeUpdate)]) -> Vec<usize> {
    let is_outdated = |node: &NodeUpdate| {
        !node.is_under_way()
            && node
                .current
                .as_ref()
                .is_some_and(|current| *current != pool.target)
    };
    let outdated = |ready| {
        let chosen = nodes
            .iter()
            .filter(move |(_, node)| is_outdated(node) && node.ready == ready);
        chosen.map(|(index, _)| *index)
    };
    let updating = pool
        .members
        .iter()
        .filter(|member| member.is_updating())
        .count();
    let spare = pool.max_unavailable.saturating_sub(unavailable(pool));
    // Updating a node that is down costs nothing more, and may mend it. Still no more than the
    // budget update at once: after an outage of the control plane, all nodes look down.
    let candidates = outdated(false).chain(outdated(true).take(spare));
    candidates
        .take(pool.max_unavailable.saturating_sub(updating))
        .collect()
}

/// Machines that are missing or have not joined count too.
fn unavailable(pool: &Pool) -> usize {
    let available = pool
        .members
        .iter()
        .filter(|member| member.is_available())
        .count();
    pool.replicas.max(pool.members.len()) - available
}

/// Until when a node that is down for its update gets the benefit of the doubt, if it still does.
fn reboot_deadline(node: &NodeUpdate, now: Timestamp) -> Option<Timestamp> {
    let since = node
        .since
        .filter(|_| !node.ready && node.state != State::Done)?;
    let deadline = since.checked_add(REBOOT_ALLOWANCE).ok()?;
    // A time far in the future must not buy the node a shield for ever.
    (now < deadline && now.duration_until(since) < REBOOT_ALLOWANCE).then_some(deadline)
}

fn outcome(pool: &Pool, updating: &[usize]) -> Outcome {
    let members = || pool.members.iter();
    let done = members().filter(|member| member.runs(&pool.target)).count();
    if done == pool.members.len() {
        return Outcome::Finished;
    }
    let is_degraded = |m: &&Member| m.node.as_ref().is_some_and(|n| n.state == State::Degraded);
    let count = format!("{done} of {} nodes updated", pool.members.len());
    if members().any(|member| is_degraded(&member)) {
        return Outcome::Halted(format!(
            "{count}; halted by {}; correct or revert the change, or delete the Machine",
            list(members().filter(is_degraded))
        ));
    }
    let doing = if !updating.is_empty() {
        format!(
            "updating {}",
            list(updating.iter().filter_map(|index| pool.members.get(*index)))
        )
    } else if pool.paused {
        "paused".to_owned()
    } else if members().any(|member| !member.is_available()) {
        let down = list(members().filter(|member| !member.is_available()));
        format!(
            "waiting for {down} to be Ready (maxUnavailable is {})",
            pool.max_unavailable
        )
    } else if pool.members.len() < pool.replicas {
        format!(
            "waiting for missing Machines (maxUnavailable is {})",
            pool.max_unavailable
        )
    } else {
        format!(
            "waiting for {} to report",
            list(members().filter(|m| !m.runs(&pool.target)))
        )
    };
    Outcome::InProgress(format!("{count}; {doing}"))
}

fn list<'a>(mut members: impl Iterator<Item = &'a Member>) -> String {
    let describe =
        |member: &Member| match quote(member.node.as_ref().map_or("", |node| &node.reason)) {
            reason if reason.is_empty() => member.name.clone(),
            reason => format!("{} ({reason})", member.name),
        };
    let named: Vec<_> = members.by_ref().take(NODES_NAMED).map(describe).collect();
    match members.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
