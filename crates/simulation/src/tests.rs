//! `HOSTEL_SIMULATION_HISTORIES` sets how many histories are run, from seed 0 on.
//! `HOSTEL_SIMULATION_SEED` runs that one alone, and prints all of its trace.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::history::History;
use crate::user::Scenario;
use crate::world::Tally;

const HISTORIES: u64 = 120;
const LINES_SHOWN: usize = 60;
const FAILURES_SHOWN: usize = 10;

/// What must occur in a run, besides each of the user's actions.
const EXPECTED: &[&str] = &[
    "fault: conflict",
    "fault: controller stalls",
    "fault: crash between reconciles",
    "fault: crash within a reconcile",
    "fault: reconcile on a stale cache",
    "fault: provider refuses",
    "fault: provider's reply lost",
    "fault: read fails",
    "fault: reply lost",
    "fault: watch stalls",
    "fault: write fails",
    "effect: Machine autoscaled away",
    "effect: Machine repaired",
    "effect: Machine rolled away",
    "effect: Machine scaled away",
    "effect: cap reached",
    "effect: component upgraded",
    "effect: edit planned",
    "effect: etcd is kept from starting empty",
    "effect: plan's numbers compared",
    "effect: node updated in place",
    "effect: pool bought",
    "effect: scaler holds back",
];

struct Outcome {
    failure: Option<String>,
    trace: Vec<String>,
    tally: Tally,
}

fn run(seed: u64) -> Outcome {
    let mut history = History::new(seed);
    let panicked = catch_unwind(AssertUnwindSafe(|| history.run())).is_err();
    let mut world = history.world();
    let violation = world
        .violation
        .take()
        .map(|(check, how)| format!("{check:?}: {how}"));
    Outcome {
        failure: violation.or(panicked.then(|| "a panic".to_owned())),
        trace: std::mem::take(&mut world.trace),
        tally: std::mem::take(&mut world.tally),
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} is {text:?}; set it to a whole number")),
    )
}

#[test]
fn every_history_keeps_the_budgets_and_settles() {
    if let Some(seed) = setting("HOSTEL_SIMULATION_SEED") {
        let outcome = run(seed);
        println!("{}", outcome.trace.join("\n"));
        return assert_eq!(outcome.failure, None);
    }
    let histories = setting("HOSTEL_SIMULATION_HISTORIES").unwrap_or(HISTORIES);
    let next = AtomicU64::new(0);
    let found = Mutex::new((Tally::new(), BTreeMap::new()));
    let work = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < histories
        {
            let outcome = run(seed);
            let (tally, failures) = &mut *found.lock().unwrap();
            for (what, count) in outcome.tally {
                *tally.entry(what).or_default() += count;
            }
            failures.extend(
                outcome
                    .failure
                    .map(|failure| (seed, (failure, outcome.trace))),
            );
            if failures.len() >= FAILURES_SHOWN {
                break;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (tally, failures) = found.into_inner().unwrap();
    if let Some((seed, (_, trace))) = failures.first_key_value() {
        let end = &trace[trace.len().saturating_sub(LINES_SHOWN)..];
        println!("The end of seed {seed}:\n{}\n", end.join("\n"));
    }
    let failures = Vec::from_iter(
        failures
            .iter()
            .map(|(seed, (how, _))| format!("seed {seed}: {how}")),
    );
    assert!(
        failures.is_empty(),
        "{}\nTo replay one: HOSTEL_SIMULATION_SEED=<seed> cargo test -p hostel-simulation every_history",
        failures.join("\n")
    );

    println!("{histories} histories");
    for (what, count) in &tally {
        println!("{count:>9} {what}");
    }
    let actions = Scenario::IN_TURN.into_iter().flat_map(Scenario::actions);
    let actions = actions.map(|(what, ..)| what);
    let missing = Vec::from_iter(
        actions
            .chain(EXPECTED)
            .filter(|it| !tally.contains_key(*it)),
    );
    assert!(
        missing.is_empty(),
        "these never occurred, so run more histories: {missing:?}"
    );
}

#[test]
fn a_seed_is_a_history() {
    let traces = || Vec::from_iter((0..5).map(|seed| run(seed).trace));
    // Another thread has other hash keys, so an order that depends on them shows.
    let (first, again) = (traces(), std::thread::spawn(traces).join().unwrap());
    assert!(first == again, "the same seeds gave other histories");
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}
