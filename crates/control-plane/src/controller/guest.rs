//! The controller's own connection to a cluster, and what it keeps in place through it.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::{ConnectError, Connection, Guests, ObjectKey};
use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};
use kube::ResourceExt;
use tokio::time::Instant;

use super::{Controller, inputs::Inputs, objects, provision::Stop};
use crate::{
    Address, RuntimeError,
    add_ons::{self, Pace},
    api_server, kubeconfig,
    status::{self, Observed},
    tunnel,
};

/// How often add-ons that were edited or deleted are put back, and a load balancer's name looked up.
const ADD_ON_INTERVAL: Duration = Duration::from_secs(60);

/// It is needed before the cluster is published.
#[derive(Clone)]
pub(super) struct Guest {
    kubeconfig: String,
    pub connection: Connection,
    add_ons_checked: Option<Instant>,
}

impl Controller {
    pub(super) async fn guest(
        &self,
        cluster: &HostedCluster,
        kubeconfig: &str,
    ) -> Result<Guest, ConnectError> {
        let key = ObjectKey::of(cluster);
        if let Some(guest) = self
            .guests
            .lock()
            .get(&key)
            .filter(|guest| guest.kubeconfig == kubeconfig)
        {
            return Ok(guest.clone());
        }
        let connection = connect(kubeconfig).await?;
        let guest = Guest {
            kubeconfig: kubeconfig.to_owned(),
            connection,
            add_ons_checked: None,
        };
        self.guests.lock().insert(key, guest.clone());
        Ok(guest)
    }

    /// Asks the API server for its health with the published kubeconfig, which needs no keys.
    pub(super) async fn probe(&self, cluster: &HostedCluster, seen: &mut Observed) {
        let secret = self.secrets.get(
            &cluster.namespace().unwrap_or_default(),
            &status::kubeconfig_name(cluster),
        );
        let Some(kubeconfig) = secret.and_then(|secret| {
            objects::entry(&secret, Guests::INTERNAL_KUBECONFIG)
                .or_else(|| objects::entry(&secret, "kubeconfig"))
        }) else {
            return;
        };
        let kubeconfig = String::from_utf8_lossy(&kubeconfig);
        seen.expired = kubeconfig::expiry(&kubeconfig).filter(|end| *end < Timestamp::now());
        if seen.expired.is_none()
            && let Ok(guest) = self.guest(cluster, &kubeconfig).await
        {
            seen.api_ready = api_server::becomes_ready(&guest.connection, Duration::ZERO).await;
        }
    }

    pub(super) async fn install_add_ons(
        &self,
        cluster: &HostedCluster,
        guest: &Guest,
        inputs: &Inputs,
    ) -> Result<(), Stop> {
        if (guest.add_ons_checked).is_some_and(|checked| checked.elapsed() <= ADD_ON_INTERVAL) {
            return Ok(());
        }
        let Inputs { settings, site, .. } = inputs;
        // A new cluster is in a hurry. Its many sockets close with a connection that is not kept.
        let (connection, pace) = if status::is_published(cluster) {
            (&guest.connection, Pace::OneByOne)
        } else {
            (&connect(&guest.kubeconfig).await?, Pace::AllAtOnce)
        };
        let dns_image = self.runtime.dns_image();
        let tunnel = site.tunnel.published.to_string();
        let endpoints = async {
            if site.orchestrated {
                publish_endpoints(connection, &site.api_server.published).await?;
            }
            Ok::<_, Stop>(())
        };
        // An add-on that the cluster refuses must not cost it the way to its API server.
        let (endpoints, announced, installed) = tokio::join!(
            endpoints,
            tunnel::announce(connection, &tunnel),
            add_ons::install(connection, settings, &dns_image, pace),
        );
        endpoints?;
        announced.and(installed)?;
        if let Some(guest) = self.guests.lock().get_mut(&ObjectKey::of(cluster)) {
            guest.add_ons_checked = Some(Instant::now());
        }
        Ok(())
    }
}

async fn connect(kubeconfig: &str) -> Result<Connection, ConnectError> {
    Ok(Connection::from_kubeconfig(kubeconfig).await?.untrusted())
}

/// Leads the cluster's Service `kubernetes` to the address that nodes can reach.
async fn publish_endpoints(guest: &Connection, address: &Address) -> Result<(), Stop> {
    let found = tokio::net::lookup_host((address.host.as_str(), address.port)).await;
    let ips = (found.into_iter().flatten().map(|it| it.ip())).filter(IpAddr::is_ipv4);
    let ips: BTreeSet<_> = ips.map(|ip| ip.to_string()).collect();
    if ips.is_empty() {
        return Err(Stop::Runtime(RuntimeError::Waiting(format!(
            "{} has no IPv4 address yet; if it is a name that you chose, point it at the API server's Service",
            address.host
        ))));
    }
    let metadata = |label: &str, value: &str| {
        let mut metadata = add_ons::metadata(Some("default"), "kubernetes");
        (metadata.labels.get_or_insert_default()).insert(label.to_owned(), value.to_owned());
        metadata
    };
    let (name, port) = (Some("https".to_owned()), i32::from(address.port));
    let endpoints = ips.iter().map(|ip| discovery::Endpoint {
        addresses: vec![ip.clone()],
        conditions: Some(discovery::EndpointConditions {
            ready: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    });
    let slice = discovery::EndpointSlice {
        metadata: metadata("kubernetes.io/service-name", "kubernetes"),
        address_type: "IPv4".to_owned(),
        endpoints: endpoints.collect(),
        ports: Some(vec![discovery::EndpointPort {
            name: name.clone(),
            port: Some(port),
            ..Default::default()
        }]),
    };
    // Some network plugins and scrapers still read the older kind.
    let addresses = ips.into_iter().map(|ip| core::EndpointAddress {
        ip,
        ..Default::default()
    });
    let older = core::Endpoints {
        metadata: metadata("endpointslice.kubernetes.io/skip-mirror", "true"),
        subsets: Some(vec![core::EndpointSubset {
            addresses: Some(addresses.collect()),
            ports: Some(vec![core::EndpointPort {
                name,
                port,
                ..Default::default()
            }]),
            not_ready_addresses: None,
        }]),
    };
    tokio::try_join!(guest.ensure(&slice), guest.ensure(&older))?;
    Ok(())
}
