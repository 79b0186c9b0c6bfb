//! Leading a sleeping cluster's Service to the operator's pod.

use std::net::{SocketAddr, UdpSocket};

use k8s_openapi::api::{
    core::v1::Pod,
    discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
};
use tokio::net::TcpListener;

use super::{COMPONENT, PodRuntime, Result, labelled, metadata, publish::API_PORT};
use crate::{Plane, Role, RuntimeError};

const SLICE: &str = "waker";

fn failed(error: std::io::Error) -> RuntimeError {
    RuntimeError::Failed(format!("cannot listen in place of the API server: {error}"))
}

impl PodRuntime {
    /// The address that this pod has towards the plane's Service. Finding it sends nothing.
    fn own_address(&self, plane: &Plane) -> Result<SocketAddr> {
        let service = self.services.get(&plane.name, &Role::ApiServer.to_string());
        let target = service.and_then(|it| {
            it.spec
                .as_ref()?
                .cluster_ip
                .as_ref()?
                .parse::<std::net::IpAddr>()
                .ok()
        });
        let target = target.ok_or_else(|| {
            RuntimeError::Waiting("the API server's Service has no address yet".to_owned())
        })?;
        let socket = UdpSocket::bind(if target.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })
        .map_err(failed)?;
        socket
            .connect((target, API_PORT))
            .and_then(|()| socket.local_addr())
            .map_err(failed)
    }

    pub(super) async fn listen(&self, plane: &Plane) -> Result<TcpListener> {
        TcpListener::bind((self.own_address(plane)?.ip(), 0))
            .await
            .map_err(failed)
    }

    pub(super) async fn lead_to(&self, plane: &Plane, port: Option<u16>) -> Result<()> {
        let Some(port) = port else {
            return self
                .delete_all(Vec::from_iter(self.slices.get(&plane.name, SLICE)))
                .await;
        };
        let (address, service) = (self.own_address(plane)?.ip(), Role::ApiServer.to_string());
        let mut metadata = metadata(plane, SLICE);
        metadata.labels.get_or_insert_default().extend([
            ("kubernetes.io/service-name".to_owned(), service.clone()),
            (
                "endpointslice.kubernetes.io/managed-by".to_owned(),
                "hostel.dev".to_owned(),
            ),
        ]);
        let slice = EndpointSlice {
            metadata,
            address_type: if address.is_ipv4() { "IPv4" } else { "IPv6" }.to_owned(),
            endpoints: vec![Endpoint {
                addresses: vec![address.to_string()],
                conditions: Some(EndpointConditions {
                    ready: Some(true),
                    ..Default::default()
                }),
                ..Default::default()
            }],
            ports: Some(vec![EndpointPort {
                name: Some(service),
                port: Some(port.into()),
                ..Default::default()
            }]),
        };
        self.apply(&self.slices, slice).await?;
        Ok(())
    }

    /// The ready ones first.
    pub(super) fn api_server_pods(&self, plane: &str) -> Vec<SocketAddr> {
        let mut pods = labelled(&self.pods, plane, COMPONENT, &Role::ApiServer.to_string());
        pods.retain(|it| it.metadata.deletion_timestamp.is_none());
        let is_ready = |pod: &Pod| {
            pod.status
                .iter()
                .flat_map(|it| it.container_statuses.iter().flatten())
                .any(|it| it.ready)
        };
        pods.sort_by_key(|it| !is_ready(it));
        let address = |pod: &Pod| {
            Some(SocketAddr::new(
                pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?,
                API_PORT,
            ))
        };
        pods.iter().filter_map(|it| address(it)).collect()
    }
}
