//! Hosted zones and their records.

use serde_json::{Value, json};

use super::account::{Account, Resource, Tags};
use super::iam::tag_list;
use super::wire::{Answer, Call, Fault, elements, ensure};

const ZONE: &str = "hosted-zone";

pub(super) fn action(method: &str, path: &str) -> &'static str {
    let parts: Vec<&str> = path.trim_matches('/').split('/').skip(1).collect();
    match (method, parts.as_slice()) {
        ("GET", ["hostedzone"]) => "ListHostedZones",
        ("POST", ["hostedzone"]) => "CreateHostedZone",
        ("GET", ["hostedzonesbyvpc"]) => "ListHostedZonesByVPC",
        ("DELETE", ["hostedzone", _]) => "DeleteHostedZone",
        ("GET", ["hostedzone", _, "rrset"]) => "ListResourceRecordSets",
        ("POST", ["hostedzone", _, "rrset"]) => "ChangeResourceRecordSets",
        ("GET", ["tags", "hostedzone", _]) => "ListTagsForResource",
        ("POST", ["tags", "hostedzone", _]) => "ChangeTagsForResource",
        _ => "Unknown",
    }
}

impl Account {
    /// Private if it has a VPC.
    pub fn add_zone(&mut self, name: &str, reference: &str, vpc: Option<&str>) -> String {
        let id = self.new_id("Z").replace('-', "").to_uppercase();
        let fields = json!({"Id": format!("/hostedzone/{id}"), "Name": name, "CallerReference": reference, "Config": {"PrivateZone": vpc.is_some()}, "Vpc": vpc, "Records": []});
        self.add(ZONE, &id, fields, Tags::new());
        self.add_record(&id, name, "NS", "ns.example.net.");
        self.add_record(
            &id,
            name,
            "SOA",
            "ns.example.net. hostmaster.example.net. 1 7200 900 1209600 86400",
        );
        id
    }

    pub fn add_record(&mut self, zone: &str, name: &str, kind: &str, value: &str) {
        let zone = self
            .all_mut(ZONE)
            .find(|resource| resource.id == zone)
            .unwrap();
        zone.items("Records")
            .push(record(name, kind, "900", &[value]));
    }
}

fn record(name: &str, kind: &str, ttl: &str, values: &[&str]) -> Value {
    let values: Vec<_> = values.iter().map(|value| json!({"Value": value})).collect();
    json!({"Name": name, "Type": kind, "TTL": ttl, "ResourceRecords": {"ResourceRecord": values}})
}

fn one<'a>(xml: &'a str, name: &str) -> Result<&'a str, Fault> {
    elements(xml, name)
        .first()
        .copied()
        .ok_or_else(|| Fault::new("InvalidInput", name))
}

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    let id = call
        .path
        .split("/hostedzone/")
        .nth(1)
        .and_then(|rest| rest.split('/').next())
        .unwrap_or_default();
    let change =
        json!({"Id": "/change/C1", "Status": "PENDING", "SubmittedAt": "2020-01-01T00:00:00Z"});
    Ok(match call.action.as_str() {
        "ListHostedZones" => {
            let seen = account.look(ZONE);
            let (page, next) = account.page(seen, call.get("marker"));
            let zones: Vec<_> = page.iter().map(summary).collect();
            json!({"HostedZones": {"HostedZone": zones}, "IsTruncated": next.is_some(), "NextMarker": next, "MaxItems": 100})
        }
        "ListHostedZonesByVPC" => {
            let (vpc, mut seen) = (call.need("vpcid")?, account.look(ZONE));
            seen.retain(|zone| zone.has("Vpc", vpc));
            let (page, next) = account.page(seen, call.get("nexttoken"));
            let zones: Vec<_> = page
                .iter()
                .map(
                    |zone| json!({"HostedZoneId": zone.id, "Name": zone.text("Name"), "Owner": {}}),
                )
                .collect();
            json!({"HostedZoneSummaries": {"HostedZoneSummary": zones}, "NextToken": next, "MaxItems": 100})
        }
        "CreateHostedZone" => {
            let name = format!("{}.", one(&call.body, "Name")?.trim_end_matches('.'));
            let (reference, vpc) = (
                one(&call.body, "CallerReference")?,
                one(&call.body, "VPCId")?,
            );
            ensure(reference.len() <= 128, "InvalidInput", "CallerReference")?;
            account
                .need("vpc", vpc)
                .map_err(|_| Fault::new("InvalidVPCId", vpc))?;
            account.unused(
                reference,
                "HostedZoneAlreadyExists",
                &[(ZONE, "CallerReference")],
            )?;
            ensure(
                !account
                    .all(ZONE)
                    .any(|zone| zone.has("Vpc", vpc) && zone.has("Name", &name)),
                "ConflictingDomainExists",
                &name,
            )?;
            let id = account.add_zone(&name, reference, Some(vpc));
            json!({"HostedZone": summary(account.get(ZONE, &id).unwrap()), "ChangeInfo": change})
        }
        "DeleteHostedZone" => {
            ensure(
                account.need(ZONE, id)?.items("Records").len() == 2,
                "HostedZoneNotEmpty",
                id,
            )?;
            account.remove(ZONE, id);
            json!({"ChangeInfo": change})
        }
        "ListResourceRecordSets" => {
            let size = account.page_size;
            let mut records = account.need(ZONE, id)?.items("Records").clone();
            let key = |record: &Value| {
                (
                    record["Name"].as_str().map(str::to_owned),
                    record["Type"].as_str().map(str::to_owned),
                )
            };
            records.sort_by_key(key);
            records.retain(|record| {
                key(record)
                    >= (
                        call.get("name").map(str::to_owned),
                        call.get("type").map(str::to_owned),
                    )
            });
            let (name, kind) = records.get(size).map(key).unwrap_or_default();
            records.truncate(size);
            json!({"ResourceRecordSets": {"ResourceRecordSet": records}, "IsTruncated": name.is_some(), "NextRecordName": name, "NextRecordType": kind, "MaxItems": size})
        }
        "ChangeResourceRecordSets" => {
            change_records(account.need(ZONE, id)?, &call.body)?;
            json!({"ChangeInfo": change})
        }
        "ListTagsForResource" => {
            json!({"ResourceTagSet": {"Tags": {"Tag": tag_list(&account.need(ZONE, id)?.tags)}}})
        }
        "ChangeTagsForResource" => {
            let (zone, tags) = (account.need(ZONE, id)?, elements(&call.body, "Tag"));
            ensure(
                (1..=10).contains(&tags.len()),
                "InvalidInput",
                "one to ten tags at a time",
            )?;
            for tag in tags {
                zone.tags
                    .insert(one(tag, "Key")?.to_owned(), one(tag, "Value")?.to_owned());
            }
            json!({})
        }
        _ => return Err(Fault::new("InvalidAction", &call.path)),
    })
}

fn summary(zone: &Resource) -> Value {
    ["Id", "Name", "CallerReference", "Config"]
        .into_iter()
        .map(|field| (field, zone.fields[field].clone()))
        .collect()
}

fn change_records(zone: &mut Resource, body: &str) -> Result<(), Fault> {
    let (apex, mut records) = (zone.text("Name"), zone.items("Records").clone());
    let changes = elements(body, "Change");
    ensure(
        !changes.is_empty() && elements(body, "Value").len() <= 1000,
        "InvalidChangeBatch",
        "the size of the batch",
    )?;
    for change in changes {
        let (name, kind) = (one(change, "Name")?, one(change, "Type")?);
        let given = record(name, kind, one(change, "TTL")?, &elements(change, "Value"));
        let is_deletion = one(change, "Action")? == "DELETE";
        let is_required = name == apex && ["NS", "SOA"].contains(&kind);
        ensure(
            !is_deletion || (records.contains(&given) && !is_required),
            "InvalidChangeBatch",
            format!("{kind} {name} cannot be deleted"),
        )?;
        records.retain(|record| record["Name"] != name || record["Type"] != kind);
        records.extend((!is_deletion).then_some(given));
    }
    *zone.items("Records") = records;
    Ok(())
}
