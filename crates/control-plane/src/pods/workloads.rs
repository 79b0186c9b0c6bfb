//! The pods of each component, and what keeps them running.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString,
    },
};
use kube::api::ObjectMeta;

use super::{
    COMPONENT, INSTANCE, PodOptions, etcd,
    etcd_version::EtcdVersion,
    metadata,
    publish::{API_PORT, DIRECTORY, PUBLISHED, TUNNEL_PORT},
};
use crate::{
    Component, Files, Plane, Role,
    components::{CONTROLLER_HEALTH_PORT, ETCD_HEALTH_PORT},
};

pub(crate) const OFFICIAL_REGISTRY: &str = "registry.k8s.io";
const PULL_SECRET: &str = "pull-secret";
const USER: i64 = 65532;

pub(super) fn selector(label: &str, value: impl ToString) -> LabelSelector {
    LabelSelector {
        match_labels: Some([(label.to_owned(), value.to_string())].into()),
        match_expressions: None,
    }
}

pub(super) fn metadata_of(plane: &Plane, role: Role, name: &str) -> ObjectMeta {
    let mut metadata = metadata(plane, name);
    let labels = [(COMPONENT, role.to_string()), (INSTANCE, name.to_owned())];
    (metadata.labels.get_or_insert_default()).extend(labels.map(|(k, v)| (k.to_owned(), v)));
    metadata
}

/// Ends the name of the Secret with a component's files.
pub(super) const FILES_SUFFIX: &str = "-files";
/// Annotation on a pod template, whose change restarts the component.
pub(super) const REVISION: &str = "hostel.dev/revision";

pub(super) fn files(plane: &Plane, component: &str, files: &Files) -> core::Secret {
    let files = files.0.clone().into_iter();
    core::Secret {
        metadata: metadata(plane, &format!("{component}{FILES_SUFFIX}")),
        data: Some(
            files
                .map(|(name, text)| (name, ByteString(text.into())))
                .collect(),
        ),
        ..Default::default()
    }
}

pub(super) fn pull_secret(plane: &Plane) -> Option<core::Secret> {
    let credentials = ByteString(plane.pull_secret.clone()?);
    Some(core::Secret {
        metadata: metadata(plane, PULL_SECRET),
        type_: Some("kubernetes.io/dockerconfigjson".to_owned()),
        data: Some([(".dockerconfigjson".to_owned(), credentials)].into()),
        ..Default::default()
    })
}

/// A new copy is ready before an old one stops.
pub(super) fn deployment(
    plane: &Plane,
    component: &Component,
    options: &PodOptions,
) -> apps::Deployment {
    let name = component.name();
    apps::Deployment {
        metadata: metadata_of(plane, component.role, &name),
        spec: Some(apps::DeploymentSpec {
            replicas: Some(if plane.highly_available { 2 } else { 1 }),
            selector: selector(INSTANCE, name),
            template: template(plane, component, options),
            revision_history_limit: Some(1),
            strategy: Some(apps::DeploymentStrategy {
                type_: Some("RollingUpdate".to_owned()),
                rolling_update: Some(apps::RollingUpdateDeployment {
                    max_surge: Some(IntOrString::Int(1)),
                    max_unavailable: Some(IntOrString::Int(0)),
                }),
            }),
            ..Default::default()
        }),
        status: None,
    }
}

pub(crate) fn template(
    plane: &Plane,
    component: &Component,
    options: &PodOptions,
) -> core::PodTemplateSpec {
    let role = component.role;
    let mut labels = plane.placement.labels.clone();
    labels.extend(
        metadata_of(plane, role, &component.name())
            .labels
            .unwrap_or_default(),
    );
    if role == Role::ApiServer {
        labels.insert(super::egress::CONFINED.to_owned(), "true".to_owned());
    }
    if matches!(role, Role::ApiServer | Role::Tunnel) {
        labels.insert(PUBLISHED.to_owned(), "true".to_owned());
    }
    let revision = component.files.revision() + plane.restart_mark(role);
    let secrets = [
        Some(component.name() + FILES_SUFFIX),
        component.secret.map(str::to_owned),
    ];
    let sources = secrets
        .into_iter()
        .flatten()
        .map(|name| core::VolumeProjection {
            secret: Some(core::SecretProjection {
                name,
                ..Default::default()
            }),
            ..Default::default()
        });
    let volumes = vec![
        core::Volume {
            name: "scratch".to_owned(),
            empty_dir: Some(Default::default()),
            ..Default::default()
        },
        core::Volume {
            name: "files".to_owned(),
            projected: Some(core::ProjectedVolumeSource {
                default_mode: Some(0o440),
                sources: Some(sources.collect()),
            }),
            ..Default::default()
        },
    ];
    let pull_secret = plane
        .pull_secret
        .as_ref()
        .map(|_| core::LocalObjectReference {
            name: PULL_SECRET.to_owned(),
        });
    let mut pod = core::PodSpec {
        containers: vec![container(plane, component, options)],
        volumes: Some(volumes),
        automount_service_account_token: Some(false),
        // etcd would take the variables that are made for its Services as settings.
        enable_service_links: Some(false),
        image_pull_secrets: pull_secret.map(|secret| vec![secret]),
        node_selector: plane.placement.node_selector.clone(),
        tolerations: plane.placement.tolerations.clone(),
        topology_spread_constraints: plane.highly_available.then(|| spreading(role)),
        // An API server gives the requests in flight a minute.
        termination_grace_period_seconds: (role == Role::ApiServer).then_some(70),
        security_context: Some(core::PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(USER),
            run_as_group: Some(USER),
            fs_group: Some(USER),
            fs_group_change_policy: Some("OnRootMismatch".to_owned()),
            seccomp_profile: Some(core::SeccompProfile {
                type_: "RuntimeDefault".to_owned(),
                localhost_profile: None,
            }),
            ..Default::default()
        }),
        ..Default::default()
    };
    if let Some(membership) = &component.membership {
        etcd::add_storage(&mut pod, membership, options);
    }
    core::PodTemplateSpec {
        metadata: Some(ObjectMeta {
            labels: Some(labels),
            annotations: Some([(REVISION.to_owned(), revision)].into()),
            ..Default::default()
        }),
        spec: Some(pod),
    }
}

/// Copies share a node only if there are fewer nodes than copies.
fn spreading(role: Role) -> Vec<core::TopologySpreadConstraint> {
    let over = |key: &str, otherwise: &str| core::TopologySpreadConstraint {
        topology_key: key.to_owned(),
        max_skew: 1,
        when_unsatisfiable: otherwise.to_owned(),
        label_selector: Some(selector(COMPONENT, role)),
        // The copies that a rollout is about to end do not count.
        match_label_keys: (role != Role::Etcd).then(|| vec!["pod-template-hash".to_owned()]),
        node_taints_policy: Some("Honor".to_owned()),
        ..Default::default()
    };
    vec![
        over("kubernetes.io/hostname", "DoNotSchedule"),
        over("topology.kubernetes.io/zone", "ScheduleAnyway"),
    ]
}

pub(super) fn registry<'a>(plane: &'a Plane, options: &'a PodOptions) -> &'a str {
    let mirror = plane.repository.as_deref().or(options.registry.as_deref());
    mirror.unwrap_or(OFFICIAL_REGISTRY).trim_end_matches('/')
}

/// The image, and the program to run in it unless that is its entry point.
fn program(plane: &Plane, component: &Component, options: &PodOptions) -> (String, Option<String>) {
    let registry = registry(plane, options);
    let (role, version) = (component.role, component.version);
    match role {
        Role::Tunnel => (options.hostel_image.clone(), None),
        Role::CloudControllerManager => (
            format!(
                "{registry}/provider-aws/{role}:{}",
                cloud_controller_tag(version.minor)
            ),
            None,
        ),
        Role::Etcd => (
            EtcdVersion::LATEST.image(plane, options),
            Some(role.to_string()),
        ),
        Role::ApiServer | Role::ControllerManager | Role::Scheduler => (
            format!("{registry}/{role}:v{version}"),
            Some(role.to_string()),
        ),
    }
}

/// The project publishes no image for some of its tags, and none for a new minor version for months.
/// An older controller works with a newer API server.
fn cloud_controller_tag(minor: u32) -> &'static str {
    match minor {
        ..=32 => "v1.32.8",
        33 => "v1.33.4",
        34 => "v1.34.3",
        35.. => "v1.35.2",
    }
}

fn requests(plane: &Plane, role: Role) -> BTreeMap<String, Quantity> {
    let (cpu, memory) = match role {
        Role::Etcd => ("100m", "256Mi"),
        Role::ApiServer => ("250m", "768Mi"),
        Role::Tunnel => ("5m", "24Mi"),
        Role::ControllerManager => ("50m", "192Mi"),
        Role::Scheduler | Role::CloudControllerManager => ("25m", "64Mi"),
    };
    let defaults = [("cpu", cpu), ("memory", memory)].map(|(k, v)| (k.to_owned(), v.to_owned()));
    let chosen = plane.requests.get(&role).cloned().unwrap_or_default();
    let all = defaults.into_iter().chain(chosen);
    all.map(|(name, amount)| (name, Quantity(amount))).collect()
}

pub(super) fn mount(volume: &str, path: String) -> core::VolumeMount {
    core::VolumeMount {
        name: volume.to_owned(),
        mount_path: path,
        ..Default::default()
    }
}

/// A kubelet expands `$(NAME)` in arguments and variables.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn container(plane: &Plane, component: &Component, options: &PodOptions) -> core::Container {
    let role = component.role;
    let (image, command) = program(plane, component, options);
    let env = component.env.iter().map(|(name, value)| core::EnvVar {
        name: name.clone(),
        value: Some(literal(value)),
        value_from: None,
    });
    let served = |port: u16| core::ContainerPort {
        name: Some(role.to_string()),
        container_port: port.into(),
        ..Default::default()
    };
    let (port, readiness, liveness) = match role {
        // No liveness: restarting a member does not bring its quorum back. A full one still serves.
        Role::Etcd => (
            None,
            get("HTTP", ETCD_HEALTH_PORT, "/health?exclude=NOSPACE"),
            None,
        ),
        Role::ApiServer => (
            Some(served(API_PORT)),
            get("HTTPS", API_PORT, "/readyz"),
            Some(get("HTTPS", API_PORT, "/livez?exclude=etcd")),
        ),
        Role::Tunnel => (Some(served(TUNNEL_PORT)), connect(TUNNEL_PORT), None),
        Role::ControllerManager | Role::Scheduler | Role::CloudControllerManager => {
            let health = get("HTTPS", CONTROLLER_HEALTH_PORT, "/healthz");
            (None, health.clone(), Some(health))
        }
    };
    let timed = |probe, period, failures| core::Probe {
        period_seconds: Some(period),
        timeout_seconds: Some(10),
        failure_threshold: Some(failures),
        ..probe
    };
    core::Container {
        name: role.to_string(),
        image: Some(image),
        image_pull_policy: Some("IfNotPresent".to_owned()),
        command: command.map(|program| vec![program]),
        args: Some(component.args.iter().map(|arg| literal(arg)).collect()),
        env: Some(env.collect()),
        ports: port.map(|port| vec![port]),
        resources: Some(core::ResourceRequirements {
            requests: Some(requests(plane, role)),
            ..Default::default()
        }),
        volume_mounts: Some(vec![
            mount("scratch", DIRECTORY.to_owned()),
            mount("files", format!("{DIRECTORY}/{role}")),
        ]),
        readiness_probe: Some(timed(readiness, 3, 3)),
        // On a crowded node, a start that is cut short only has to begin again.
        startup_probe: liveness.clone().map(|probe| timed(probe, 3, 200)),
        liveness_probe: liveness.map(|probe| timed(probe, 30, 6)),
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        security_context: Some(core::SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(core::Capabilities {
                drop: Some(vec!["ALL".to_owned()]),
                // The official binary carries it as a file capability, and does not start without.
                add: (role == Role::ApiServer).then(|| vec!["NET_BIND_SERVICE".to_owned()]),
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn get(scheme: &str, port: u16, path: &str) -> core::Probe {
    core::Probe {
        http_get: Some(core::HTTPGetAction {
            scheme: Some(scheme.to_owned()),
            port: IntOrString::Int(port.into()),
            path: Some(path.to_owned()),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn connect(port: u16) -> core::Probe {
    core::Probe {
        tcp_socket: Some(core::TCPSocketAction {
            port: IntOrString::Int(port.into()),
            host: None,
        }),
        ..Default::default()
    }
}
