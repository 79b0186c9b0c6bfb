//! An API server in memory, for tests of the planner.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_api::conditions::{self, Condition};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_api::{aws_machine::AWSMachineTemplate, infra::LocalMachineTemplate};
use hostel_reconcile::{AnyObject, Object, plan::Change};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::{CORE_LABEL, GENERATED_LABEL, Sources};
use crate::owned::Owned;
use crate::planner::{self, Inputs, Observed, Programs, teardown};
use crate::tokens::{Credential, Token, lifecycle};

pub fn typed<K: DeserializeOwned>(value: Value) -> K {
    serde_json::from_value(value).unwrap()
}

pub fn config_map(name: &str, key: &str, text: &str) -> Arc<ConfigMap> {
    typed(json!({"metadata": {"name": name}, "data": {key: text}}))
}

/// A MachineConfig that writes `text` to `/etc/<name>`.
pub fn file(name: &str, text: &str) -> Value {
    json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {"name": name},
        "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [
            {"path": format!("/etc/{name}"), "contents": {"source": format!("data:,{text}")}},
        ]}}},
    })
}

pub struct World {
    pub cluster: HostedCluster,
    pub pool: NodePool,
    pub sources: Sources,
    pub programs: Programs,
    pub owned: Owned,
    pub now: Timestamp,
    pub due: Option<Timestamp>,
}

impl World {
    /// A Local pool of two that nothing has been done for yet; `spec` overrides its fields.
    pub fn new(spec: Value) -> Self {
        let mut world = Self {
            cluster: typed(json!({
                "metadata": {"namespace": "ns", "name": "c", "uid": "1"},
                "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "AWS"}, "infraID": "i"},
                "status": {
                    "kubeconfig": {"name": "k"},
                    "ignitionEndpoint": "ignition.invalid:443",
                    "platform": {"aws": {"defaultWorkerSecurityGroupID": "sg-0"}},
                },
            })),
            pool: typed(json!({
                "metadata": {"namespace": "ns", "name": "p", "generation": 1},
                "spec": {
                    "clusterName": "c",
                    "release": {"image": "1.34.3"},
                    "platform": {"type": "Local"},
                    "replicas": 2,
                    "management": {"upgradeType": "Replace"},
                },
            })),
            sources: Sources::default(),
            programs: Programs::Available,
            owned: Owned::default(),
            now: "2030-01-01T00:00:00.5Z".parse().unwrap(),
            due: None,
        };
        world.set(spec);
        world
    }

    pub fn settled(spec: Value) -> Self {
        let mut world = Self::new(spec);
        world.settle();
        world
    }

    /// Replaces fields of the pool's spec.
    pub fn set(&mut self, fields: Value) {
        let mut spec = json!(self.pool.spec);
        spec.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        self.pool.spec = typed(spec);
    }

    /// Makes the pool's only ConfigMap hold `text`.
    pub fn configure(&mut self, text: impl ToString) {
        self.sources
            .config_maps
            .retain(|map| map.name_any() != "config");
        self.sources
            .config_maps
            .push(config_map("config", "config", &text.to_string()));
        self.set(json!({"config": [{"name": "config"}]}));
    }

    pub fn inputs(&self) -> Inputs {
        Inputs::read(&self.cluster, &self.pool, &self.sources)
    }

    pub fn revision(&self) -> String {
        self.inputs().revision().unwrap().id.clone()
    }

    /// Plans once and applies it. Returns the writes, those to the pool included.
    pub fn pass(&mut self) -> Vec<String> {
        let generated = self
            .owned
            .config_maps
            .iter()
            .filter(|it| it.labels().contains_key(GENERATED_LABEL));
        (self.sources.generated).retain(|it| it.labels().contains_key(CORE_LABEL));
        self.sources.generated.extend(generated.cloned());
        let plan = if self.pool.metadata.deletion_timestamp.is_some() {
            teardown::plan(&Arc::new(self.pool.clone()), &self.owned, self.now)
        } else {
            let observed = Observed {
                pool: Arc::new(self.pool.clone()),
                cluster: Arc::new(self.cluster.clone()),
                ignition_ca: Some("CA".to_owned()),
                programs: self.programs.clone(),
                awaits_wave: false,
                inputs: Arc::new(self.inputs()),
                owned: self.owned.clone(),
                taken_names: self
                    .owned
                    .config_maps
                    .iter()
                    .map(|map| map.name_any())
                    .collect(),
            };
            planner::plan(&observed, self.now, &mut Credential::random)
        };
        let mut log = Vec::new();
        for write in plan.writes() {
            match &write.change {
                Change::Update(update) if let Some(pool) = update.wanted.downcast::<NodePool>() => {
                    if update.is_status {
                        log.push("status".to_owned());
                        self.pool.status.clone_from(&pool.status);
                    } else {
                        log.push("metadata".to_owned());
                        self.pool.metadata.clone_from(&pool.metadata);
                    }
                }
                change => {
                    log.push(write.to_string());
                    let owned = &mut self.owned;
                    store(&mut owned.secrets, change);
                    store(&mut owned.config_maps, change);
                    store(&mut owned.deployments, change);
                    store(&mut owned.sets, change);
                    store(&mut owned.health_checks, change);
                    store(&mut owned.machines, change);
                    let (mut local, mut aws) = (
                        self.templates::<LocalMachineTemplate>(),
                        self.templates::<AWSMachineTemplate>(),
                    );
                    store(&mut local, change);
                    store(&mut aws, change);
                    let all = local.into_iter().map(AnyObject::from);
                    self.owned.templates = all.chain(aws.into_iter().map(Into::into)).collect();
                }
            }
        }
        self.due = plan.due;
        log
    }

    /// One reconcile, after which a second must find nothing to do.
    pub fn settle(&mut self) -> Vec<String> {
        let log = self.pass();
        assert_eq!(self.pass(), [""; 0], "a second pass, after {log:?}");
        log
    }

    pub fn wait(&mut self, time: SignedDuration) -> Vec<String> {
        self.now += time;
        self.settle()
    }

    /// Plays the machine controllers: a set and a Machine from the deployment's template.
    pub fn launch(&mut self, name: &str, status: Value) {
        let template = self.deployment().spec.template.clone();
        let metadata =
            json!({"name": name, "creationTimestamp": conditions::whole_seconds(self.now)});
        self.owned.sets.push(typed::<Arc<MachineSet>>(json!({
            "metadata": metadata,
            "spec": {"clusterName": "i", "selector": {}, "replicas": 1, "template": template},
        })));
        let machine = json!({"metadata": metadata, "spec": template.spec, "status": status});
        self.owned.machines.push(typed::<Arc<Machine>>(machine));
    }

    /// Plays the machine controllers: the deployment reports that all is done.
    pub fn finish(&mut self) -> Vec<String> {
        let deployment = Arc::make_mut(&mut self.owned.deployments[0]);
        let count = deployment.spec.replicas;
        deployment.status = typed(json!({
            "observedGeneration": deployment.metadata.generation,
            "replicas": count, "upToDateReplicas": count, "availableReplicas": count,
        }));
        self.settle()
    }

    pub fn templates<K: Object>(&self) -> Vec<Arc<K>> {
        self.owned
            .templates
            .iter()
            .filter_map(AnyObject::downcast)
            .collect()
    }

    pub fn deployment(&self) -> &MachineDeployment {
        &self.owned.deployments[0]
    }

    pub fn tokens(&self) -> Vec<Token> {
        lifecycle::read(&self.owned.secrets)
            .map(Result::unwrap)
            .collect()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        conditions::find(&self.pool.status.as_ref()?.conditions, kind)
    }

    /// `Status/Reason`, or nothing.
    pub fn verdict(&self, kind: &str) -> String {
        self.condition(kind)
            .map(|it| format!("{}/{}", it.status, it.reason))
            .unwrap_or_default()
    }

    pub fn message(&self, kind: &str) -> &str {
        &self.condition(kind).unwrap().message
    }
}

/// Does nothing for a change to another kind.
fn store<K: Object>(objects: &mut Vec<Arc<K>>, change: &Change) -> Option<()> {
    let position = |of: &AnyObject| objects.iter().position(|it| it.name_any() == of.name());
    match change {
        Change::Create(object) => {
            let mut new = object.downcast::<K>()?;
            assert_eq!(position(object), None, "{object} exists");
            Arc::make_mut(&mut new).meta_mut().generation = Some(1);
            objects.push(new);
        }
        Change::Update(update) => {
            let (live, mut wanted) = (update.live.downcast::<K>()?, update.wanted.downcast::<K>()?);
            if json!(live).get("spec") != json!(wanted).get("spec") {
                *Arc::make_mut(&mut wanted)
                    .meta_mut()
                    .generation
                    .get_or_insert(0) += 1;
            }
            let index = position(&update.live).unwrap();
            objects[index] = wanted;
        }
        Change::Delete(object) => {
            object.downcast::<K>()?;
            objects.remove(position(object).unwrap());
        }
        Change::Apply(_) | Change::Confirm(..) => panic!("no pool that exists needs that"),
    }
    Some(())
}
