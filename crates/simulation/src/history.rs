//! One history: edits, each followed by a stretch in which things go wrong, and rests in between.

use std::cell::{RefCell, RefMut};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};

use jiff::SignedDuration;

use crate::api::Api;
use crate::checks::Check;
use crate::jobs::{CONTROLLERS, Job, Role};
use crate::kinds::{KINDS, Object};
use crate::user::Scenario;
use crate::world::{Process, World};
use crate::{controllers, user};

/// So short that only a wait can outlast a timeout.
const STEP: SignedDuration = SignedDuration::from_millis(5);
/// Several times what the longest rest takes.
const STEPS_TO_SETTLE: usize = 15_000;

/// Something that can move.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Mover {
    Role(Role),
    /// A process and a kind.
    Watch(usize, usize),
}

type Reconcile = Pin<Box<dyn Future<Output = ()>>>;

pub struct History {
    world: Rc<RefCell<World>>,
    /// The reconciles that wait for a request of theirs to be sent.
    running: Vec<(Job, Reconcile)>,
    /// Each with the step at which it goes on.
    stalls: Vec<(Mover, usize)>,
    steps: usize,
}

impl History {
    pub fn new(seed: u64) -> Self {
        Self {
            world: Rc::new(RefCell::new(World::new(seed))),
            running: Vec::new(),
            stalls: Vec::new(),
            steps: 0,
        }
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    /// Returns `None` at the first check that fails.
    pub fn run(&mut self) -> Option<()> {
        let odds = self.world().random.pick(&[6, 15, 60]);
        user::begin(&mut self.world());
        let has_accidents = self.world().scenario == Scenario::Accidents;
        if has_accidents {
            // There must be nodes to lose.
            self.rest()?;
        }
        let is_patient = self.world().scenario == Scenario::OneAtATime;
        let edits = 4 + self.world().random.below(5);
        for _ in 0..edits {
            self.storm(odds)?;
            if is_patient || self.world().random.one_in(4) {
                self.rest()?;
            }
            user::act(&mut self.world());
        }
        self.storm(odds)?;
        if has_accidents || is_patient || !self.world().random.one_in(4) {
            self.rest()?;
        }
        user::delete_everything(&mut self.world());
        self.storm(odds)?;
        self.rest()?;
        // Warm pools expire.
        user::wait(&mut self.world(), 10);
        self.calm()?;
        self.world().check_empty();
        self.check(None)
    }

    /// Goes on for a while, with one request in `odds` failing, and stalls and crashes besides.
    fn storm(&mut self, odds: usize) -> Option<()> {
        self.check(None)?;
        let length = {
            let mut world = self.world();
            world.failure_odds = Some(odds);
            let longest = world.random.pick(&[10, 60, 300]);
            world.random.below(longest)
        };
        for _ in 0..length {
            let dice = self.world().random.below(200);
            match dice {
                0 => self.crash(),
                1..6 => self.stall(),
                _ => {}
            }
            if !self.step()? {
                break;
            }
        }
        Some(())
    }

    fn crash(&mut self) {
        let mut world = self.world.borrow_mut();
        let processes = world.processes.len();
        let process = world.random.below(processes);
        let running = self.running.len();
        (self.running).retain(|((role, _), _)| role.process(processes) != process);
        match self.running.len() < running {
            true => world.note("fault: crash within a reconcile", process),
            false => world.note("fault: crash between reconciles", process),
        }
        world.processes[process] = Process::start(&world.store);
        world.wake_all(process);
    }

    fn stall(&mut self) {
        let mut world = self.world.borrow_mut();
        let (processes, length) = (world.processes.len(), world.random.below(300));
        let mover = if world.random.one_in(3) {
            let role = world.random.pick(&CONTROLLERS);
            world.note(
                "fault: controller stalls",
                format_args!("{role:?} for {length} steps"),
            );
            Mover::Role(role)
        } else {
            let (process, kind) = (
                world.random.below(processes),
                world.random.below(KINDS.len()),
            );
            let detail = format_args!("{} in process {process} for {length} steps", KINDS[kind]);
            world.note("fault: watch stalls", detail);
            Mover::Watch(process, kind)
        };
        self.stalls.push((mover, self.steps + length));
    }

    /// Ends the faults, has the user do what only a user can, and checks the outcome.
    fn rest(&mut self) -> Option<()> {
        if self.world().scenario == Scenario::Accidents {
            // Whatever an accident is going to cost, it gets the time for.
            self.calm()?;
            user::mend_accidents(&mut self.world());
        }
        user::mend(&mut self.world());
        self.calm()?;
        if self
            .world()
            .hosts
            .by_name
            .values()
            .any(|host| host.is_dead())
        {
            user::wait(&mut self.world(), 30);
            self.calm()?;
            let dead = self.world().beyond_repair();
            for machine in dead {
                user::delete(&mut self.world(), &*machine);
            }
            self.calm()?;
        }
        if self.world().scenario == Scenario::Pods {
            // For a pool to have rested, for a node to be closed, and for it to be removed.
            for _ in 0..3 {
                user::wait(&mut self.world(), 10);
                self.calm()?;
            }
        }
        self.world().check_rest();
        self.world().note("effect: rest", "");
        self.check(None)
    }

    /// Goes on without faults until a reconcile of every job writes nothing.
    fn calm(&mut self) -> Option<()> {
        self.check(None)?;
        self.world().failure_odds = None;
        self.stalls.clear();
        let mut woken_at = None;
        for _ in 0..STEPS_TO_SETTLE {
            if !self.step()? {
                let mut world = self.world();
                if woken_at.replace(world.store.revision) == Some(world.store.revision) {
                    return Some(());
                }
                (0..world.processes.len()).for_each(|process| world.wake_all(process));
            }
        }
        let mut world = self.world();
        let running = self.running.iter().map(|(job, _)| job);
        let busy = format!(
            "still busy: {:?}",
            Vec::from_iter(running.chain(&world.queue))
        );
        world.violate(Check::Settles, busy);
        None
    }

    /// Moves one thing, chosen at random. Returns false if nothing can move.
    fn step(&mut self) -> Option<bool> {
        self.steps += 1;
        self.stalls.retain(|(_, until)| *until > self.steps);
        let can_move = |mover| self.stalls.iter().all(|(stalled, _)| *stalled != mover);
        let mut world = self.world.borrow_mut();
        world.store.now += STEP;

        let mut watches = Vec::new();
        for (index, process) in world.processes.iter().enumerate() {
            for kind in 0..KINDS.len() {
                let lag = process.view.lag(&world.store, kind);
                if lag > 0 && can_move(Mover::Watch(index, kind)) {
                    watches.push((index, kind, lag));
                }
            }
        }
        let World { queue, random, .. } = &mut *world;
        let running = self.running.iter().map(|(job, _)| job);
        let waiting =
            (queue.iter()).filter(|job| self.running.iter().all(|(other, _)| other != *job));
        let jobs = Vec::from_iter(
            running
                .chain(waiting)
                .filter(|job| can_move(Mover::Role(job.0))),
        );
        if jobs.is_empty() && watches.is_empty() {
            return Some(false);
        }
        let choice = random.below(jobs.len() + watches.len());
        if let Some(job) = jobs.get(choice).copied().cloned() {
            drop(world);
            return self.advance(job).map(|()| true);
        }
        let (process, kind, lag) = watches[choice - jobs.len()];
        for _ in 0..lag.min(1 + world.random.below(8)) {
            let World {
                processes, store, ..
            } = &mut *world;
            let news = processes[process].view.deliver(store, kind);
            if let Some((_, it)) = &news {
                world.trace.push(format!(
                    "  process {process} sees {} at {}",
                    it.object, it.revision
                ));
            }
            world.announce(process, news);
        }
        Some(true)
    }

    /// Starts a reconcile for `job`, or sends the next request of the one that is running.
    fn advance(&mut self, job: Job) -> Option<()> {
        let index = self.running.iter().position(|(other, _)| *other == job);
        let (job, mut reconcile) = match index {
            Some(index) => self.running.remove(index),
            None => (job.clone(), self.start(job)),
        };
        let is_over = reconcile
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_ready();
        let checked = self.check(Some(&job));
        if !is_over {
            if index.is_none() {
                self.world()
                    .trace
                    .push(format!("  {:?} {} begins a reconcile", job.0, job.1));
            }
            self.running.push((job, reconcile));
        }
        checked
    }

    fn start(&self, job: Job) -> Reconcile {
        let mut world = self.world();
        world.queue.remove(&job);
        let process = job.0.process(world.processes.len());
        if CONTROLLERS.contains(&job.0) && world.processes[process].view.is_stale(&world.store) {
            world.count("fault: reconcile on a stale cache");
        }
        let api = Api {
            world: self.world.clone(),
            process,
        };
        Box::pin(controllers::run(api, job))
    }

    /// Traces and checks the writes that `author`, or else the user, has just made.
    fn check(&self, author: Option<&Job>) -> Option<()> {
        let mut world = self.world();
        for (old, new) in std::mem::take(&mut world.store.unchecked) {
            let is_deleting = |it: &Object| it.meta().deletion_timestamp.is_some();
            let verb = match &old {
                None => "creates",
                Some(_) if new.gone => "removes",
                Some(old) if is_deleting(&new.object) && !is_deleting(old) => "deletes",
                Some(_) => "updates",
            };
            let who = author.map_or("the user".to_owned(), |(role, name)| {
                format!("{role:?} {name}")
            });
            world
                .trace
                .push(format!("{}: {who} {verb} {}", new.revision, new.object));
            world.count("effect: write");
            world.check_write(author.map(|job| job.0), old.as_ref(), &new);
            world.wake_cluster(&new.object);
        }
        world.violation.is_none().then_some(())
    }
}
