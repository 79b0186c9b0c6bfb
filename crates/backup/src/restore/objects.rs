//! Makes a cluster's objects again in the management cluster.
//!
//! The controllers are running meanwhile. Pools do nothing without their HostedCluster, so that
//! comes last; sets are paused until their Machines are there, or they would make new ones.

use std::collections::HashMap;

use anyhow::{Context as _, Result, ensure};
use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet, PAUSED_ANNOTATION},
    hosted_cluster::{
        HostedCluster,
        recovery::RESTORING,
        sleep::{ETCD_NEEDED_UNTIL, SLEEP},
    },
    keys,
    node_pool::NodePool,
};
use hostel_control_plane::store::{self, archive::Backup};
use hostel_reconcile::{Connection, Filter, ObjectKey};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::{
    ResourceExt,
    api::{DynamicObject, ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};

use crate::{
    contents::{Contents, Item, api, kind, list, references},
    plane::Plane,
};

/// Annotation on an object that the restore has paused, and must resume.
const PAUSED_BY_RESTORE: &str = "hostel.dev/paused-by-restore";
/// Annotation on a Machine of which it is not yet known whether its host still exists.
pub(super) const UNCONFIRMED: &str = "hostel.dev/host-unconfirmed";

/// A pool of the same name would be mistaken for the restored one.
pub(super) async fn check_room(management: &Connection, contents: &Contents) -> Result<()> {
    let cluster = contents.cluster.object.name_any();
    for pool in contents.others.iter().filter(|item| item.is::<NodePool>()) {
        let key = ObjectKey::of(&pool.object);
        if let Some(live) = management
            .get::<NodePool>(&key.namespace, &key.name)
            .await?
        {
            ensure!(
                live.spec.cluster_name == cluster && live.metadata.deletion_timestamp.is_none(),
                "{pool} exists, and belongs to another cluster or is being deleted"
            );
        }
    }
    Ok(())
}

pub(super) async fn make_namespaces(plane: &Plane<'_>) -> Result<()> {
    let mut users = Namespace::default();
    users.metadata.name = plane.cluster.namespace();
    for namespace in [users, store::namespace(plane.cluster)] {
        let live = (plane.management.get::<Namespace>("", &namespace.name_any())).await?;
        if live.is_none() {
            plane.management.create(&namespace).await?;
        }
    }
    Ok(())
}

pub(super) async fn missing_inputs(
    management: &Connection,
    cluster: Option<&HostedCluster>,
    contents: &Contents,
) -> Result<Vec<Item>> {
    let Some(cluster) = cluster else {
        return Ok(Vec::new());
    };
    let key = ObjectKey::of(cluster);
    let mut pools = (management.list::<NodePool>(Filter::namespace(&key.namespace))).await?;
    pools.retain(|pool| pool.spec.cluster_name == key.name);
    let mut missing = Vec::new();
    for (kind, names) in references(cluster, &pools) {
        let api = api(management, &kind, &key.namespace);
        for item in contents.others.iter().filter(|item| item.kind == kind) {
            let ObjectKey { namespace, name } = ObjectKey::of(&item.object);
            if namespace == key.namespace
                && names.contains(name.as_str())
                && api.get_metadata_opt(&name).await?.is_none()
            {
                missing.push(item.clone());
            }
        }
    }
    Ok(missing)
}

/// Leaves alone whatever exists, so it can be repeated.
pub(super) async fn create(
    plane: &Plane<'_>,
    items: &[Item],
    warnings: &mut Vec<String>,
) -> Result<()> {
    let mut new_uids = HashMap::new();
    for item in items {
        let Some(wanted) = renewed(item, &new_uids) else {
            continue;
        };
        let live = create_or_get(plane.management, item, &wanted).await?;
        new_uids.extend(item.object.uid().zip(live.uid()));
        let is_input = (item.is::<Secret>() || item.is::<ConfigMap>())
            && live.namespace() == plane.cluster.namespace();
        if is_input && live.data["data"] != wanted.data["data"] {
            warnings.push(format!("{item} differs from the backup's and was kept"));
        }
        if item.is::<Machine>() {
            link_node(plane.management, item).await?;
        }
    }
    for kind in [kind::<Machine>(), kind::<MachineSet>()] {
        for item in list(plane.management, kind, &plane.namespace).await? {
            resume(plane.management, &item).await?;
        }
    }
    Ok(())
}

pub(super) async fn create_cluster(
    plane: &Plane<'_>,
    contents: &Contents,
    backup: &Backup,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let cluster = &contents.cluster;
    let mut wanted = renewed(cluster, &HashMap::new()).context("the HostedCluster is not valid")?;
    (wanted.annotations_mut()).insert(RESTORING.to_owned(), backup.checksum.clone());
    make_runnable(&mut wanted, &cluster.parse()?, warnings);
    create_or_get(plane.management, cluster, &wanted).await?;
    Ok(())
}

/// Deployments stay paused until the nodes are seen, or a rollout would take them all for broken.
pub(super) async fn resume_deployments(plane: &Plane<'_>) -> Result<()> {
    let deployments = kind::<MachineDeployment>();
    for item in list(plane.management, deployments, &plane.namespace).await? {
        resume(plane.management, &item).await?;
    }
    Ok(())
}

/// The object as it is to be created. `None` if its controller is not in the backup, as when that
/// was being deleted.
pub fn renewed(item: &Item, new_uids: &HashMap<String, String>) -> Option<DynamicObject> {
    let mut object = item.object.clone();
    let old = std::mem::take(&mut object.metadata);
    let is_machinery =
        item.kind.group.ends_with(".x-k8s.io") || item.kind.group == hostel_api::infra::GROUP;
    let mut owners = Vec::new();
    for mut owner in old.owner_references.unwrap_or_default() {
        match new_uids.get(&owner.uid) {
            Some(uid) => owner.uid.clone_from(uid),
            None if is_machinery && owner.controller == Some(true) => return None,
            // The garbage collector would delete an object whose owner does not exist.
            None => continue,
        }
        owners.push(owner);
    }
    object.metadata = ObjectMeta {
        name: old.name,
        namespace: old.namespace,
        labels: old.labels,
        annotations: old.annotations,
        owner_references: Some(owners),
        ..ObjectMeta::default()
    };
    object.data.as_object_mut()?.remove("status");

    let mut add = |key: &str, value: &str| {
        let is_new = !object.annotations().contains_key(key);
        (object.annotations_mut().entry(key.to_owned())).or_insert(value.to_owned());
        is_new
    };
    if item.is::<Machine>() {
        add(keys::HOST_UID, &old.uid?);
        add(UNCONFIRMED, "true");
    }
    if item.is::<MachineDeployment>() {
        // The pool's controller would take an annotation off again.
        if item.object.data["spec"]["paused"] != true {
            add(PAUSED_BY_RESTORE, "true");
            let spec = object.data["spec"].as_object_mut()?;
            spec.insert("paused".to_owned(), true.into());
        }
    } else if (item.is::<Machine>() || item.is::<MachineSet>()) && add(PAUSED_ANNOTATION, "true") {
        add(PAUSED_BY_RESTORE, "true");
    }
    Some(object)
}

pub fn make_runnable(object: &mut DynamicObject, old: &HostedCluster, warnings: &mut Vec<String>) {
    // Without the status that says it was carried out, a request to sleep would remove the nodes again.
    object
        .annotations_mut()
        .retain(|key, _| ![SLEEP, ETCD_NEEDED_UNTIL].contains(&key.as_str()));
    let spec = &mut object.data["spec"];
    if let Some(until) = spec.as_object_mut().and_then(|it| it.remove("pausedUntil")) {
        warnings.push(format!(
            "the cluster's spec.pausedUntil was {until}, and is now unset"
        ));
    }
    // A new cluster has no history by which to refuse that upgrade again.
    let version = old.status.as_ref().and_then(|it| it.version.as_ref());
    if let Some(ran) = version.map(|it| &it.desired.image)
        && *ran != old.spec.release.image
    {
        spec["release"]["image"] = json!(ran);
        warnings.push(format!(
            "the cluster's spec.release.image was {}, and is now {ran}, which it ran",
            old.spec.release.image
        ));
    }
}

async fn create_or_get(
    management: &Connection,
    item: &Item,
    wanted: &DynamicObject,
) -> Result<DynamicObject> {
    let key = ObjectKey::of(wanted);
    let api = api(management, &item.kind, &key.namespace);
    let live = match api.create(&PostParams::default(), wanted).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => api.get(&key.name).await,
        created => created,
    };
    live.with_context(|| format!("cannot create {item}"))
}

/// Tuning judges a Machine by its Node, so that link must not be missing even for a moment.
async fn link_node(management: &Connection, machine: &Item) -> Result<()> {
    let node = &machine.object.data["status"]["nodeRef"];
    if !node.is_null() {
        let key = ObjectKey::of(&machine.object);
        let patch = Patch::Merge(json!({"status": {"nodeRef": node}}));
        let machines = api(management, &machine.kind, &key.namespace);
        let patched = machines
            .patch_status(&key.name, &PatchParams::default(), &patch)
            .await;
        patched.with_context(|| format!("cannot update {machine}"))?;
    }
    Ok(())
}

async fn resume(management: &Connection, item: &Item) -> Result<()> {
    if !item.object.annotations().contains_key(PAUSED_BY_RESTORE) {
        return Ok(());
    }
    let mut patch = json!({"metadata": {"annotations": {PAUSED_BY_RESTORE: null}}});
    if item.is::<MachineDeployment>() {
        patch["spec"] = json!({"paused": null});
    } else {
        patch["metadata"]["annotations"][PAUSED_ANNOTATION] = Value::Null;
    }
    let key = ObjectKey::of(&item.object);
    let api = api(management, &item.kind, &key.namespace);
    let patched = api
        .patch(&key.name, &PatchParams::default(), &Patch::Merge(patch))
        .await;
    patched
        .map(drop)
        .with_context(|| format!("cannot resume {item}"))
}
