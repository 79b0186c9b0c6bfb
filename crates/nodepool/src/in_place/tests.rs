use hostel_api::node_update::{NodeUpdate, State};
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use super::plan::{Member, Outcome, Plan, Pool, plan};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn idle(revision: &str) -> NodeUpdate {
    NodeUpdate {
        current: Some(revision.into()),
        ready: true,
        since: Some(NOW),
        ..NodeUpdate::default()
    }
}

fn down(revision: &str) -> NodeUpdate {
    NodeUpdate {
        ready: false,
        ..idle(revision)
    }
}

fn moving(state: State, desired: &str, reason: &str) -> NodeUpdate {
    NodeUpdate {
        desired: Some(desired.into()),
        state,
        reason: reason.into(),
        ..idle("a")
    }
}

/// A pool whose target is `b`.
fn pool(max_unavailable: usize, nodes: impl IntoIterator<Item = NodeUpdate>) -> Pool {
    let member = |(node, index)| Member {
        name: format!("n{index}"),
        boots_target: false,
        node: Some(node),
    };
    let members: Vec<_> = nodes.into_iter().zip(0..).map(member).collect();
    Pool {
        target: "b".into(),
        max_unavailable,
        replicas: members.len(),
        paused: false,
        members,
    }
}

fn told(pool: &Pool) -> Vec<usize> {
    plan(pool, NOW).tell
}

fn says(pool: &Pool) -> String {
    match plan(pool, NOW).outcome {
        Outcome::Finished => "finished".into(),
        Outcome::InProgress(text) => text,
        Outcome::Halted(text) => format!("FAILED {text}"),
    }
}

#[test]
fn as_many_start_as_the_budget_has_room_for() {
    assert_eq!(told(&pool(2, vec![idle("a"); 5])), [0, 1]);
    assert_eq!(told(&pool(9, [idle("a"), idle("b")])), [0]);
    assert_eq!(
        told(&pool(
            2,
            [idle("a"), idle("a"), moving(State::Done, "b", "")]
        )),
        [0]
    );
}

#[test]
fn nodes_that_are_down_or_missing_use_up_the_budget() {
    let blocked = pool(1, [idle("a"), down("b")]);
    assert_eq!(told(&blocked), [0; 0]);
    assert_eq!(
        says(&blocked),
        "1 of 2 nodes updated; waiting for n1 to be Ready (maxUnavailable is 1)"
    );
    let short = Pool {
        replicas: 2,
        ..pool(1, [idle("a")])
    };
    assert_eq!(told(&short), [0; 0]);
    assert_eq!(
        says(&short),
        "0 of 1 nodes updated; waiting for missing Machines (maxUnavailable is 1)"
    );
}

#[test]
fn an_outdated_node_that_is_down_goes_first_but_an_outage_starts_no_stampede() {
    assert_eq!(told(&pool(1, [idle("a"), down("a")])), [1]);
    assert_eq!(told(&pool(2, vec![down("a"); 5])), [0, 1]);
}

#[test]
fn one_degraded_node_halts_the_pool_and_follows_a_correction() {
    let mut halted = pool(
        3,
        [
            idle("a"),
            moving(State::Degraded, "b", "disk\nfull"),
            idle("b"),
        ],
    );
    assert_eq!(told(&halted), [0; 0]);
    assert_eq!(
        says(&halted),
        "FAILED 1 of 3 nodes updated; halted by n1 (disk full); correct or revert the change, or delete the Machine"
    );
    halted.target = "a".into();
    assert_eq!(told(&halted), [1]);
}

#[test]
fn a_paused_pool_starts_nothing_and_lets_the_started_finish() {
    let paused = Pool {
        paused: true,
        ..pool(2, [idle("a"), moving(State::Working, "b", "draining")])
    };
    let Plan { tell, updating, .. } = plan(&paused, NOW);
    assert_eq!((tell, updating), (vec![], vec![1]));
    assert_eq!(
        says(&paused),
        "0 of 2 nodes updated; updating n1 (draining)"
    );
}

#[test]
fn a_machine_that_is_still_joining_holds_the_end_back_only_if_it_is_outdated() {
    let mut joining = pool(
        1,
        [
            idle("b"),
            NodeUpdate {
                current: None,
                ..idle("a")
            },
        ],
    );
    assert_eq!(
        says(&joining),
        "1 of 2 nodes updated; waiting for n1 to report"
    );
    joining.members[1].boots_target = true;
    assert_eq!(says(&joining), "finished");
}

#[test]
fn a_rebooting_node_is_shielded_from_repair_for_a_while() {
    let rebooting = |since| NodeUpdate {
        ready: false,
        since: Some(since),
        ..moving(State::Working, "b", "")
    };
    let shields = |node, now| {
        let plan = plan(&pool(1, [node]), now);
        (plan.shielded.len(), plan.review_at)
    };
    let deadline = NOW + SignedDuration::from_mins(15);
    assert_eq!(shields(idle("a"), NOW), (1, None));
    assert_eq!(shields(rebooting(NOW), NOW), (1, Some(deadline)));
    assert_eq!(shields(rebooting(NOW), deadline), (0, None));
    assert_eq!(
        shields(rebooting(NOW + SignedDuration::from_hours(9)), NOW),
        (0, None)
    );
    assert_eq!(
        shields(down("a"), NOW),
        (0, None),
        "it was down before it was told"
    );
}

#[test]
fn what_nodes_say_is_bounded() {
    let text = says(&pool(
        1,
        vec![moving(State::Degraded, "b", &"é".repeat(100_000)); 500],
    ));
    assert!(text.len() < 2500 && text.contains("and 497 more"), "{text}");
}

#[derive(Clone, Debug)]
enum Event {
    /// A reconcile that dies after telling this many nodes.
    Pass(usize),
    AgentStep(usize),
    Fail(usize),
    FlipReady(usize),
    Target(&'static str),
    Budget(usize),
    Pause(bool),
    AddMachine,
    DeleteMachine(usize),
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let node = || 0..8usize;
    let event = prop_oneof![
        6 => node().prop_map(Event::Pass),
        9 => node().prop_map(Event::AgentStep),
        1 => node().prop_map(Event::Fail),
        1 => node().prop_map(Event::FlipReady),
        2 => proptest::sample::select(["a", "b", "c"].as_slice()).prop_map(Event::Target),
        1 => (1..4usize).prop_map(Event::Budget),
        1 => any::<bool>().prop_map(Event::Pause),
        1 => Just(Event::AddMachine),
        1 => node().prop_map(Event::DeleteMachine),
    ];
    proptest::collection::vec(event, 0..120)
}

/// Joins, or takes the next step of its update.
fn agent_step(member: &mut Member) {
    let node = member.node.get_or_insert_with(|| idle("a"));
    match (node.is_under_way(), node.state, node.ready) {
        (false, ..) => {}
        (true, State::Done, _) => node.state = State::Working,
        (true, _, true) => node.ready = false,
        (true, _, false) => {
            let desired = node.desired.clone();
            *node = NodeUpdate {
                current: desired.clone(),
                desired,
                ..idle("")
            };
        }
    }
}

fn count(pool: &Pool, holds: impl Fn(&NodeUpdate) -> bool) -> usize {
    pool.members
        .iter()
        .filter_map(|member| member.node.as_ref())
        .filter(|node| holds(node))
        .count()
}

/// Runs a reconcile, and checks what it did by counting afresh.
fn checked_pass(pool: &mut Pool, writes: usize) {
    let serving = |pool: &Pool| count(pool, |node| node.ready && !node.is_under_way());
    let updating = |pool: &Pool| count(pool, NodeUpdate::is_under_way);
    let before = pool.clone();
    let Plan {
        tell,
        updating: readers,
        ..
    } = plan(pool, NOW);
    for index in tell.iter().take(writes) {
        assert!(readers.contains(index));
        pool.members[*index].node.as_mut().unwrap().desired = Some(pool.target.clone());
    }
    let floor = pool.replicas.saturating_sub(pool.max_unavailable);
    assert!(serving(pool) >= serving(&before).min(floor));
    assert!(updating(pool) <= updating(&before).max(pool.max_unavailable));
    if before.paused || count(&before, |node| node.state == State::Degraded) > 0 {
        assert!(updating(pool) <= updating(&before));
    }
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(256))]

    #[test]
    fn the_budget_holds_under_any_order_of_events_and_the_pool_converges(size in 1..7usize, events in events()) {
        let mut pool = pool(1, vec![idle("a"); size]);
        for event in events {
            let size = pool.members.len();
            let mut on_node = |index: usize, change: fn(&mut NodeUpdate)| {
                pool.members[index % size].node.iter_mut().for_each(change);
            };
            match event {
                Event::Fail(index) => on_node(index, |n| if n.is_under_way() { n.state = State::Degraded }),
                Event::FlipReady(index) => on_node(index, |node| node.ready ^= true),
                Event::Pass(writes) => checked_pass(&mut pool, writes),
                Event::AgentStep(index) => agent_step(&mut pool.members[index % size]),
                Event::Target(revision) => pool.target = revision.into(),
                Event::Budget(budget) => pool.max_unavailable = budget,
                Event::Pause(paused) => pool.paused = paused,
                Event::AddMachine => {
                    pool.members.push(Member { name: "new".into(), boots_target: false, node: None });
                    pool.replicas = pool.replicas.max(size + 1);
                }
                Event::DeleteMachine(index) if size > 1 => drop(pool.members.remove(index % size)),
                Event::DeleteMachine(_) => {}
            }
        }

        (pool.paused, pool.replicas) = (false, pool.members.len());
        pool.members.iter_mut().filter_map(|member| member.node.as_mut()).for_each(|node| node.ready = true);
        for _ in 0..5 * (pool.replicas + 1) {
            checked_pass(&mut pool, usize::MAX);
            pool.members.iter_mut().for_each(agent_step);
        }
        let settled = Plan { tell: vec![], updating: vec![], shielded: vec![], outcome: Outcome::Finished, review_at: None };
        prop_assert_eq!(plan(&pool, NOW), settled);
        prop_assert_eq!(count(&pool, |node| node.current.as_ref() == Some(&pool.target)), pool.replicas);
    }
}
