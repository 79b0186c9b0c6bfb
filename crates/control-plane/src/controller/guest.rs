//! The controller's own connection to a cluster, and what it keeps in place through it.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use hostel_reconcile::{ConnectError, Connection, ObjectKey};
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};
use tokio::time::Instant;

use super::Reconciler;
use crate::{
    Address, RuntimeError,
    add_ons::{self, Rollout},
    planner::{Desired, Stop},
};

/// How often add-ons that were edited or deleted are put back, and a load balancer's name looked up.
const ADD_ON_INTERVAL: Duration = Duration::from_secs(60);

/// It is needed before the cluster is published.
#[derive(Clone)]
pub(super) struct Guest {
    kubeconfig: String,
    pub connection: Connection,
    /// When, and for which [`add_ons::digest`].
    add_ons_checked: Option<(Instant, String)>,
}

impl Reconciler {
    pub(super) async fn guest(
        &self,
        key: &ObjectKey,
        kubeconfig: &str,
    ) -> Result<Guest, ConnectError> {
        if let Some(guest) = self
            .guests
            .lock()
            .get(key)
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
        self.guests.lock().insert(key.clone(), guest.clone());
        Ok(guest)
    }

    pub(super) async fn install_add_ons(
        &self,
        key: &ObjectKey,
        guest: &Guest,
        desired: &Desired,
    ) -> Result<(), Stop> {
        let digest = add_ons::digest(desired);
        if (guest.add_ons_checked.as_ref())
            .is_some_and(|(at, checked)| at.elapsed() <= ADD_ON_INTERVAL && *checked == digest)
        {
            return Ok(());
        }
        let site = &desired.site;
        // A new cluster is in a hurry. Its many sockets close with a connection that is not kept.
        let (connection, rollout) = if desired.is_published {
            (&guest.connection, Rollout::OneByOne)
        } else {
            (&connect(&guest.kubeconfig).await?, Rollout::AllAtOnce)
        };
        let images = self.runtime.add_on_images(&desired.plane);
        let tunnel = site.tunnel.published.to_string();
        let endpoints = async {
            // Endpoints may not hold a loopback address.
            if site.orchestrated || !site.api_server.listen.ip().is_loopback() {
                publish_endpoints(connection, &site.api_server.published).await?;
            }
            Ok::<_, Stop>(())
        };
        // An add-on that the cluster refuses must not cost it the way to its API server.
        let (endpoints, announced, installed) = tokio::join!(
            endpoints,
            hostel_tunnel::announce(connection, &tunnel, crate::CONTROLLER),
            add_ons::install(connection, desired, &images, rollout),
        );
        endpoints?;
        announced.and(installed)?;
        if let Some(guest) = self.guests.lock().get_mut(key) {
            guest.add_ons_checked = Some((Instant::now(), digest));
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
