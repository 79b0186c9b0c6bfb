//! Roles, instance profiles and OIDC providers.

use serde_json::{Value, json};

use super::account::{ACCOUNT_ID, Account, Resource, Tags};
use super::wire::{Answer, Call, Fault, ensure};

const DATE: &str = "2020-01-01T00:00:00Z";

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    let (role, profile) = (call.need("RoleName"), call.need("InstanceProfileName"));
    let provider = call.need("OpenIDConnectProviderArn");
    Ok(match call.action.as_str() {
        "CreateRole" => {
            let trust = encoded(policy(call, "AssumeRolePolicyDocument", 2048)?);
            let fields = json!({"AssumeRolePolicyDocument": trust, "Attached": []});
            json!({"Role": create(account, call, "role", "Role", 64, fields)?})
        }
        "CreateInstanceProfile" => {
            json!({"InstanceProfile": create(account, call, "instance-profile", "InstanceProfile", 128, json!({"Roles": []}))?})
        }
        "CreateOpenIDConnectProvider" => {
            let url = call
                .need("Url")?
                .strip_prefix("https://")
                .ok_or_else(|| Fault::new("ValidationError", "Url"))?;
            let id = arn("oidc-provider", url);
            ensure(
                account.get("oidc-provider", &id).is_none(),
                "EntityAlreadyExists",
                url,
            )?;
            let fields = json!({"Url": url, "ClientIDList": call.list("ClientIDList.member"), "ThumbprintList": call.list("ThumbprintList.member")});
            account.add("oidc-provider", &id, fields, call.tags("Tags.member")?);
            json!({"OpenIDConnectProviderArn": id})
        }
        "GetRole" => json!({"Role": tagged(account.need("role", role?)?)}),
        "GetInstanceProfile" => {
            json!({"InstanceProfile": tagged(account.need("instance-profile", profile?)?)})
        }
        "GetOpenIDConnectProvider" => tagged(account.need("oidc-provider", provider?)?),
        // Lists leave the tags out.
        "ListRoles" => list(account, call, "role", "Roles", |role| {
            Some(role.fields.clone())
        }),
        "ListInstanceProfiles" => list(
            account,
            call,
            "instance-profile",
            "InstanceProfiles",
            |profile| Some(profile.fields.clone()),
        ),
        "ListOpenIDConnectProviders" => {
            let arns: Vec<_> = account
                .look("oidc-provider")
                .iter()
                .map(|provider| json!({"Arn": provider.id}))
                .collect();
            json!({"OpenIDConnectProviderList": arns})
        }
        "ListRolePolicies" => {
            let role = account.need("role", role?)?.id.clone();
            list(account, call, "role-policy", "PolicyNames", |policy| {
                policy
                    .has("RoleName", &role)
                    .then(|| policy.fields["PolicyName"].clone())
            })
        }
        "ListAttachedRolePolicies" => {
            json!({"AttachedPolicies": account.need("role", role?)?.fields["Attached"]})
        }
        "GetRolePolicy" => {
            let policy = account.need(
                "role-policy",
                &format!("{}/{}", role?, call.need("PolicyName")?),
            )?;
            json!({"RoleName": policy.text("RoleName"), "PolicyName": policy.text("PolicyName"), "PolicyDocument": encoded(&policy.text("Document"))})
        }
        _ => {
            change(account, call)?;
            json!({})
        }
    })
}

fn change(account: &mut Account, call: &Call) -> Result<(), Fault> {
    let (role, profile) = (call.need("RoleName"), call.need("InstanceProfileName"));
    match call.action.as_str() {
        "UpdateAssumeRolePolicy" => {
            account.need("role", role?)?.fields["AssumeRolePolicyDocument"] =
                json!(encoded(policy(call, "PolicyDocument", 2048)?));
        }
        "PutRolePolicy" => {
            let (role, name) = (
                account.need("role", role?)?.id.clone(),
                call.need("PolicyName")?,
            );
            let fields = json!({"RoleName": role, "PolicyName": name, "Document": policy(call, "PolicyDocument", 10_240)?});
            account.remove("role-policy", &format!("{role}/{name}"));
            account.add(
                "role-policy",
                &format!("{role}/{name}"),
                fields,
                Tags::new(),
            );
        }
        "DeleteRolePolicy" => delete(
            account,
            "role-policy",
            &format!("{}/{}", role?, call.need("PolicyName")?),
        )?,
        "DetachRolePolicy" => {
            let arn = call.need("PolicyArn")?;
            account
                .need("role", role?)?
                .items("Attached")
                .retain(|policy| policy["PolicyArn"] != arn);
        }
        "AddRoleToInstanceProfile" => {
            let role = account.need("role", role?)?.fields.clone();
            let roles = account.need("instance-profile", profile?)?.items("Roles");
            ensure(
                roles.is_empty(),
                "LimitExceeded",
                "a profile holds one role",
            )?;
            roles.push(role);
        }
        "RemoveRoleFromInstanceProfile" => {
            let (role, profile) = (role?, account.need("instance-profile", profile?)?);
            ensure(profile.has("Roles.RoleName", role), "NoSuchEntity", role)?;
            profile.items("Roles").clear();
        }
        "DeleteInstanceProfile" => {
            let name = profile?;
            ensure(
                account
                    .need("instance-profile", name)?
                    .items("Roles")
                    .is_empty(),
                "DeleteConflict",
                "remove its role first",
            )?;
            account.remove("instance-profile", name);
        }
        "DeleteRole" => {
            let name = role?;
            ensure(
                account.need("role", name)?.items("Attached").is_empty(),
                "DeleteConflict",
                "detach its policies first",
            )?;
            account.unused(name, "DeleteConflict", &[("role-policy", "RoleName")])?;
            ensure(
                !account
                    .all("instance-profile")
                    .any(|profile| profile.has("Roles.RoleName", name)),
                "DeleteConflict",
                "a profile holds it",
            )?;
            account.remove("role", name);
        }
        "DeleteOpenIDConnectProvider" => delete(
            account,
            "oidc-provider",
            call.need("OpenIDConnectProviderArn")?,
        )?,
        other => return Err(Fault::new("InvalidAction", other)),
    }
    Ok(())
}

fn create(
    account: &mut Account,
    call: &Call,
    kind: &'static str,
    noun: &str,
    longest: usize,
    mut fields: Value,
) -> Answer {
    let name = call.need(&format!("{noun}Name"))?;
    ensure(
        name.len() <= longest,
        "ValidationError",
        format!("{name} is too long"),
    )?;
    ensure(
        account.get(kind, name).is_none(),
        "EntityAlreadyExists",
        name,
    )?;
    let common = json!({format!("{noun}Name"): name, format!("{noun}Id"): "AIDEXAMPLE", "Arn": arn(kind, name), "Path": "/", "CreateDate": DATE});
    fields
        .as_object_mut()
        .unwrap()
        .extend(common.as_object().unwrap().clone());
    Ok(tagged(account.add(
        kind,
        name,
        fields,
        call.tags("Tags.member")?,
    )))
}

fn delete(account: &mut Account, kind: &str, id: &str) -> Result<(), Fault> {
    account.need(kind, id)?;
    account.remove(kind, id);
    Ok(())
}

fn list(
    account: &mut Account,
    call: &Call,
    kind: &str,
    element: &str,
    show: impl Fn(&Resource) -> Option<Value>,
) -> Value {
    let mut seen = account.look(kind);
    seen.retain(|resource| show(resource).is_some());
    let (page, next) = account.page(seen, call.get("Marker"));
    json!({element: page.iter().filter_map(show).collect::<Vec<_>>(), "IsTruncated": next.is_some(), "Marker": next})
}

fn policy<'a>(call: &'a Call, parameter: &str, longest: usize) -> Result<&'a str, Fault> {
    let text = call.need(parameter)?;
    let document: Value = serde_json::from_str(text).unwrap_or_default();
    let is_statement =
        |statement: &Value| statement["Effect"].is_string() && !statement["Action"].is_null();
    let is_policy = document["Statement"]
        .as_array()
        .is_some_and(|all| !all.is_empty() && all.iter().all(is_statement));
    ensure(
        is_policy && document["Version"] == "2012-10-17",
        "MalformedPolicyDocument",
        parameter,
    )?;
    ensure(text.len() <= longest, "LimitExceeded", parameter)?;
    Ok(text)
}

fn encoded(document: &str) -> String {
    url::form_urlencoded::byte_serialize(document.as_bytes())
        .collect::<String>()
        .replace('+', "%20")
}

fn arn(kind: &str, name: &str) -> String {
    format!("arn:aws:iam::{ACCOUNT_ID}:{kind}/{name}")
}

pub(super) fn tag_list(tags: &Tags) -> Value {
    tags.iter()
        .map(|(key, value)| json!({"Key": key, "Value": value}))
        .collect()
}

fn tagged(resource: &Resource) -> Value {
    let mut fields = resource.fields.clone();
    fields["Tags"] = tag_list(&resource.tags);
    fields
}
