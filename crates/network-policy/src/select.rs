//! Finding what a label selector selects, without going through everything for each selector.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

pub(crate) type Labels = BTreeMap<String, String>;

pub(crate) fn matches(selector: &LabelSelector, labels: &Labels) -> bool {
    let mut equal = selector.match_labels.iter().flatten();
    let mut expressions = selector.match_expressions.iter().flatten();
    equal.all(|(key, value)| labels.get(key) == Some(value))
        && expressions.all(|it| {
            let found = labels.get(&it.key);
            let is_listed = it.values.iter().flatten().any(|value| Some(value) == found);
            match it.operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => found.is_some(),
                "DoesNotExist" => found.is_none(),
                _ => false,
            }
        })
}

/// Items with labels.
pub(crate) struct Index<'a, T> {
    items: Vec<(&'a Labels, T)>,
    by_label: HashMap<(&'a str, &'a str), Vec<usize>>,
}

impl<T> Default for Index<'_, T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            by_label: HashMap::new(),
        }
    }
}

impl<'a, T: Copy> Index<'a, T> {
    pub fn insert(&mut self, labels: &'a Labels, item: T) {
        for (key, value) in labels {
            self.by_label
                .entry((key, value))
                .or_default()
                .push(self.items.len());
        }
        self.items.push((labels, item));
    }

    pub fn select(&self, selector: &'a LabelSelector) -> Vec<T> {
        let having = |key: &'a str, value: &'a str| {
            self.by_label
                .get(&(key, value))
                .map_or(&[][..], Vec::as_slice)
        };
        let equal =
            (selector.match_labels.iter().flatten()).map(|(key, value)| vec![having(key, value)]);
        let listed = (selector.match_expressions.iter().flatten())
            .filter(|it| it.operator == "In")
            .map(|it| {
                Vec::from_iter(
                    it.values
                        .iter()
                        .flatten()
                        .map(|value| having(&it.key, value)),
                )
            });
        // Only items with the rarest label that the selector demands can match it.
        let rarest = equal
            .chain(listed)
            .min_by_key(|lists| lists.iter().map(|it| it.len()).sum::<usize>());
        let mut candidates = rarest.map_or_else(
            || Vec::from_iter(0..self.items.len()),
            |lists| lists.concat(),
        );
        candidates.sort_unstable();
        candidates.dedup();
        let candidates = candidates.into_iter().map(|index| self.items[index]);
        Vec::from_iter(
            candidates
                .filter(|(labels, _)| matches(selector, labels))
                .map(|(_, item)| item),
        )
    }
}
