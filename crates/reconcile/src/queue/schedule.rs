//! Which key is next: groups take turns, and within a group keys keep their order.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    time::Duration,
};

use tokio::time::Instant;

use super::Next;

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
    turns: VecDeque<Group>,
    wanted: HashMap<Key, Group>,
    active: HashMap<Key, Group>,
    timers: BTreeMap<Timer, (Key, Group)>,
    timer_of: HashMap<Key, Timer>,
    timers_set: u64,
}

impl<Key: Clone + Eq + Hash> Schedule<Key> {
    pub fn new() -> Self {
        Self {
            lanes: HashMap::new(),
            turns: VecDeque::new(),
            wanted: HashMap::new(),
            active: HashMap::new(),
            timers: BTreeMap::new(),
            timer_of: HashMap::new(),
            timers_set: 0,
        }
    }

    pub fn push(&mut self, key: Key, group: Group) {
        if self.wanted.insert(key.clone(), group).is_none() && !self.active.contains_key(&key) {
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
            self.turns.push_back(group);
        }
        lane.waiting.push_back(key);
    }

    pub fn push_after(&mut self, key: Key, group: Group, delay: Duration) {
        self.timers_set += 1;
        let timer = (Instant::now() + delay.min(LONGEST_WAIT), self.timers_set);
        if (self.timer_of.get(&key)).is_none_or(|earlier| timer < *earlier) {
            self.cancel_timer(&key);
            self.timers.insert(timer, (key.clone(), group));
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
            let (key, group) = timer.remove();
            self.timer_of.remove(&key);
            self.push(key, group);
        }
        None
    }

    /// The next key of a group that has fewer than `share` keys active.
    pub fn start(&mut self, share: usize) -> Option<Key> {
        let has_room = |group: &Group| self.lanes.get(group).is_some_and(|it| it.active < share);
        let group = self.turns.remove(self.turns.iter().position(has_room)?)?;
        let lane = self.lanes.get_mut(&group)?;
        let key = lane.waiting.pop_front()?;
        lane.active += 1;
        if !lane.waiting.is_empty() {
            self.turns.push_back(group);
        }
        self.wanted.remove(&key);
        self.cancel_timer(&key);
        self.active.insert(key.clone(), group);
        Some(key)
    }

    pub fn finish(&mut self, key: Key, next: Next) {
        let Some(group) = self.active.remove(&key) else {
            return;
        };
        if let Some(lane) = self.lanes.get_mut(&group) {
            lane.active -= 1;
            if lane.active == 0 && lane.waiting.is_empty() {
                self.lanes.remove(&group);
            }
        }
        if let Some(&group) = self.wanted.get(&key) {
            self.line_up(key, group);
        } else if let Next::After(delay) = next {
            self.push_after(key, group, delay);
        }
    }
}
