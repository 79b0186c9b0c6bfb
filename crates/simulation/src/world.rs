//! All state of one history.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use crate::control_plane::ControlPlane;
use hostel_machines::simulation::HostReport;
use hostel_scaler::autoscaler::simulation::Autoscaler;

use crate::checks::{Check, Ledger};
use crate::fixtures::Fixtures;
use crate::hosts::Hosts;
use crate::jobs::{self, Job, Role};
use crate::random::Random;
use crate::store::Store;
use crate::user::{Accidents, Scenario};
use crate::view::{News, View};

/// An operator's memory, which a crash loses.
pub struct Process {
    pub view: View,
    pub autoscaler: Autoscaler,
    /// By Machine, the provider's last answer.
    pub reports: BTreeMap<String, HostReport>,
    /// The namespace, kind and name of each object whose write got no answer.
    pub unanswered: BTreeSet<(String, usize, String)>,
}

impl Process {
    pub fn start(store: &Store) -> Self {
        Self {
            view: View::listed(store),
            autoscaler: Autoscaler::default(),
            reports: BTreeMap::new(),
            unanswered: BTreeSet::new(),
        }
    }
}

/// How often each kind of edit, fault and effect has occurred.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct World {
    pub random: Random,
    pub scenario: Scenario,
    pub fixtures: Fixtures,
    pub store: Store,
    pub hosts: Hosts,
    pub control_plane: ControlPlane,
    pub processes: Vec<Process>,
    pub queue: BTreeSet<Job>,
    /// One in so many requests and provider calls fails; `None` in a calm.
    pub failure_odds: Option<usize>,
    pub ledger: Ledger,
    pub accidents: Accidents,
    pub tally: Tally,
    pub trace: Vec<String>,
    /// The first check that failed.
    pub violation: Option<(Check, String)>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let store = Store {
            now: "2030-01-01T00:00:00Z".parse().unwrap(),
            ..Store::default()
        };
        let processes = 0..random.pick(&[1, 3]);
        Self {
            processes: processes.map(|_| Process::start(&store)).collect(),
            scenario: Scenario::of(seed),
            fixtures: Fixtures::new(&mut random),
            random,
            store,
            hosts: Hosts::default(),
            control_plane: ControlPlane::default(),
            queue: BTreeSet::new(),
            failure_odds: None,
            ledger: Ledger::default(),
            accidents: Accidents::default(),
            tally: Tally::new(),
            trace: Vec::new(),
            violation: None,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Counts `what` and puts it in the trace.
    pub fn note(&mut self, what: &'static str, detail: impl Display) {
        self.count(what);
        self.trace.push(format!("{what}: {detail}"));
    }

    pub fn violate(&mut self, check: Check, how: String) {
        self.violation.get_or_insert((check, how));
    }

    pub fn wake(&mut self, role: Role, name: &str) {
        if self.scenario.has_work_for(role) {
            self.queue.insert((role, name.to_owned()));
        }
    }

    /// Wakes the jobs of `process` for a change in its view.
    pub fn announce(&mut self, process: usize, news: Option<News>) {
        for (role, name) in news.iter().flat_map(jobs::concerned) {
            if role.process(self.processes.len()) == process {
                self.wake(role, name);
            }
        }
    }

    /// Gives every job of `process` a reconcile, as a start or a timer does.
    pub fn wake_all(&mut self, process: usize) {
        let tables = self.processes[process].view.objects.0.clone();
        for version in tables.into_iter().flat_map(BTreeMap::into_values) {
            self.announce(process, Some((None, version)));
        }
    }

    /// Whether a call fails, and if so whether it is carried out first.
    pub fn failure(&mut self) -> Option<bool> {
        let fails = self.random.one_in(self.failure_odds?);
        fails.then(|| self.random.one_in(2))
    }
}
