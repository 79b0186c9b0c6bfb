//! Three judges see the same NodePools and HostedClusters: an API server with upstream's CRDs, one
//! with ours, and the offline admission of `plan`. They must agree on verdicts and on defaults.

mod exceptions;
mod mutations;

use std::{collections::BTreeSet, path::Path};

use hostel_api::{hosted_cluster::HostedCluster, manifest, node_pool::NodePool};
use hostel_plan::admission::Admission;
use hostel_testkit::{ApiServer, Options, upstream};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::{
    exceptions::EXCEPTIONS,
    mutations::{Mutation, Mutator},
};

/// The stored spec, or why there is none.
type Verdict = Result<Value, String>;

struct Server {
    client: Client,
    url: String,
}

impl Server {
    async fn new(server: &ApiServer, plural: &str) -> Self {
        let namespace = server.namespace("differential").await;
        Self {
            client: server.client(),
            url: format!("/apis/hypershift.openshift.io/v1beta1/namespaces/{namespace}/{plural}"),
        }
    }

    async fn send(&self, method: &str, suffix: &str, object: &Value) -> Verdict {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{}{suffix}", self.url))
            .header(
                "content-type",
                if method == "PATCH" {
                    "application/json-patch+json"
                } else {
                    "application/json"
                },
            );
        let request = request.body(object.to_string().into_bytes()).unwrap();
        match self.client.request(request).await {
            Ok(stored) => Ok(stored),
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 422) => {
                Err(status.message)
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// A dry run of creating `object`, or of giving its spec to `stored`.
    async fn judge(&self, object: &Value, stored: Option<&Value>) -> Verdict {
        let query = "?dryRun=All&fieldValidation=Strict";
        let verdict = match stored {
            None => self.send("POST", query, object).await,
            Some(stored) => {
                let patch = json!([{"op": "replace", "path": "/spec", "value": object["spec"]}]);
                let name = stored["metadata"]["name"].as_str().unwrap();
                self.send("PATCH", &format!("/{name}{query}"), &patch).await
            }
        };
        verdict.map(|mut stored| stored["spec"].take())
    }

    async fn store(&self, base: &Value) -> Value {
        let mut object = base.clone();
        object["metadata"] = json!({"generateName": "stored-"});
        self.send("POST", "", &object).await.unwrap()
    }
}

struct Judges {
    theirs: Server,
    ours: Server,
    offline: &'static Admission,
    readable: fn(Value) -> bool,
    disagreements: Vec<String>,
    exceptions_seen: BTreeSet<&'static str>,
    /// How many cases upstream refused, and how many it accepted.
    counts: [usize; 2],
}

impl Judges {
    /// Returns whether both servers accepted. `stored` is upstream's copy, then ours.
    async fn compare(
        &mut self,
        base: &Value,
        edit: &Mutation,
        stored: Option<&[Value; 2]>,
    ) -> bool {
        let mut object = edit.apply(base);
        let (theirs, ours) = tokio::join!(
            self.theirs.judge(&object, stored.map(|both| &both[0])),
            self.ours.judge(&object, stored.map(|both| &both[1])),
        );
        self.counts[usize::from(theirs.is_ok())] += 1;
        self.offline.default(&mut object);
        let problems = self.offline.problems(&object, stored.map(|both| &both[1]));
        let offline = problems.is_empty().then(|| &object["spec"]);

        let mut disagree = |what: String| {
            let verb = if stored.is_some() { "update" } else { "create" };
            let value = edit
                .value
                .as_ref()
                .map_or("removed".into(), Value::to_string);
            let (name, at) = (&base["metadata"]["name"], &edit.pointer);
            (self.disagreements).push(format!("{verb} {name} {at} = {value:.60}: {what:.260}"));
        };
        if offline != ours.as_ref().ok() {
            disagree(format!(
                "offline {problems:?}, server {:?}",
                ours.as_ref().err()
            ));
        }
        if ours.is_ok() && !(self.readable)(object.clone()) {
            disagree("accepted, but the Rust type cannot read it".into());
        }
        let exception = (EXCEPTIONS.iter())
            .find(|exception| exception.hostel_accepts == ours.is_ok() && (exception.covers)(edit));
        match (&theirs, &ours, exception) {
            (Err(_), Err(_), _) => {}
            (Ok(theirs), Ok(ours), _) if theirs == ours || edit.is_opaque() => {}
            (Ok(_), Ok(_), _) => disagree("the defaults differ".into()),
            (_, _, Some(exception)) => drop(self.exceptions_seen.insert(exception.documented_as)),
            (Err(why), _, None) => disagree(format!("only upstream refuses: {why}")),
            (_, Err(why), None) => disagree(format!("only hostel refuses: {why}")),
        }
        theirs.is_ok() && ours.is_ok()
    }
}

fn read(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let documents = manifest::read_paths(&[path.to_owned()]).unwrap();
    documents.into_iter().map(|document| document.value)
}

/// Returns the exceptions that it met.
async fn compare_kind<K>(
    server: &ApiServer,
    upstream: &Path,
    offline: &'static Admission,
) -> BTreeSet<&'static str>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let (kind, plural) = (K::kind(&()), K::plural(&()));
    let crd = upstream.join(format!("crds/{plural}.hypershift.openshift.io.yaml"));
    let crd = read(&crd).next().unwrap();
    server
        .install_crds(vec![serde_json::from_value(crd.clone()).unwrap()])
        .await;
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let mut judges = Judges {
        theirs: Server::new(server, &plural).await,
        ours: Server::new(ApiServer::shared().await, &plural).await,
        offline,
        readable: |object| serde_json::from_value::<K>(object).is_ok(),
        disagreements: Vec::new(),
        exceptions_seen: BTreeSet::new(),
        counts: [0; 2],
    };

    for mut object in read(&upstream.join("manifests")).filter(|o| o["kind"] == *kind) {
        object["metadata"] = json!({"name": object["metadata"]["name"]});
        object.as_object_mut().unwrap().remove("status");
        let platform = object["spec"]["platform"]["type"].clone();
        let as_it_is = Mutation::set("/spec/platform/type", platform);
        judges.compare(&object, &as_it_is, None).await;
        // Most of them are test fixtures with a placeholder or nothing for a release.
        object["spec"]["release"] = json!({"image": "1.34.3"});
        judges.compare(&object, &as_it_is, None).await;
    }

    let mut mutator = Mutator::default();
    let bases = manifest::parse("bases.yaml", include_bytes!("bases.yaml")).unwrap();
    for base in bases
        .iter()
        .filter(|base| base.kind() == kind)
        .map(|base| &base.value)
    {
        let stored = [
            judges.theirs.store(base).await,
            judges.ours.store(base).await,
        ];
        for edit in [mutator.mutations(schema, base), mutations::by_hand(base)].concat() {
            if judges.compare(base, &edit, None).await && edit.pointer.starts_with("/spec") {
                judges.compare(base, &edit, Some(&stored)).await;
            }
        }
    }

    let [refused, accepted] = judges.counts;
    println!("{kind}: upstream accepted {accepted} cases and refused {refused}");
    assert!(refused > 200 && accepted > 200);
    assert!(
        judges.disagreements.is_empty(),
        "{}",
        judges.disagreements.join("\n")
    );
    judges.exceptions_seen
}

#[tokio::test]
async fn our_definitions_agree_with_upstreams_except_as_documented() {
    let Some(upstream) = upstream() else { return };
    let server = ApiServer::start(Options::default()).await;
    let mut seen = compare_kind::<NodePool>(&server, &upstream, Admission::node_pools()).await;
    let offline = Admission::hosted_clusters();
    seen.extend(compare_kind::<HostedCluster>(&server, &upstream, offline).await);

    let docs = include_str!("../../../../../docs/reference/api.md");
    for exception in EXCEPTIONS.iter().map(|exception| exception.documented_as) {
        assert!(seen.contains(exception), "no longer differs: {exception}");
        assert!(
            docs.contains(exception),
            "not in docs/reference/api.md: {exception}"
        );
    }
}
