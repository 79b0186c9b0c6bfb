//! Control planes and hosts whose HostedCluster is gone. They are kept until the user restores or
//! destroys that cluster.

use std::collections::BTreeMap;

use anyhow::Result;
use hostel_api::keys;
use hostel_local::{home::Home, runtime::hosted_planes};
use hostel_reconcile::{Filter, ObjectKey};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UnknownCluster {
    pub namespace: String,
    pub name: String,
    pub control_plane_namespace: String,
    /// Those of the local mode. Others cannot be listed without their cluster.
    pub hosts: Vec<String>,
}

/// Selects the control plane namespaces.
pub fn control_plane_namespaces() -> Filter {
    Filter::labels(format!("{}=control-plane", keys::MANAGED_BY))
}

/// `is_known` tells whether a HostedCluster maps to a control plane namespace.
pub async fn find(
    namespaces: impl IntoIterator<Item = &Namespace>,
    home: Option<&Home>,
    is_known: impl Fn(&str) -> bool,
) -> Result<Vec<UnknownCluster>> {
    let owners: BTreeMap<_, _> = (namespaces.into_iter())
        .filter_map(|it| Some((it.name_any(), ObjectKey::annotated(it, keys::CLUSTER)?)))
        .collect();
    let mut hosts: BTreeMap<_, _> = owners.keys().map(|it| (it.clone(), Vec::new())).collect();
    if let Some(home) = home {
        hosts.extend(hosted_planes(home).into_iter().map(|it| (it, Vec::new())));
        for id in hostel_local::hosts(home).await? {
            hosts.entry(id.namespace).or_default().push(id.name);
        }
    }
    let describe = |(plane, mut hosts): (String, Vec<String>)| {
        // Without the namespace the name is a guess, but one that maps to the same control plane.
        let guess = plane.split_once('-').map(|it| ObjectKey::new(it.0, it.1));
        let ObjectKey { namespace, name } = owners.get(&plane).cloned().or(guess)?;
        hosts.sort();
        Some(UnknownCluster {
            namespace,
            name,
            control_plane_namespace: plane,
            hosts,
        })
    };
    hosts.retain(|plane, _| !is_known(plane));
    Ok(hosts.into_iter().filter_map(describe).collect())
}
