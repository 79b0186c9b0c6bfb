//! Which key is next: groups take turns, and within a group keys keep their order.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    time::Duration,
};

use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;

use super::Cause;

/// Far-off deadlines come from users' specs; waking early is harmless, and overflow is not.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

pub(super) type Group = u64;
type Timer = (Instant, u64);

struct Lane<Key> {
    waiting: VecDeque<Key>,
    active: usize,
}

pub(super) struct Schedule<Key> {
    /// Of the groups that have keys waiting or active.
    lanes: HashMap<Group, Lane<Key>>,
    /// The groups that have keys waiting.
    concurrency: VecDeque<Group>,
    /// With the first cause since the key's last reconcile.
    wanted: HashMap<Key, (Group, Cause)>,
    /// Counts `wanted`.
    depth: Gauge,
    active: HashMap<Key, Group>,
    timers: BTreeMap<Timer, (Key, Group, Cause)>,
    timer_of: HashMap<Key, Timer>,
    timers_set: u64,
}

impl<Key> Drop for Schedule<Key> {
    fn drop(&mut self) {
        self.depth.dec_by(self.wanted.len() as i64);
    }
}

impl<Key: Clone + Eq + Hash> Schedule<Key> {
    pub fn new(depth: Gauge) -> Self {
        Self {
            depth,
            lanes: HashMap::new(),
            concurrency: VecDeque::new(),
            wanted: HashMap::new(),
            active: HashMap::new(),
            timers: BTreeMap::new(),
            timer_of: HashMap::new(),
            timers_set: 0,
        }
    }

    pub fn push(&mut self, key: Key, group: Group, cause: Cause) {
        if self.wanted.contains_key(&key) {
            return;
        }
        self.wanted.insert(key.clone(), (group, cause));
        self.depth.inc();
        if !self.active.contains_key(&key) {
            self.line_up(key, group);
        }
    }

    pub fn waiting(&self) -> usize {
        self.wanted.len()
    }

    fn line_up(&mut self, key: Key, group: Group) {
        let lane = self.lanes.entry(group).or_insert_with(|| Lane {
            waiting: VecDeque::new(),
            active: 0,
        });
        if lane.waiting.is_empty() {
            self.concurrency.push_back(group);
        }
        lane.waiting.push_back(key);
    }

    pub fn push_after(&mut self, key: Key, group: Group, delay: Duration, cause: Cause) {
        self.timers_set += 1;
        let timer = (Instant::now() + delay.min(LONGEST_WAIT), self.timers_set);
        if (self.timer_of.get(&key)).is_none_or(|earlier| timer < *earlier) {
            self.cancel_timer(&key);
            self.timers.insert(timer, (key.clone(), group, cause));
            self.timer_of.insert(key, timer);
        }
    }

    fn cancel_timer(&mut self, key: &Key) {
        if let Some(timer) = self.timer_of.remove(key) {
            self.timers.remove(&timer);
        }
    }

    /// Queues the keys that are due, and says when the next one is.
    pub fn fire_timers(&mut self) -> Option<Instant> {
        while let Some(timer) = self.timers.first_entry() {
            if timer.key().0 > Instant::now() {
                return Some(timer.key().0);
            }
            let (key, group, cause) = timer.remove();
            self.timer_of.remove(&key);
            self.push(key, group, cause);
        }
        None
    }

    /// The next key of a group that has fewer than `share` keys active.
    pub fn start(&mut self, share: usize) -> Option<(Key, Cause)> {
        let has_room = |group: &Group| self.lanes.get(group).is_some_and(|it| it.active < share);
        let group = self
            .concurrency
            .remove(self.concurrency.iter().position(has_room)?)?;
        let lane = self.lanes.get_mut(&group)?;
        let key = lane.waiting.pop_front()?;
        lane.active += 1;
        if !lane.waiting.is_empty() {
            self.concurrency.push_back(group);
        }
        let (_, cause) = self.wanted.remove(&key)?;
        self.depth.dec();
        self.cancel_timer(&key);
        self.active.insert(key.clone(), group);
        Some((key, cause))
    }

    pub fn finish(&mut self, key: Key, again: Option<(Duration, Cause)>) {
        let Some(group) = self.active.remove(&key) else {
            return;
        };
        if let Some(lane) = self.lanes.get_mut(&group) {
            lane.active -= 1;
            if lane.active == 0 && lane.waiting.is_empty() {
                self.lanes.remove(&group);
            }
        }
        if let Some(&(group, _)) = self.wanted.get(&key) {
            self.line_up(key, group);
        } else if let Some((delay, cause)) = again {
            self.push_after(key, group, delay, cause);
        }
    }
}
