//! CoreDNS, on every real node of a hosted cluster.

use std::collections::BTreeMap;

use hostel_api::node_spec::DNS_OFFSET;
use hostel_packages::COREDNS_IMAGE;
use hostel_reconcile::{Connection, rbac};
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, RollingUpdateDaemonSet},
        core::v1 as core,
        rbac::v1::ClusterRole,
    },
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString,
    },
};
use kube::api::ObjectMeta;

use super::{Step, keep, metadata, on_real_nodes, strings};
use crate::Settings;

const DNS: &str = "coredns";
const DNS_NAMESPACE: &str = "kube-system";
const SERVICE: &str = "kube-dns";
const ROLE: &str = "hostel:coredns";
/// The user's ConfigMap, which hostel never writes.
const CUSTOM: &str = "coredns-custom";
/// NetworkPolicies see the pod's port, and those that allow DNS name this one.
const DNS_PORT: i32 = 53;
/// Where the first release's pods listen. They cannot bind the other, and they reload the same
/// Corefile, so that port comes from a variable which only later pods have.
const EARLIER_PORT: i32 = 5353;
const DNS_READY_PORT: i32 = 8181;
const COREFILE: &str = "\
.:5353 {$DNS_ADDRESS} {
    errors
    health {
        lameduck 5s
    }
    ready :8181
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }
    forward . /etc/resolv.conf
    cache 10
    reload
    loadbalance
}
import /etc/coredns/*.server
";
/// CoreDNS warns at every reload if the import finds no file.
const NO_SERVERS: (&str, &str) = ("hostel.server", "(nothing) {\n}\n");

pub(super) fn steps<'a>(
    guest: &'a Connection,
    settings: &'a Settings,
    image: &'a str,
) -> [Step<'a>; 5] {
    let account = core::ServiceAccount {
        metadata: metadata(Some(DNS_NAMESPACE), DNS),
        ..Default::default()
    };
    let files = [("Corefile", COREFILE), NO_SERVERS];
    let config = core::ConfigMap {
        metadata: metadata(Some(DNS_NAMESPACE), DNS),
        data: Some(files.map(|(name, text)| (name.into(), text.into())).into()),
        ..Default::default()
    };
    let is_wanted = settings.wants_dns;
    let user = rbac::user(&format!("system:serviceaccount:{DNS_NAMESPACE}:{DNS}"));
    let serve = async move {
        if !is_wanted {
            guest.withdraw(&dns_servers(image)).await?;
            return guest.withdraw(&dns_service(settings, DNS_PORT)).await;
        }
        let servers = guest.ensure(&dns_servers(image)).await;
        let live = guest.get::<core::Service>(DNS_NAMESPACE, SERVICE).await?;
        let port = target_port(servers.as_ref().ok(), live.as_ref());
        (guest.apply(&dns_service(settings, port), live.as_ref())).await?;
        servers.map(drop)
    };
    [
        keep(guest, dns_role(), is_wanted),
        keep(
            guest,
            rbac::cluster_binding(metadata(None, ROLE), ROLE, vec![user]),
            is_wanted,
        ),
        keep(guest, account, is_wanted),
        keep(guest, config, is_wanted),
        Box::pin(serve),
    ]
}

/// A Service keeps the earlier port for as long as a pod may have no other.
fn target_port(servers: Option<&DaemonSet>, service: Option<&core::Service>) -> i32 {
    let is_rolled_out = |servers: &DaemonSet| {
        servers.status.as_ref().is_some_and(|it| {
            it.observed_generation >= servers.metadata.generation
                && it.updated_number_scheduled.unwrap_or(0) == it.desired_number_scheduled
        })
    };
    let port = service.and_then(|it| {
        it.spec
            .as_ref()?
            .ports
            .as_ref()?
            .first()?
            .target_port
            .clone()
    });
    match port == Some(IntOrString::Int(EARLIER_PORT)) && !servers.is_some_and(is_rolled_out) {
        true => EARLIER_PORT,
        false => DNS_PORT,
    }
}

fn dns_role() -> ClusterRole {
    let rules = vec![
        rbac::rule("", "endpoints namespaces pods services", "list watch"),
        rbac::rule("discovery.k8s.io", "endpointslices", "list watch"),
    ];
    rbac::cluster_role(metadata(None, ROLE), rules)
}

fn dns_labels() -> Option<BTreeMap<String, String>> {
    Some([("k8s-app".to_owned(), "kube-dns".to_owned())].into())
}

fn dns_service(settings: &Settings, target_port: i32) -> core::Service {
    let port = |name: &str, protocol: &str| core::ServicePort {
        name: Some(name.to_owned()),
        protocol: Some(protocol.to_owned()),
        port: DNS_PORT,
        target_port: Some(IntOrString::Int(target_port)),
        ..Default::default()
    };
    core::Service {
        metadata: metadata(Some(DNS_NAMESPACE), SERVICE),
        spec: Some(core::ServiceSpec {
            cluster_ip: Some(settings.service_address(DNS_OFFSET).to_string()),
            selector: dns_labels(),
            ports: Some(vec![port("dns", "UDP"), port("dns-tcp", "TCP")]),
            ..Default::default()
        }),
        status: None,
    }
}

/// One on every real node, so that no drain or scale-down leaves the cluster without DNS.
fn dns_servers(image: &str) -> DaemonSet {
    let files = |name: &str, optional| core::VolumeProjection {
        config_map: Some(core::ConfigMapProjection {
            name: name.to_owned(),
            optional: Some(optional),
            items: None,
        }),
        ..Default::default()
    };
    let pod = core::PodSpec {
        // hostel's own image gives the server no capability.
        security_context: Some(core::PodSecurityContext {
            sysctls: Some(vec![core::Sysctl {
                name: "net.ipv4.ip_unprivileged_port_start".to_owned(),
                value: DNS_PORT.to_string(),
            }]),
            ..Default::default()
        }),
        containers: vec![dns_container(image)],
        service_account_name: Some(DNS.to_owned()),
        priority_class_name: Some("system-cluster-critical".to_owned()),
        dns_policy: Some("Default".to_owned()),
        tolerations: Some(vec![core::Toleration {
            operator: Some("Exists".to_owned()),
            ..Default::default()
        }]),
        affinity: Some(on_real_nodes()),
        volumes: Some(vec![core::Volume {
            name: "config".to_owned(),
            projected: Some(core::ProjectedVolumeSource {
                sources: Some(vec![files(CUSTOM, true), files(DNS, false)]),
                default_mode: None,
            }),
            ..Default::default()
        }]),
        ..Default::default()
    };
    DaemonSet {
        metadata: metadata(Some(DNS_NAMESPACE), DNS),
        spec: Some(DaemonSetSpec {
            selector: LabelSelector {
                match_labels: dns_labels(),
                match_expressions: None,
            },
            // An image that cannot be pulled, or a stub domain with a slip, then costs no node its server.
            update_strategy: Some(DaemonSetUpdateStrategy {
                type_: Some("RollingUpdate".to_owned()),
                rolling_update: Some(RollingUpdateDaemonSet {
                    max_surge: Some(IntOrString::String("10%".to_owned())),
                    max_unavailable: Some(IntOrString::Int(0)),
                }),
            }),
            template: core::PodTemplateSpec {
                metadata: Some(ObjectMeta {
                    labels: dns_labels(),
                    ..Default::default()
                }),
                spec: Some(pod),
            },
            ..Default::default()
        }),
        status: None,
    }
}

fn dns_container(image: &str) -> core::Container {
    // Any CPU request would cost every node one of the whole CPUs that it can give to pinned pods.
    let requests = [("memory".to_owned(), Quantity("40Mi".to_owned()))];
    core::Container {
        name: DNS.to_owned(),
        image: Some(image.to_owned()),
        // Every node's agent imports hostel's own, and no registry has it.
        image_pull_policy: (image == COREDNS_IMAGE).then(|| "Never".to_owned()),
        args: Some(strings(&["-conf", "/etc/coredns/Corefile"])),
        env: Some(vec![core::EnvVar {
            name: "DNS_ADDRESS".to_owned(),
            value: Some(format!(".:{DNS_PORT}")),
            value_from: None,
        }]),
        resources: Some(core::ResourceRequirements {
            requests: Some(requests.into()),
            ..Default::default()
        }),
        volume_mounts: Some(vec![core::VolumeMount {
            name: "config".to_owned(),
            mount_path: "/etc/coredns".to_owned(),
            ..Default::default()
        }]),
        readiness_probe: Some(core::Probe {
            http_get: Some(core::HTTPGetAction {
                path: Some("/ready".to_owned()),
                port: IntOrString::Int(DNS_READY_PORT),
                ..Default::default()
            }),
            period_seconds: Some(2),
            timeout_seconds: Some(3),
            ..Default::default()
        }),
        security_context: Some(core::SecurityContext {
            run_as_user: Some(65534),
            run_as_non_root: Some(true),
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(core::Capabilities {
                drop: Some(strings(&["ALL"])),
                // CoreDNS's official binary carries this capability, and cannot be started without it.
                add: Some(strings(&["NET_BIND_SERVICE"])),
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::settings;

    #[test]
    fn the_service_moves_to_port_53_once_every_pod_has_it_and_never_back() {
        let servers = |observed: i64, updated: i32| -> DaemonSet {
            let status = json!({
                "observedGeneration": observed, "desiredNumberScheduled": 2, "updatedNumberScheduled": updated,
                "currentNumberScheduled": 2, "numberMisscheduled": 0, "numberReady": 2,
            });
            serde_json::from_value(json!({"metadata": {"generation": 2}, "status": status}))
                .unwrap()
        };
        let next = |servers: DaemonSet, port: Option<i32>| {
            let service = port.map(|it| dns_service(&settings(), it));
            target_port(Some(&servers), service.as_ref())
        };
        assert_eq!(next(servers(1, 2), Some(5353)), 5353);
        assert_eq!(next(servers(2, 1), Some(5353)), 5353);
        assert_eq!(next(servers(2, 2), Some(5353)), 53);
        assert_eq!(next(servers(2, 1), Some(53)), 53);
        assert_eq!(next(servers(1, 0), None), 53);
    }
}
