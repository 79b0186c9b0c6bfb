//! A fresh API server with a fleet in it, a client with no logic, and the server's audit log.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
};

use futures::{StreamExt, stream};
use hostel_testkit::{ApiServer, Options};
use hyper::Request;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::load;

/// The user whose requests are audited.
const USER: &str = "measured";
/// As many as the operator has workers.
pub const AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Bare(pub kube::Client);

fn collection(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let (api, kind) = (text(&object["apiVersion"]), text(&object["kind"]));
    let root = if api == "v1" { "api" } else { "apis" };
    let scope = (object["metadata"].get("namespace")).map(|it| format!("/namespaces/{}", text(it)));
    let (scope, kind) = (scope.unwrap_or_default(), kind.to_lowercase());
    format!("/{root}/{api}{scope}/{kind}s")
}

impl Bare {
    async fn send(&self, method: &str, path: String, media: &str, body: &Value) -> String {
        let request = Request::builder().method(method).uri(&path);
        let request = request.header("content-type", media);
        let request = request.body(body.to_string().into_bytes()).unwrap();
        let reply = self.0.request_text(request).await;
        reply.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub async fn create(&self, object: &Value) {
        self.send("POST", collection(object), "application/json", object)
            .await;
    }

    pub async fn create_all(&self, objects: impl IntoIterator<Item = Value>) {
        let create = async |object| self.create(&object).await;
        stream::iter(objects)
            .for_each_concurrent(AT_ONCE, create)
            .await;
    }

    /// `subresource` is empty or starts with a slash.
    pub async fn patch(&self, object: &Value, subresource: &str, patch: &Value) {
        let name = object["metadata"]["name"].as_str().unwrap();
        let path = format!("{}/{name}{subresource}", collection(object));
        self.send("PATCH", path, "application/merge-patch+json", patch)
            .await;
    }

    /// From all namespaces.
    pub async fn list(&self, api: &str, kind: &str) -> Vec<Value> {
        let path = collection(&load::object(api, kind, "", "", json!({})));
        let request = Request::get(path).body(Vec::new()).unwrap();
        let mut list: Value = self.0.request(request).await.unwrap();
        let items = std::mem::take(list["items"].as_array_mut().unwrap()).into_iter();
        let typed = |mut item: Value| {
            (item["apiVersion"], item["kind"]) = (api.into(), kind.into());
            item
        };
        items.map(typed).collect()
    }

    pub async fn add_cluster(&self, name: &str, pools: usize) {
        let cluster = load::cluster(name);
        for object in load::surroundings(name).iter().chain([&cluster]) {
            self.create(object).await;
        }
        self.patch(&cluster, "/status", &load::cluster_status(name))
            .await;
        for index in 0..pools {
            self.create(&load::pool(name, index)).await;
        }
    }
}

pub struct Server {
    pub api: ApiServer,
    /// Not audited.
    pub admin: Bare,
    pub directory: tempfile::TempDir,
    audit_read: u64,
}

/// The measured user's requests since they were last asked for, its Lease aside.
#[derive(Default)]
pub struct Audit {
    /// By verb and resource; Events aside.
    pub writes: BTreeMap<String, usize>,
    pub events: usize,
    pub reads: usize,
    pub failed: usize,
    pub deployments: usize,
    pub last_deployment: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    verb: String,
    #[serde(default)]
    object_ref: Value,
    response_status: Value,
    stage_timestamp: Timestamp,
}

impl Server {
    pub async fn with_clusters(count: usize) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name: &str| directory.path().join(name).display().to_string();
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived", "ResponseStarted"],
            "rules": [{"level": "Metadata", "users": [USER]}],
        });
        std::fs::write(file("policy.json"), policy.to_string()).unwrap();
        let api = ApiServer::start(Options {
            crds: hostel_api::crds::management(),
            api_server_args: vec![
                format!("--audit-policy-file={}", file("policy.json")),
                format!("--audit-log-path={}", file("audit.log")),
                "--audit-log-maxsize=100000".to_owned(),
            ],
            ..Options::default()
        })
        .await;
        let kubeconfig = api.kubeconfig_as(USER, &["system:masters"]);
        std::fs::write(file("kubeconfig"), kubeconfig).unwrap();

        let admin = Bare(api.client());
        admin.create(&load::namespace(load::NAMESPACE)).await;
        let add = async |name: String| admin.add_cluster(&name, load::POOLS_A_CLUSTER).await;
        stream::iter((0..count).map(load::cluster_name))
            .for_each_concurrent(AT_ONCE, add)
            .await;
        Self {
            api,
            admin,
            directory,
            audit_read: 0,
        }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn measured_client(&self) -> Bare {
        Bare(self.api.client_as(USER, &["system:masters"]))
    }

    /// Adds the lines that are new to `audit`.
    pub fn read_audit(&mut self, audit: &mut Audit) {
        let mut file = BufReader::new(File::open(self.file("audit.log")).unwrap());
        file.seek(SeekFrom::Start(self.audit_read)).unwrap();
        let mut text = String::new();
        while file.read_line(&mut text).unwrap() > 0 && text.ends_with('\n') {
            self.audit_read += text.len() as u64;
            audit.count(&serde_json::from_str(&text).unwrap());
            text.clear();
        }
    }
}

impl Audit {
    fn count(&mut self, line: &Line) {
        let resource = line.object_ref["resource"].as_str().unwrap_or_default();
        match (line.verb.as_str(), resource) {
            (_, "leases") => {}
            ("get" | "list" | "watch", _) => self.reads += 1,
            (_, "events") => self.events += 1,
            (verb, _) => {
                *self.writes.entry(format!("{verb} {resource}")).or_default() += 1;
                if line.response_status["code"].as_u64() >= Some(300) {
                    self.failed += 1;
                } else if (verb, resource) == ("create", "machinedeployments") {
                    self.deployments += 1;
                    self.last_deployment = line.stage_timestamp;
                }
            }
        }
    }

    pub fn all_writes(&self) -> usize {
        self.writes.values().sum()
    }
}
