//! Reads a baseline from a management cluster. It only gets and lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, future::try_join, stream};
use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet},
    keys,
    manifest::{Document, Origin},
    name_syntax::is_subdomain,
    names,
};
use hostel_nodepool::{
    PoolRef,
    capi::is_open_invitation,
    config::{CORE_LABEL, GENERATED_LABEL},
    tokens::{self, Token},
};
use hostel_reconcile::{Connection, Filter, Object, ObjectKey, within_limit};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, ResourceExt, api::ListParams, core::NamespaceResourceScope};

use crate::{
    Error,
    baseline::{Baseline, Kind, Running, Store, Stored},
    input::Input,
    proposal::{Dependency, Proposal},
};

const CONCURRENT_REQUESTS: usize = 8;

impl Baseline {
    /// Reads what is needed to plan `input`.
    pub async fn live(server: &Connection, input: &Input) -> Result<Self, Error> {
        let mut baseline = Self::empty(true);
        for namespace in BTreeSet::from_iter(input.keys().map(|key| &key.namespace)) {
            let (pools, clusters) =
                try_join(list(server, namespace), list(server, namespace)).await?;
            baseline.objects.pools.extend(pools);
            baseline.objects.clusters.extend(clusters);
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
        baseline.objects.secrets = get_each(server, of_kind("Secret")).await?;

        for cluster in of_kind("HostedCluster") {
            if baseline.objects.clusters.contains_key(cluster) {
                baseline
                    .running
                    .extend(running(server, cluster, &concerned).await?);
            }
        }
        Ok(baseline)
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

/// What the operator has made for those `pools` that belong to `cluster`.
async fn running(
    server: &Connection,
    cluster: &ObjectKey,
    pools: &BTreeSet<&ObjectKey>,
) -> Result<BTreeMap<ObjectKey, Running>, Error> {
    let namespace = names::control_plane_namespace(&cluster.namespace, &cluster.name);
    let all = || Filter::namespace(&namespace);
    let labelled = |selector: &str| Filter::labels(selector).in_namespace(&namespace);
    let (secrets, deployments, sets, machines, config_maps) = futures::try_join!(
        server.list::<Secret>(labelled(tokens::TOKEN_SELECTOR)),
        server.list::<MachineDeployment>(all()),
        server.list::<MachineSet>(all()),
        server.list::<Machine>(all()),
        server.list::<ConfigMap>(all()),
    )?;

    let mut running = BTreeMap::<ObjectKey, Running>::new();
    let key = |pool: PoolRef| ObjectKey::new(pool.namespace, pool.name);
    let mut tokens = BTreeMap::<ObjectKey, Vec<Token>>::new();
    for token in secrets
        .iter()
        .filter_map(|secret| Token::from_secret(secret).ok())
    {
        tokens
            .entry(key(token.pool.clone()))
            .or_default()
            .push(token);
    }
    for (pool, tokens) in tokens.into_iter().filter(|(pool, _)| pools.contains(pool)) {
        let revision = tokens::target(&tokens).and_then(|token| token.revision_inputs().ok());
        running.entry(pool).or_default().revision = revision;
    }

    let sets = sets
        .iter()
        .map(|it| (&it.metadata, it.spec.replicas, &it.spec.template));
    let deployments = deployments
        .iter()
        .map(|it| (&it.metadata, it.spec.replicas, &it.spec.template));
    for (metadata, replicas, template) in sets.chain(deployments) {
        // A deployment's own MachineSets have other names.
        let owner = PoolRef::owner_of(metadata);
        if let Some(pool) = owner.filter(|pool| metadata.name.as_ref() == Some(&pool.name)) {
            let running = running.entry(key(pool)).or_default();
            running.replicas = replicas;
            running.template = Some(template.spec.infrastructure_ref.name.clone());
        }
    }
    for machine in machines
        .into_iter()
        .filter(|it| it.metadata.deletion_timestamp.is_none() && !is_open_invitation(it))
    {
        if let Some(pool) = PoolRef::owner_of(&machine.metadata) {
            let user_data = machine.spec.bootstrap.data_secret_name.unwrap_or_default();
            running
                .entry(key(pool))
                .or_default()
                .machines
                .push(user_data);
        }
    }

    let mut core = Vec::new();
    for map in config_maps.into_iter().map(Arc::new) {
        let has = |label| map.labels().get(label).is_some_and(|value| value == "true");
        match map.labels().get(keys::NODE_POOL) {
            _ if has(CORE_LABEL) => core.push(map),
            Some(pool) if has(GENERATED_LABEL) => {
                let pool = ObjectKey::new(&cluster.namespace, pool);
                running.entry(pool).or_default().generated.push(map);
            }
            _ => {}
        }
    }
    for running in running.values_mut() {
        running.generated.extend(core.iter().cloned());
    }
    Ok(running)
}
