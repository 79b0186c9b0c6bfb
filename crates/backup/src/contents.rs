//! The objects of the management cluster that a backup holds: what users wrote, and what ties
//! Machines to their hosts and revisions. Controllers make the rest again.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use hostel_api::{
    capacity_policy::CapacityPolicy,
    capi::{Machine, MachineDeployment, MachineSet},
    cluster_policy::ClusterPolicy,
    common::referenced_name,
    hosted_cluster::HostedCluster,
    keys,
    node_pool::NodePool,
    platform::PlatformType,
};
use hostel_control_plane::{
    Keys, planner,
    store::{KEYS_SECRET, archive::Backup},
};
use hostel_nodepool::config::CORE_LABEL;
use hostel_reconcile::one_line;
use hostel_reconcile::{Connection, Object, ObjectKey};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, TypeMeta},
};
use serde_json::Value;

use super::plane::{keys_in, namespace_of};
use hostel_api::name_syntax::is_dns_label;

/// An object, with what its URL needs.
#[derive(Clone)]
pub struct Item {
    pub kind: ApiResource,
    pub object: DynamicObject,
}

/// A backup's objects, sorted out.
pub struct Contents {
    pub cluster: Item,
    pub keys: Keys,
    /// In the order in which they are made.
    pub others: Vec<Item>,
}

pub fn kind<K: Object>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// The kinds beside the HostedCluster. Pools come after their inputs.
fn users_kinds() -> [ApiResource; 5] {
    [
        kind::<Secret>(),
        kind::<ConfigMap>(),
        kind::<ClusterPolicy>(),
        kind::<CapacityPolicy>(),
        kind::<NodePool>(),
    ]
}

/// The kinds in the control plane's namespace. Owners come before what they own.
fn planes_kinds() -> Vec<ApiResource> {
    let platforms = || PlatformType::all().map(PlatformType::describe);
    let mut kinds = vec![kind::<Secret>(), kind::<ConfigMap>()];
    kinds.extend(platforms().filter_map(|it| Some(it.template_kind?())));
    kinds.extend([
        kind::<MachineDeployment>(),
        kind::<MachineSet>(),
        kind::<Machine>(),
    ]);
    kinds.extend(platforms().map(|it| (it.machine_kind)()));
    kinds
}

pub fn api(management: &Connection, kind: &ApiResource, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(management.client().clone(), namespace, kind)
}

/// Leaves out what is being deleted. Objects are untyped, so that no field is lost.
pub async fn list(
    management: &Connection,
    kind: ApiResource,
    namespace: &str,
) -> Result<Vec<Item>> {
    let api = api(management, &kind, namespace);
    let objects = match api.list(&ListParams::default()).await {
        // Its platform is not installed.
        Err(kube::Error::Api(status)) if status.is_not_found() => Vec::new(),
        listed => {
            let what = || format!("cannot list the {} of {namespace}", kind.plural);
            listed.with_context(what)?.items
        }
    };
    let staying = (objects.into_iter()).filter(|it| it.metadata.deletion_timestamp.is_none());
    Ok(staying.map(|object| Item::new(&kind, object)).collect())
}

pub async fn collect(management: &Connection, cluster: &HostedCluster) -> Result<Vec<Value>> {
    let key = ObjectKey::of(cluster);
    let own = api(management, &kind::<HostedCluster>(), &key.namespace)
        .get(&key.name)
        .await;
    let mut items = vec![Item::new(
        &kind::<HostedCluster>(),
        own.with_context(|| format!("cannot read cluster {key}"))?,
    )];
    let mut policies = list(management, kind::<ClusterPolicy>(), &key.namespace).await?;
    policies.retain(|it| {
        it.parse()
            .is_ok_and(|it: ClusterPolicy| it.spec.selector.matches(cluster.labels()))
    });
    items.extend(policies);
    for kind in [kind::<CapacityPolicy>(), kind::<NodePool>()] {
        let mut found = list(management, kind, &key.namespace).await?;
        found.retain(|item| item.object.data["spec"]["clusterName"] == key.name);
        items.extend(found);
    }
    let pools: Vec<NodePool> = (items.iter().filter(|item| item.is::<NodePool>()))
        .map(Item::parse)
        .collect::<Result<_>>()?;

    for (kind, names) in references(cluster, &pools) {
        let mut found = list(management, kind, &key.namespace).await?;
        found.retain(|item| names.contains(item.object.name_any().as_str()));
        items.extend(found);
    }
    for kind in planes_kinds() {
        let mut found = list(management, kind, &namespace_of(cluster)).await?;
        found.retain(|item| is_worth_keeping(item, &pools));
        items.extend(found);
    }
    let encode = |mut item: Item| {
        item.object.metadata.managed_fields = None;
        Ok(serde_json::to_value(item.object)?)
    };
    items.into_iter().map(encode).collect()
}

/// The names of the Secrets and ConfigMaps that hostel reads for a cluster and its pools.
pub fn references(
    cluster: &HostedCluster,
    pools: &[NodePool],
) -> [(ApiResource, BTreeSet<String>); 2] {
    let spec = &cluster.spec;
    let secrets = [spec.pull_secret_name(), spec.ssh_key_name()]
        .into_iter()
        .flatten()
        .map(str::to_owned);
    let of_cluster = [
        spec.trust_bundle_name(),
        spec.proxy().and_then(|it| referenced_name(&it.trusted_ca)),
    ];
    let of_pools = (pools.iter())
        .flat_map(|pool| pool.spec.config.iter().chain(&pool.spec.tuning_config))
        .map(|reference| reference.name.as_str());
    let config_maps = of_cluster.into_iter().flatten().chain(of_pools);
    [
        (
            kind::<Secret>(),
            secrets.chain(planner::secret_names(cluster)).collect(),
        ),
        (
            kind::<ConfigMap>(),
            config_maps
                .map(str::to_owned)
                .chain(planner::config_map_names(cluster))
                .collect(),
        ),
    ]
}

/// For an object in the control plane's namespace.
fn is_worth_keeping(item: &Item, pools: &[NodePool]) -> bool {
    let object = &item.object;
    let is_pool = |name: &String| pools.iter().any(|pool| pool.name_any() == *name);
    let owner = ObjectKey::annotated(object, keys::NODE_POOL).map(|pool| pool.name);
    if item.is::<Secret>() {
        object.name_any() == KEYS_SECRET || owner.as_ref().is_some_and(is_pool)
    } else if item.is::<ConfigMap>() {
        // What tuning generated is part of a revision; a pool's copies of its inputs are not.
        let generated =
            owner.is_none() && object.labels().get(keys::NODE_POOL).is_some_and(is_pool);
        generated || object.labels().contains_key(CORE_LABEL)
    } else {
        owner.as_ref().is_none_or(is_pool)
    }
}

impl Item {
    fn new(kind: &ApiResource, mut object: DynamicObject) -> Self {
        object.types = Some(TypeMeta {
            api_version: kind.api_version.clone(),
            kind: kind.kind.clone(),
        });
        let kind = kind.clone();
        Self { kind, object }
    }

    pub fn is<K: Object>(&self) -> bool {
        self.kind == kind::<K>()
    }

    pub fn parse<K: Object>(&self) -> Result<K> {
        // The parser's error could quote a Secret.
        let parsed = serde_json::from_value(serde_json::to_value(&self.object)?).ok();
        parsed.with_context(|| format!("{self} is not valid"))
    }
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let key = ObjectKey::of(&self.object).to_string();
        write!(f, "{} {}", self.kind.kind, one_line(&key))
    }
}

impl Contents {
    /// Adds what users wrote that only `earlier` has, and returns the names of that.
    pub fn add_inputs_of(&mut self, earlier: Self) -> Vec<String> {
        let own = BTreeSet::from_iter(self.others.iter().map(Item::to_string));
        let mut missing = earlier.others;
        missing.retain(|it| {
            it.object.namespace() == self.cluster.object.namespace()
                && !it.is::<ClusterPolicy>()
                && !own.contains(&it.to_string())
        });
        // The scaler makes its own again.
        missing.retain(|it| {
            !it.object
                .labels()
                .contains_key(hostel_api::capacity_policy::LABEL)
        });
        let names = missing.iter().map(Item::to_string).collect();
        self.others.splice(..0, missing);
        names
    }

    /// Refuses anything that `collect` could not have found, so that a restore writes only the
    /// usual kinds to the cluster's two namespaces.
    pub fn of(backup: &Backup) -> Result<Self> {
        let (namespace, name) = (&backup.manifest.namespace, &backup.manifest.name);
        ensure!(
            is_dns_label(namespace) && is_dns_label(name),
            "no cluster can have its name"
        );
        let plane = &hostel_api::names::control_plane_namespace(namespace, name);
        let parse = |value: &Value| serde_json::from_value(value.clone()).ok();
        let objects: Option<Vec<DynamicObject>> = backup.objects.iter().map(parse).collect();
        let mut objects = objects.context("one of its objects cannot be read")?;
        let mut take = |kind: &ApiResource, namespace: &str, name: Option<&str>| -> Vec<Item> {
            let fits = |object: &mut DynamicObject| {
                let key = ObjectKey::of(object);
                let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
                (object.types.as_ref())
                    .is_some_and(|it| it.kind == kind.kind && it.api_version == kind.api_version)
                    && key.namespace == namespace
                    && key.name.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && key.name.chars().all(plain)
                    && name.is_none_or(|name| name == key.name)
                    && object.data.is_object()
            };
            let taken = objects.extract_if(.., fits);
            taken.map(|object| Item::new(kind, object)).collect()
        };

        let cluster = take(&kind::<HostedCluster>(), namespace, Some(name)).pop();
        let cluster = cluster.context("it holds no HostedCluster")?;
        cluster.parse::<HostedCluster>()?;
        let secret = take(&kind::<Secret>(), plane, Some(KEYS_SECRET)).pop();
        let keys = keys_in(&secret.context("it holds no keys")?.parse()?)?;
        let places = (users_kinds().map(|kind| (kind, namespace)).into_iter())
            .chain(planes_kinds().into_iter().map(|kind| (kind, plane)));
        let others = places.flat_map(|(kind, namespace)| take(&kind, namespace, None));
        let others = others.collect();
        ensure!(
            objects.is_empty(),
            "it holds objects that are not part of a cluster"
        );
        Ok(Self {
            cluster,
            keys,
            others,
        })
    }
}

#[cfg(test)]
mod tests {
    use hostel_control_plane::store::archive;
    use serde_json::json;

    use super::*;

    /// Made by `hostel backup` from a throw-away cluster. It is never rewritten: every later
    /// release must read it.
    fn fixture() -> Backup {
        archive::read(&include_bytes!("format-1.tar.gz")[..], |_| Ok(())).unwrap()
    }

    #[test]
    fn a_backup_of_the_first_release_is_understood() {
        let contents = Contents::of(&fixture()).unwrap();
        let kinds = Vec::from_iter(contents.others.iter().map(|item| item.kind.kind.as_str()));
        assert_eq!(
            kinds.join(" "),
            "ConfigMap NodePool Secret Secret ConfigMap LocalMachineTemplate MachineDeployment \
             MachineSet Machine LocalMachine"
        );
        assert!(contents.keys != Keys::default());
    }

    #[test]
    fn objects_that_no_backup_holds_are_refused() {
        for (api_version, kind, namespace, name) in [
            ("v1", "Secret", "kube-system", "token"),
            ("v1", "Pod", "clusters", "pod"),
            ("v1", "Secret", "clusters", "../pods"),
            (
                "hypershift.openshift.io/v1beta1",
                "HostedCluster",
                "clusters",
                "other",
            ),
        ] {
            let mut backup = fixture();
            let metadata = json!({"namespace": namespace, "name": name});
            let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
            backup.objects.push(object);
            let error = Contents::of(&backup).err().unwrap().to_string();
            assert!(error.contains("not part of a cluster"), "{error}");
        }
    }
}
