//! Everything that the imitated account holds.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::kinds;
use super::wire::{Answer, Call, Fault, ensure, values_at};

pub const ACCOUNT_ID: &str = "123456789012";
pub const REGION: &str = "us-east-1";

pub type Tags = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    pub kind: &'static str,
    pub id: String,
    /// Shaped as in the answer that describes it.
    pub fields: Value,
    pub tags: Tags,
    /// Counted in looks at resources of its kind, so that tests need no clock.
    unseen_for: u32,
    coming: Option<(u32, Value)>,
}

impl Resource {
    /// Replaces the fields of `patch` after two more looks.
    pub fn later(&mut self, patch: Value) {
        self.coming = Some((2, patch));
    }

    pub fn text(&self, path: &str) -> String {
        values_at(&self.fields, path)
            .pop_first()
            .unwrap_or_default()
    }

    pub fn has(&self, path: &str, value: &str) -> bool {
        values_at(&self.fields, path).contains(value)
    }

    pub fn items(&mut self, field: &str) -> &mut Vec<Value> {
        self.fields[field].as_array_mut().unwrap()
    }

    /// AWS goes on listing some resources after their end.
    pub fn is_live(&self) -> bool {
        !self.has("instanceState.name", "terminated")
            && !self.has("state", "deleted")
            && !self.has("state", "failed")
    }

    fn pass_time(&mut self) {
        self.unseen_for = self.unseen_for.saturating_sub(1);
        match self.coming.take() {
            Some((0, Value::Object(patch))) => self.fields.as_object_mut().unwrap().extend(patch),
            Some((looks, patch)) => self.coming = Some((looks - 1, patch)),
            None => {}
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    resources: Vec<Resource>,
    issued: u64,
    answers: BTreeMap<(String, String), (BTreeMap<String, String>, Value)>,
    /// How many looks miss a new resource.
    pub lag: u32,
    pub page_size: usize,
}

impl Default for Account {
    /// With three zones, the public DNS zone `example.com` and the bucket `hostel-oidc`.
    fn default() -> Self {
        let mut account = Self {
            resources: Vec::new(),
            issued: 0,
            answers: BTreeMap::new(),
            lag: 0,
            page_size: 2,
        };
        for zone in ["a", "b", "c"].map(|letter| format!("{REGION}{letter}")) {
            let fields = json!({"zoneName": zone, "zoneState": "available", "zoneType": "availability-zone"});
            account.add("availability-zone", &zone, fields, Tags::new());
        }
        account.add_zone("example.com.", "by hand", None);
        let open = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::hostel-oidc/*"});
        account.add(
            "bucket",
            "hostel-oidc",
            json!({"Policy": {"Statement": [open]}}),
            Tags::new(),
        );
        account.lag = 1;
        account
    }
}

impl Account {
    /// Not ascending, as AWS's are not.
    pub fn new_id(&mut self, prefix: &str) -> String {
        self.issued += 1;
        format!(
            "{prefix}-0{:016x}",
            self.issued.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        )
    }

    pub fn add(
        &mut self,
        kind: &'static str,
        id: &str,
        fields: Value,
        tags: Tags,
    ) -> &mut Resource {
        let (id, unseen_for) = (id.to_owned(), self.lag);
        self.resources.push(Resource {
            kind,
            id,
            fields,
            tags,
            unseen_for,
            coming: None,
        });
        self.resources.last_mut().unwrap()
    }

    /// Adds an EC2 resource under a new ID.
    pub fn make(&mut self, kind: &'static str, mut fields: Value, tags: Tags) -> &mut Resource {
        let row = kinds::row(kind);
        let id = self.new_id(row.prefix);
        fields[row.id_field] = json!(id);
        self.add(kind, &id, fields, tags)
    }

    /// What there is, whether or not callers can see it yet.
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Resource> {
        self.resources
            .iter()
            .filter(move |resource| resource.kind == kind)
    }

    pub fn all_mut(&mut self, kind: &str) -> impl Iterator<Item = &mut Resource> {
        self.resources
            .iter_mut()
            .filter(move |resource| resource.kind == kind)
    }

    pub fn get(&self, kind: &str, id: &str) -> Option<&Resource> {
        self.all(kind).find(|resource| resource.id == id)
    }

    pub fn kind_of(&self, id: &str) -> Option<&'static str> {
        Some(
            self.resources
                .iter()
                .find(|resource| resource.id == id)?
                .kind,
        )
    }

    /// What a caller sees.
    pub fn look(&mut self, kind: &str) -> Vec<Resource> {
        let seen = self
            .all(kind)
            .filter(|resource| resource.unseen_for == 0)
            .cloned()
            .collect();
        self.all_mut(kind).for_each(Resource::pass_time);
        seen
    }

    /// A resource that a call names.
    pub fn need(&mut self, kind: &str, id: &str) -> Result<&mut Resource, Fault> {
        let is_seen = self.look(kind).iter().any(|resource| resource.id == id);
        let found = self
            .all_mut(kind)
            .find(|resource| is_seen && resource.id == id);
        found.ok_or_else(|| {
            Fault::new(
                kinds::not_found(kind),
                format!("The {kind} '{id}' does not exist"),
            )
        })
    }

    pub fn remove(&mut self, kind: &str, id: &str) {
        self.remove_where(kind, |resource| resource.id == id);
    }

    pub fn remove_where(&mut self, kind: &str, goes: impl Fn(&Resource) -> bool) {
        self.resources
            .retain(|resource| resource.kind != kind || !goes(resource));
    }

    /// Refuses with `code` while a live resource of one of the kinds has `id` at the path beside it.
    pub fn unused(&self, id: &str, code: &str, users: &[(&str, &str)]) -> Result<(), Fault> {
        for (kind, path) in users {
            let is_used = self
                .all(kind)
                .any(|user| user.is_live() && user.id != id && user.has(path, id));
            ensure(!is_used, code, format!("{id} has a dependent {kind}"))?;
        }
        Ok(())
    }

    /// Acts once for each client token, and refuses a known token with other parameters.
    pub fn once(&mut self, call: &Call, act: impl FnOnce(&mut Self) -> Answer) -> Answer {
        let Some(token) = call.get("ClientToken") else {
            return act(self);
        };
        ensure(
            token.len() <= 64 && token.is_ascii(),
            "InvalidParameterValue",
            "ClientToken",
        )?;
        let key = (call.action.clone(), token.to_owned());
        if let Some((params, answer)) = self.answers.get(&key) {
            ensure(*params == call.params, "IdempotentParameterMismatch", token)?;
            return Ok(answer.clone());
        }
        let answer = act(self)?;
        self.answers
            .insert(key, (call.params.clone(), answer.clone()));
        Ok(answer)
    }

    /// The page that begins at the item `token`, and the token of the next.
    pub fn page(
        &self,
        mut resources: Vec<Resource>,
        token: Option<&str>,
    ) -> (Vec<Resource>, Option<String>) {
        resources.sort_by(|a, b| a.id.cmp(&b.id));
        resources.retain(|resource| resource.id.as_str() >= token.unwrap_or_default());
        let next = resources
            .get(self.page_size)
            .map(|resource| resource.id.clone());
        resources.truncate(self.page_size);
        (resources, next)
    }

    /// Lets everything become visible and reach its next state.
    pub fn settle(&mut self) {
        for resource in &mut self.resources {
            while resource.unseen_for > 0 || resource.coming.is_some() {
                resource.pass_time();
            }
        }
    }

    /// A line for each live resource, with all that is known of it.
    pub fn snapshot(&self) -> Vec<String> {
        let line = |resource: &Resource| {
            format!(
                "{} {} {:?} {}",
                resource.kind, resource.id, resource.tags, resource.fields
            )
        };
        self.resources
            .iter()
            .filter(|resource| resource.is_live())
            .map(line)
            .collect()
    }

    /// The snapshot with names in place of IDs and lists in order, for comparing accounts with different histories.
    pub fn outline(&self) -> Vec<String> {
        let names: BTreeMap<&str, String> = (self.resources.iter())
            .map(|resource| {
                let name = resource
                    .tags
                    .get("Name")
                    .cloned()
                    .unwrap_or_else(|| resource.text("Name"));
                (resource.id.as_str(), format!("{}:{name}", resource.kind))
            })
            .collect();
        let line = |resource: &Resource| {
            format!(
                "{} {:?} {}",
                resource.kind,
                resource.tags,
                named(&resource.fields, &names)
            )
        };
        let mut lines: Vec<_> = self
            .resources
            .iter()
            .filter(|resource| resource.is_live())
            .map(line)
            .collect();
        lines.sort();
        lines
    }
}

fn named(value: &Value, names: &BTreeMap<&str, String>) -> Value {
    match value {
        Value::String(text) => json!(
            names
                .get(text.trim_start_matches("/hostedzone/"))
                .unwrap_or(text)
        ),
        Value::Array(items) => {
            let mut items: Vec<_> = items.iter().map(|item| named(item, names)).collect();
            items.sort_by_cached_key(Value::to_string);
            Value::Array(items)
        }
        Value::Object(fields) => (fields.iter())
            .filter(|(name, _)| {
                !["CallerReference", "routeTableAssociationId"].contains(&name.as_str())
            })
            .map(|(name, value)| (name.clone(), named(value, names)))
            .collect(),
        other => other.clone(),
    }
}
