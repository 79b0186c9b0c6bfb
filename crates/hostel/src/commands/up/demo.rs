//! Creates cluster and pool `demo` as any user would, waits for them, and runs a pod.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use hostel_api::platform::Hardware;
use hostel_api::{
    conditions::{self, Condition},
    hosted_cluster::{HostedCluster, PlatformType},
    keys,
    node_pool::{LocalPlatform, NodePool},
    reported::{node_condition, node_is_ready},
    version::Release,
};
use hostel_control_plane::store;
use hostel_local::{
    home::{self, Home},
    runtime::{self, trouble},
    supervisor::Supervisor,
};
use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION};
use hostel_reconcile::{Connection, Filter, Object, ObjectKey, plane_of};
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Namespace, Node, Pod, Secret},
};
use kube::{Api, ResourceExt, api::LogParams};
use serde_json::json;

use super::{
    Args, OPERATOR,
    progress::Progress,
    summary::{Cluster, PodRun, ReadyNode},
};
use crate::{commands::create::manifests, output};

const NAMESPACE: &str = "clusters";
const NAME: &str = "demo";
/// Not the operator's, whose applies would take these fields away.
const MANAGER: &str = "hostel-up";
const DEFAULT_NODES: i32 = 2;
const POD_LABEL: &str = "hostel.dev/hello";
const POLL: Duration = Duration::from_millis(50);

/// The result of one look: what was awaited, or what is still missing.
type Look<T> = Result<std::result::Result<T, String>>;

pub struct Demo<'a> {
    pub args: &'a Args,
    pub home: &'a Home,
    pub management: Connection,
    pub supervisor: Supervisor,
    pub simulated: bool,
    /// When nothing was running before: statuses from before this time are stale.
    pub resumed_at: Option<Timestamp>,
    pub progress: Progress,
}

impl Demo<'_> {
    pub async fn run(mut self) -> Result<Cluster> {
        let deadline = Instant::now() + self.args.timeout;
        let pool = self.create().await?;
        let (management, home) = (self.management.clone(), self.home);
        let cluster = management.get::<HostedCluster>(NAMESPACE, NAME).await?;
        if let Some(cluster) = cluster.filter(|it| it.sleep_state() != Default::default()) {
            crate::commands::sleep::ask(&management, &cluster, false).await?;
        }
        let simulated = pool
            .spec
            .platform
            .local
            .as_ref()
            .is_some_and(|local| local.simulated);

        let kubeconfig = self
            .wait(deadline, async || available(&management, home).await)
            .await?;
        let path = self.home.path().join(format!("{NAME}.kubeconfig"));
        home::write_atomic(&path, kubeconfig.as_bytes(), 0o600)?;
        self.progress.done("The control plane of demo is available");

        let guest = Connection::from_kubeconfig(&kubeconfig).await?;
        let since = self.resumed_at;
        let nodes = self
            .wait(deadline, async || {
                ready_nodes(&management, &guest, &pool, since)
            })
            .await?;
        self.progress.done("The nodes are ready");

        let mut pod = None;
        if !nodes.is_empty() {
            remove_pods(&guest).await;
            pod = Some(
                self.wait(deadline, async || run_pod(&guest, simulated).await)
                    .await?,
            );
            remove_pods(&guest).await;
            self.progress.done("A pod has run");
        }
        Ok(Cluster {
            namespace: NAMESPACE,
            name: NAME,
            kubeconfig: path,
            simulated,
            nodes,
            pod,
        })
    }

    /// What exists is kept: only a flag that was given changes it, and none replaces a node.
    async fn create(&self) -> Result<NodePool> {
        let version = self.args.kubernetes_version.unwrap_or(DEFAULT_VERSION);
        let key = ObjectKey::new(NAMESPACE, NAME);
        let known = self
            .management
            .get::<HostedCluster>(NAMESPACE, NAME)
            .await?;
        if known.is_none() && runtime::stored_data(self.home, &plane_of(&key)).is_some() {
            bail!(store::unknown_data(&key));
        }
        let mut namespace = Namespace::default();
        namespace.metadata.name = Some(NAMESPACE.to_owned());
        self.keep_or_create(namespace).await?;
        let cluster = manifests::hosted_cluster(&key, &version.to_string(), PlatformType::Local);
        let cluster = self.keep_or_create(cluster).await?;
        let image = &cluster.spec.release.image;
        if self.args.kubernetes_version.is_some()
            && image.parse::<Release>().ok().map(|release| release.version) != Some(version)
        {
            bail!(
                "cluster demo exists with release {image}; edit its spec.release.image to upgrade it, or start again with `hostel down --purge`"
            );
        }
        let platform = manifests::local_nodes(LocalPlatform {
            simulated: self.simulated,
            vm: self.args.vm.then(Default::default),
            ..LocalPlatform::default()
        });
        let replicas = self.args.nodes.unwrap_or(DEFAULT_NODES);
        let mut pool = self
            .keep_or_create(manifests::node_pool(&key, NAME, image, replicas, platform))
            .await?;
        if self.args.simulated
            && !pool
                .spec
                .platform
                .local
                .as_ref()
                .is_some_and(|local| local.simulated)
        {
            output::note("Pool demo exists with real nodes, and keeps them.");
        }
        if self.args.vm && !matches!(pool.hardware(), Hardware::LocalVm(_)) {
            output::note("Pool demo exists without virtual machines, and keeps its nodes.");
        }
        if self.args.nodes.is_some() && self.args.nodes != pool.spec.replicas {
            pool = self
                .management
                .patch(&pool, json!({"spec": {"replicas": self.args.nodes}}))
                .await?;
        }
        Ok(pool)
    }

    async fn keep_or_create<K: Object>(&self, desired: K) -> Result<K> {
        let key = ObjectKey::of(&desired);
        match self.management.get::<K>(&key.namespace, &key.name).await? {
            Some(live) if live.meta().deletion_timestamp.is_some() => {
                bail!(
                    "{} {key} is being deleted; run `hostel up` again when `hostel status` no longer shows it",
                    K::kind(&())
                )
            }
            Some(live) => Ok(live),
            // An API server holds up a create for 2 s while the CRD is new, but not an apply.
            None => Ok((self
                .management
                .as_manager(MANAGER)
                .apply(&desired, None)
                .await?)
                .unwrap_or(desired)),
        }
    }

    async fn wait<T>(&mut self, deadline: Instant, look: impl AsyncFn() -> Look<T>) -> Result<T> {
        loop {
            let awaited = match look().await? {
                Ok(found) => return Ok(found),
                Err(awaited) => awaited,
            };
            if let Some(operator) = self
                .supervisor
                .state(OPERATOR)
                .await?
                .filter(|unit| !unit.running && unit.restarts >= 3)
            {
                bail!("the operator {}", trouble(&operator));
            }
            if Instant::now() > deadline {
                bail!(
                    "gave up waiting for {awaited}; `hostel status` shows more, and `hostel up` goes on waiting"
                );
            }
            self.progress.waiting(&awaited);
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Fails on a condition that no waiting will mend.
fn check_valid(kind: &str, list: &[Condition], generation: Option<i64>) -> Result<()> {
    let invalid = |c: &&Condition| {
        c.type_.starts_with("Valid") && c.status == "False" && c.observed_generation == generation
    };
    let final_ones = ["ValidReleaseImage", "ValidConfiguration"];
    match list
        .iter()
        .filter(invalid)
        .find(|condition| final_ones.contains(&condition.type_.as_str()))
    {
        Some(condition) => Err(anyhow!("{kind} {NAMESPACE}/{NAME}: {}", condition.message)),
        None => Ok(()),
    }
}

/// Gives the cluster's kubeconfig.
async fn available(management: &Connection, home: &Home) -> Look<String> {
    let cluster = management.cache::<HostedCluster>().get(NAMESPACE, NAME);
    // The status is older than a directory that was put back while the home was down.
    let plane = plane_of(&ObjectKey::new(NAMESPACE, NAME));
    if let Some(loss) = cluster.as_ref().and_then(|it| it.data_loss())
        && !runtime::can_start(home, &plane)
    {
        bail!("HostedCluster {NAMESPACE}/{NAME}: {loss}");
    }
    let (generation, status) = cluster
        .map(|cluster| (cluster.metadata.generation, cluster.status.clone()))
        .unwrap_or_default();
    let status = status.unwrap_or_default();
    if let Some(name) = status
        .kubeconfig
        .filter(|_| conditions::is_true(&status.conditions, "Available"))
    {
        let secret = management.get::<Secret>(NAMESPACE, &name.name).await?;
        if let Some(bytes) = secret.and_then(|secret| secret.data?.remove("kubeconfig")) {
            return Ok(Ok(String::from_utf8(bytes.0)?));
        }
    }
    check_valid("HostedCluster", &status.conditions, generation)?;
    let degraded = conditions::find(&status.conditions, "Degraded")
        .filter(|condition| condition.status == "True");
    Ok(Err(format!(
        "the control plane of demo{}",
        degraded
            .map(|condition| format!(": {}", condition.message))
            .unwrap_or_default()
    )))
}

fn ready_nodes(
    management: &Connection,
    guest: &Connection,
    pool: &NodePool,
    since: Option<Timestamp>,
) -> Look<Vec<ReadyNode>> {
    let nodes = guest.cache_where::<Node>(Filter::labels(format!("{}={NAME}", keys::NODE_POOL)));
    let leases = guest.cache_where::<Lease>(Filter::namespace("kube-node-lease"));
    let is_ready = |node: &Node| {
        let renewed = leases
            .get("kube-node-lease", &node.name_any())
            .and_then(|lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0));
        // A new node's Lease comes up to ten seconds after its first status.
        let posted =
            node_condition(node, "Ready").and_then(|it| Some(it.last_heartbeat_time.as_ref()?.0));
        let cordoned = node
            .spec
            .as_ref()
            .is_some_and(|spec| spec.unschedulable == Some(true));
        renewed.max(posted) >= since && !cordoned && node_is_ready(node)
    };
    let ready: Vec<_> = (nodes.all().iter().filter(|node| is_ready(node)))
        .map(|node| {
            let info = node
                .status
                .as_ref()
                .and_then(|status| status.node_info.as_ref());
            ReadyNode {
                name: node.name_any(),
                version: info
                    .map(|info| info.kubelet_version.clone())
                    .unwrap_or_default(),
            }
        })
        .collect();
    let wanted = pool
        .spec
        .replicas
        .or(pool.spec.auto_scaling.as_ref().map(|bounds| bounds.min))
        .unwrap_or_default();
    let live = management.cache::<NodePool>().get(NAMESPACE, NAME);
    let (generation, status) = live
        .map(|pool| (pool.metadata.generation, pool.status.clone()))
        .unwrap_or_default();
    let status = status.unwrap_or_default();
    let count = i32::try_from(ready.len())?;
    if nodes.is_ready() && (count == wanted || (count > wanted && pool.spec.replicas.is_none())) {
        return Ok(Ok(ready));
    }
    if count == 0 {
        check_valid("NodePool", &status.conditions, generation)?;
    }
    let detail = conditions::find(&status.conditions, "AllMachinesReady")
        .filter(|condition| condition.status == "False");
    Ok(Err(format!(
        "nodes, {count} of {wanted} ready{}",
        detail
            .map(|condition| format!(": {}", condition.message))
            .unwrap_or_default()
    )))
}

async fn run_pod(guest: &Connection, simulated: bool) -> Look<PodRun> {
    let pods = guest.cache_where::<Pod>(Filter::labels(POD_LABEL).in_namespace("default"));
    pods.ready().await;
    let Some(pod) = pods
        .all()
        .into_iter()
        .find(|pod| pod.metadata.deletion_timestamp.is_none())
    else {
        // It is refused until the namespace has its ServiceAccount.
        return Ok(Err(match guest.create(&hello()?).await {
            Err(error) if error.code != Some(403) => format!("a pod: {error}"),
            _ => "a pod".to_owned(),
        }));
    };
    let node = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.node_name.clone())
        .unwrap_or_default();
    let status = pod.status.clone().unwrap_or_default();
    let waiting = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|container| container.state.as_ref()?.waiting.as_ref()?.message.clone());
    Ok(match status.phase.as_deref() {
        Some("Running" | "Succeeded") if simulated => Ok(PodRun { node, output: None }),
        Some("Running" | "Succeeded") => {
            let (api, name, params) = (
                Api::<Pod>::namespaced(guest.client().clone(), "default"),
                pod.name_any(),
                LogParams::default(),
            );
            // The kubelet may still be waiting for its serving certificate.
            match tokio::time::timeout(Duration::from_secs(10), api.logs(&name, &params)).await {
                Ok(Ok(output)) if !output.is_empty() => Ok(PodRun {
                    node,
                    output: Some(output),
                }),
                _ => Err("the pod's output".to_owned()),
            }
        }
        Some("Failed") => bail!(
            "pod default/{} failed on {node}: {}",
            pod.name_any(),
            status.message.unwrap_or_default()
        ),
        _ => Err(format!(
            "a pod{}",
            waiting
                .map(|message| format!(": {message}"))
                .unwrap_or_default()
        )),
    })
}

fn hello() -> Result<Pod> {
    let greeting = r#"echo "Hello from pod $(hostname) at $(hostname -i), on Linux $(uname -r)"; exec sleep 600"#;
    Ok(serde_json::from_value(json!({
        "metadata": {"namespace": "default", "generateName": "hello-", "labels": {POD_LABEL: "true"}},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "nodeSelector": {keys::NODE_POOL: NAME},
            "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
            "containers": [{"name": "hello", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", greeting]}],
        },
    }))?)
}

/// Also those of an earlier, interrupted run. One that stays does no harm.
async fn remove_pods(guest: &Connection) {
    for pod in guest
        .list::<Pod>(Filter::labels(POD_LABEL).in_namespace("default"))
        .await
        .unwrap_or_default()
    {
        let _ = guest.delete(&pod).await;
    }
}
