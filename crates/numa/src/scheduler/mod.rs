//! The NUMAResourcesScheduler's controller: a second kube-scheduler, from the user's image.

mod plan;
mod reach;

use hostel_api::{
    conditions::Conditions,
    keys::MANAGED_BY,
    numa::{NamespacedName, NumaScheduler, NumaSchedulerStatus, RelatedObject, SCHEDULER_NAME},
};
use hostel_reconcile::{Cache, Connection, Controller, Filter, Next, ObjectKey};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{ConfigMap, Node, ServiceAccount},
    rbac::v1::{ClusterRole, PolicyRule, Role, RoleBinding},
};
use kube::{Resource, ResourceExt};
use serde_json::json;

use self::{
    plan::{CONFIG_MAP, DEPLOYMENT, Plan, REACH_KEY},
    reach::Reach,
};
use crate::{
    Error,
    objects::{OWNER, Report, Site, TOPOLOGIES, TOPOLOGY_GROUP, is_observed, of_exporters, rule},
    progress::{Fault, INTERNAL_ERROR, Progress, UNSUPPORTED},
    singleton::{RECHECK, Singleton, follow, follow_nodes, follow_reports},
};

const ACCOUNT: &str = "secondary-scheduler";
const LEASE: &str = "numa-scheduler-leader";
const DEDICATED_INFORMER: &str = "DedicatedInformerActive";
const NO_PREEMPTION: &str =
    "spec.preemptionMode has no effect: released schedulers do not start with it";
/// Of the scheduler's own roles.
pub(crate) const NAME: &str = "hostel-numa-scheduler";
/// Bindings and their cluster roles. Kubernetes keeps its own up to date with what a scheduler needs.
pub(crate) const BINDINGS: [(&str, &str); 3] = [
    (NAME, NAME),
    ("hostel-numa-scheduler-pods", "system:kube-scheduler"),
    ("hostel-numa-scheduler-volumes", "system:volume-scheduler"),
];

/// A binding in `kube-system` and its role, by which a scheduler learns how to check its clients.
pub(crate) const CLIENTS_BINDING: (&str, &str) = (
    "hostel-numa-scheduler-clients",
    "extension-apiserver-authentication-reader",
);

pub(crate) fn cluster_rules() -> Vec<PolicyRule> {
    vec![rule(TOPOLOGY_GROUP, TOPOLOGIES, "get list watch", "")]
}

pub(crate) fn namespace_rules() -> Vec<PolicyRule> {
    vec![
        rule("coordination.k8s.io", "leases", "create", ""),
        rule("coordination.k8s.io", "leases", "get update", LEASE),
    ]
}

struct Reconciler<'a> {
    cluster: &'a Connection,
    namespace: &'a str,
    schedulers: Singleton<NumaScheduler>,
    nodes: Cache<Node>,
    deployments: Cache<Deployment>,
    exporters: Cache<DaemonSet>,
    reports: Cache<Report>,
}

pub(crate) async fn serve(cluster: &Connection, namespace: &str) {
    let ours = Filter::labels(format!("{MANAGED_BY}={OWNER}")).in_namespace(namespace);
    let reconciler = Reconciler {
        schedulers: Singleton::appears(cluster, "numa-scheduler", SCHEDULER_NAME).await,
        nodes: cluster.cache(),
        deployments: cluster.cache_where(ours),
        exporters: cluster.cache_where(of_exporters().in_namespace(namespace)),
        reports: cluster.cache_where(of_exporters()),
        cluster,
        namespace,
    };
    let Singleton { wake, queue, .. } = &reconciler.schedulers;
    tokio::join!(
        follow(&reconciler.deployments, wake),
        follow(&reconciler.exporters, wake),
        follow_reports(&reconciler.reports, wake),
        follow_nodes(&reconciler.nodes, wake)
    );
    Controller::on(queue.clone())
        .run(|key| reconciler.reconcile(key))
        .await;
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next, Error> {
        let Some(scheduler) = self.schedulers.find(&key) else {
            return Ok(Next::Idle);
        };
        let plan = if key.name == SCHEDULER_NAME {
            Plan::new(&scheduler.spec, &self.nodes.all(), self.reach().await?)
        } else {
            let problem =
                format!("only the resource named {SCHEDULER_NAME} is served; delete this one");
            Err(Fault::new(
                "IncorrectNUMAResourcesSchedulerResourceName",
                problem,
            ))
        };
        let (outcome, result) = match plan {
            Err(fault) => (Err(fault), Ok(Next::Idle)),
            Ok(plan) => match self.deploy(&scheduler, &plan).await {
                Ok(deployment) => (Ok((plan, deployment)), Ok(RECHECK)),
                Err(error) => (Err(Fault::new(INTERNAL_ERROR, &error)), Err(error)),
            },
        };
        let status = status(&scheduler, outcome, Timestamp::now());
        self.cluster.patch_status(&*scheduler, &status).await?;
        result
    }

    async fn reach(&self) -> Result<Reach, Error> {
        let config = self.cluster.get::<ConfigMap>(self.namespace, CONFIG_MAP);
        let running = (config.await?.and_then(|it| it.data?.remove(REACH_KEY)))
            .and_then(|text| serde_json::from_str(&text).ok());
        let deployment = self.deployments.get(self.namespace, DEPLOYMENT);
        let nodes = self.nodes.all();
        let reported = nodes.iter().filter_map(|node| {
            let report = self.reports.get("", &node.name_any())?;
            Some((node.as_ref(), report.alignment()))
        });
        Ok(Reach::new(&self.exporters.all(), reported)
            .or_running(running, deployment.is_none_or(|it| is_settled(&it))))
    }

    async fn deploy(
        &self,
        scheduler: &NumaScheduler,
        plan: &Plan<'_>,
    ) -> Result<Deployment, Error> {
        let owner = scheduler.controller_owner_ref(&());
        let site = Site {
            namespace: self.namespace,
            owner: owner.as_ref(),
        };
        let account: ServiceAccount = site.namespaced(ACCOUNT, json!({}))?;
        let cluster_role: ClusterRole =
            site.cluster_wide(NAME, json!({"rules": cluster_rules()}))?;
        let role: Role = site.namespaced(NAME, json!({"rules": namespace_rules()}))?;
        let binding: RoleBinding = site.namespaced(NAME, site.binding("Role", NAME, ACCOUNT))?;
        let (clients, reader) = CLIENTS_BINDING;
        let system = Site {
            namespace: "kube-system",
            ..site
        };
        let clients: RoleBinding =
            system.namespaced(clients, site.binding("Role", reader, ACCOUNT))?;
        let (config_map, deployment) = plan.objects(site)?;

        self.cluster.ensure(&account).await?;
        self.cluster.ensure(&cluster_role).await?;
        for (name, role) in BINDINGS {
            self.cluster
                .ensure(&site.cluster_binding(name, role, ACCOUNT)?)
                .await?;
        }
        self.cluster.ensure(&role).await?;
        self.cluster.ensure(&binding).await?;
        self.cluster.ensure(&clients).await?;
        self.cluster.ensure(&config_map).await?;
        Ok(self.cluster.ensure(&deployment).await?)
    }
}

fn status(
    scheduler: &NumaScheduler,
    outcome: Result<(Plan, Deployment), Fault>,
    now: Timestamp,
) -> NumaSchedulerStatus {
    let mut status = scheduler.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&status.conditions, scheduler.metadata.generation, now);
    match outcome {
        Err(fault) => Progress::Degraded(fault).record(&mut conditions),
        Ok((plan, deployment)) => {
            let namespace = deployment.namespace().unwrap_or_default();
            progress(&deployment).record(&mut conditions);
            match scheduler.spec.preemption_mode.as_deref() {
                Some("Enabled") => conditions.set(UNSUPPORTED, true, UNSUPPORTED, NO_PREEMPTION),
                _ => conditions.remove(UNSUPPORTED),
            }
            conditions.set(
                DEDICATED_INFORMER,
                plan.has_dedicated_informer,
                DEDICATED_INFORMER,
                "",
            );
            status.scheduler_name = Some(plan.name.to_owned());
            status.cache_resync_period = Some(format!("{}s", plan.resync_seconds));
            status.related_objects = vec![
                RelatedObject::new("", "namespaces", None, &namespace),
                RelatedObject::new("apps", "deployments", Some(&namespace), DEPLOYMENT),
            ];
            status.deployment = Some(NamespacedName {
                namespace,
                name: DEPLOYMENT.to_owned(),
            });
        }
    }
    status.conditions = conditions.into_vec();
    status
}

fn is_settled(deployment: &Deployment) -> bool {
    let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    let status = deployment.status.clone().unwrap_or_default();
    // With more pods than that, the available ones may be those of the last spec.
    let counts = [
        status.replicas,
        status.updated_replicas,
        status.available_replicas,
    ];
    is_observed(&deployment.metadata, status.observed_generation)
        && counts
            .iter()
            .all(|count| count.unwrap_or_default() == replicas.unwrap_or(1))
}

fn progress(deployment: &Deployment) -> Progress {
    if is_settled(deployment) {
        return Progress::Available {
            message: String::new(),
        };
    }
    Progress::Progressing {
        reason: "DeploymentIsUpdating",
        message: format!(
            "Deployment {} does not have all its pods ready and current",
            ObjectKey::of(deployment)
        ),
    }
}
