//! A cluster's objects in the management cluster.

use std::collections::BTreeMap;

use hostel_api::{hosted_cluster::HostedCluster, keys};
use hostel_reconcile::{Guests, ObjectKey, plane_of};
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Namespace, Secret},
};
use kube::{Resource, ResourceExt, api::ObjectMeta};

use crate::{
    Address, Keys, add_ons,
    keys::CLUSTER_CA,
    planner::{Desired, status},
};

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

/// With a second entry for pods of the management cluster, where their way is another.
fn kubeconfigs(
    metadata: ObjectMeta,
    cluster: &HostedCluster,
    identity: &str,
    desired: &Desired,
) -> Secret {
    let endpoint = &desired.site.api_server;
    let text = |server| {
        desired
            .keys
            .kubeconfig(&cluster.name_any(), identity, server)
    };
    let (published, internal) = (text(&endpoint.published), text(&endpoint.internal));
    let internal =
        (internal != published).then_some((Guests::INTERNAL_KUBECONFIG, internal.as_str()));
    secret(
        metadata,
        [("kubeconfig", published.as_str())]
            .into_iter()
            .chain(internal),
    )
}

pub(crate) fn admin_kubeconfig(cluster: &HostedCluster, desired: &Desired) -> Secret {
    // No owner reference: a foreground deletion would take it before the machines are gone.
    let metadata = metadata(
        cluster,
        cluster.metadata.namespace.as_deref(),
        &status::kubeconfig_name(cluster),
    );
    kubeconfigs(metadata, cluster, "admin", desired)
}

pub(crate) fn operator_kubeconfig(cluster: &HostedCluster, desired: &Desired) -> Secret {
    let metadata = metadata(
        cluster,
        Some(&plane_name(cluster)),
        keys::OPERATOR_KUBECONFIG_SECRET,
    );
    kubeconfigs(metadata, cluster, "operator", desired)
}

/// The administrator's, for `spec.kubeAPIServerDNSName`.
pub(crate) fn custom_kubeconfig(cluster: &HostedCluster, desired: &Desired) -> Option<Secret> {
    let options = &desired.settings.options;
    let server = Address::new(
        options.dns_name.as_ref()?,
        desired.site.api_server.published.port,
    );
    let served = options
        .named_certificates
        .iter()
        .find(|it| it.serves(&server.host));
    let chain = served.map_or("", |it| &it.pair.certificate);
    let text = desired
        .keys
        .kubeconfig_trusting(chain, &cluster.name_any(), "admin", server);
    let metadata = metadata(
        cluster,
        cluster.metadata.namespace.as_deref(),
        &status::custom_kubeconfig_name(cluster),
    );
    Some(secret(metadata, [("kubeconfig", text.as_str())]))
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
        data: Some([("ca.crt".to_owned(), keys.bundle(CLUSTER_CA))].into()),
        ..ConfigMap::default()
    }
}

pub(crate) fn entry(secret: &Secret, name: &str) -> Option<Vec<u8>> {
    Some(secret.data.as_ref()?.get(name)?.0.clone())
}
