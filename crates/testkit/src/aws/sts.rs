//! Who a caller is, and what it may do.

use std::collections::BTreeMap;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::ACCESS_KEY;
use super::account::{ACCOUNT_ID, Account, REGION, Tags};
use super::ec2::{matches, tags_for};
use super::wire::{Answer, Call, Fault, ensure, values_at};

/// A role's access key is this, followed by its name.
const ROLE_KEY: &str = "ASIA";
const EXCHANGE: &str = "AssumeRoleWithWebIdentity";

/// One question to a policy.
struct Need {
    action: String,
    resource: String,
    context: BTreeMap<String, String>,
}

/// Runs before every call.
pub(super) fn authorize(account: &Account, call: &Call) -> Result<(), Fault> {
    if call.action == EXCHANGE {
        return ensure(
            call.key.is_empty(),
            "InvalidClientTokenId",
            "this call is not to be signed",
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
            account.grants(&role.id, &need),
            "UnauthorizedOperation",
            message,
        )?;
    }
    Ok(())
}

impl Account {
    fn grants(&self, role: &str, need: &Need) -> bool {
        let mut policies = self
            .all("role-policy")
            .filter(|policy| policy.has("RoleName", role));
        policies.any(|policy| {
            allows(
                &serde_json::from_str(&policy.text("Document")).unwrap(),
                "Resource",
                need,
            )
        })
    }

    /// Whether `role` may do `action` to a resource of EC2, in a call with these condition keys.
    pub fn permits(
        &self,
        role: &str,
        action: &str,
        kind: &str,
        context: BTreeMap<String, String>,
    ) -> bool {
        let resource = format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:{kind}/any");
        self.grants(
            role,
            &Need {
                action: action.to_owned(),
                resource,
                context,
            },
        )
    }
}

fn needs(account: &Account, call: &Call) -> Vec<Need> {
    let action = format!("{}:{}", call.service, call.action);
    let need = |action: &str, resource: String, source: &str, tags: &Tags| Need {
        action: action.to_owned(),
        resource,
        context: tags
            .iter()
            .map(|(key, value)| (format!("aws:{source}/{key}"), value.clone()))
            .collect(),
    };
    let arn = |kind: &str, id: &str| format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:{kind}/{id}");
    let (made, named): (&[&str], Vec<&str>) = match call.action.as_str() {
        "RunInstances" => {
            let named = [
                "ImageId",
                "NetworkInterface.1.SubnetId",
                "NetworkInterface.1.SecurityGroupId.1",
            ];
            (
                &["instance", "volume", "network-interface"],
                named.iter().filter_map(|name| call.get(name)).collect(),
            )
        }
        "CreateSecurityGroup" => (&["security-group"], Vec::from_iter(call.get("VpcId"))),
        describing if describing.starts_with("Describe") => (&[], Vec::new()),
        _ => (
            &[],
            [
                call.list("ResourceId"),
                call.list("InstanceId"),
                Vec::from_iter(call.get("GroupId")),
                Vec::from_iter(call.get("InstanceId")),
            ]
            .concat(),
        ),
    };
    let mut needs = Vec::new();
    for kind in made {
        let tags = tags_for(call, kind).unwrap_or_default();
        needs.push(need(&action, arn(kind, "*"), "RequestTag", &tags));
        let mut tagging = need("ec2:CreateTags", arn(kind, "*"), "RequestTag", &tags);
        tagging
            .context
            .insert("ec2:CreateAction".to_owned(), call.action.clone());
        needs.extend((!tags.is_empty()).then_some(tagging));
    }
    // What does not exist is refused by the call itself.
    for resource in named
        .iter()
        .filter_map(|id| account.get(account.kind_of(id)?, id))
    {
        needs.push(need(
            &action,
            arn(resource.kind, &resource.id),
            "ResourceTag",
            &resource.tags,
        ));
    }
    let profile = call
        .get("IamInstanceProfile.Name")
        .and_then(|name| account.get("instance-profile", name));
    needs.extend(
        profile.map(|profile| need("iam:PassRole", profile.text("Roles.Arn"), "", &Tags::new())),
    );
    if made.is_empty() && named.is_empty() {
        needs.push(need(&action, "*".to_owned(), "", &Tags::new()));
    }
    needs
}

/// `subject` is the path in a statement that must match the need's resource.
fn allows(policy: &Value, subject: &str, need: &Need) -> bool {
    let any = |patterns: &Value, path: &str, text: &str| {
        values_at(patterns, path)
            .iter()
            .any(|pattern| matches(pattern, text))
    };
    let holds = |(operator, tests): (&String, &Value)| {
        let passes = |(key, patterns): (&String, &Value)| {
            need.context
                .get(key)
                .is_some_and(|value| any(patterns, "", value))
        };
        ["StringEquals", "StringLike"].contains(&operator.as_str())
            && tests.as_object().unwrap().iter().all(passes)
    };
    policy["Statement"]
        .as_array()
        .unwrap()
        .iter()
        .any(|statement| {
            statement["Effect"] == "Allow"
                && any(statement, "Action", &need.action)
                && any(statement, subject, &need.resource)
                && statement["Condition"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .all(holds)
        })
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
        let object = account.get("object", &format!("{}/{key}", host.split_once(".s3.")?.0))?;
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
            allows(
                &serde_json::from_str(&trust).unwrap(),
                "Principal.Federated",
                &need,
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
