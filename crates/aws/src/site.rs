//! Making a resource exactly once, however often the attempt is interrupted.

use hostel_api::name_syntax::is_dns_label;

use crate::error::{Class, Error, Result};
use crate::poller::{VISIBILITY, may_pass};
use crate::resource::{Found, Kind, Progress, Task};
use crate::session::Aws;
use crate::tags::{self, Tags};

const OWN_PREFIX: &str = "hypershift.openshift.io/";
/// What a HostedCluster's `resourceTags` holds.
const MAX_USER_TAGS: usize = 25;

/// Where, and for whom, resources are made.
pub(crate) struct Site<'a> {
    pub aws: &'a Aws,
    pub infra_id: &'a str,
    pub tags: Tags,
    pub progress: Progress<'a>,
}

impl<'a> Site<'a> {
    pub fn new(aws: &'a Aws, infra_id: &'a str, of_user: &Tags, progress: Progress<'a>) -> Self {
        let mut tags = of_user.clone();
        tags.extend(tags::owned(infra_id));
        let site = Self {
            aws,
            infra_id,
            tags,
            progress,
        };
        site.with_tag("infra-id", infra_id)
            .with_tag("source", "cli")
    }

    pub fn with_tag(mut self, name: &str, value: &str) -> Self {
        self.tags
            .insert(format!("{OWN_PREFIX}{name}"), value.to_owned());
        self
    }

    /// Returns the resource that `find` finds, after `create` if there was none.
    ///
    /// Several of AWS's calls take no client token, and what an interrupted run made may not be listed yet. So this
    /// waits until it sees what it made itself. By then an older twin shows too, and one of the two is removed.
    pub async fn ensure<'t>(
        &self,
        kind: Kind,
        name: &str,
        find: &dyn Fn() -> Task<'t, Vec<Found>>,
        create: &dyn Fn() -> Task<'t, String>,
    ) -> Result<Found> {
        let about = |error: Error| error.about(format_args!("{kind} {name}"));
        let mut poller = self.aws.poller(VISIBILITY);
        let mut made = None;
        loop {
            let mut found = find().await.map_err(about)?;
            found.retain(|found| found.is_usable() && found.name == name);
            found.sort_by_key(|found| (found.links.is_empty(), found.id.clone()));
            let is_complete = made
                .as_ref()
                .is_none_or(|id| found.iter().any(|found| found.id == *id));
            if let Some((kept, twins)) = found.split_first().filter(|_| is_complete) {
                for twin in twins.iter().filter(|twin| twin.links.is_empty()) {
                    let removed = crate::destroy::remove(self.aws, twin).await;
                    removed.map_err(|error| {
                        about(error.about(format_args!(
                            "there are two, and {} cannot be removed",
                            twin.id
                        )))
                    })?;
                }
                self.report(kept, made.is_some());
                return Ok(kept.clone());
            }
            let delay = match &made {
                Some(id) => Error::new(
                    Class::Unavailable,
                    format!("AWS made {id}, but does not list it"),
                ),
                None => match create().await {
                    Ok(id) => {
                        made = Some(id);
                        continue;
                    }
                    Err(error) if error.class == Class::Exists || may_pass(&error) => error,
                    Err(error) => return Err(about(error)),
                },
            };
            if !poller.pause().await {
                return Err(about(delay));
            }
        }
    }

    pub fn report(&self, found: &Found, is_new: bool) {
        let verb = if is_new { "Created" } else { "Found" };
        (self.progress)(&format!("{verb} {}", found.entry()));
    }
}

/// Keeps wildcards out of filters, too.
pub(crate) fn check_infra_id(infra_id: &str) -> Result<()> {
    if is_dns_label(infra_id) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the infra ID {infra_id:?} must be up to 63 lowercase letters, digits and dashes"
    )))
}

pub fn check_user_tags(tags: &Tags) -> Result<()> {
    let fits = |text: &str, longest: usize| {
        (1..=longest).contains(&text.len())
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.:/=+@".contains(c))
    };
    // IAM does not tell keys apart by case.
    let mut keys = std::collections::BTreeSet::new();
    for (key, value) in tags {
        let lower = key.to_lowercase();
        let problem = if key == "Name"
            || ["aws:", "kubernetes.io/cluster/", OWN_PREFIX]
                .iter()
                .any(|prefix| lower.starts_with(prefix))
        {
            "is reserved"
        } else if !fits(key, 128) || !fits(value, 256) {
            "needs a key of 1 to 128 and a value of 1 to 256 letters, digits and -_.:/=+@"
        } else if !keys.insert(lower) {
            "differs from another only by case"
        } else if keys.len() > MAX_USER_TAGS {
            "is one more than the 25 that fit"
        } else {
            continue;
        };
        return Err(Error::invalid(format!(
            "--additional-tags: {key:?} {problem}"
        )));
    }
    Ok(())
}
