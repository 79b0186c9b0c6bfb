//! Objects in buckets, addressed by path.

use serde_json::json;

use super::account::{Account, Tags};
use super::wire::{Answer, Call, Fault};

pub(super) fn action(method: &str, path: &str) -> &'static str {
    match (method, path.trim_matches('/').contains('/')) {
        ("PUT", true) => "PutObject",
        ("GET" | "HEAD", true) => "GetObject",
        ("DELETE", true) => "DeleteObject",
        _ => "Unknown",
    }
}

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    let id = call.path.trim_start_matches('/');
    account.need("bucket", id.split('/').next().unwrap_or_default())?;
    match call.action.as_str() {
        // S3 reads what it has just written.
        "GetObject" => {
            let object = account
                .get("object", id)
                .ok_or_else(|| Fault::new("NoSuchKey", id))?;
            return Ok(object.fields["Body"].clone());
        }
        "PutObject" => {
            account.remove("object", id);
            account.add("object", id, json!({"Body": call.body}), Tags::new());
        }
        "DeleteObject" => account.remove("object", id),
        _ => return Err(Fault::new("NotImplemented", &call.path)),
    }
    Ok(json!(""))
}
