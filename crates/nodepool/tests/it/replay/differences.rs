//! The deliberate differences, read from the table in which users are told of them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use regex::Regex;

use super::facts::Facts;

const DOCUMENT: &str = include_str!("../../../../../docs/reference/compatibility.md");

/// One fact of one row, at one step or everywhere.
struct Difference {
    at: Option<(String, u32)>,
    written: String,
    /// Matches `name=value`, with hostel's value.
    pattern: Regex,
    seen: AtomicBool,
}

pub struct Differences(Vec<Difference>);

impl Differences {
    pub fn documented() -> Self {
        let section = DOCUMENT
            .split("\n## ")
            .find(|it| it.starts_with("Recorded scenarios"))
            .unwrap();
        let mut differences = Vec::new();
        for row in section
            .lines()
            .filter(|line| line.starts_with("| ") && line.contains('`'))
        {
            let cells = Vec::from_iter(row.split('|').map(str::trim));
            let ["", scenarios, _, facts, ""] = cells[..] else {
                panic!("not three cells: {row}")
            };
            for at in places(scenarios) {
                differences.extend(facts.split('`').skip(1).step_by(2).map(|fact| {
                    Difference {
                        at: at.clone(),
                        written: format!("{fact} at {at:?}"),
                        pattern: Regex::new(&format!(
                            "^{}$",
                            regex::escape(fact).replace(r"\*", ".*")
                        ))
                        .unwrap(),
                        seen: AtomicBool::new(false),
                    }
                }));
            }
        }
        Self(differences)
    }

    /// Passes if `ours` differs from `recorded` in just the ways that are listed for the step.
    pub fn check(
        &self,
        scenario: &str,
        step: u32,
        recorded: &Facts,
        ours: &Facts,
    ) -> Result<(), String> {
        let here = Some((scenario.to_owned(), step));
        let listed = Vec::from_iter(self.0.iter().filter(|it| it.at.is_none() || it.at == here));
        let value =
            |facts: &Facts, key: &str| facts.get(key).cloned().unwrap_or("absent".to_owned());
        let keys = BTreeSet::from_iter(recorded.keys().chain(ours.keys()));
        let found = keys
            .into_iter()
            .filter(|key| recorded.get(*key) != ours.get(*key));
        let found = Vec::from_iter(
            found.map(|key| (format!("{key}={}", value(ours, key)), value(recorded, key))),
        );
        let occurs = |it: &Difference| found.iter().any(|(fact, _)| it.pattern.is_match(fact));

        let unlisted = found
            .iter()
            .filter(|(fact, _)| !listed.iter().any(|it| it.pattern.is_match(fact)));
        let unlisted =
            unlisted.map(|(fact, recorded)| format!("  {fact}, recorded as {recorded}\n"));
        let missing = listed.iter().filter(|it| it.at.is_some() && !occurs(it));
        let report: String = unlisted
            .chain(missing.map(|it| format!("  no {}\n", it.written)))
            .collect();
        if !report.is_empty() {
            return Err(format!("{scenario} step {step}:\n{report}"));
        }
        listed
            .iter()
            .filter(|it| occurs(it))
            .for_each(|it| it.seen.store(true, Ordering::Relaxed));
        Ok(())
    }

    pub fn unseen(&self) -> Vec<&str> {
        let unseen = self.0.iter().filter(|it| !it.seen.load(Ordering::Relaxed));
        unseen.map(|it| it.written.as_str()).collect()
    }
}

/// Reads `any`, or a list such as `defaults 1, deletion 2-3`.
fn places(cell: &str) -> Vec<Option<(String, u32)>> {
    if cell == "any" {
        return vec![None];
    }
    let steps = cell.split(", ").flat_map(|place| {
        let (scenario, steps) = place.split_once(' ').unwrap();
        let (first, last) = steps.split_once('-').unwrap_or((steps, steps));
        (first.parse().unwrap()..=last.parse().unwrap())
            .map(|step| Some((scenario.to_owned(), step)))
    });
    steps.collect()
}

#[test]
fn a_step_fails_on_an_unlisted_difference_and_on_a_listed_one_that_is_gone() {
    let ready = |verdict: &str| Facts::from([("condition.Ready".to_owned(), verdict.to_owned())]);
    let (recorded, ours) = (ready("True/AsExpected"), ready("False/Deleting"));
    let check = |scenario, ours| Differences::documented().check(scenario, 3, &recorded, ours);
    assert_eq!(check("first-rollout", &recorded), Ok(()));
    assert!(
        check("first-rollout", &ours)
            .unwrap_err()
            .contains("condition.Ready=False/Deleting, recorded as")
    );
    assert!(
        check("deletion", &recorded)
            .unwrap_err()
            .contains("no condition.Ready=False/Deleting")
    );
}
