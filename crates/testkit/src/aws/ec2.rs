//! What all of EC2's resources share: listing, filters and tags. Also security groups and volumes.

use serde_json::{Value, json};

use super::account::{Account, Resource, Tags};
use super::kinds::{self, ROWS};
use super::wire::{Answer, Call, Fault, ensure, values_at};

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    if let Some(row) = ROWS.iter().find(|row| row.action == call.action) {
        return describe(account, call, row.kind);
    }
    match call.action.as_str() {
        "CreateTags" | "DeleteTags" => {
            let tags = call.tags("Tag")?;
            for id in call.list("ResourceId") {
                let row = ROWS
                    .iter()
                    .find(|row| id.split('-').next() == Some(row.prefix));
                let resource =
                    account.need(row.ok_or_else(|| Fault::new("InvalidID", id))?.kind, id)?;
                if call.action == "CreateTags" {
                    resource.tags.extend(tags.clone());
                } else {
                    resource.tags.retain(|key, value| {
                        !tags
                            .get(key)
                            .is_some_and(|given| given.is_empty() || given == value)
                    });
                }
            }
        }
        "CreateSecurityGroup" => {
            let (vpc, name) = (call.need("VpcId")?, call.need("GroupName")?);
            account.need("vpc", vpc)?;
            let is_taken = account
                .all("security-group")
                .any(|group| group.has("vpcId", vpc) && group.has("groupName", name));
            ensure(!is_taken, "InvalidGroup.Duplicate", name)?;
            let fields = json!({"vpcId": vpc, "groupName": name, "groupDescription": call.need("GroupDescription")?, "ipPermissions": [], "ipPermissionsEgress": []});
            return Ok(
                json!({"groupId": account.make("security-group", fields, tags_for(call, "security-group")?).id}),
            );
        }
        "AuthorizeSecurityGroupIngress" | "RevokeSecurityGroupIngress" => {
            change_rules(account, call, "ipPermissions")?
        }
        "AuthorizeSecurityGroupEgress" | "RevokeSecurityGroupEgress" => {
            change_rules(account, call, "ipPermissionsEgress")?
        }
        "DeleteSecurityGroup" => {
            let id = call.need("GroupId")?;
            ensure(
                !account
                    .need("security-group", id)?
                    .has("groupName", "default"),
                "CannotDelete",
                id,
            )?;
            let users = [
                ("instance", "groupSet.groupId"),
                ("network-interface", "groupSet.groupId"),
                ("classic-balancer", "SecurityGroups"),
                ("balancer", "SecurityGroups"),
                ("security-group", "ipPermissions.groups.groupId"),
                ("security-group", "ipPermissionsEgress.groups.groupId"),
            ];
            account.unused(id, "DependencyViolation", &users)?;
            account.remove("security-group", id);
        }
        "DeleteVolume" => delete_detached(
            account,
            "volume",
            call.need("VolumeId")?,
            "attachmentSet.instanceId",
            "VolumeInUse",
        )?,
        "DeleteNetworkInterface" => {
            let id = call.need("NetworkInterfaceId")?;
            delete_detached(
                account,
                "network-interface",
                id,
                "attachment.instanceId",
                "InvalidNetworkInterface.InUse",
            )?;
        }
        _ => return super::network::handle(account, call),
    }
    Ok(json!({"return": true}))
}

fn delete_detached(
    account: &mut Account,
    kind: &str,
    id: &str,
    holder: &str,
    code: &str,
) -> Result<(), Fault> {
    let instance = account.need(kind, id)?.text(holder);
    ensure(
        !account
            .get("instance", &instance)
            .is_some_and(Resource::is_live),
        code,
        id,
    )?;
    account.remove(kind, id);
    Ok(())
}

/// Rules are kept with one peer each. A call changes all that it names, or none.
fn change_rules(account: &mut Account, call: &Call, field: &str) -> Result<(), Fault> {
    let group = account.need("security-group", call.need("GroupId")?)?;
    let mut rules = group.items(field).clone();
    for given in call.groups("IpPermissions") {
        let ranges = given
            .groups("IpRanges")
            .into_iter()
            .map(|range| ("ipRanges", json!({"cidrIp": range.get("CidrIp")})));
        let groups = given
            .groups("Groups")
            .into_iter()
            .map(|peer| ("groups", json!({"groupId": peer.get("GroupId")})));
        for (list, peer) in ranges.chain(groups) {
            let rule = json!({"ipProtocol": given.need("IpProtocol")?, "fromPort": given.get("FromPort"), "toPort": given.get("ToPort"), list: [peer]});
            if call.action.starts_with("Authorize") {
                ensure(
                    !rules.contains(&rule),
                    "InvalidPermission.Duplicate",
                    rule.to_string(),
                )?;
                rules.push(rule);
            } else {
                ensure(
                    rules.contains(&rule),
                    "InvalidPermission.NotFound",
                    rule.to_string(),
                )?;
                rules.retain(|other| *other != rule);
            }
        }
    }
    ensure(
        rules != *group.items(field),
        "MissingParameter",
        "no rule was given",
    )?;
    *group.items(field) = rules;
    Ok(())
}

/// A long list of VPCs begins with an empty page, as any of EC2's lists may.
pub fn describe(account: &mut Account, call: &Call, kind: &str) -> Answer {
    let row = kinds::row(kind);
    let ids = call.list(row.id_param);
    let is_paged = ids.is_empty() && !["availability-zone", "elastic-ip"].contains(&kind);
    if let Some(limit) = call.get("MaxResults") {
        ensure(
            is_paged,
            "InvalidParameterCombination",
            "MaxResults cannot be used here",
        )?;
        ensure(
            limit
                .parse()
                .is_ok_and(|limit: u32| (5..=1000).contains(&limit)),
            "InvalidParameterValue",
            "MaxResults",
        )?;
    }
    let mut seen = account.look(kind);
    for id in &ids {
        ensure(
            seen.iter().any(|resource| resource.id == *id),
            row.not_found,
            format!("The ID '{id}' does not exist"),
        )?;
    }
    seen.retain(|resource| ids.is_empty() || ids.contains(&resource.id.as_str()));
    let everything = seen.len();
    for filter in call.groups("Filter") {
        let (name, patterns) = (filter.need("Name")?, filter.list("Value"));
        let path = row
            .filters
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, path)| *path);
        ensure(
            path.is_some() || name.starts_with("tag:") || name == "tag-key",
            "InvalidParameterValue",
            format!("The filter '{name}' is invalid"),
        )?;
        ensure(
            (1..=200).contains(&patterns.len()),
            "InvalidParameterValue",
            format!("the values of filter '{name}'"),
        )?;
        seen.retain(|resource| {
            let values = match (path, name.strip_prefix("tag:")) {
                (Some(path), _) => values_at(&resource.fields, path),
                (None, Some(key)) => resource.tags.get(key).cloned().into_iter().collect(),
                (None, None) => resource.tags.keys().cloned().collect(),
            };
            values
                .iter()
                .any(|value| patterns.iter().any(|pattern| matches(pattern, value)))
        });
    }
    let (page, next) = match call.get("NextToken") {
        _ if !is_paged => (seen, None),
        None if everything > account.page_size && kind == "vpc" => {
            (Vec::new(), Some("0".to_owned()))
        }
        token => account.page(seen, token),
    };
    let item = |resource: &Resource| match kind {
        "instance" => {
            json!({"reservationId": resource.id.replace("i-", "r-"), "instancesSet": [shown(resource)]})
        }
        _ => shown(resource),
    };
    Ok(json!({row.set: page.iter().map(item).collect::<Vec<_>>(), "nextToken": next}))
}

/// `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == text,
        Some((head, rest)) => text.strip_prefix(head).is_some_and(|text| {
            (0..=text.len()).any(|start| text.get(start..).is_some_and(|tail| matches(rest, tail)))
        }),
    }
}

pub fn shown(resource: &Resource) -> Value {
    let mut fields = resource.fields.clone();
    fields["tagSet"] = resource
        .tags
        .iter()
        .map(|(key, value)| json!({"key": key, "value": value}))
        .collect();
    fields
}

/// The tags that a call specifies for `kind`.
pub fn tags_for(call: &Call, kind: &str) -> Result<Tags, Fault> {
    let specifications = call.groups("TagSpecification");
    let matching = specifications
        .iter()
        .find(|specification| specification.get("ResourceType") == Some(kind));
    let may_name_others = specifications.is_empty() || call.action == "RunInstances";
    ensure(
        matching.is_some() || may_name_others,
        "InvalidParameterValue",
        "the resource type of the tags",
    )?;
    matching.map_or_else(
        || Ok(Tags::new()),
        |specification| specification.tags("Tag"),
    )
}
