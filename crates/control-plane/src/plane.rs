//! How a HostedCluster asks to be hosted: copies, volumes, placement and publishing.

use std::collections::BTreeMap;

use hostel_api::{
    hosted_cluster::{AvailabilityPolicy, HostedCluster, HostedClusterSpec},
    name_syntax::is_qualified_name,
    quantity::Quantity,
    version::Release,
};
use hostel_reconcile::{ObjectKey, plane_of};
use k8s_openapi::{api::core::v1::Toleration, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use serde::de::DeserializeOwned;

use crate::{Address, Role, planner::status};

const RESTART_DATE: &str = "hypershift.openshift.io/restart-date";
const SERVICE_ANNOTATIONS: [(Role, &str); 2] = [
    (Role::ApiServer, "hostel.dev/api-server-service-annotations"),
    (Role::Tunnel, "hostel.dev/tunnel-service-annotations"),
];
/// Followed by `<component>.<component>`.
const REQUESTS: &str = "resource-request-override.hypershift.openshift.io/";

/// No `Debug`: it can hold registry credentials.
#[derive(Clone, Default)]
pub struct Plane {
    /// The control plane namespace.
    pub name: String,
    /// Changing it restarts everything but etcd.
    pub(crate) restart_date: Option<String>,
    /// The port that the cluster's nodes know its API server by.
    pub earlier_port: Option<u16>,
    /// Set only for a cluster that has never served, and while a restore fills its etcd.
    pub may_start_empty: bool,
    pub(crate) cluster: ObjectKey,
    pub(crate) highly_available: bool,
    /// `None` if the user runs etcd.
    pub(crate) volume: Option<Volume>,
    pub(crate) placement: Placement,
    pub(crate) requests: BTreeMap<Role, BTreeMap<String, String>>,
    /// Where the release's images come from, if it says.
    pub repository: Option<String>,
    pub(crate) pull_secret: Option<Vec<u8>>,
    pub(crate) api_server: Publishing,
    pub(crate) tunnel: Publishing,
    pub(crate) allowed_ranges: Vec<String>,
    /// What the user wants on the Services of the API server and the tunnel.
    pub(crate) service_annotations: BTreeMap<Role, BTreeMap<String, String>>,
    pub(crate) is_on_aws: bool,
    /// The servers that the spec makes the API server call.
    pub(crate) endpoints: Vec<Address>,
}

#[derive(Clone)]
pub(crate) struct Volume {
    pub size: String,
    pub class: Option<String>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Placement {
    pub node_selector: Option<BTreeMap<String, String>>,
    pub tolerations: Option<Vec<Toleration>>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Publishing {
    #[default]
    Unspecified,
    Route {
        hostname: Option<String>,
    },
    LoadBalancer {
        hostname: Option<String>,
    },
    NodePort {
        address: String,
        port: Option<i32>,
    },
}

impl Plane {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }

    /// `release` is the one to run, which is not the spec's while a change is refused.
    pub(crate) fn of(cluster: &HostedCluster, release: Option<&Release>) -> Result<Self, String> {
        let (spec, key) = (&cluster.spec, ObjectKey::of(cluster));
        let allowed = spec.api_server_networking();
        Ok(Self {
            name: plane_of(&key),
            restart_date: cluster.annotations().get(RESTART_DATE).cloned(),
            earlier_port: None,
            may_start_empty: !status::is_published(cluster),
            cluster: key,
            highly_available: spec.controller_availability_policy.unwrap_or_default()
                == AvailabilityPolicy::HighlyAvailable,
            volume: volume(spec),
            placement: Placement {
                node_selector: untyped(spec, "nodeSelector")?,
                tolerations: untyped(spec, "tolerations")?,
                labels: untyped(spec, "labels")?.unwrap_or_default(),
            },
            requests: requests(cluster)?,
            repository: release.and_then(|release| release.repository.clone()),
            pull_secret: None,
            endpoints: Vec::new(),
            api_server: publishing(spec, "APIServer")?,
            tunnel: publishing(spec, "Konnectivity")?,
            service_annotations: service_annotations(cluster)?,
            is_on_aws: spec.platform.aws.is_some(),
            allowed_ranges: allowed.map_or_else(Vec::new, |api| api.allowed_cidr_blocks.clone()),
        })
    }

    /// A text whose change asks for `role` to be restarted.
    pub fn restart_mark(&self, role: Role) -> &str {
        let date = self.restart_date.as_deref();
        date.filter(|_| role != Role::Etcd).unwrap_or_default()
    }
}

fn untyped<T: DeserializeOwned>(spec: &HostedClusterSpec, name: &str) -> Result<Option<T>, String> {
    let value = spec.other.get(name).cloned().unwrap_or_default();
    serde_json::from_value(value).map_err(|error| format!("spec.{name}: {error}"))
}

fn volume(spec: &HostedClusterSpec) -> Option<Volume> {
    let etcd = spec.etcd.clone().unwrap_or_default();
    if etcd.unmanaged.is_some() {
        return None;
    }
    let volume = etcd.managed.and_then(|etcd| etcd.storage.persistent_volume);
    let volume = volume.unwrap_or_default();
    Some(Volume {
        size: match volume.size {
            Some(IntOrString::Int(bytes)) => bytes.to_string(),
            Some(IntOrString::String(size)) => size,
            None => "8Gi".to_owned(),
        },
        class: volume.storage_class_name,
    })
}

fn publishing(spec: &HostedClusterSpec, service: &str) -> Result<Publishing, String> {
    let Some(entry) = spec.services.iter().find(|entry| entry.service == service) else {
        return Ok(Publishing::Unspecified);
    };
    let strategy = entry.service_publishing_strategy.clone();
    let named = strategy.load_balancer.or(strategy.route);
    let hostname = named.and_then(|named| named.hostname);
    match (strategy.type_.as_str(), strategy.node_port) {
        (_, Some(node_port)) => Ok(Publishing::NodePort {
            address: node_port.address,
            port: node_port.port.filter(|port| *port != 0),
        }),
        ("LoadBalancer", _) => Ok(Publishing::LoadBalancer { hostname }),
        ("Route", _) => Ok(Publishing::Route { hostname }),
        (other, _) => Err(format!(
            "spec.services: nodes cannot reach {service} by type {other}; create the cluster with LoadBalancer, NodePort or Route"
        )),
    }
}

fn service_annotations(
    cluster: &HostedCluster,
) -> Result<BTreeMap<Role, BTreeMap<String, String>>, String> {
    let given = SERVICE_ANNOTATIONS
        .iter()
        .filter_map(|(role, key)| Some((*role, key, cluster.annotations().get(*key)?)));
    given.map(|(role, key, text)| {
        let all = serde_json::from_str::<BTreeMap<String, String>>(text).ok();
        let is_free = |name: &String| is_qualified_name(name) && !name.starts_with("hostel.dev/");
        let all = all.filter(|it| it.keys().all(is_free));
        Ok((role, all.ok_or_else(|| format!(r#"annotation {key}: write a JSON object of annotations, like {{"example.com/key": "value"}}"#))?))
    }).collect()
}

/// The annotations for Services that the cluster has.
pub(crate) fn service_annotation_keys(
    cluster: &HostedCluster,
) -> impl Iterator<Item = &'static str> {
    SERVICE_ANNOTATIONS
        .into_iter()
        .map(|it| it.1)
        .filter(|key| cluster.annotations().contains_key(*key))
}

/// Whether `key` is the annotation that sets some component's resource requests.
pub(crate) fn is_requests_annotation(key: &str) -> bool {
    (Role::ALL.iter()).any(|role| key == format!("{REQUESTS}{role}.{role}"))
}

fn requests(cluster: &HostedCluster) -> Result<BTreeMap<Role, BTreeMap<String, String>>, String> {
    let mut all = BTreeMap::new();
    for role in Role::ALL {
        let annotation = format!("{REQUESTS}{role}.{role}");
        let Some(text) = cluster.annotations().get(&annotation) else {
            continue;
        };
        let request = |pair: &str| {
            let (name, amount) = pair.split_once('=')?;
            let name = name.trim();
            Some((
                name.to_owned(),
                canonical(name, amount.trim().parse().ok()?)?,
            ))
        };
        let requests = text.split(',').map(request).collect::<Option<_>>();
        let unreadable =
            || format!("annotation {annotation}: write it like cpu=500m,memory=2Gi, not {text:?}");
        all.insert(role, requests.ok_or_else(unreadable)?);
    }
    Ok(all)
}

/// Spelled as the API server stores it, or it would be written again in every reconcile.
fn canonical(resource: &str, amount: Quantity) -> Option<String> {
    let (count, step, small, large) = match resource {
        "cpu" => (amount.millis(), 1000, "m", ""),
        "memory" | "ephemeral-storage" => (amount.units().div_ceil(1 << 20), 1024, "Mi", "Gi"),
        _ => return None,
    };
    Some(match count {
        0 => "0".to_owned(),
        _ if count % step == 0 => format!("{}{large}", count / step),
        _ => format!("{count}{small}"),
    })
}
