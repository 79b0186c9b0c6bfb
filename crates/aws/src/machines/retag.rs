//! Changing a resource's tags in place, and leaving alone those that others put there.

use aws_sdk_ec2::types::Tag;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};

use crate::error::{Result, call};
use crate::session::Aws;
use crate::tags::{self, Tags};

/// Holds a digest of each key that came from a spec, so that one that leaves it can be removed.
const RECORD: &str = "hostel.dev/tag-keys";
/// Fifty of them fit in a tag's value.
const DIGEST_LENGTH: usize = 5;

fn digest(key: &str) -> String {
    let mut text = BASE64_STANDARD.encode(Sha256::digest(key));
    text.truncate(DIGEST_LENGTH);
    text
}

/// The user's tags, their record, and hostel's `own` above them.
pub(super) fn wanted(mut users: Tags, own: Tags) -> Tags {
    users.retain(|key, _| !own.contains_key(key) && !key.starts_with("hostel.dev/"));
    let record = users.keys().map(|key| digest(key)).collect();
    users.insert(RECORD.to_owned(), record);
    users.extend(own);
    users
}

/// The keys to remove, and the tags to write.
fn difference(found: &Tags, wanted: &Tags) -> (Vec<String>, Tags) {
    let record = found.get(RECORD).map_or(&[][..], String::as_bytes);
    let was_ours = |key: &str| {
        record
            .chunks(DIGEST_LENGTH)
            .any(|noted| noted == digest(key).as_bytes())
    };
    let dropped = found
        .keys()
        .filter(|key| !wanted.contains_key(*key) && was_ours(key));
    let mut changed = wanted.clone();
    changed.retain(|key, value| found.get(key) != Some(value));
    (dropped.cloned().collect(), changed)
}

/// Gives `resources` the `wanted` tags, judging by those `found` on the first.
pub(super) async fn update(
    aws: &Aws,
    resources: Vec<String>,
    found: &[Tag],
    wanted: &Tags,
) -> Result<()> {
    let (dropped, changed) = difference(&tags::from_ec2(found), wanted);
    // Removals come first, since the new record forgets them.
    if !dropped.is_empty() {
        let keys = dropped.iter().map(|key| Tag::builder().key(key).build());
        let request = aws
            .ec2()
            .delete_tags()
            .set_resources(Some(resources.clone()));
        call("DeleteTags", request.set_tags(Some(keys.collect())).send()).await?;
    }
    if !changed.is_empty() {
        let request = aws.ec2().create_tags().set_resources(Some(resources));
        call(
            "CreateTags",
            request.set_tags(Some(tags::to_ec2(&changed))).send(),
        )
        .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tags(pairs: &[(&str, &str)]) -> Tags {
        pairs
            .iter()
            .map(|(key, value)| ((*key).to_owned(), (*value).to_owned()))
            .collect()
    }

    #[test]
    fn only_what_came_from_the_spec_is_removed() {
        let own = || tags(&[("owner", "owned")]);
        let mut found = wanted(tags(&[("a", "1"), ("b", "2"), ("owner", "shared")]), own());
        assert_eq!(found["owner"], "owned");
        found.extend(tags(&[("backup", "daily")]));
        assert_eq!(
            difference(&found, &wanted(tags(&[("a", "1"), ("b", "2")]), own())),
            Default::default()
        );

        let (dropped, changed) = difference(&found, &wanted(tags(&[("a", "3")]), own()));
        assert_eq!(dropped, ["b"]);
        assert_eq!(Vec::from_iter(changed.keys()), ["a", RECORD]);
    }
}
