//! The planner: from a pool's tuning and its nodes' reports to generated configuration and a verdict.

mod consensus;
mod status;
#[cfg(test)]
mod tests;

use hostel_api::conditions::{Condition, Conditions};
use hostel_api::manifest;
use hostel_api::node_spec::V1;
use hostel_api::tuned::ProfileStatus;
use hostel_api::tuning_status::{VERDICT_VERSION, Verdict, config_hash, input_hash};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::accepted::Accepted;
use crate::catalog::Catalog;
use crate::generated::{self, Config, Generated};
use crate::source::Source;
use crate::target::Target;

/// What is remembered of a pool, beside its verdict.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    pub version: V1,
    /// The last tuning that was valid. Nodes have it even while a later one is not.
    pub good: Option<Good>,
    /// Kept whole, so that an edited ConfigMap is repaired without generating it anew.
    pub generated: Generated,
    /// The record is new or was lost, and `generated` is only what was found in the namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Good {
    inputs: String,
    since: Timestamp,
    pub accepted: Accepted,
    #[serde(default, rename = "instanceType")]
    basis: Option<String>,
    /// Whether the arguments may come from includes that depend on the node. A record without this
    /// never got those, and finding them now would roll its pool unasked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    follows_includes: bool,
    /// The pool's kernel arguments. Once set they stay until what they are made from changes, so
    /// that neither a node nor a new version of hostel can roll the pool.
    arguments: Option<Vec<String>>,
}

impl Record {
    pub fn catalog(&self) -> Catalog {
        Catalog::new(self.good.as_ref().map_or(&[], |good| &good.accepted.tuneds))
    }

    pub fn performance_name(&self) -> Option<&str> {
        Some(&self.good.as_ref()?.accepted.performance.as_ref()?.name)
    }
}

/// A pool's mirrored tuning.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inputs {
    pub texts: Vec<String>,
    /// The name of the ConfigMap that holds a PerformanceProfile.
    pub performance_copy: Option<String>,
}

/// One of the pool's nodes. Everything but its name is the hosted cluster's word.
#[derive(Clone, Debug, Default)]
pub(crate) struct Member {
    pub name: String,
    pub joined: Timestamp,
    pub instance_type: Option<String>,
    /// The profile that the rules give it.
    pub profile: String,
    /// Its annotations.
    pub edition: Option<String>,
    pub line: Option<String>,
    /// Its Profile's status, if that is about the profile as it is now.
    pub status: Option<ProfileStatus>,
}

/// Whether copies are missing or emptied, of a pool that lists `listed` ConfigMaps. To judge the
/// rest would take tuning away that the user still asks for.
pub(crate) fn lacks_copies(record: &Record, case: &Case, listed: usize) -> bool {
    let is_known = |good: &Good| good.inputs == hash(&case.inputs, &case.target);
    // One that cannot be parsed is there, and will be refused.
    let count = |text: &String| manifest::parse("", text.as_bytes()).map_or(listed, |it| it.len());
    !record.good.as_ref().is_some_and(is_known)
        && case.inputs.texts.iter().map(count).sum::<usize>() < listed
}

/// The first step: the record with the inputs taken in, and why not if they were refused.
pub(crate) fn accept(
    mut record: Record,
    inputs: &Inputs,
    target: &Target,
    now: Timestamp,
) -> (Record, Option<String>) {
    let hash = hash(inputs, target);
    let earlier = record.good.as_ref();
    if earlier.is_some_and(|good| good.inputs == hash) {
        return (record, None);
    }
    let copy = inputs.performance_copy.as_ref().unwrap_or(&target.pool);
    let source = Source::parse(inputs.texts.iter().map(String::as_str));
    // A refresh asks for what this release makes of a PerformanceProfile.
    let kept = earlier.filter(|good| good.basis == target.basis || !target.is_refreshed);
    match source
        .and_then(|source| Accepted::new(source, copy, target, kept.map(|good| &good.accepted)))
    {
        Ok(accepted) => {
            let alike = earlier
                .filter(|good| good.basis == target.basis && good.accepted.boots_like(&accepted));
            record.good = Some(Good {
                inputs: hash,
                since: now,
                basis: target.basis.clone(),
                follows_includes: alike.is_none_or(|good| good.follows_includes),
                arguments: alike.and_then(|good| good.arguments.clone()),
                accepted,
            });
            (record, None)
        }
        Err(invalid) => (record, Some(invalid.to_string())),
    }
}

fn hash(inputs: &Inputs, target: &Target) -> String {
    input_hash(
        inputs.texts.iter().map(String::as_str),
        target.basis.as_deref(),
    )
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Case {
    pub target: Target,
    pub inputs: Inputs,
    /// The two results of [`accept`].
    pub record: Record,
    pub refusal: Option<String>,
    pub members: Vec<Member>,
    pub pool_is_updating: bool,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Judgement {
    pub record: Record,
    pub verdict: Verdict,
    /// When a silent node stops being waited for.
    pub review_at: Option<Timestamp>,
}

/// The second step, once it is known which profile each node gets under the accepted tuning.
pub(crate) fn judge(case: &Case, now: Timestamp) -> Judgement {
    let mut record = case.record.clone();
    let catalog = record.catalog();
    let consensus = record.good.as_mut().map(|good| {
        let consensus = consensus::find(good, &catalog, case, now);
        if good.arguments.is_none() {
            good.arguments.clone_from(&consensus.arguments);
            // With nodes running, everything waits for the arguments, to make one rollout of it.
            if good.arguments.is_some() || case.members.is_empty() {
                record.generated = generate(good, &case.target.pool, &case.record.generated);
                record.provisional = false;
            }
        }
        consensus
    });
    let mut conditions = Conditions::new(&case.conditions, None, now);
    status::describe(&mut conditions, case, &record, consensus.as_ref());
    let verdict = Verdict {
        version: VERDICT_VERSION,
        inputs: hash(&case.inputs, &case.target),
        generated: record
            .generated
            .iter()
            .map(|(name, config)| (name.clone(), config_hash(&config.yaml)))
            .collect(),
        bootable: record.good.is_some() && !record.provisional,
        conditions: conditions.into_vec(),
    };
    Judgement {
        record,
        verdict,
        review_at: consensus.and_then(|consensus| consensus.review_at),
    }
}

fn generate(good: &Good, pool: &str, before: &Generated) -> Generated {
    let mut generated = good
        .accepted
        .performance
        .as_ref()
        .map(|it| it.generated.clone())
        .unwrap_or_default();
    let name = generated::arguments_name(pool);
    let config = match &good.arguments {
        Some(arguments) => Config::kernel_arguments(pool, arguments),
        None => before.get(&name).cloned(),
    };
    generated.extend(config.map(|config| (name, config)));
    generated
}
