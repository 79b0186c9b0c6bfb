//! Whether a pool's nodes can all boot with the same kernel arguments, and with which.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::conditions::AS_EXPECTED;
use hostel_tuned::{KernelLine, render};
use jiff::{SignedDuration, Timestamp};

use super::{Case, Good, Member};
use crate::arguments;
use crate::catalog::Catalog;
use crate::text::{nodes, printable, some_of};

/// How long the other nodes wait for one that does not report.
pub(super) const GRACE_PERIOD: SignedDuration = SignedDuration::from_mins(5);

pub(super) struct Consensus {
    /// `None` while it is too early to say, or nodes conflict.
    pub arguments: Option<Vec<String>>,
    pub consistent: Option<bool>,
    pub reason: &'static str,
    pub message: String,
    pub review_at: Option<Timestamp>,
}

/// What one profile asks for.
struct Request {
    line: KernelLine,
    written: BTreeSet<String>,
    /// Where the operator can work them out. No report changes them then.
    computed: Option<Vec<String>>,
}

#[derive(Default)]
struct Tally<'a> {
    /// Arguments to profile to nodes.
    votes: BTreeMap<Vec<String>, BTreeMap<&'a str, Vec<&'a str>>>,
    awaited: Vec<&'a str>,
    review_at: Option<Timestamp>,
    /// Silent for too long, or unable to evaluate the profile.
    passed_over: Vec<&'a str>,
    rejected: Vec<String>,
}

pub(super) fn find(good: &Good, catalog: &Catalog, case: &Case, now: Timestamp) -> Consensus {
    let mut hardware = case.target.hardware.clone();
    hardware.arch = hardware.arch.filter(|_| good.follows_includes);
    let mut requests = BTreeMap::new();
    for rule in catalog.reachable_rules() {
        if let Ok(rendered) = render(&rule.profile, &catalog.profiles, &hardware) {
            let computed = arguments::computed(&rendered.kernel_line).ok().flatten();
            requests.insert(
                rule.profile.as_str(),
                Request {
                    written: arguments::written(
                        &rendered.kernel_line,
                        catalog.profiles.iter().filter(|_| good.follows_includes),
                    ),
                    line: rendered.kernel_line,
                    computed,
                },
            );
        }
    }
    let pool_profile = catalog.pool_profile();
    let mut computed = None;
    if let Some(Request {
        computed: Some(arguments),
        ..
    }) = requests.get_mut(pool_profile)
    {
        if let Some(settled) = &good.arguments {
            arguments.clone_from(settled);
        }
        computed = Some(arguments.clone());
    }

    let mut tally = Tally::default();
    // Nodes of an earlier instance type are on their way out, and know other hardware.
    let is_current = |member: &&Member| {
        member
            .instance_type
            .as_ref()
            .zip(case.target.instance_type.as_ref())
            .is_none_or(|(a, b)| a == b)
    };
    for member in case.members.iter().filter(is_current) {
        if let Some(request) = requests.get(member.profile.as_str()) {
            tally.count(member, request, catalog, good.since.max(member.joined), now);
        }
    }
    let mut by_pool_profile = tally
        .votes
        .iter()
        .filter(|(_, profiles)| profiles.contains_key(pool_profile));
    let reported = by_pool_profile
        .next()
        .map(|(arguments, _)| arguments.clone());
    let known = computed.clone().or(good.arguments.clone());
    let proposal = known.clone().or(reported);

    let outcome = |arguments, consistent, reason, message| Consensus {
        arguments,
        consistent,
        reason,
        message,
        review_at: tally.review_at,
    };
    if let Some((reason, message)) = tally.conflict(proposal.as_ref(), pool_profile) {
        return outcome(None, Some(false), reason, message);
    }
    let arguments = known.or(proposal.filter(|_| tally.awaited.is_empty()));
    if !tally.rejected.is_empty() {
        return outcome(
            arguments,
            Some(false),
            "InvalidReport",
            some_of(&tally.rejected, "; "),
        );
    }
    let Some(arguments) = arguments else {
        let needs = requests
            .get(pool_profile)
            .and_then(|request| request.line.text().err())
            .cloned()
            .unwrap_or_default();
        let whom = match (tally.awaited.as_slice(), tally.passed_over.as_slice()) {
            ([], []) => "waiting for a node that has this profile".to_owned(),
            ([], silent) => format!("there is no answer from {}", nodes(silent)),
            (awaited, _) => format!("waiting for {}", nodes(awaited)),
        };
        let needs = printable(&needs.to_string(), 300);
        return outcome(
            None,
            None,
            "WaitingForNodes",
            format!("The kernel arguments of profile {pool_profile} need {needs}; {whom}"),
        );
    };
    // Caught before any node has the label.
    let differs = |request: &Request| {
        request
            .computed
            .as_ref()
            .is_some_and(|own| !own.is_empty() && *own != arguments)
    };
    if let Some((profile, _)) = requests.iter().find(|(_, request)| differs(request)) {
        let message = format!(
            "Profile {profile} has kernel arguments, but is chosen by label (for no node so far). {ONE_LINE}"
        );
        return outcome(Some(arguments), Some(false), LABEL_MATCH, message);
    }
    let mut message = format!(
        "Profile {pool_profile} gives the pool {}",
        shown(&arguments)
    );
    if !tally.passed_over.is_empty() {
        message += &format!("; there is no answer from {}", nodes(&tally.passed_over));
    }
    outcome(Some(arguments), Some(true), AS_EXPECTED, message)
}

const LABEL_MATCH: &str = "LabelMatchedKernelArguments";
const ONE_LINE: &str = "All nodes of a pool boot alike: put the arguments in a rule without match, or give such nodes a pool of their own";

fn shown(arguments: &[String]) -> String {
    match arguments {
        [] => "no kernel arguments".to_owned(),
        _ => format!("`{}`", printable(&arguments.join(" "), 300)),
    }
}

impl<'a> Tally<'a> {
    fn count(
        &mut self,
        member: &'a Member,
        request: &Request,
        catalog: &Catalog,
        asked: Timestamp,
        now: Timestamp,
    ) {
        let has_answered = member.edition == Some(catalog.edition(&member.profile));
        let deadline = asked.saturating_add(GRACE_PERIOD).unwrap_or(asked);
        let vote = match (&request.computed, &member.line) {
            (Some(arguments), _) => Ok(arguments.clone()),
            (None, Some(line)) if has_answered => {
                arguments::reported(&request.line, &request.written, line)
            }
            _ if has_answered || deadline <= now => return self.passed_over.push(&member.name),
            _ => {
                self.review_at = Some(self.review_at.map_or(deadline, |other| other.min(deadline)));
                return self.awaited.push(&member.name);
            }
        };
        match vote {
            Ok(arguments) => self
                .votes
                .entry(arguments)
                .or_default()
                .entry(&member.profile)
                .or_default()
                .push(&member.name),
            Err(why) => self.rejected.push(format!(
                "The report of node {} on profile {} is ignored: {why}",
                member.name, member.profile
            )),
        }
    }

    fn conflict(
        &self,
        proposal: Option<&Vec<String>>,
        pool_profile: &str,
    ) -> Option<(&'static str, String)> {
        let proposal = proposal?;
        let mut dissent = self
            .votes
            .iter()
            .filter(|(arguments, _)| *arguments != proposal)
            .peekable();
        dissent.peek()?;
        let by_label = dissent.all(|(_, profiles)| !profiles.contains_key(pool_profile));
        let mut camps = Vec::new();
        for (arguments, profiles) in &self.votes {
            for (profile, names) in profiles {
                let how = if *profile == pool_profile {
                    ""
                } else {
                    ", chosen by label"
                };
                camps.push(format!(
                    "{} (profile {profile}{how}): {}",
                    nodes(names),
                    shown(arguments)
                ));
            }
        }
        if !self.votes.contains_key(proposal) {
            camps.push(format!(
                "the pool (profile {pool_profile}): {}",
                shown(proposal)
            ));
        }
        let (reason, remedy) = match by_label {
            true => (LABEL_MATCH, ONE_LINE),
            false => (
                "NodesDisagree",
                "Give each kind of hardware a pool of its own, or write the values into the profile",
            ),
        };
        Some((
            reason,
            format!(
                "Nodes need different kernel arguments, so the pool's stay as they are: {}. {remedy}",
                some_of(&camps, "; ")
            ),
        ))
    }
}
