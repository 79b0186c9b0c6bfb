//! Pools as NodePool objects, which hostel's controller or HyperShift's turns into machines.

mod template;

use std::sync::Arc;

use async_trait::async_trait;
use hostel_api::{
    capacity_policy,
    capi::Machine,
    conditions, keys,
    node_pool::NodePool,
    shapes::{self, Shape},
};
use hostel_reconcile::{Cache, Connection, Event, ObjectKey, Plan, Severity, Write, plane_of};
use kube::{ResourceExt, api::ObjectMeta};

pub(crate) use self::template::{PoolTemplate, usable_template};
use self::template::{derive, write};
use super::{Backend, BackendError, Pool, PoolSpec};
use crate::{claim, packing::NodeShape, pool_nodes::PoolNodes};

/// Real local nodes have no instance type of their own, so the pool is labelled with it.
const INSTANCE_TYPE: &str = "hostel.dev/instance-type";
/// Leaves room in the names of Machines and Nodes for what is appended to the pool's.
pub(crate) const MAX_NAME: usize = 36;
/// The pools of one hosted cluster.
pub struct NodePools {
    connection: Connection,
    pools: Cache<NodePool>,
    nodes: PoolNodes,
    machines: Option<Cache<Machine>>,
    cluster: ObjectKey,
    pool_template: Box<dyn Fn() -> Result<PoolTemplate, String> + Send + Sync>,
    /// In the operator one loop follows all clusters' pools, since subscriptions never end.
    subscribes: bool,
}

impl NodePools {
    /// For a management cluster without CapacityPolicies, such as HyperShift's own. New pools are
    /// copies of the NodePool `template`, and their policy label is `standalone`.
    pub async fn standalone(
        management: Connection,
        template: ObjectKey,
    ) -> Result<Self, BackendError> {
        let found = management
            .get::<NodePool>(&template.namespace, &template.name)
            .await?;
        let missing = || BackendError::Refused(format!("NodePool {template} does not exist"));
        let cluster = ObjectKey::new(
            &template.namespace,
            found.ok_or_else(missing)?.spec.cluster_name,
        );
        let pools = management.cache::<NodePool>();
        let of = cluster.clone();
        let pool_template =
            move || usable_template(&pools, &of, &template.name).map(PoolTemplate::standalone);
        let mut backend = Self::new(management, cluster, pool_template);
        backend.subscribes = true;
        Ok(backend)
    }

    pub(crate) fn new(
        connection: Connection,
        cluster: ObjectKey,
        pool_template: impl Fn() -> Result<PoolTemplate, String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            pools: connection.cache(),
            nodes: PoolNodes::new(&connection),
            machines: None,
            pool_template: Box::new(pool_template),
            subscribes: false,
            connection,
            cluster,
        }
    }

    /// A hosted cluster can hold up a drain and hide the Node, but not the Machine.
    pub(crate) fn counting(mut self, machines: Cache<Machine>) -> Self {
        self.machines = Some(machines);
        self
    }

    fn find(&self, name: &str) -> Option<Arc<NodePool>> {
        let pool = self.pools.get(&self.cluster.namespace, name);
        pool.filter(|pool| is_for(pool, &self.cluster))
    }
}

/// Whether the scaler made the pool for `cluster`. A user's copy of such a pool has another name
/// than its label, and is the user's.
pub(crate) fn is_for(pool: &NodePool, cluster: &ObjectKey) -> bool {
    pool.spec.cluster_name == cluster.name && is_the_scalers(&pool.metadata)
}

fn is_the_scalers(pool: &ObjectMeta) -> bool {
    pool.labels.as_ref().is_some_and(|labels| {
        labels.contains_key(capacity_policy::LABEL) && labels.get(claim::POOL) == pool.name.as_ref()
    })
}

/// Fails while one of the `malformed` pools may be the scaler's for `cluster`. Its size and its
/// workload are in its spec, so leaving it out would free its room and revoke its siblings.
pub(crate) fn all_readable<'a>(
    malformed: impl IntoIterator<Item = &'a ObjectMeta>,
    cluster: &ObjectKey,
) -> Result<(), String> {
    let may_be_ours = |pool: &&ObjectMeta| {
        let mut owners = pool.owner_references.iter().flatten();
        pool.namespace.as_ref() == Some(&cluster.namespace)
            && is_the_scalers(pool)
            && !owners.any(|it| it.kind == "HostedCluster" && it.name != cluster.name)
    };
    match malformed.into_iter().find(may_be_ours) {
        None => Ok(()),
        Some(pool) => Err(format!(
            "NodePool {} cannot be read, so the cluster's nodes cannot be counted; correct it",
            ObjectKey::from_meta(pool)
        )),
    }
}

/// [`all_readable`] for a cache.
pub(crate) fn countable(pools: &Cache<NodePool>, cluster: &ObjectKey) -> Result<(), String> {
    let malformed = pools.all_malformed();
    all_readable(malformed.iter().map(|it| &it.metadata), cluster)
}

#[async_trait]
impl Backend for NodePools {
    fn max_name_length(&self) -> usize {
        MAX_NAME
    }

    async fn list(&self) -> Result<Vec<Pool>, BackendError> {
        if !self.pools.is_live() || !self.machines.as_ref().is_none_or(Cache::is_live) {
            let problem = "the management cluster cannot be watched";
            return Err(BackendError::Unavailable(problem.to_owned()));
        }
        self.connection.catch_up(&self.cluster.namespace).await?;
        let pools = self.pools.of_cluster(&self.cluster);
        countable(&self.pools, &self.cluster).map_err(BackendError::Unavailable)?;
        let namespace = plane_of(&self.cluster);
        let machines = self.machines.as_ref().map(|it| it.in_namespace(&namespace));
        Ok(read_all(
            &pools,
            &machines.unwrap_or_default(),
            &self.cluster,
        ))
    }

    async fn create(&self, spec: &PoolSpec) -> Result<(), BackendError> {
        let pool_template = (self.pool_template)().map_err(BackendError::Unavailable)?;
        match creation(&pool_template, spec)?
            .apply(&self.connection)
            .await
        {
            Err(error) if error.is_conflict() => {
                match self
                    .connection
                    .get(&self.cluster.namespace, &spec.name)
                    .await?
                {
                    Some(there) if is_for(&there, &self.cluster) => Ok(()),
                    Some(_) => Err(BackendError::Refused(error.to_string())),
                    None => Err(error.into()),
                }
            }
            created => Ok(created.map(drop)?),
        }
    }

    async fn update(&self, spec: &PoolSpec) -> Result<(), BackendError> {
        let plan = edit(self.find(&spec.name), spec)?;
        Ok(plan.apply(&self.connection).await.map(drop)?)
    }

    async fn delete(&self, pool: &Pool) -> Result<(), BackendError> {
        Ok(removal(self.find(&pool.spec.name))
            .apply(&self.connection)
            .await
            .map(drop)?)
    }

    fn node_shape(&self, instance_type: &str, hardware: Option<Shape>) -> Option<NodeShape> {
        let pool_template = (self.pool_template)().ok()?;
        let template = &pool_template.template;
        // Under the template's name, so that its settings and its place are found.
        let spec = PoolSpec {
            name: template.name_any(),
            instance_type: instance_type.to_owned(),
            ..PoolSpec::default()
        };
        let mut pool = derive(&pool_template, &spec).ok()?;
        let described = template.annotations().get_key_value(shapes::DESCRIBED);
        (pool.annotations_mut()).extend(described.map(|(key, value)| (key.clone(), value.clone())));
        let mut shape = self.nodes.predict(&pool, Some(instance_type), hardware)?;
        // A pod that insists on the template's own nodes has no use for a new pool.
        shape.labels.remove(keys::NODE_POOL);
        Some(shape)
    }

    fn on_change(&self, notify: Arc<dyn Fn() + Send + Sync>) {
        if self.subscribes {
            self.pools.on_touch(move |_| notify());
        }
    }
}

pub(crate) fn creation(
    pool_template: &PoolTemplate,
    spec: &PoolSpec,
) -> Result<Plan, BackendError> {
    let pool = derive(pool_template, spec).map_err(BackendError::Refused)?;
    Ok(Plan::only(Some(Write::create(pool))))
}

pub(crate) fn edit(pool: Option<Arc<NodePool>>, spec: &PoolSpec) -> Result<Plan, BackendError> {
    let gone = || BackendError::Unavailable(format!("NodePool {} is gone", spec.name));
    let mut plan = Plan::default();
    (plan.ordered).push(Write::edit(&pool.ok_or_else(gone)?, |it| {
        write(spec, &mut it.spec)
    }));
    Ok(plan)
}

pub(crate) fn removal(pool: Option<Arc<NodePool>>) -> Plan {
    Plan::only(pool.and_then(|pool| {
        if !hostel_api::deletion::is_protected(&*pool) {
            return Write::delete(pool);
        }
        // Its deletion would be refused for ever, and its workload would wait as long.
        let message =
            "the scaler is done with this protected pool, and leaves it for you to delete";
        let event = Event::new(&*pool, Severity::Warning, "LeftToUser", message);
        let disowned = Write::edit(&pool, |it| {
            (it.labels_mut()).retain(|key, _| key != claim::POOL && key != capacity_policy::LABEL);
        });
        Some(disowned?.announcing([event]))
    }))
}

/// Those of `pools` that the scaler made for `cluster`.
pub(crate) fn read_all(
    pools: &[Arc<NodePool>],
    machines: &[Arc<Machine>],
    cluster: &ObjectKey,
) -> Vec<Pool> {
    let ours = pools.iter().filter(|pool| is_for(pool, cluster));
    ours.map(|pool| read(pool, machines)).collect()
}

fn read(pool: &NodePool, machines: &[Arc<Machine>]) -> Pool {
    let held = pool.status.as_ref().map_or(&[][..], |it| &it.conditions);
    let problem = ["AllMachinesReady", "Ready"].into_iter().find_map(|kind| {
        conditions::find(held, kind).filter(|it| it.status == "False" && !it.message.is_empty())
    });
    // Someone may have turned autoscaling on; the cap must then allow for the most that it can add.
    let replicas = (pool.spec.replicas).or(pool.spec.auto_scaling.map(|bounds| bounds.max));
    let replicas = replicas.unwrap_or_default().unsigned_abs();
    let deleting = pool.metadata.deletion_timestamp.is_some();
    let key = Some(ObjectKey::of(pool));
    let (mut staying, mut going, mut is_refused) = (0, 0, false);
    for machine in machines {
        if ObjectKey::annotated(&**machine, keys::NODE_POOL) == key {
            is_refused |= machine.refusal().is_some();
            match machine.metadata.deletion_timestamp {
                None => staying += 1,
                Some(_) => going += 1,
            }
        }
    }
    let mut labels = pool.spec.node_labels.clone();
    labels.insert(claim::POOL.to_owned(), pool.name_any());
    Pool {
        spec: PoolSpec {
            name: pool.name_any(),
            instance_type: pool
                .labels()
                .get(INSTANCE_TYPE)
                .cloned()
                .unwrap_or_default(),
            replicas,
            labels,
            taints: pool.spec.taints.clone(),
        },
        deleting,
        machines: going
            + if deleting {
                staying
            } else {
                replicas.max(staying)
            },
        is_refused,
        problem: problem.map(|condition| condition.message.clone()),
    }
}

#[cfg(test)]
mod tests {
    use hostel_api::node_pool::NodePoolSpec;
    use serde_json::json;

    use super::*;

    #[test]
    fn machines_that_are_going_count_beside_the_replicas() {
        let mut pool = NodePool::new("a", NodePoolSpec::default());
        (pool.metadata.namespace, pool.spec.replicas) = (Some("ns".to_owned()), Some(2));
        let now = json!("2026-01-01T00:00:00Z");
        let machines = [("ns/a", false), ("ns/a", true), ("ns/a", true), ("ns/b", true)].map(|(owner, going)| {
            let metadata = json!({"annotations": {keys::NODE_POOL: owner}, "deletionTimestamp": going.then_some(&now)});
            let mut machine = Machine::new("m", Default::default());
            machine.metadata = serde_json::from_value(metadata).unwrap();
            Arc::new(machine)
        });
        assert_eq!(read(&pool, &machines).machines, 4);
        pool.metadata.deletion_timestamp = serde_json::from_value(now).unwrap();
        assert_eq!(read(&pool, &machines).machines, 3);
    }

    #[test]
    fn nothing_is_counted_while_a_pool_that_may_be_the_clusters_is_malformed() {
        let problem = |namespace: &str, label: &str, owners: &[&str]| {
            let owner = |name| json!({"apiVersion": "v1", "kind": "HostedCluster", "name": name, "uid": "1"});
            let pool: ObjectMeta = serde_json::from_value(json!({
                "namespace": namespace,
                "name": "a",
                "labels": {capacity_policy::LABEL: "limits", claim::POOL: label},
                "ownerReferences": Vec::from_iter(owners.iter().map(owner)),
            }))
            .unwrap();
            all_readable([&pool], &ObjectKey::new("ns", "demo")).err()
        };
        assert!(
            problem("ns", "a", &["demo"])
                .unwrap()
                .contains("NodePool ns/a")
        );
        assert!(problem("ns", "a", &[]).is_some());
        assert_eq!(problem("ns", "a", &["other"]), None);
        assert_eq!(problem("other", "a", &[]), None);
        assert_eq!(problem("ns", "a users copy", &[]), None);
    }
}
