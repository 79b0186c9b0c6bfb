//! Who a caller is, and what it may do.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::ACCESS_KEY;
use super::account::{ACCOUNT_ID, Account, REGION, Resource};
use super::ec2::tags_for;
use super::policy::Need;
use super::wire::{Answer, Call, Fault, ensure, values_at};

/// A role's access key is this, followed by its name.
pub const ROLE_KEY: &str = "ASIA";
const EXCHANGE: &str = "AssumeRoleWithWebIdentity";

/// Runs before every call.
pub(super) fn authorize(account: &Account, call: &Call) -> Result<(), Fault> {
    if call.action == EXCHANGE {
        return ensure(
            call.key.is_empty(),
            "InvalidClientTokenId",
            "this call is not to be signed",
        );
    }
    if call.service == "s3" && call.key.is_empty() {
        return ensure(
            call.action == "GetObject" && account.is_public(&call.path[1..]),
            "AccessDenied",
            "Access Denied",
        );
    }
    let role = call
        .key
        .strip_prefix(ROLE_KEY)
        .and_then(|name| account.get("role", name));
    let Some(role) = role else {
        return ensure(
            call.key == ACCESS_KEY,
            "InvalidClientTokenId",
            "The security token included in the request is invalid",
        );
    };
    if call.action == "GetCallerIdentity" {
        return Ok(());
    }
    for need in needs(account, call) {
        let message = format!(
            "{} may not perform {} on {}",
            role.id, need.action, need.resource
        );
        ensure(
            account.permits(&role.id, &need),
            "UnauthorizedOperation",
            message,
        )?;
    }
    Ok(())
}

fn needs(account: &Account, call: &Call) -> Vec<Need> {
    let action = format!("{}:{}", call.service, call.action);
    let arn = |kind: &str, id: &str| format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:{kind}/{id}");
    let given = |names: &[&str]| Vec::from_iter(names.iter().filter_map(|name| call.get(name)));
    let (made, named): (&[&str], Vec<&str>) = match call.action.as_str() {
        "RunInstances" => (
            &["instance", "volume", "network-interface"],
            [
                given(&["ImageId", "NetworkInterface.1.SubnetId"]),
                call.list("NetworkInterface.1.SecurityGroupId"),
            ]
            .concat(),
        ),
        "CreateSecurityGroup" => (&["security-group"], given(&["VpcId"])),
        describing if describing.starts_with("Describe") => (&[], Vec::new()),
        _ => (
            &[],
            [
                call.list("ResourceId"),
                call.list("InstanceId"),
                given(&[
                    "GroupId",
                    "InstanceId",
                    "LoadBalancerName",
                    "LoadBalancerArn",
                    "TargetGroupArn",
                ]),
            ]
            .concat(),
        ),
    };
    // What does not exist is refused by the call itself.
    let resources = Vec::from_iter(
        named
            .iter()
            .filter_map(|id| account.get(account.kind_of(id)?, id)),
    );
    if resources.len() < named.len() {
        return Vec::new();
    }
    let vpc_of = |it: &Resource| arn("vpc", &it.text("vpcId"));

    let mut needs = Vec::new();
    for kind in made {
        let tags = tags_for(call, kind).unwrap_or_default();
        let mut making = Need::new(&action, arn(kind, "*")).requesting(&tags);
        if let Some(subnet) = resources
            .iter()
            .find(|it| it.kind == "subnet" && *kind == "network-interface")
        {
            making = making.with("ec2:Vpc", vpc_of(subnet));
        }
        let tagging = Need::new("ec2:CreateTags", arn(kind, "*"))
            .requesting(&tags)
            .with("ec2:CreateAction", &call.action);
        needs.extend(
            [making]
                .into_iter()
                .chain((!tags.is_empty()).then_some(tagging)),
        );
    }
    for resource in resources {
        let need = Need::new(&action, arn(resource.kind, &resource.id))
            .on_resource_with(&resource.tags)
            .requesting(&call.tags("Tag").unwrap_or_default());
        needs.push(need.with("ec2:Vpc", vpc_of(resource)).with(
            "ec2:InstanceProfile",
            resource.text("iamInstanceProfile.arn"),
        ));
    }
    let profile = call
        .get("IamInstanceProfile.Name")
        .and_then(|name| account.get("instance-profile", name));
    needs.extend(profile.map(|profile| Need::new("iam:PassRole", profile.text("Roles.Arn"))));
    if needs.is_empty() {
        needs.push(Need::new(&action, "*"));
    }
    needs
}

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    match call.action.as_str() {
        "GetCallerIdentity" => Ok(
            json!({"Account": ACCOUNT_ID, "Arn": format!("arn:aws:iam::{ACCOUNT_ID}:user/tester"), "UserId": "tester"}),
        ),
        EXCHANGE => exchange(account, call),
        other => Err(Fault::new("InvalidAction", other)),
    }
}

/// Only for P-256, which hostel's own keys use.
fn is_signed_by(token: &str, key: &Value) -> Option<()> {
    let bytes = |text: &str| BASE64_URL_SAFE_NO_PAD.decode(text).ok();
    let point = [
        vec![4],
        bytes(key["x"].as_str()?)?,
        bytes(key["y"].as_str()?)?,
    ]
    .concat();
    let (signed, signature) = token.rsplit_once('.')?;
    UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point)
        .verify(signed.as_bytes(), &bytes(signature)?)
        .ok()
}

fn exchange(account: &Account, call: &Call) -> Answer {
    let invalid = |message: &str| Fault::new("InvalidIdentityToken", message);
    let mut parts = call.need("WebIdentityToken")?.split('.').map(|part| {
        serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok()
    });
    let (header, claims) = parts
        .next()
        .flatten()
        .zip(parts.next().flatten())
        .ok_or_else(|| invalid("it is no JWT"))?;
    let text = |value: &Value| values_at(value, "").pop_first().unwrap_or_default();

    let issuer = text(&claims["iss"]);
    let provider = account
        .all("oidc-provider")
        .find(|it| issuer == format!("https://{}", it.text("Url")));
    let provider =
        provider.ok_or_else(|| invalid("No OpenIDConnect provider found in your account"))?;
    ensure(
        provider.has("ClientIDList", &text(&claims["aud"])),
        "InvalidIdentityToken",
        "Incorrect token audience",
    )?;
    let fetch = |url: &str| {
        let (host, key) = url.strip_prefix("https://")?.split_once('/')?;
        let id = format!("{}/{key}", host.split_once(".s3.")?.0);
        let object = account
            .get("object", &id)
            .filter(|_| account.is_public(&id))?;
        serde_json::from_str::<Value>(&object.text("Body")).ok()
    };
    let discovery = fetch(&format!("{issuer}/.well-known/openid-configuration"))
        .filter(|it| it["issuer"] == issuer);
    let keys = discovery.and_then(|it| fetch(it["jwks_uri"].as_str()?));
    let token = call.need("WebIdentityToken")?;
    let mut published = keys
        .iter()
        .flat_map(|keys| keys["keys"].as_array())
        .flatten();
    let is_published =
        published.any(|key| key["kid"] == header["kid"] && is_signed_by(token, key).is_some());
    ensure(
        claims["exp"].as_i64() > Some(jiff::Timestamp::now().as_second()),
        "ExpiredTokenException",
        "Token expired",
    )?;
    ensure(
        is_published,
        "InvalidIdentityToken",
        "Couldn't retrieve verification key from your identity provider",
    )?;

    let need = Need {
        action: format!("sts:{EXCHANGE}"),
        resource: provider.id.clone(),
        context: ["sub", "aud"]
            .map(|claim| {
                (
                    format!("{}:{claim}", provider.text("Url")),
                    text(&claims[claim]),
                )
            })
            .into(),
    };
    let arn = call.need("RoleArn")?;
    let role = account
        .all("role")
        .find(|role| role.has("Arn", arn))
        .filter(|role| {
            let encoded = role.text("AssumeRolePolicyDocument");
            let (trust, _) = url::form_urlencoded::parse(encoded.as_bytes())
                .next()
                .unwrap();
            need.is_allowed_by(
                &[serde_json::from_str(&trust).unwrap()],
                "Principal.Federated",
            )
        });
    let role = role.ok_or_else(|| {
        Fault::new(
            "AccessDenied",
            format!("Not authorized to perform sts:{EXCHANGE}"),
        )
    })?;
    Ok(json!({"Credentials": {
        "AccessKeyId": format!("{ROLE_KEY}{}", role.id), "SecretAccessKey": "testing", "SessionToken": "testing",
        "Expiration": "2100-01-01T00:00:00Z",
    }}))
}
