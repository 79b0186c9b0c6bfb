//! Removing everything that bears a cluster's tag: look, remove in order, and look again.

mod removal;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
pub(crate) use removal::remove;
use serde::Serialize;

use crate::error::{Class, Error};
use crate::resource::{Entry, Found, Kind, Progress, State, Task};
use crate::session::Aws;
use crate::site::check_infra_id;
use crate::{balancers, iam, inventory, zones};

const AT_ONCE: usize = 8;

/// Each stage needs the earlier ones gone.
const INFRA: &[&[Kind]] = &[
    &[
        Kind::Instance,
        Kind::ClassicLoadBalancer,
        Kind::LoadBalancer,
        Kind::VpcEndpoint,
        Kind::NatGateway,
        Kind::HostedZone,
    ],
    &[
        Kind::TargetGroup,
        Kind::Volume,
        Kind::NetworkInterface,
        Kind::ElasticIp,
        Kind::InternetGateway,
        Kind::RouteTable,
    ],
    &[Kind::SecurityGroup, Kind::Subnet],
    &[Kind::Vpc],
    &[Kind::DhcpOptions],
];
const IAM: &[&[Kind]] = &[
    &[Kind::IssuerDocument, Kind::InstanceProfile],
    &[Kind::Role, Kind::OidcProvider],
];

#[derive(Clone, Debug)]
pub struct Destruction {
    pub infra_id: String,
    pub delete_volumes: bool,
    pub dry_run: bool,
    /// How long to wait for what is in use or on its way out.
    pub grace_period: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Outcome {
    /// In a dry run, what would go.
    pub removed: Vec<Entry>,
    /// Volumes that were not asked for.
    pub kept: Vec<Entry>,
    /// What the last look found, and the kinds that could not be listed.
    pub left: Vec<Entry>,
}

impl Outcome {
    pub fn extend(&mut self, other: Self) {
        self.removed.extend(other.removed);
        self.kept.extend(other.kept);
        self.left.extend(other.left);
    }
}

type Key = (Kind, String);

fn key(found: &Found) -> Key {
    (found.kind, found.id.clone())
}

#[derive(Default)]
struct Survey {
    found: Vec<Found>,
    kept: Vec<Entry>,
    unlisted: Vec<(Kind, Error)>,
}

#[derive(PartialEq, Eq)]
enum Round {
    Advanced,
    Stalled,
}

impl Destruction {
    /// Where the network is, if that is another region.
    pub fn other_region<'a>(&'a self, aws: &'a Aws) -> Task<'a, Option<String>> {
        Box::pin(async move {
            let found = iam::locate(aws, &self.infra_id).await?;
            Ok(found
                .map(|(there, _)| there.region().to_owned())
                .filter(|it| it != aws.region()))
        })
    }

    /// The network, and what the cluster made in it.
    pub fn of_infra<'a>(&'a self, aws: &'a Aws, progress: Progress<'a>) -> Task<'a, Outcome> {
        self.run(aws, INFRA, progress)
    }

    pub fn of_iam<'a>(&'a self, aws: &'a Aws, progress: Progress<'a>) -> Task<'a, Outcome> {
        self.run(aws, IAM, progress)
    }

    fn run<'a>(
        &'a self,
        aws: &'a Aws,
        stages: &'static [&'static [Kind]],
        progress: Progress<'a>,
    ) -> Task<'a, Outcome> {
        Box::pin(async move {
            check_infra_id(&self.infra_id)?;
            let mut sweep = Sweep {
                aws,
                stages,
                progress,
                seen: BTreeMap::new(),
                answers: BTreeMap::new(),
            };
            let mut poller = aws.poller(self.grace_period);
            let (mut was_empty, mut is_last) = (false, self.dry_run);
            let survey = loop {
                let survey = self.survey(aws, stages).await;
                sweep
                    .seen
                    .extend(survey.found.iter().map(|found| (key(found), found.entry())));
                if is_last || (was_empty && survey.found.is_empty()) {
                    break survey;
                }
                was_empty = survey.found.is_empty();
                if was_empty {
                    poller.rest().await;
                    continue;
                }
                let is_hopeless =
                    sweep.round(&survey).await == Round::Stalled && sweep.met_refusal(&survey);
                is_last = is_hopeless || !poller.pause().await;
            };
            Ok(sweep.outcome(survey, self.dry_run))
        })
    }

    async fn survey(&self, aws: &Aws, stages: &[&[Kind]]) -> Survey {
        let (kinds, id) = (stages.concat(), self.infra_id.as_str());
        let lists = kinds.iter().map(|&kind| match kind {
            Kind::ClassicLoadBalancer | Kind::LoadBalancer | Kind::TargetGroup => {
                Box::pin(balancers::owned(aws, id, kind))
            }
            Kind::HostedZone => zones::owned(aws, id),
            Kind::IssuerDocument | Kind::InstanceProfile | Kind::Role | Kind::OidcProvider => {
                iam::owned(aws, id, kind)
            }
            _ => inventory::owned(aws, id, kind),
        });
        let mut survey = Survey::default();
        for (list, &kind) in join_all(lists).await.into_iter().zip(&kinds) {
            match list {
                Ok(list) => {
                    let live = list
                        .into_iter()
                        .filter(|found| !matches!(found.state, State::Ended(_)));
                    if kind == Kind::Volume && !self.delete_volumes {
                        survey.kept.extend(live.map(|found| found.entry()));
                    } else {
                        survey.found.extend(live);
                    }
                }
                Err(error) => survey.unlisted.push((kind, error)),
            }
        }
        survey
    }
}

struct Sweep<'a> {
    aws: &'a Aws,
    stages: &'static [&'static [Kind]],
    progress: Progress<'a>,
    seen: BTreeMap<Key, Entry>,
    /// What AWS said to the last attempt at each.
    answers: BTreeMap<Key, Result<(), Error>>,
}

fn is_final(error: &Error) -> bool {
    !matches!(
        error.class,
        Class::InUse | Class::Throttled | Class::Unavailable
    )
}

impl Sweep<'_> {
    /// Goes on past failures, but not past a stage that is still on its way out.
    async fn round(&mut self, survey: &Survey) -> Round {
        let (aws, mut round) = (self.aws, Round::Stalled);
        for stage in self.stages {
            let present = || {
                survey
                    .found
                    .iter()
                    .filter(|found| stage.contains(&found.kind))
            };
            let mut must_wait = present().any(|found| found.state == State::Going);
            let due: Vec<_> = present()
                .filter(|found| found.state != State::Going && !self.is_held(found, survey))
                .collect();
            let mut attempts = futures::stream::iter(due)
                .map(|found| async move { (found, remove(aws, found).await) })
                .buffer_unordered(AT_ONCE);
            while let Some((found, answer)) = attempts.next().await {
                let takes_time = matches!(
                    found.kind,
                    Kind::Instance | Kind::NatGateway | Kind::VpcEndpoint
                );
                if answer.is_ok() {
                    round = Round::Advanced;
                    must_wait |= takes_time;
                }
                if self.answers.insert(key(found), answer.clone()).as_ref() != Some(&answer) {
                    (self.progress)(&match answer {
                        Ok(()) if takes_time => format!("Deleting {}", found.entry()),
                        Ok(()) => format!("Deleted {}", found.entry()),
                        Err(error) if is_final(&error) => {
                            format!("Cannot delete {}: {error}", found.entry())
                        }
                        Err(error) => format!("Waiting for {}: {error}", found.entry()),
                    });
                }
            }
            if must_wait {
                return Round::Advanced;
            }
        }
        round
    }

    fn is_refused(&self, found: &Found) -> bool {
        matches!(self.answers.get(&key(found)), Some(Err(error)) if is_final(error))
    }

    /// A resource by which others are found stays until those are gone.
    fn is_held(&self, found: &Found, survey: &Survey) -> bool {
        let dependent = match found.kind {
            Kind::Vpc => Kind::HostedZone,
            Kind::OidcProvider => Kind::IssuerDocument,
            _ => return self.is_refused(found),
        };
        let remains = |other: &Found| {
            other.kind == dependent && self.answers.get(&key(other)) != Some(&Ok(()))
        };
        self.is_refused(found)
            || survey.found.iter().any(remains)
            || survey.unlisted.iter().any(|(kind, _)| *kind == dependent)
    }

    fn met_refusal(&self, survey: &Survey) -> bool {
        survey.found.iter().any(|found| self.is_refused(found))
            || survey.unlisted.iter().any(|(_, error)| is_final(error))
    }

    fn outcome(mut self, survey: Survey, dry_run: bool) -> Outcome {
        let mut left = Vec::new();
        for found in survey.found.iter().filter(|_| !dry_run) {
            self.seen.remove(&key(found));
            let reason = match self.answers.get(&key(found)) {
                Some(Err(error)) => error.to_string(),
                None if found.state != State::Going => "it waits for others to go first".to_owned(),
                _ => "AWS is still deleting it".to_owned(),
            };
            left.push(Entry {
                reason: Some(reason),
                ..found.entry()
            });
        }
        for (kind, error) in survey.unlisted {
            self.seen
                .retain(|key, _| key.0 != kind || self.answers.get(key) == Some(&Ok(())));
            left.push(Entry {
                kind,
                id: None,
                name: None,
                reason: Some(format!("cannot be listed: {error}")),
            });
        }
        Outcome {
            removed: self.seen.into_values().collect(),
            kept: survey.kept,
            left,
        }
    }
}
