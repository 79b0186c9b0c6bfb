//! Reads a baseline from a management cluster. It only gets and lists.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use futures::{StreamExt, TryStreamExt, future::try_join, stream};
use hostel_api::{
    hosted_cluster::HostedCluster,
    manifest::{Document, Origin},
    name_syntax::is_subdomain,
    node_pool::NodePool,
};
use hostel_nodepool::tokens::TOKEN_SELECTOR;
use hostel_reconcile::{Connection, Filter, Object, ObjectKey, plane_of, within_limit};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt, api::ListParams, core::NamespaceResourceScope};

use crate::{
    Error,
    baseline::{Baseline, Kind, Objects, Store, Stored},
    input::Input,
    proposal::{Dependency, Proposal, key_secrets},
    running::PlaneObjects,
};

const CONCURRENT_REQUESTS: usize = 8;

impl Baseline {
    /// Reads what is needed to plan `input`.
    pub async fn live(server: &Connection, input: &Input) -> Result<Self, Error> {
        let mut baseline = Self {
            is_live: true,
            ..Self::default()
        };
        for namespace in BTreeSet::from_iter(input.keys().map(|key| &key.namespace)) {
            let (pools, clusters) =
                try_join(list(server, namespace), list(server, namespace)).await?;
            baseline.objects.pools.extend(pools);
            baseline.objects.clusters.extend(clusters);
            match list(server, namespace).await {
                Ok(policies) => baseline.objects.policies.extend(policies),
                // They change when a rollout begins and not what it does, so a plan can do without.
                Err(error) => baseline.unread_policies = Some(error.to_string()),
            }
        }

        // Which ConfigMaps and Secrets matter depends on the pools both before and after.
        let proposal = Proposal::new(input, &baseline)?;
        let concerned = proposal.concerned_pools(input);
        let mut used = BTreeSet::new();
        for objects in [&baseline.objects, &proposal.objects] {
            let pools = concerned.iter().filter_map(|key| objects.pools.get(key));
            used.extend(pools.flat_map(|pool| Dependency::of(&pool.object, objects)));
        }
        let of_kind = |kind| {
            let used = used.iter().filter(|(role, _)| role.kind() == kind);
            BTreeSet::from_iter(used.map(|(_, key)| key))
        };
        baseline.objects.config_maps = get_each(server, of_kind("ConfigMap")).await?;
        let clusters = proposal.concerned_clusters(input).into_iter();
        let keys = Vec::from_iter(
            clusters
                .filter_map(|key| proposal.objects.clusters.get(key))
                .flat_map(|it| key_secrets(&it.object)),
        );
        baseline.objects.secrets =
            get_each(server, of_kind("Secret").into_iter().chain(&keys).collect()).await?;

        for cluster in of_kind("HostedCluster") {
            if baseline.objects.clusters.contains_key(cluster) {
                let found = plane_objects(server, cluster).await?;
                baseline.running.extend(found.by_pool(&cluster.namespace));
            }
        }
        Ok(baseline)
    }

    /// [`Self::live`], for one cluster whose objects are at hand.
    pub fn of_cluster(
        cluster: &HostedCluster,
        pools: &[Arc<NodePool>],
        config_maps: &[Arc<ConfigMap>],
        plane: PlaneObjects,
    ) -> Result<Self, Error> {
        let objects = Objects {
            clusters: [stored(cluster)?].into(),
            pools: pools
                .iter()
                .map(|it| stored(&**it))
                .collect::<Result<_, _>>()?,
            config_maps: config_maps
                .iter()
                .map(|it| stored(&**it))
                .collect::<Result<_, _>>()?,
            ..Objects::default()
        };
        let running = plane.by_pool(&cluster.namespace().unwrap_or_default());
        Ok(Self {
            objects,
            running,
            is_live: true,
            ..Self::default()
        })
    }
}

/// The planners' types leave out unknown fields, which is harmless: applying never touches those.
fn stored<K: Object + Kind>(object: &K) -> Result<(ObjectKey, Stored<K>), Error> {
    let key = ObjectKey::new(object.namespace().unwrap_or_default(), object.name_any());
    let document = Document {
        origin: Origin::default(),
        value: serde_json::to_value(object).unwrap_or_default(),
    };
    Ok((key, Stored::new(document)?))
}

/// `Connection`'s own reads drop `managedFields`, which say what an apply would remove.
async fn list<K: Object<Scope = NamespaceResourceScope> + Kind + Debug>(
    server: &Connection,
    namespace: &str,
) -> Result<Store<K>, Error> {
    if !is_subdomain(namespace) {
        return Ok(Store::new());
    }
    let api = Api::<K>::namespaced(server.client().clone(), namespace);
    let what = format!("the {}s in namespace {namespace}", K::kind(&()));
    let objects = answer(what, api.list(&ListParams::default())).await?;
    objects.iter().map(stored).collect()
}

async fn get_each<K: Object<Scope = NamespaceResourceScope> + Kind + Debug>(
    server: &Connection,
    keys: BTreeSet<&ObjectKey>,
) -> Result<Store<K>, Error> {
    let get = async |key: &ObjectKey| {
        let api = Api::<K>::namespaced(server.client().clone(), &key.namespace);
        answer(format!("{} {key}", K::kind(&())), api.get_opt(&key.name)).await
    };
    let possible = |key: &&ObjectKey| is_subdomain(&key.namespace) && is_subdomain(&key.name);
    let requests = stream::iter(keys.into_iter().filter(possible)).map(get);
    let objects: Vec<_> = requests.buffered(CONCURRENT_REQUESTS).try_collect().await?;
    objects.iter().flatten().map(stored).collect()
}

async fn answer<T>(
    what: String,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    within_limit(request).await.map_err(|refusal| Error::Read {
        what,
        why: refusal.message,
    })
}

async fn plane_objects(server: &Connection, cluster: &ObjectKey) -> Result<PlaneObjects, Error> {
    async fn shared<K: Object>(server: &Connection, filter: Filter) -> Result<Vec<Arc<K>>, Error> {
        Ok(server
            .list(filter)
            .await?
            .into_iter()
            .map(Arc::new)
            .collect())
    }
    let namespace = plane_of(cluster);
    let all = || Filter::namespace(&namespace);
    let (secrets, config_maps, deployments, sets, machines) = futures::try_join!(
        shared(
            server,
            Filter::labels(TOKEN_SELECTOR).in_namespace(&namespace)
        ),
        shared(server, all()),
        shared(server, all()),
        shared(server, all()),
        shared(server, all()),
    )?;
    Ok(PlaneObjects {
        secrets,
        config_maps,
        deployments,
        sets,
        machines,
    })
}
