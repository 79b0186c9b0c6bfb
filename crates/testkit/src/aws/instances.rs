//! Instances.

use serde_json::json;

use super::account::Account;
use super::wire::{Answer, Call};

/// Asked before the rest of EC2.
pub(super) fn handle(account: &mut Account, call: &Call) -> Option<Answer> {
    match call.action.as_str() {
        "TerminateInstances" => Some(terminate(account, call)),
        _ => None,
    }
}

fn terminate(account: &mut Account, call: &Call) -> Answer {
    for id in call.list("InstanceId") {
        let instance = account.need("instance", id)?;
        if instance.is_live() && !instance.has("instanceState.name", "shutting-down") {
            instance.fields["instanceState"] = json!({"code": 32, "name": "shutting-down"});
            instance.later(json!({"instanceState": {"code": 48, "name": "terminated"}}));
        }
    }
    Ok(json!({}))
}
