//! Replays what upstream's controller was recorded doing, and holds ours to it.

mod differences;
mod facts;
mod strict;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::future::join_all;
use regex::{Captures, Regex};
use serde_json::{Value, json};

use self::differences::Differences;
use self::facts::{History, KINDS};
use crate::harness::{Operator, name, text};

/// How long a step may take to reach what is expected of it.
const TIME_LIMIT: Duration = Duration::from_secs(300);

#[tokio::test(flavor = "multi_thread")]
async fn every_recorded_scenario_agrees_or_differs_as_documented() {
    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    let operator = Operator::start().await;
    strict::install(&operator, &upstream.join("crds")).await;
    let differences = Differences::documented();

    let folders = entries(&upstream.join("scenarios")).filter(|path| path.is_dir());
    let replays = folders.map(|folder| replay(&operator, &differences, folder));
    let outcomes = join_all(replays).await;
    assert!(
        outcomes.len() >= 28,
        "only {} scenarios were found",
        outcomes.len()
    );
    let failures = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(
        differences.unseen(),
        [""; 0],
        "documented, but no longer so"
    );
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    BTreeSet::from_iter(
        folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    )
    .into_iter()
}

/// Reads a recording in our terms: release `4.N.P` is Kubernetes `1.(N+13).P`.
fn read(path: &Path) -> Vec<Value> {
    let recorded = std::fs::read_to_string(path)
        .unwrap()
        .replace("ocp-release", "kubernetes");
    let release = Regex::new(r"\b4\.(\d\d)\.(\d)\b").unwrap();
    let ours = |it: &Captures| format!("1.{}.{}", it[1].parse::<u32>().unwrap() + 13, &it[2]);
    serde_saphyr::from_multiple(&release.replace_all(&recorded, ours)).unwrap()
}

struct Replay<'a> {
    operator: &'a Operator,
    /// Stands for the recordings' `clusters`.
    namespace: String,
    home: String,
    pool: String,
    recorded: History,
    ours: History,
}

async fn replay(
    operator: &Operator,
    differences: &Differences,
    folder: PathBuf,
) -> Result<(), String> {
    let scenario = folder.file_name().unwrap().to_str().unwrap();
    let namespace = operator.server.namespace("replay").await;
    let home = format!("{namespace}-example");
    operator.make_namespace(&home).await;
    let (pool, recorded, ours) = Default::default();
    let mut replay = Replay {
        operator,
        namespace,
        home,
        pool,
        recorded,
        ours,
    };
    for object in read(&folder.with_file_name("base.yaml")) {
        if !["Namespace", "HostedControlPlane"].contains(&text(&object["kind"])) {
            replay.act(object).await.unwrap();
        }
    }

    let (observed, inputs): (Vec<_>, Vec<_>) =
        entries(&folder).partition(|path| path.to_string_lossy().ends_with("observed.yaml"));
    for ((input, observed), step) in inputs.iter().zip(&observed).zip(1..) {
        let mut rejected = false;
        for document in read(input) {
            match replay.act(document).await {
                Err(kube::Error::Api(status)) if status.code == 422 => rejected = true,
                other => other.unwrap_or_else(|error| panic!("{scenario} step {step}: {error}")),
            }
        }
        let mut recorded = read(observed).remove(0);
        let was_rejected = !recorded["summary"]["rejectedByApiServer"].is_null();
        let rollout = recorded["summary"]["rollout"].take();
        let mut expected = replay.recorded.facts(&recorded, was_rejected);
        // Upstream's own summary keeps our reading of both sides honest.
        assert_eq!(
            expected.insert("rollout".to_owned(), facts::show(&rollout)),
            Some(facts::show(&rollout))
        );

        let deadline = Instant::now() + TIME_LIMIT;
        loop {
            let (state, mut history) = (replay.state().await, replay.ours.clone());
            match differences.check(scenario, step, &expected, &history.facts(&state, rejected)) {
                Ok(()) => {
                    strict::validate(operator, &replay.home, &state).await;
                    replay.ours = history;
                    break;
                }
                Err(report) if Instant::now() > deadline => return Err(report),
                Err(_) => tokio::time::sleep(Duration::from_millis(300)).await,
            }
        }
    }
    Ok(())
}

impl Replay<'_> {
    async fn act(&mut self, document: Value) -> kube::Result<()> {
        let hashes: BTreeMap<_, _> = self.recorded.hashes.iter().zip(&self.ours.hashes).collect();
        let ours = hashes
            .iter()
            .fold(document.to_string(), |text, (theirs, ours)| {
                text.replace(*theirs, ours)
            });
        let ours = ours.replace("\"clusters", &format!("\"{}", self.namespace));
        let mut document: Value = serde_json::from_str(&ours).unwrap();
        let [action, kind, namespace, target] =
            ["action", "kind", "namespace", "name"].map(|key| text(&document[key]).to_owned());
        match action.as_str() {
            "wait" => {}
            "delete" => {
                self.operator.delete(&namespace, &kind, &target).await;
                if kind == "Machine" {
                    let drained = json!({"metadata": {"finalizers": null}});
                    let released = self.operator.patch(&namespace, &kind, &target, drained);
                    released.await?;
                }
            }
            "patch" => {
                let mut patch = document["mergePatch"].take();
                if let Some(generation) = patch.pointer_mut("/status/observedGeneration") {
                    let live = self.operator.get(&namespace, &kind, &target).await.unwrap();
                    *generation = live["metadata"]["generation"].clone();
                }
                self.operator
                    .patch(&namespace, &kind, &target, patch)
                    .await?;
            }
            _ => {
                if kind == "NodePool" {
                    self.pool = name(&document).to_owned();
                    give_ami(&mut document["spec"]);
                }
                // As its controller would, which was not running when the scenario was recorded.
                if kind == "Machine" {
                    document["metadata"]["finalizers"] = json!(["machine.cluster.x-k8s.io"]);
                }
                for path in [
                    "/spec/infrastructureRef",
                    "/spec/template/spec/infrastructureRef",
                ] {
                    if let Some(it) = document.pointer_mut(path) {
                        let group = text(&it["apiVersion"]).split('/').next();
                        *it = json!({"apiGroup": group, "kind": it["kind"], "name": it["name"]});
                    }
                }
                let namespace = text(&document["metadata"]["namespace"]).to_owned();
                self.operator.put(&namespace, document).await?;
            }
        }
        Ok(())
    }

    /// What exists for the pool, in the shape of a recording.
    async fn state(&self) -> Value {
        let mut state =
            json!({"nodePool": self.operator.get(&self.namespace, "NodePool", &self.pool).await});
        for (key, kind) in KINDS {
            let mut objects = self.operator.list(&self.home, kind).await;
            objects.retain(|it| it["metadata"].to_string().contains("/nodePool\":"));
            let specs = objects
                .iter()
                .map(|it| json!({"name": name(it), "spec": it["spec"]}));
            state["storedAsV1beta2"][key] = specs.collect();
            state[key] = objects.into();
        }
        serde_json::from_str(&state.to_string().replace(&self.namespace, "clusters")).unwrap()
    }
}

/// The image that upstream looked up in the release.
fn give_ami(spec: &mut Value) {
    let minor = text(&spec["release"]["image"]).rsplit('.').nth(1).unwrap();
    let release = 400 + minor.parse::<u32>().unwrap() - 13;
    let ami = format!("ami-{release}-{}", spec["arch"].as_str().unwrap_or("amd64"));
    spec["platform"]["aws"]
        .as_object_mut()
        .unwrap()
        .entry("ami")
        .or_insert(json!(ami));
}
