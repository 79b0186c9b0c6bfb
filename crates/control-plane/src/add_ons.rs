//! What hostel installs in every hosted cluster: its CRDs, the roles that nodes need, and DNS.

use std::collections::BTreeMap;

use futures::future::{BoxFuture, FutureExt, try_join_all};
use hostel_api::keys::{MANAGED_BY, SIMULATED, SYSTEM_NAMESPACE, TUNING_NAMESPACE};
use hostel_api::node_spec::DNS_OFFSET;
use hostel_packages::COREDNS_IMAGE;
use hostel_reconcile::{Connection, Object, Result};
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec},
        core::v1 as core,
        rbac::v1::{
            ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
        },
    },
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString,
    },
};
use kube::api::ObjectMeta;

use crate::{CONTROLLER, Settings, api_server, keys::KUBELET_CLIENT};

const DNS: &str = "coredns";
const DNS_NAMESPACE: &str = "kube-system";
/// Unprivileged, since hostel's own image gives the server no capability.
const DNS_PORT: i32 = 5353;
const DNS_READY_PORT: i32 = 8181;
const COREFILE: &str = "\
.:5353 {
    errors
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
";

/// Requests that run at once each take a TLS connection, which the client then keeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rollout {
    AllAtOnce,
    OneByOne,
}

pub(crate) async fn install(
    guest: &Connection,
    settings: &Settings,
    dns_image: &str,
    rollout: Rollout,
) -> Result<()> {
    let bindings = [
        binding(
            "hostel:node-bootstrap",
            "system:node-bootstrapper",
            "Group",
            "system:bootstrappers",
        ),
        // kube-proxy and the agent's route table run under the kubelet's identity.
        binding(
            "hostel:node-proxy",
            "system:node-proxier",
            "Group",
            "system:nodes",
        ),
        binding(
            "hostel:kubelet-api",
            "system:kubelet-api-admin",
            "User",
            KUBELET_CLIENT,
        ),
        binding(
            "hostel:coredns",
            "hostel:coredns",
            "User",
            "system:serviceaccount:kube-system:coredns",
        ),
    ];
    let namespaces = [SYSTEM_NAMESPACE, TUNING_NAMESPACE].map(|name| core::Namespace {
        metadata: metadata(None, name),
        ..Default::default()
    });
    let account = core::ServiceAccount {
        metadata: metadata(Some(DNS_NAMESPACE), DNS),
        ..Default::default()
    };
    let corefile = core::ConfigMap {
        metadata: metadata(Some(DNS_NAMESPACE), DNS),
        data: Some([("Corefile".to_owned(), COREFILE.to_owned())].into()),
        ..Default::default()
    };
    let crds = hostel_api::crds::hosted().into_iter();
    let crds = crds.map(|crd| api_server::install_crds(guest, vec![crd]).boxed());
    let mut steps: Vec<_> = crds.collect();
    steps.extend(bindings.map(|binding| ensure(guest, binding)));
    let [system, tuning] = namespaces;
    steps.push(ensure(guest, tuning));
    steps.push(Box::pin(async move {
        guest.ensure(&system).await?;
        let (role, binding) = problem_reporting();
        guest.ensure(&role).await?;
        guest.ensure(&binding).await.map(drop)
    }));
    steps.extend([
        ensure(guest, dns_role()),
        ensure(guest, account),
        ensure(guest, corefile),
        ensure(guest, dns_service(settings)),
        ensure(guest, dns_servers(dns_image)),
    ]);
    if rollout == Rollout::AllAtOnce {
        return try_join_all(steps).await.map(drop);
    }
    let mut outcome = Ok(());
    for step in steps {
        outcome = outcome.and(step.await);
    }
    outcome
}

fn ensure<K: Object>(guest: &Connection, object: K) -> BoxFuture<'_, Result<()>> {
    Box::pin(async move { guest.ensure(&object).await.map(drop) })
}

pub(crate) fn metadata(namespace: Option<&str>, name: &str) -> ObjectMeta {
    ObjectMeta {
        namespace: namespace.map(str::to_owned),
        name: Some(name.to_owned()),
        labels: Some([(MANAGED_BY.to_owned(), CONTROLLER.to_owned())].into()),
        ..ObjectMeta::default()
    }
}

fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|item| (*item).to_owned()).collect()
}

fn binding(name: &str, role: &str, kind: &str, subject: &str) -> ClusterRoleBinding {
    let api_group = "rbac.authorization.k8s.io".to_owned();
    ClusterRoleBinding {
        metadata: metadata(None, name),
        subjects: Some(vec![Subject {
            api_group: Some(api_group.clone()),
            kind: kind.to_owned(),
            name: subject.to_owned(),
            namespace: None,
        }]),
        role_ref: RoleRef {
            api_group,
            kind: "ClusterRole".to_owned(),
            name: role.to_owned(),
        },
    }
}

/// Lets a machine that has only its bootstrap token say why it cannot join.
fn problem_reporting() -> (Role, RoleBinding) {
    const NAME: &str = "hostel:node-problems";
    let role = Role {
        metadata: metadata(Some(SYSTEM_NAMESPACE), NAME),
        rules: Some(vec![PolicyRule {
            api_groups: Some(strings(&[""])),
            resources: Some(strings(&["events"])),
            verbs: strings(&["create", "patch"]),
            ..PolicyRule::default()
        }]),
    };
    let ClusterRoleBinding {
        subjects, role_ref, ..
    } = binding(NAME, NAME, "Group", "system:bootstrappers");
    let binding = RoleBinding {
        metadata: role.metadata.clone(),
        subjects,
        role_ref: RoleRef {
            kind: "Role".to_owned(),
            ..role_ref
        },
    };
    (role, binding)
}

fn dns_role() -> ClusterRole {
    let read = |group: &str, resources: &[&str]| PolicyRule {
        api_groups: Some(strings(&[group])),
        resources: Some(strings(resources)),
        verbs: strings(&["list", "watch"]),
        ..PolicyRule::default()
    };
    let rules = vec![
        read("", &["endpoints", "namespaces", "pods", "services"]),
        read("discovery.k8s.io", &["endpointslices"]),
    ];
    ClusterRole {
        metadata: metadata(None, "hostel:coredns"),
        rules: Some(rules),
        ..ClusterRole::default()
    }
}

fn dns_labels() -> Option<BTreeMap<String, String>> {
    Some([("k8s-app".to_owned(), "kube-dns".to_owned())].into())
}

fn dns_service(settings: &Settings) -> core::Service {
    let port = |name: &str, protocol: &str| core::ServicePort {
        name: Some(name.to_owned()),
        protocol: Some(protocol.to_owned()),
        port: 53,
        target_port: Some(IntOrString::Int(DNS_PORT)),
        ..Default::default()
    };
    core::Service {
        metadata: metadata(Some(DNS_NAMESPACE), "kube-dns"),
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
    let real_nodes = core::NodeSelectorTerm {
        match_expressions: Some(vec![core::NodeSelectorRequirement {
            key: SIMULATED.to_owned(),
            operator: "DoesNotExist".to_owned(),
            values: None,
        }]),
        match_fields: None,
    };
    let pod = core::PodSpec {
        containers: vec![dns_container(image)],
        service_account_name: Some(DNS.to_owned()),
        priority_class_name: Some("system-cluster-critical".to_owned()),
        dns_policy: Some("Default".to_owned()),
        tolerations: Some(vec![core::Toleration {
            operator: Some("Exists".to_owned()),
            ..Default::default()
        }]),
        affinity: Some(core::Affinity {
            node_affinity: Some(core::NodeAffinity {
                required_during_scheduling_ignored_during_execution: Some(core::NodeSelector {
                    node_selector_terms: vec![real_nodes],
                }),
                ..Default::default()
            }),
            ..Default::default()
        }),
        volumes: Some(vec![core::Volume {
            name: "config".to_owned(),
            config_map: Some(core::ConfigMapVolumeSource {
                name: DNS.to_owned(),
                ..Default::default()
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
