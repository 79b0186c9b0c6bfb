//! Tells the cluster what keeps this node from joining or getting Ready.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use hostel_api::node_spec::{NodeSpec, Registration};
use hostel_reconcile::{describe, node_problem};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::member::{self, Failure, Session};

/// A failure that does not recur after this long is part of an ordinary boot.
const PERSISTENT: Duration = Duration::from_secs(3);
/// Longer than the back-off of everything that is retried, so a problem this quiet is over.
const QUIET: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);
const BETWEEN_REPORTS: Duration = Duration::from_secs(10);
/// Well within the hour that an API server keeps an Event.
const REFRESH: Duration = Duration::from_secs(600);

/// In the order of a boot. The first with a problem is reported, since the later ones depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Runtime,
    Kubelet,
    Certificate,
    Registration,
    Images,
}

struct Problem {
    message: String,
    first_seen: Instant,
    last_seen: Instant,
}

#[derive(Default)]
pub(super) struct Problems(Mutex<BTreeMap<Source, Problem>>);

impl Problems {
    pub fn note(&self, source: Source, message: String) {
        let (mut problems, now) = (self.0.lock(), Instant::now());
        let ongoing = (problems.get(&source)).filter(|known| known.last_seen.elapsed() < QUIET);
        let problem = Problem {
            message,
            first_seen: ongoing.map_or(now, |known| known.first_seen),
            last_seen: now,
        };
        problems.insert(source, problem);
    }

    pub fn resolve(&self, source: Source) {
        self.0.lock().remove(&source);
    }

    fn current(&self) -> Option<String> {
        let problems = self.0.lock();
        let lasting = problems.values().find(|problem| {
            problem.last_seen - problem.first_seen >= PERSISTENT
                && problem.last_seen.elapsed() < QUIET
        });
        lasting.map(|problem| problem.message.clone())
    }

    pub async fn keep_reporting(&self, reporter: Reporter<'_>) -> Infallible {
        // `None` until the first report, because an earlier boot may have left one to withdraw.
        let mut sent: Option<(Option<String>, Instant)> = None;
        loop {
            let problem = self.current();
            let is_due = match &sent {
                Some((known, at)) => *known != problem || known.is_some() && at.elapsed() > REFRESH,
                None => problem.is_some() || member::has_certificate(),
            };
            if is_due {
                match reporter.send(problem.as_deref()).await {
                    Ok(()) => sent = Some((problem, Instant::now())),
                    Err(error) => tracing::debug!("cannot report: {}", describe(&*error)),
                }
                sleep(BETWEEN_REPORTS).await;
            }
            sleep(POLL).await;
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reporter<'a> {
    pub node_name: &'a str,
    pub spec: &'a NodeSpec,
    pub registration: &'a Registration,
}

impl Reporter<'_> {
    /// `None` withdraws the last report.
    pub async fn send(&self, problem: Option<&str>) -> Result<(), Failure> {
        let session = match member::has_certificate() {
            true => Session::as_node().await?,
            false => Session::as_newcomer(self.spec, self.registration)?,
        };
        let (cluster, node) = (&session.0, self.node_name);
        match problem.map(|problem| self.without_secrets(problem)) {
            Some(problem) => Ok(node_problem::report(cluster, node, &problem).await?),
            None => Ok(node_problem::withdraw(cluster, node).await?),
        }
    }

    /// Removes the secrets that the node's programs were given, whatever their shape.
    pub fn without_secrets(&self, text: &str) -> String {
        let proxies = self.spec.environment.values().filter(|it| it.contains('@'));
        let secrets = proxies.chain([&self.registration.bootstrap_token]);
        let secrets = secrets.filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, it| text.replace(it, "[redacted]"))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::node::Node;

    #[tokio::test(start_paused = true)]
    async fn only_the_earliest_problem_that_recurs_counts_and_only_while_it_does() {
        let problems = Problems::default();
        problems.note(Source::Runtime, "once".to_owned());
        for expected in [None, Some("kubelet")] {
            problems.note(Source::Images, "images".to_owned());
            problems.note(Source::Kubelet, "kubelet".to_owned());
            assert_eq!(problems.current().as_deref(), expected);
            advance(PERSISTENT).await;
        }
        problems.resolve(Source::Kubelet);
        assert_eq!(problems.current().as_deref(), Some("images"));
        advance(QUIET).await;
        assert_eq!(problems.current(), None);
    }

    #[test]
    fn the_token_and_a_proxys_password_are_removed() {
        let mut node = Node::example();
        node.registration.bootstrap_token = "open".to_owned();
        (node.spec.environment).insert("HTTPS_PROXY".to_owned(), "ann:sesame@proxy".to_owned());
        let told = node.reporter().without_secrets("open ann:sesame@proxy");
        assert_eq!(told, "[redacted] [redacted]");
    }
}
