//! How an installed operator's Ignition server is reached.

use hostel_reconcile::{Connection, Filter};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::ResourceExt;

use crate::{Options, live::is_ours, parts::OPERATOR};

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

/// The same for the operator that is installed, by `hostel install` or by Helm. The outer `None` is for no operator.
pub async fn installed_address(
    cluster: &Connection,
) -> hostel_reconcile::Result<Option<Option<String>>> {
    let operators = cluster.list::<Deployment>(Filter::name(OPERATOR)).await?;
    let Some(operator) = operators.iter().find(|it| is_ours(*it)) else {
        return Ok(None);
    };
    let pod = operator
        .spec
        .iter()
        .filter_map(|it| it.template.spec.as_ref());
    let args = pod
        .flat_map(|it| &it.containers)
        .flat_map(|it| it.args.iter().flatten());
    let flag = |name| {
        args.clone()
            .find_map(|it| it.strip_prefix(name).map(str::to_owned))
    };
    let options = Options {
        node_address: flag("--node-address="),
        ignition_address: flag("--ignition-address="),
        ..Options::default()
    };
    let service = cluster
        .get::<Service>(&operator.namespace().unwrap_or_default(), SERVICE)
        .await?;
    Ok(service.map(|it| published_address(&options, &it)))
}
