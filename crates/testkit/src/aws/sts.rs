//! Who a caller is, and what it may do.

use serde_json::json;

use super::ACCESS_KEY;
use super::account::{ACCOUNT_ID, Account};
use super::wire::{Answer, Call, Fault, ensure};

/// Runs before every call.
pub(super) fn authorize(_account: &Account, call: &Call) -> Result<(), Fault> {
    ensure(
        call.key == ACCESS_KEY,
        "InvalidClientTokenId",
        "The security token included in the request is invalid",
    )
}

pub(super) fn handle(_account: &mut Account, call: &Call) -> Answer {
    match call.action.as_str() {
        "GetCallerIdentity" => Ok(
            json!({"Account": ACCOUNT_ID, "Arn": format!("arn:aws:iam::{ACCOUNT_ID}:user/tester"), "UserId": "tester"}),
        ),
        other => Err(Fault::new("InvalidAction", other)),
    }
}
