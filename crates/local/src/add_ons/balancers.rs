//! Gives each Service of type LoadBalancer an address that the host can reach.

use std::{collections::HashSet, net::Ipv4Addr, sync::Arc};

use hostel_api::reported::node_is_ready;
use hostel_reconcile::{Cache, Controller, Filter, Guest, Next, ObjectKey, Severity};
use k8s_openapi::api::{
    core::v1::{Node, Service},
    discovery::v1::EndpointSlice,
};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;

use super::addresses::{Addresses, Holder};
use crate::{NodeError, home::Home, network::Network, sandbox::Sandbox};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Host(#[from] NodeError),
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
}

struct Balancers<'a> {
    home: &'a Home,
    guest: &'a Guest,
    is_on: bool,
    services: Cache<Service>,
    nodes: Cache<Node>,
    /// The Services that have been told why they get no address.
    told: Mutex<HashSet<ObjectKey>>,
}

/// While it is off, it only takes back the addresses that it gave.
pub(super) async fn run(home: &Home, guest: &Guest, is_on: bool) {
    let api = &guest.connection;
    let services = api.cache_where(Filter::fields("spec.type=LoadBalancer"));
    let balancers = Balancers {
        home,
        guest,
        is_on,
        services,
        nodes: api.cache(),
        told: Mutex::default(),
    };
    let services = balancers.services.clone();
    Controller::new("load-balancers")
        .watches(&balancers.services, |_| Some("all"))
        .watches_changes(&balancers.nodes, move |old, new| {
            let matters =
                old.and_then(entrance) != new.and_then(entrance) && !services.all().is_empty();
            matters.then_some("all")
        })
        .starts_with("all")
        .run(|_| balancers.reconcile())
        .await;
}

/// The address of a node that takes traffic for load balancers.
fn entrance(node: &Node) -> Option<Ipv4Addr> {
    let is_leaving = node.spec.as_ref()?.unschedulable == Some(true);
    let mut addresses = node.status.as_ref()?.addresses.iter().flatten();
    let address = addresses
        .find(|it| it.type_ == "InternalIP")?
        .address
        .parse()
        .ok();
    address.filter(|_| node_is_ready(node) && !is_leaving && !node.labels().contains_key(EXCLUDED))
}

fn stays_on_its_node(service: &Service) -> bool {
    service
        .spec
        .as_ref()
        .and_then(|it| it.external_traffic_policy.as_deref())
        == Some("Local")
}

fn shown_address(service: &Service) -> Option<Ipv4Addr> {
    service
        .status
        .as_ref()?
        .load_balancer
        .as_ref()?
        .ingress
        .as_ref()?
        .first()?
        .ip
        .as_ref()?
        .parse()
        .ok()
}

impl Balancers<'_> {
    async fn reconcile(&self) -> Result<Next, Error> {
        let plane = &self.guest.control_plane_namespace;
        let mut services = self.services.all();
        services.retain(|it| {
            it.spec
                .as_ref()
                .is_some_and(|it| it.load_balancer_class.is_none())
        });
        let mut wanted = Vec::new();
        for service in services.iter().filter(|_| self.is_on) {
            wanted.push((service, self.entrances(service).await?));
        }
        let network = Network::load(self.home)?;
        let (outcomes, released) = Addresses::edit(self.home, |all| {
            let kept =
                HashSet::<_>::from_iter(wanted.iter().map(|it| ObjectKey::of(&**it.0).to_string()));
            let released = all.0.extract_if(.., |_, it| {
                it.plane == *plane && !kept.contains(&it.service)
            });
            let released = Vec::from_iter(released.map(|it| it.0));
            let assign = |(service, nodes): &(&Arc<Service>, Vec<_>)| {
                self.assign(all, network.as_ref(), service, nodes)
            };
            (Vec::from_iter(wanted.iter().map(assign)), released)
        })
        .await?;
        for service in services
            .iter()
            .filter(|it| !self.is_on && shown_address(it).is_some_and(|it| released.contains(&it)))
        {
            self.show(service, None).await?;
        }
        let mut refused = HashSet::new();
        for ((service, _), outcome) in wanted.iter().zip(outcomes) {
            let key = ObjectKey::of(&***service);
            match outcome {
                Ok(address) if shown_address(service) == Some(address) => {}
                Ok(address) => self.show(service, Some(address)).await?,
                Err(why) => {
                    if !self.told.lock().contains(&key) {
                        self.guest.connection.event(
                            &***service,
                            Severity::Warning,
                            "NoLoadBalancer",
                            why,
                        );
                    }
                    refused.insert(key);
                }
            }
        }
        let asks_again = !refused.is_empty() || wanted.iter().any(|it| stays_on_its_node(it.0));
        *self.told.lock() = refused;
        Ok(if asks_again {
            Next::After(std::time::Duration::from_secs(2))
        } else {
            Next::Idle
        })
    }

    async fn entrances(&self, service: &Service) -> Result<Vec<Ipv4Addr>, Error> {
        let mut nodes = self.nodes.all();
        if stays_on_its_node(service) {
            // Few Services ask for this, so no cluster's endpoints are watched for it.
            let own = Filter::labels(format!("kubernetes.io/service-name={}", service.name_any()));
            let slices: Vec<EndpointSlice> = self
                .guest
                .connection
                .list(own.in_namespace(service.namespace().unwrap_or_default()))
                .await?;
            let ready = slices
                .iter()
                .flat_map(|it| &it.endpoints)
                .filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
            let serving = HashSet::<_>::from_iter(ready.filter_map(|it| it.node_name.clone()));
            nodes.retain(|node| serving.contains(&node.name_any()));
        }
        Ok(nodes.iter().filter_map(|it| entrance(it)).collect())
    }

    /// The error is for the Service's owner.
    fn assign(
        &self,
        all: &mut Addresses,
        network: Option<&Network>,
        service: &Service,
        nodes: &[Ipv4Addr],
    ) -> Result<Ipv4Addr, String> {
        let network = network.ok_or("load balancers need real nodes; run `hostel up` as root")?;
        let (plane, name) = (
            self.guest.control_plane_namespace.clone(),
            ObjectKey::of(service).to_string(),
        );
        let held = all
            .0
            .iter()
            .find(|(_, it)| it.plane == plane && it.service == name);
        let (held, node) = held.map(|(address, it)| (*address, it.node)).unzip();
        let address = match held {
            Some(address) => address,
            None => {
                let mut used = Sandbox::addresses(self.home).map_err(|error| error.to_string())?;
                used.extend(all.0.keys());
                let is_free = |it: &Ipv4Addr| {
                    !used.contains(it) && network.subnet().hosts().skip(1).any(|host| host == *it)
                };
                match service
                    .spec
                    .as_ref()
                    .and_then(|it| it.load_balancer_ip.as_ref())
                {
                    Some(asked) => asked.parse().ok().filter(is_free).ok_or_else(|| {
                        format!(
                            "spec.loadBalancerIP is not a free address of {}; remove it",
                            network.subnet()
                        )
                    })?,
                    None => (shown_address(service).filter(is_free))
                        .map_or_else(
                            || network.free_address(&format!("{plane}/{name}"), &used),
                            Ok,
                        )
                        .map_err(|error| error.to_string())?,
                }
            }
        };
        // Open connections last only as long as they keep their node.
        let mut usable = nodes
            .iter()
            .copied()
            .filter(|it| network.subnet().contains(it));
        let node = node
            .flatten()
            .filter(|it| nodes.contains(it))
            .or_else(|| usable.next());
        all.0.insert(
            address,
            Holder {
                plane,
                service: name,
                node,
            },
        );
        Ok(address)
    }

    async fn show(&self, service: &Service, address: Option<Ipv4Addr>) -> Result<(), Error> {
        let patch =
            json!({"status": {"loadBalancer": {"ingress": address.map(|ip| [json!({"ip": ip})])}}});
        self.guest
            .connection
            .patch_subresource(service, "status", patch)
            .await?;
        Ok(())
    }
}
