//! A cluster's objects in the management cluster.

use std::collections::BTreeMap;

use hostel_api::{hosted_cluster::HostedCluster, keys};
use hostel_reconcile::{Guests, ObjectKey, plane_of};
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Namespace, Secret},
};
use kube::{Resource, ResourceExt, api::ObjectMeta};

use crate::{Keys, Site, add_ons, keys::CLUSTER_CA, planner::status};

pub const KEYS_SECRET: &str = "control-plane-keys";
const FORMAT_ENTRY: &str = "format";
const FORMAT: &str = "1";

pub(crate) fn plane_name(cluster: &HostedCluster) -> String {
    plane_of(&ObjectKey::of(cluster))
}

pub fn belongs_to(object: &impl Resource, cluster: &HostedCluster) -> bool {
    ObjectKey::annotated(object, keys::CLUSTER) == Some(ObjectKey::of(cluster))
}

fn metadata(cluster: &HostedCluster, namespace: Option<&str>, name: &str) -> ObjectMeta {
    let owner = (keys::CLUSTER.to_owned(), ObjectKey::of(cluster).to_string());
    ObjectMeta {
        annotations: Some([owner].into()),
        ..add_ons::metadata(namespace, name)
    }
}

fn secret<'a>(
    metadata: ObjectMeta,
    entries: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Secret {
    let data = entries
        .into_iter()
        .map(|(name, text)| (name.to_owned(), ByteString(text.into())));
    Secret {
        metadata,
        data: Some(data.collect()),
        ..Secret::default()
    }
}

pub fn namespace(cluster: &HostedCluster) -> Namespace {
    let mut metadata = metadata(cluster, None, &plane_name(cluster));
    let level = (
        "pod-security.kubernetes.io/enforce".to_owned(),
        "restricted".to_owned(),
    );
    metadata.labels.get_or_insert_default().extend([level]);
    Namespace {
        metadata,
        ..Namespace::default()
    }
}

pub fn keys_secret(cluster: &HostedCluster, keys: &Keys) -> Secret {
    let entries = keys
        .entries
        .iter()
        .map(|(name, text)| (name.as_str(), text.as_str()));
    secret(
        metadata(cluster, Some(&plane_name(cluster)), KEYS_SECRET),
        entries.chain([(FORMAT_ENTRY, FORMAT)]),
    )
}

pub(crate) fn texts(secret: &Secret) -> BTreeMap<String, String> {
    let entries = secret.data.iter().flatten();
    entries
        .map(|(name, bytes)| (name.clone(), String::from_utf8_lossy(&bytes.0).into_owned()))
        .collect()
}

/// `None` for a format that this release does not know. A Secret that was emptied has none.
pub fn stored_keys(secret: &Secret) -> Option<Keys> {
    let mut entries = texts(secret);
    let format = entries.remove(FORMAT_ENTRY).unwrap_or_default();
    (format.is_empty() || format == FORMAT).then_some(Keys { entries })
}

pub(crate) fn admin_kubeconfig(cluster: &HostedCluster, keys: &Keys, site: &Site) -> Secret {
    // No owner reference: a foreground deletion would take it before the machines are gone.
    let metadata = metadata(
        cluster,
        cluster.metadata.namespace.as_deref(),
        &status::kubeconfig_name(cluster),
    );

    let name = cluster.name_any();
    let published = keys.admin_kubeconfig(&name, site);
    let internal = Some(keys.internal_kubeconfig(&name, site)).filter(|it| *it != published);
    let internal = internal
        .as_deref()
        .map(|it| (Guests::INTERNAL_KUBECONFIG, it));
    secret(
        metadata,
        [("kubeconfig", published.as_str())]
            .into_iter()
            .chain(internal),
    )
}

pub(crate) fn ignition_ca(cluster: &HostedCluster, pem: &str) -> Secret {
    secret(
        metadata(
            cluster,
            Some(&plane_name(cluster)),
            keys::IGNITION_CA_SECRET,
        ),
        [("tls.crt", pem)],
    )
}

pub(crate) fn cluster_ca(cluster: &HostedCluster, keys: &Keys) -> ConfigMap {
    ConfigMap {
        metadata: metadata(
            cluster,
            Some(&plane_name(cluster)),
            keys::CLUSTER_CA_CONFIG_MAP,
        ),
        data: Some([("ca.crt".to_owned(), keys.credential(CLUSTER_CA).certificate)].into()),
        ..ConfigMap::default()
    }
}

pub(crate) fn entry(secret: &Secret, name: &str) -> Option<Vec<u8>> {
    Some(secret.data.as_ref()?.get(name)?.0.clone())
}
