//! Buckets and their objects, addressed by path.

use serde_json::json;

use super::account::{Account, Tags};
use super::wire::{Answer, Call, Fault, ensure};

pub(super) fn action(method: &str, call: &Call) -> &'static str {
    match (method, call.path.trim_matches('/').contains('/')) {
        ("PUT", false) if call.get("policy").is_some() => "PutBucketPolicy",
        ("GET", false) if call.get("policy").is_some() => "GetBucketPolicy",
        ("PUT", false) if call.get("publicAccessBlock").is_some() => "PutPublicAccessBlock",
        ("PUT", false) => "CreateBucket",
        ("PUT", true) => "PutObject",
        ("GET" | "HEAD", true) => "GetObject",
        ("DELETE", true) => "DeleteObject",
        _ => "Unknown",
    }
}

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    let id = call.path.trim_start_matches('/');
    let name = id.split('/').next().unwrap_or_default();
    if call.action == "CreateBucket" {
        ensure(
            account.get("bucket", name).is_none(),
            "BucketAlreadyOwnedByYou",
            name,
        )?;
        ensure(
            !call.body.contains("us-east-1"),
            "InvalidLocationConstraint",
            "that region is the default",
        )?;
        account.add(
            "bucket",
            name,
            json!({"BlockPublicPolicy": true}),
            Tags::new(),
        );
        account.settle();
    }
    let bucket = &mut account.need("bucket", name)?.fields;
    match call.action.as_str() {
        "CreateBucket" => {}
        "PutPublicAccessBlock" => {
            bucket["BlockPublicPolicy"] = call.body.contains("<BlockPublicPolicy>true").into()
        }
        "PutBucketPolicy" => {
            ensure(
                bucket["BlockPublicPolicy"] != true,
                "AccessDenied",
                "public policies are blocked",
            )?;
            bucket["Policy"] = serde_json::from_str(&call.body)
                .map_err(|_| Fault::new("MalformedPolicy", name))?;
        }
        "GetBucketPolicy" => {
            ensure(bucket["Policy"].is_object(), "NoSuchBucketPolicy", name)?;
            return Ok(bucket["Policy"].to_string().into());
        }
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
