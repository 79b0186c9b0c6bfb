//! Names of pools, and labels made from the names of workloads.
//! They are stored in clusters, so none of these functions may change its results.

use hostel_api::name_syntax::is_label_value;
use hostel_api::names::{digest, fnv32};

const HASH_DIGITS: usize = 10;
const MAX_LABEL: usize = 63;

/// A name that fits `^[a-z]([-a-z0-9]*[a-z0-9])?$` and `max_length` (15 or more): the start of the
/// workload's name for people, and a hash of `identity` that tells pools apart.
pub fn pool_name(workload_name: &str, identity: &[&str], max_length: usize) -> String {
    let readable: String = workload_name
        .chars()
        .map(|c| match c {
            'a'..='z' | '0'..='9' => c,
            _ => '-',
        })
        .skip_while(|c| !c.is_ascii_lowercase())
        .take(max_length.saturating_sub(HASH_DIGITS + 1))
        .collect();
    let readable = match readable.trim_end_matches('-') {
        "" => "w",
        readable => readable,
    };
    let hash = digest(identity.join("\n").as_bytes(), HASH_DIGITS);
    format!("{readable}-{hash}")
}

/// Whether `text` can be both a label's value and its key.
pub(crate) fn is_label(text: &str) -> bool {
    !text.is_empty() && is_label_value(text)
}

/// `text` if it can be a label's value, and otherwise its start and a hash.
pub(crate) fn label_value(text: &str) -> String {
    if is_label(text) {
        return text.to_owned();
    }
    format!(
        "{}-{}",
        pool_name(text, &[], MAX_LABEL + 2)
            .rsplit_once('-')
            .map_or("w", |(readable, _)| readable),
        fnv32(text)
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn any_workload_name_gives_valid_names(name in "[-.0-9a-zé/]{0,253}", max in 15_usize..=63) {
            let pool = pool_name(&name, &["uid", "m5.xlarge"], max);
            prop_assert!(pool.len() <= max && is_label(&pool), "{pool}");
            prop_assert!(pool.starts_with(|c: char| c.is_ascii_lowercase()), "{pool}");
            prop_assert!(!pool.contains(['.', '_']), "{pool}");
            prop_assert_ne!(&pool, &pool_name(&name, &["uid", "m5.large"], max));
            prop_assert!(is_label(&label_value(&name)));
        }
    }

    #[test]
    fn names_are_pinned() {
        // printf 'a\nb' | sha256sum
        assert_eq!(pool_name("0001-aw.x", &["a", "b"], 15), "aw-x-7e18f73731");
        assert_eq!(pool_name("123", &["a", "b"], 30), "w-7e18f73731");
    }
}
