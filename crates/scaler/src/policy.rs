//! CapacityPolicies: what they allow each hosted cluster, and their status.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hostel_api::{
    capacity_policy::{CapacityPolicy, CapacityPolicyStatus},
    capi::Machine,
    conditions::{AS_EXPECTED, Conditions},
    duration,
    hosted_cluster::HostedCluster,
    node_pool::NodePool,
    shapes::Shape,
};
use hostel_reconcile::{
    Cache, Connection, Controller, Guest, Guests, Next, ObjectKey, OfCluster, Result, Tenancy,
};
use jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    Terms,
    backend::node_pool::{NodePools, PoolTemplate, countable, is_for, usable_template},
    controller::{ActivePolicy, Scaler},
    pool_nodes::{self, PoolNodes},
};

const WHILE_UNREADABLE: Duration = Duration::from_secs(15);

/// Serves the workloads of every hosted cluster under its CapacityPolicy, until it is dropped.
pub async fn serve_hosted(management: Connection, guests: Guests) {
    let nodes = PoolNodes::new(&management);
    let management = Management {
        policies: management.cache(),
        clusters: management.cache(),
        pools: management.cache(),
        machines: management.cache(),
        connection: management,
    };
    tokio::join!(
        management.policies.ready(),
        management.clusters.ready(),
        management.pools.ready(),
        management.machines.ready(),
        nodes.ready(),
    );
    let workloads = guests.for_each_intact(|guest| management.clone().serve(guest));
    tokio::join!(workloads, management.report_all());
}

#[derive(Clone)]
struct Management {
    connection: Connection,
    pools: Cache<NodePool>,
    machines: Cache<Machine>,
    policies: Cache<CapacityPolicy>,
    clusters: Cache<HostedCluster>,
}

impl Management {
    /// Under whichever policy they were made, so that replacing a policy does not reset the count.
    fn pools_of(&self, cluster: &ObjectKey) -> Vec<Arc<NodePool>> {
        let mut pools = self.pools.of_cluster(cluster);
        pools.retain(|pool| is_for(pool, cluster));
        pools
    }

    /// Oldest first, which is the one in force.
    fn policies_of(&self, cluster: &ObjectKey) -> Vec<Arc<CapacityPolicy>> {
        let mut policies = self.policies.of_cluster(cluster);
        policies.sort_by_key(|policy| policy.creation_timestamp());
        policies
    }

    /// The error says why no pool can be made.
    fn pool_template(&self, cluster: &ObjectKey) -> Result<PoolTemplate, String> {
        let policy = self.policies_of(cluster).into_iter().next();
        let policy =
            policy.ok_or("the cluster has no CapacityPolicy; ask its administrator for one")?;
        let hosted = self.clusters.find(cluster);
        if hosted.is_none_or(|hosted| hosted.metadata.deletion_timestamp.is_some()) {
            return Err(format!(
                "HostedCluster {} does not exist or is being deleted",
                cluster.name
            ));
        }
        countable(&self.pools, cluster)?;
        PoolTemplate::under(
            &policy,
            usable_template(&self.pools, cluster, &policy.spec.template)?,
        )
    }

    fn active_policy(&self, cluster: &ObjectKey) -> ActivePolicy {
        let pool_template = self.pool_template(cluster);
        let template = pool_template
            .as_ref()
            .ok()
            .map(|pool_template| &*pool_template.template);
        let policy = self.policies_of(cluster).into_iter().next();
        ActivePolicy {
            terms: policy.map(|policy| terms(&policy, template)),
            obstacle: pool_template.err(),
        }
    }

    async fn serve(self, guest: Guest) {
        let mut changes = [
            self.policies.changes_of(&guest.key),
            self.pools.changes_of(&guest.key),
            self.clusters.changes_of(&guest.key),
            self.machines.changes_in(&guest.control_plane_namespace),
        ];
        let (management, cluster) = (self.clone(), guest.key.clone());
        let pool_template = move || management.pool_template(&cluster);
        let backend = NodePools::new(self.connection.clone(), guest.key.clone(), pool_template);
        let backend = Arc::new(backend.counting(self.machines.clone()));
        let (management, cluster) = (self.clone(), guest.key.clone());
        let active_policy = Box::new(move || management.active_policy(&cluster));
        let scaler = Scaler::new(
            guest.connection,
            backend,
            guest.key.to_string(),
            active_policy,
        );
        let follow = async {
            let [policies, pools, clusters, machines] = &mut changes;
            let mut seen = None;
            loop {
                // Most changes of Machines and of the users' own pools end here.
                let count = self
                    .machines
                    .in_namespace(&guest.control_plane_namespace)
                    .len();
                let now = Some((self.versions(&guest.key), count));
                if now != seen {
                    seen = now;
                    scaler.wake("policy or pools");
                }
                tokio::select! {
                    () = policies.next() => {}
                    () = pools.next() => {}
                    () = clusters.next() => {}
                    () = machines.next() => {}
                }
            }
        };
        tokio::join!(scaler.run(), follow);
    }

    /// Changes whenever the cluster's policy or pools may have.
    fn versions(&self, cluster: &ObjectKey) -> Vec<Option<String>> {
        let spec =
            |meta: &kube::api::ObjectMeta| Some(format!("{:?}", (&meta.uid, meta.generation)));
        let pool_template = match self.pool_template(cluster) {
            Ok(pool_template) => pool_template.template.resource_version(),
            Err(obstacle) => Some(obstacle),
        };
        let (policies, pools) = (self.policies_of(cluster), self.pools_of(cluster));
        (policies.iter().map(|policy| spec(&policy.metadata)))
            .chain(pools.iter().map(|pool| pool.resource_version()))
            .chain([pool_template])
            .collect()
    }

    /// Keeps the policies' status, which needs no connection to the cluster.
    async fn report_all(&self) {
        let tenancy = |cluster: &ObjectKey| {
            let has_work = !self.policies_of(cluster).is_empty();
            has_work.then(|| Tenancy::Cluster(cluster.clone()))
        };
        Controller::new("capacity-policy")
            .watches(&self.policies, |it| [it.cluster()])
            .watches(&self.pools, |it| [it.cluster()])
            .watches(&self.clusters, |it| [it.cluster()])
            .sharded(self.connection.shard(), tenancy)
            .workers(4)
            .run(|cluster| self.report(cluster))
            .await;
    }

    async fn report(&self, cluster: ObjectKey) -> Result<Next> {
        let pools = self.pools_of(&cluster);
        let sizes = pools.iter().filter_map(|pool| pool.spec.replicas);
        let nodes = sizes.fold(0, i32::saturating_add);
        let policies = self.policies_of(&cluster);
        for (position, policy) in policies.iter().enumerate() {
            let held = policy.status.as_ref().map_or(&[][..], |it| &it.conditions);
            let mut conditions =
                Conditions::new(held, policy.metadata.generation, Timestamp::now());
            match self.pool_template(&cluster) {
                _ if position > 0 => {
                    let older = policies[0].name_any();
                    let message = format!("a cluster has one policy, and {older} is older");
                    conditions.set("Ready", false, "Duplicate", message);
                }
                Ok(_) => conditions.set("Ready", true, AS_EXPECTED, ""),
                Err(obstacle) => conditions.set("Ready", false, "InvalidReference", obstacle),
            }
            let status = CapacityPolicyStatus {
                nodes: if position == 0 { nodes } else { 0 },
                conditions: conditions.into_vec(),
            };
            self.connection.patch_status(&**policy, &status).await?;
        }
        // The cache does not announce that a malformed pool has gone.
        Ok(countable(&self.pools, &cluster).map_or(Next::After(WHILE_UNREADABLE), |()| Next::Idle))
    }
}

pub(crate) fn terms(policy: &CapacityPolicy, template: Option<&NodePool>) -> Terms {
    let (spec, defaults) = (&policy.spec, Terms::default());
    let duration =
        |text: &Option<String>| -> Option<Duration> { duration::parse(text.as_ref()?).ok() };
    let mut instance_types = spec.instance_types.clone();
    if instance_types.is_empty() {
        let own = template.and_then(|pool| pool.hardware().instance_type());
        instance_types.push(own.unwrap_or(pool_nodes::HOST_TYPE).to_owned());
    }
    Terms {
        max_nodes: spec.max_nodes.unsigned_abs(),
        instance_types: Some(instance_types),
        shapes: shapes(policy),
        zones: spec.zones.iter().map(|it| it.name.clone()).collect(),
        node_labels: spec.node_labels.clone(),
        provision_timeout: duration(&spec.provision_timeout).unwrap_or(defaults.provision_timeout),
        keep_warm: duration(&spec.keep_warm).unwrap_or(defaults.keep_warm),
        taint_effect: spec.taint_effect,
    }
}

pub(crate) fn shapes(policy: &CapacityPolicy) -> BTreeMap<String, Shape> {
    (policy.spec.shapes.iter())
        .map(|(name, shape)| (name.clone(), shape.into()))
        .collect()
}
