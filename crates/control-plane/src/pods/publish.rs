//! The Services through which components reach each other, and nodes and users reach the plane.

use std::net::{Ipv4Addr, SocketAddr};

use hostel_api::load_balancer::with_aws_defaults;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{HostAlias, PodSpec, Service, ServicePort, ServiceSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;

use super::{COMPONENT, INSTANCE, PodRuntime, Result, health, metadata};
use crate::{Address, Endpoint, Member, Plane, Role, RuntimeError, Site, plane::Publishing};

pub(super) const DIRECTORY: &str = "/plane";
pub(super) const API_PORT: u16 = 6443;
pub(super) const TUNNEL_PORT: u16 = 8132;
const ETCD_PORT: u16 = 2379;
const ETCD_PEER_PORT: u16 = 2380;
const TUNNEL_PEERS: &str = "tunnel-peers";
/// Label on the pods of both published components, so that one load balancer can serve them.
pub(super) const PUBLISHED: &str = "hostel.dev/published";
/// Annotation on a Service with the address that its node ports were published under.
const NODE_ADDRESS: &str = "hostel.dev/node-address";
const EXTERNAL_DNS: &str = "external-dns.alpha.kubernetes.io/hostname";

/// What carries an endpoint's traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Way {
    LoadBalancer { hostname: Option<String> },
    NodePort { address: String, port: Option<i32> },
}

impl Way {
    fn noun(&self) -> &'static str {
        match self {
            Self::LoadBalancer { .. } => "a load balancer",
            Self::NodePort { .. } => "a node port",
        }
    }
}

/// A Route needs OpenShift, so it is served like an endpoint that asks for nothing.
fn way(asked: &Publishing, node_address: Option<&String>) -> Way {
    match (asked.clone(), node_address.cloned()) {
        (Publishing::NodePort { address, port }, _) => Way::NodePort { address, port },
        (Publishing::LoadBalancer { hostname }, _) | (Publishing::Route { hostname }, None) => {
            Way::LoadBalancer { hostname }
        }
        (Publishing::Unspecified, None) => Way::LoadBalancer { hostname: None },
        (Publishing::Route { .. } | Publishing::Unspecified, Some(address)) => Way::NodePort {
            address,
            port: None,
        },
    }
}

fn port(name: &str, port: u16) -> ServicePort {
    ServicePort {
        name: Some(name.to_owned()),
        port: port.into(),
        protocol: Some("TCP".to_owned()),
        ..Default::default()
    }
}

fn service(plane: &Plane, name: &str, (label, value): (&str, &str), spec: ServiceSpec) -> Service {
    let selector = Some([(label.to_owned(), value.to_owned())].into());
    Service {
        metadata: metadata(plane, name),
        spec: Some(ServiceSpec { selector, ..spec }),
        status: None,
    }
}

/// Each port leads to the pods that have a port of its name. `way` is `None` for internal use only.
fn front(
    plane: &Plane,
    served: &[(Role, u16)],
    way: Option<&Way>,
    live: Option<&Service>,
) -> Service {
    let chosen = served
        .first()
        .and_then(|(role, _)| plane.service_annotations.get(role));
    let mut annotations = chosen.cloned().unwrap_or_default();
    let mut spec = ServiceSpec::default();
    let mut node_port = None;
    match way {
        Some(Way::LoadBalancer { hostname }) => {
            spec.type_ = Some("LoadBalancer".to_owned());
            if plane.is_on_aws {
                annotations = with_aws_defaults(annotations, live.map(ResourceExt::annotations));
            }
            spec.load_balancer_source_ranges = Some(plane.allowed_ranges.clone());
            annotations.extend(hostname.clone().map(|name| (EXTERNAL_DNS.to_owned(), name)));
        }
        Some(Way::NodePort { address, port }) => {
            spec.type_ = Some("NodePort".to_owned());
            node_port = *port;
            annotations.insert(NODE_ADDRESS.to_owned(), address.clone());
        }
        None => {}
    }
    let ports = served.iter().map(|(role, number)| ServicePort {
        target_port: Some(IntOrString::String(role.to_string())),
        node_port,
        ..port(&role.to_string(), *number)
    });
    spec.ports = Some(ports.collect());
    let name = served.first().map(|(role, _)| role.to_string());
    let mut service = service(plane, &name.unwrap_or_default(), (PUBLISHED, "true"), spec);
    service.annotations_mut().extend(annotations);
    service
}

fn internal(plane: &Plane, service: &str, port: u16) -> Address {
    Address::new(&format!("{service}.{}.svc", plane.name), port)
}

fn members(plane: &Plane) -> Vec<Member> {
    let count = match (&plane.volume, plane.highly_available) {
        (None, _) => 0,
        (Some(_), false) => 1,
        (Some(_), true) => 3,
    };
    let names = (0..count).map(|index| format!("etcd-{index}"));
    let members = names.map(|name| Member {
        client: internal(plane, &name, ETCD_PORT),
        peer: internal(plane, &name, ETCD_PEER_PORT),
        name,
    });
    members.collect()
}

fn internal_services(plane: &Plane) -> Vec<Service> {
    // An address for each member, so that none waits for DNS to learn of a new pod.
    let members = members(plane).into_iter().map(|Member { name, .. }| {
        let spec = ServiceSpec {
            ports: Some(vec![
                port("client", ETCD_PORT),
                port("peer", ETCD_PEER_PORT),
            ]),
            // Members become ready only by reaching each other.
            publish_not_ready_addresses: Some(true),
            ..Default::default()
        };
        service(plane, &name, (INSTANCE, &name), spec)
    });
    let headless = ServiceSpec {
        cluster_ip: Some("None".to_owned()),
        ports: Some(vec![port("tunnel", TUNNEL_PORT)]),
        ..Default::default()
    };
    let tunnels = (COMPONENT, &*Role::Tunnel.to_string());
    members
        .chain([service(plane, TUNNEL_PEERS, tunnels, headless)])
        .collect()
}

pub(crate) fn site(plane: &Plane, api_server: Address, tunnel: Address) -> Site {
    let anywhere = |port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let endpoint = |role: Role, port, published| Endpoint {
        listen: anywhere(port),
        internal: internal(plane, &role.to_string(), port),
        published,
    };
    Site {
        api_server: endpoint(Role::ApiServer, API_PORT, api_server),
        tunnel: endpoint(Role::Tunnel, TUNNEL_PORT, tunnel),
        tunnel_peers: Some(internal(plane, TUNNEL_PEERS, TUNNEL_PORT)),
        etcd: anywhere(ETCD_PORT),
        etcd_peer: anywhere(ETCD_PEER_PORT),
        members: members(plane),
        directory: DIRECTORY.into(),
        orchestrated: true,
        description: String::new(),
    }
}

/// Where the port `number` of `service` is reached from outside.
fn address(service: &Service, way: &Way, number: u16, now: Timestamp) -> Result<Address> {
    let found = match way {
        Way::NodePort { address, .. } => {
            let port = (service.spec.as_ref()).and_then(|it| it.ports.as_ref()?.first()?.node_port);
            port.and_then(|port| Some(Address::new(address, port.try_into().ok()?)))
        }
        Way::LoadBalancer { hostname } => {
            let balancer = service
                .status
                .as_ref()
                .and_then(|it| it.load_balancer.as_ref());
            let given = balancer.and_then(|it| it.ingress.as_ref()?.first());
            let given = given.and_then(|it| it.hostname.as_ref().or(it.ip.as_ref()));
            given.map(|given| Address::new(hostname.as_ref().unwrap_or(given), number))
        }
    };
    found.ok_or_else(|| {
        let (name, way) = (hostel_reconcile::ObjectKey::of(service), way.noun());
        let created = service.metadata.creation_timestamp.as_ref();
        let message = format!(
            "Service {name} is waiting for {way}; see its events, and if the management cluster has no load balancers, create the cluster with NodePort services"
        );
        if health::is_older(created, health::START_LIMIT, now) {
            RuntimeError::Failed(message)
        } else {
            RuntimeError::Waiting(message)
        }
    })
}

fn describe(service: &str, asked: &Publishing, way: &Way, address: &Address) -> String {
    let served = format!("served by {} at {address}", way.noun());
    match asked {
        Publishing::Route { .. } => format!("{service} asks for a Route, and is {served} instead"),
        _ => format!("{service} is {served}"),
    }
}

impl PodRuntime {
    /// Puts the members' addresses in the pod's hosts file. A starting API server connects to etcd
    /// once for each resource, in turn, and would wait for the cluster's DNS every time.
    pub(super) fn add_member_addresses(&self, plane: &Plane, pod: Option<&mut PodSpec>) {
        let aliases = members(plane).into_iter().filter_map(|member| {
            let service = self.services.get(&plane.name, &member.name)?;
            Some(HostAlias {
                ip: service.spec.as_ref()?.cluster_ip.clone()?,
                hostnames: Some(vec![member.client.host]),
            })
        });
        if let Some(pod) = pod {
            pod.host_aliases = Some(aliases.collect());
        }
    }

    pub(super) async fn publish(&self, plane: &Plane) -> Result<Site> {
        const API: (Role, u16) = (Role::ApiServer, API_PORT);
        const TUNNEL: (Role, u16) = (Role::Tunnel, TUNNEL_PORT);
        // Nodes hold the address, so a later change of the operator's option moves no cluster.
        let live = self.services.get(&plane.name, &Role::ApiServer.to_string());
        let node_address = match &live {
            Some(live) => live.annotations().get(NODE_ADDRESS),
            None => self.options.node_address.as_ref(),
        };
        let api_way = way(&plane.api_server, node_address);
        let own_way = match (&plane.tunnel, &api_way) {
            (Publishing::Route { .. } | Publishing::Unspecified, Way::LoadBalancer { .. }) => None,
            (asked, Way::NodePort { address, .. }) => Some(way(asked, Some(address))),
            (asked, Way::LoadBalancer { .. }) => Some(way(asked, None)),
        };
        if !plane.allowed_ranges.is_empty() && matches!(api_way, Way::NodePort { .. }) {
            return Err(RuntimeError::Invalid(
                "spec.networking.apiServer.allowedCIDRBlocks: only a load balancer enforces it, and the API server has a node port; remove it, or create the cluster with a LoadBalancer".to_owned(),
            ));
        }
        for service in internal_services(plane) {
            self.apply(&self.services, service).await?;
        }
        let served: &[_] = if own_way.is_some() {
            &[API]
        } else {
            &[API, TUNNEL]
        };
        if let (
            None,
            Some(earlier),
            Way::NodePort {
                address,
                port: None,
            },
        ) = (&live, plane.earlier_port, &api_way)
        {
            let way = Way::NodePort {
                address: address.clone(),
                port: Some(earlier.into()),
            };
            match self
                .apply(&self.services, front(plane, served, Some(&way), None))
                .await
            {
                // It is taken, or no node port at all.
                Err(error) if error.code != Some(422) => return Err(error.into()),
                _ => {}
            }
        }
        let api = self
            .apply(
                &self.services,
                front(plane, served, Some(&api_way), live.as_deref()),
            )
            .await?;
        let live = self.services.get(&plane.name, &Role::Tunnel.to_string());
        let tunnel = self
            .apply(
                &self.services,
                front(plane, &[TUNNEL], own_way.as_ref(), live.as_deref()),
            )
            .await?;
        let (tunnel, tunnel_way) = own_way
            .as_ref()
            .map_or((&api, &api_way), |way| (&tunnel, way));

        let now = Timestamp::now();
        let api = address(&api, &api_way, API_PORT, now)?;
        let tunnel = address(tunnel, tunnel_way, TUNNEL_PORT, now)?;
        let description = format!(
            "{}; {}; Ignition is served by the operator's one server",
            describe("APIServer", &plane.api_server, &api_way, &api),
            describe("Konnectivity", &plane.tunnel, tunnel_way, &tunnel),
        );
        Ok(Site {
            description,
            ..site(plane, api, tunnel)
        })
    }
}
