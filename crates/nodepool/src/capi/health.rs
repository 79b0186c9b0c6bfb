//! A pool's MachineHealthChecks.

use hostel_api::aws_machine::TERMINATING;
use hostel_api::capi::{MachineHealthCheck, UnhealthyNodeCondition};
use hostel_api::node_pool::IntOrString;
use hostel_reconcile::{Write, Writes, named};
use kube::ResourceExt;

use super::{INTERRUPTIBLE, Scope, seconds, share};
use crate::owner::annotation;

const UNHEALTHY_AFTER: &str = "hypershift.openshift.io/machine-health-check-timeout";
const STARTUP_TIMEOUT: &str = "hypershift.openshift.io/machine-health-check-node-startup-timeout";
const MAX_UNHEALTHY: &str = "hypershift.openshift.io/machine-health-check-max-unhealthy";

struct Policy {
    unhealthy_after: i32,
    startup_timeout: i32,
    max_unhealthy: IntOrString,
    /// A node that has been given notice is replaced at once.
    follows_notices: bool,
}

const DEFAULT: Policy = Policy {
    unhealthy_after: 8 * 60,
    startup_timeout: 20 * 60,
    max_unhealthy: IntOrString::Int(2),
    follows_notices: false,
};

/// The check that `autoRepair` asks for, if it exists.
pub(crate) fn repair_check<'a>(scope: Scope<'a>) -> Option<&'a MachineHealthCheck> {
    named(&scope.owned.health_checks, &scope.owner.name).map(AsRef::as_ref)
}

pub(crate) fn write(scope: Scope, repair: bool, writes: &mut Writes) {
    let pool = &scope.owner.name;
    let mut wanted = Vec::new();
    if repair {
        wanted.push((pool.clone(), policy(scope), scope.selector()));
    }
    if scope.platform.is_interruptible() {
        // A whole pool can be reclaimed at once, and must still come back.
        let policy = Policy {
            max_unhealthy: IntOrString::String("100%".to_owned()),
            follows_notices: true,
            ..DEFAULT
        };
        let mut selector = scope.selector();
        selector.insert(INTERRUPTIBLE.to_owned(), String::new());
        wanted.push((format!("{pool}-spot"), policy, selector));
    }
    let checks = &scope.owned.health_checks;
    writes.delete(
        checks
            .iter()
            .filter(|it| wanted.iter().all(|(name, ..)| *name != it.name_any())),
    );
    for (name, policy, selector) in wanted {
        let new = || scope.owner.child(scope.namespace, &name);
        writes.push(
            Write::ensure(named(checks, &name), new, |check| {
                let spec = &mut check.spec;
                scope.cluster_name().clone_into(&mut spec.cluster_name);
                spec.selector
                    .match_labels
                    .get_or_insert_default()
                    .extend(selector);
                let checks = spec.checks.get_or_insert_default();
                checks.node_startup_timeout_seconds = Some(policy.startup_timeout);
                checks.unhealthy_node_conditions =
                    Vec::from(["False", "Unknown"].map(|status| UnhealthyNodeCondition {
                        type_: "Ready".to_owned(),
                        status: status.to_owned(),
                        timeout_seconds: policy.unhealthy_after,
                    }));
                let notice = UnhealthyNodeCondition {
                    type_: TERMINATING.to_owned(),
                    status: "True".to_owned(),
                    timeout_seconds: 0,
                };
                checks
                    .unhealthy_node_conditions
                    .extend(policy.follows_notices.then_some(notice));
                let remediation = spec.remediation.get_or_insert_default();
                let trigger = remediation.trigger_if.get_or_insert_default();
                trigger.unhealthy_less_than_or_equal_to = Some(policy.max_unhealthy);
            })
            .map(Write::unconditional),
        );
    }
}

/// The overriding annotations whose values cannot be read, and so have no effect.
pub(crate) fn unreadable_overrides(scope: Scope) -> impl Iterator<Item = String> {
    [
        (
            UNHEALTHY_AFTER,
            setting(scope, UNHEALTHY_AFTER).map(|it| seconds(it).is_some()),
        ),
        (
            STARTUP_TIMEOUT,
            setting(scope, STARTUP_TIMEOUT).map(|it| seconds(it).is_some()),
        ),
        (
            MAX_UNHEALTHY,
            setting(scope, MAX_UNHEALTHY).map(|it| limit(it).is_some()),
        ),
    ]
    .into_iter()
    .filter(|(_, readable)| *readable == Some(false))
    .map(|(key, _)| format!("{key} (its value cannot be read)"))
}

fn policy(scope: Scope) -> Policy {
    let timeout = |key| setting(scope, key).and_then(seconds);
    Policy {
        unhealthy_after: timeout(UNHEALTHY_AFTER).unwrap_or(DEFAULT.unhealthy_after),
        startup_timeout: timeout(STARTUP_TIMEOUT).unwrap_or(DEFAULT.startup_timeout),
        max_unhealthy: setting(scope, MAX_UNHEALTHY)
            .and_then(limit)
            .unwrap_or(DEFAULT.max_unhealthy),
        ..DEFAULT
    }
}

/// The pool's annotation, or else its cluster's.
fn setting<'a>(scope: Scope<'a>, key: &str) -> Option<&'a str> {
    annotation(&scope.pool.metadata, key).or_else(|| annotation(&scope.cluster.metadata, key))
}

fn limit(text: &str) -> Option<IntOrString> {
    let value = text
        .parse()
        .map_or_else(|_| IntOrString::String(text.to_owned()), IntOrString::Int);
    share(&value, 100).map(|_| value)
}
