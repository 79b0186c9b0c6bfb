//! How an installed operator's Ignition server is reached.

use k8s_openapi::api::core::v1::Service;

use crate::Options;

pub const SERVICE: &str = "hostel-ignition";
pub const CA_SECRET: &str = "hostel-ignition-ca";
pub const CONTAINER_PORT: u16 = 8443;

/// `HOST:PORT`, once the flags and the Service together tell it.
pub fn published_address(options: &Options, service: &Service) -> Option<String> {
    let spec = service.spec.as_ref()?;
    let port = spec.ports.as_ref()?.first()?;
    let given = options.ignition_address.clone();
    if given.as_ref().is_some_and(|given| given.contains(':')) {
        return given;
    }
    let (host, port) = if spec.type_.as_deref() == Some("NodePort") {
        (given.or(options.node_address.clone()), port.node_port?)
    } else {
        let balancer = service
            .status
            .as_ref()
            .and_then(|it| it.load_balancer.as_ref());
        let mut ingress = balancer.iter().flat_map(|it| it.ingress.iter().flatten());
        let assigned = ingress.find_map(|it| {
            let ip = it.ip.clone().filter(|ip| !ip.contains(':'));
            it.hostname.clone().or(ip)
        });
        (given.or(assigned), port.port)
    };
    Some(format!("{}:{port}", host?))
}
