//! What the fake knows and answers.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use super::{Answer, CLIENT_SECRET, Call, EXTERNAL_ID, Fault, OFFLINE_TOKEN};

/// Servers may return fewer items than were asked for.
const PAGE_SIZE: usize = 3;

#[derive(Default)]
pub struct State {
    pub hosted: bool,
    pub external_id: String,
    pub pools: BTreeMap<String, Value>,
    /// Deleted pools stay listed until the test removes them.
    pub slow_deletion: bool,
    pub token_seconds: u32,
    /// Clearing this expires them.
    pub access_tokens: Vec<String>,
    pub exchanges: usize,
    /// Each takes the next API request with its method.
    pub faults: VecDeque<(&'static str, Fault)>,
    /// Method and path of every API request.
    pub calls: Vec<(String, String)>,
    /// Where the client or the fake departed from the API.
    pub violations: Vec<String>,
    /// A refresh token works once.
    refresh_token: String,
}

pub fn error(status: u16, reason: &str) -> Answer {
    let code = format!("CLUSTERS-MGMT-{status}");
    let body = json!({"kind": "Error", "id": status.to_string(), "code": code, "reason": reason, "operation_id": "op-1"});
    (status, body)
}

impl State {
    pub fn new(hosted: bool) -> Self {
        let workers = if hosted {
            json!({"id": "workers", "replicas": 2, "subnet": "subnet-1"})
        } else {
            json!({"id": "workers", "replicas": 3, "availability_zones": ["a", "b", "c"]})
        };
        Self {
            hosted,
            external_id: EXTERNAL_ID.to_owned(),
            pools: [("workers".to_owned(), workers)].into(),
            token_seconds: 900,
            refresh_token: OFFLINE_TOKEN.to_owned(),
            ..Self::default()
        }
    }

    pub fn count(&self, method: &str) -> usize {
        self.calls.iter().filter(|(was, _)| was == method).count()
    }

    pub fn exchange(&mut self, form: &BTreeMap<String, String>) -> Answer {
        let field = |name: &str| form.get(name).map_or("", String::as_str);
        let token = field("refresh_token");
        let is_valid = match (field("grant_type"), field("client_id")) {
            ("refresh_token", "cloud-services") => {
                token == OFFLINE_TOKEN || token == self.refresh_token
            }
            ("client_credentials", "robot") => {
                field("client_secret") == CLIENT_SECRET && field("scope") == "openid"
            }
            _ => false,
        };
        if !is_valid {
            let description = format!("not valid: {token}{}", field("client_secret"));
            return (
                400,
                json!({"error": "invalid_grant", "error_description": description}),
            );
        }
        self.exchanges += 1;
        self.refresh_token = format!("dummy-refresh-{}", self.exchanges);
        let access = format!("dummy-access-{}", self.exchanges);
        self.access_tokens.push(access.clone());
        let grant = json!({"access_token": access, "token_type": "Bearer", "expires_in": self.token_seconds, "refresh_token": self.refresh_token});
        (200, grant)
    }

    pub fn answer(&mut self, call: &Call) -> Answer {
        let collection = if self.hosted {
            "node_pools"
        } else {
            "machine_pools"
        };
        let path: Vec<&str> = call.path.split('/').skip(5).collect();
        match (call.method.as_str(), &path[..]) {
            ("GET", []) => self.search(call),
            ("GET", ["c1"]) => (200, self.cluster()),
            (_, ["c1", other, ..]) if *other != collection => {
                error(400, "this kind of cluster has no such pools")
            }
            ("GET", ["c1", _]) => page(self.pools.values().cloned().collect(), call),
            ("POST", ["c1", _]) => self.create(&call.body),
            ("PATCH", ["c1", _, id]) if self.pools.contains_key(*id) => self.patch(id, &call.body),
            ("DELETE", ["c1", _, id]) if self.pools.contains_key(*id) => {
                if !self.slow_deletion {
                    self.pools.remove(*id);
                }
                (204, Value::Null)
            }
            _ => error(404, "not found"),
        }
    }

    fn cluster(&self) -> Value {
        let mut cluster = json!({"kind": "Cluster", "id": "c1", "external_id": self.external_id});
        if self.hosted {
            cluster["hypershift"] = json!({"enabled": true});
        }
        cluster
    }

    fn search(&mut self, call: &Call) -> Answer {
        let query = call.query.get("search").map_or("", String::as_str);
        let quoted =
            (query.strip_prefix("external_id = '")).and_then(|rest| rest.strip_suffix('\''));
        let Some(quoted) = quoted.filter(|quoted| !quoted.replace("''", "").contains('\'')) else {
            self.violations.push(format!("not one comparison: {query}"));
            return error(400, "bad search");
        };
        let found = (quoted.replace("''", "'") == self.external_id).then(|| self.cluster());
        page(found.into_iter().collect(), call)
    }

    fn create(&mut self, pool: &Value) -> Answer {
        let id = pool["id"].as_str().unwrap_or_default();
        let (limit, instance_type) = match self.hosted {
            true => (15, &pool["aws_node_pool"]["instance_type"]),
            false => (30, &pool["instance_type"]),
        };
        let is_name = id.starts_with(|c: char| c.is_ascii_lowercase())
            && !id.ends_with('-')
            && id.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        let is_placed = pool["subnet"].is_string() || pool["availability_zones"].is_array();
        if id.len() > limit || !is_name {
            error(
                400,
                &format!("the id must be a name of at most {limit} characters"),
            )
        } else if self.pools.contains_key(id) {
            error(409, "the pool exists")
        } else if !instance_type
            .as_str()
            .is_some_and(|name| name.ends_with("large"))
        {
            error(400, "the instance type is not supported")
        } else if !is_placed {
            error(400, "the cluster has several zones; choose one")
        } else {
            self.pools.insert(id.to_owned(), pool.clone());
            (201, pool.clone())
        }
    }

    fn patch(&mut self, id: &str, changes: &Value) -> Answer {
        let pool = self.pools.get_mut(id).unwrap();
        for (field, value) in changes.as_object().unwrap() {
            if !["kind", "id", "replicas", "labels", "taints"].contains(&field.as_str()) {
                return error(400, &format!("{field} cannot be changed"));
            }
            pool[field] = value.clone();
        }
        (200, pool.clone())
    }
}

fn page(all: Vec<Value>, call: &Call) -> Answer {
    let number = |name: &str, default| call.query.get(name).map_or(default, |n| n.parse().unwrap());
    let (page, size) = (number("page", 1), number("size", 100).min(PAGE_SIZE));
    let items: Vec<_> = all.iter().skip((page - 1) * size).take(size).collect();
    (
        200,
        json!({"page": page, "size": items.len(), "total": all.len(), "items": items}),
    )
}
