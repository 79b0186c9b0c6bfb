//! Builds a status's conditions so that an unchanged state gives an unchanged list.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// The reason of a healthy condition.
pub const AS_EXPECTED: &str = "AsExpected";

const MAX_REASON: usize = 1024;
const MAX_MESSAGE: usize = 3000;

/// Edits a list of conditions. Those that are not mentioned, such as another controller's, stay.
#[derive(Clone, Debug)]
pub struct Conditions {
    before: Vec<Condition>,
    list: Vec<Condition>,
    generation: Option<i64>,
    now: Timestamp,
}

impl Conditions {
    pub fn new(existing: &[Condition], generation: Option<i64>, now: Timestamp) -> Self {
        Self {
            before: existing.to_vec(),
            list: existing.to_vec(),
            generation,
            now: whole_seconds(now),
        }
    }

    /// `status` is a `bool`, or `None` for Unknown.
    pub fn set(
        &mut self,
        kind: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: impl AsRef<str>,
    ) {
        let status = match status.into() {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let unchanged = find(&self.before, kind).filter(|old| old.status == status);
        let condition = Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: cut(reason, MAX_REASON, "")
                .trim_end_matches([',', ':'])
                .to_owned(),
            message: cut(message.as_ref(), MAX_MESSAGE, "..."),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(Time(self.now), |old| old.last_transition_time.clone()),
        };
        match self.list.iter_mut().find(|old| old.type_ == kind) {
            Some(old) => *old = condition,
            None => self.list.push(condition),
        }
    }

    pub fn remove(&mut self, kind: &str) {
        self.list.retain(|condition| condition.type_ != kind);
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        find(&self.list, kind)
    }

    pub fn into_vec(self) -> Vec<Condition> {
        self.list
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn is_true(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// The API server stores whole seconds; anything finer would never compare equal to what it returns.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

fn cut(text: &str, max: usize, mark: &str) -> String {
    if text.len() <= max {
        return text.to_owned();
    }
    format!(
        "{}{mark}",
        &text[..text.floor_char_boundary(max - mark.len())]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(existing: &[Condition], second: i64, status: bool, message: &str) -> Vec<Condition> {
        let mut conditions = Conditions::new(existing, Some(1), Timestamp::new(second, 5).unwrap());
        conditions.set("Ready", status, AS_EXPECTED, message);
        conditions.into_vec()
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let first = after(&[], 10, true, "a");
        assert_eq!(after(&first, 20, true, "a"), first);
        assert_eq!(
            after(&first, 20, true, "b")[0]
                .last_transition_time
                .0
                .as_second(),
            10
        );
        assert_eq!(
            after(&first, 20, false, "a")[0]
                .last_transition_time
                .0
                .as_second(),
            20
        );
    }

    #[test]
    fn long_messages_are_cut_between_characters() {
        let message = &after(&[], 0, true, &"é".repeat(4000))[0].message;
        assert!(message.len() <= MAX_MESSAGE && message.ends_with("é..."));
    }
}
