//! metrics-server, for `kubectl top` and HorizontalPodAutoscalers.

use std::collections::BTreeMap;

use hostel_api::{keys::ADD_ON, names};
use hostel_reconcile::{Connection, Result, rbac};
use k8s_openapi::{
    ByteString,
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString,
    },
    kube_aggregator::pkg::apis::apiregistration::v1::{
        APIService, APIServiceSpec, ServiceReference,
    },
};
use kube::{ResourceExt, api::ObjectMeta};

use super::{Step, keep, metadata, on_real_nodes, strings};
use crate::{AddOnImages, Keys, keys::CLUSTER_CA, planner::Desired};

/// It differs from upstream's, so that a copy of the user's is never overwritten.
const NAME: &str = "hostel-metrics-server";
const NAMESPACE: &str = "kube-system";
pub(crate) const HOST: &str = "hostel-metrics-server.kube-system.svc";
const GROUP: &str = "metrics.k8s.io";
const PORT: i32 = 10250;

pub(super) fn step<'a>(
    guest: &'a Connection,
    desired: &'a Desired,
    images: &'a AddOnImages,
) -> Step<'a> {
    Box::pin(async move {
        let is_wanted = desired
            .settings
            .wants_metrics
            .unwrap_or(images.can_be_pulled);
        install(guest, &desired.keys, &images.metrics_server, is_wanted).await
    })
}

async fn install(guest: &Connection, keys: &Keys, image: &str, is_wanted: bool) -> Result<()> {
    let (api, server) = (api_service(keys), deployment(keys, image));
    let registered = guest.get::<APIService>("", &api.name_any()).await?;
    let is_users = registered
        .is_some_and(|it| it.spec.and_then(|it| it.service?.name).as_deref() != Some(NAME));
    let is_wanted = is_wanted && !is_users;
    let live = guest.get::<apps::Deployment>(NAMESPACE, NAME).await?;
    // While an APIService does not answer, discovery fails and no namespace can be deleted.
    let serves = live
        .as_ref()
        .and_then(|it| it.status.as_ref()?.available_replicas)
        > Some(0);
    keep(guest, api, is_wanted && serves).await?;
    if is_wanted || live.is_some() {
        for step in supports(guest, keys, is_wanted) {
            step.await?;
        }
        keep(guest, server, is_wanted).await?;
    }
    Ok(())
}

fn own() -> ObjectMeta {
    metadata(Some(NAMESPACE), NAME)
}

fn selector() -> Option<BTreeMap<String, String>> {
    Some([(ADD_ON.to_owned(), "metrics-server".to_owned())].into())
}

fn supports<'a>(guest: &'a Connection, keys: &Keys, is_wanted: bool) -> [Step<'a>; 8] {
    const ROLE: &str = "hostel:metrics-server";
    let user = || rbac::user(&format!("system:serviceaccount:{NAMESPACE}:{NAME}"));
    let bind = |name: &str, role| rbac::cluster_binding(metadata(None, name), role, vec![user()]);
    let scraping = vec![
        rbac::rule("", "nodes/metrics", "get"),
        rbac::rule("", "nodes pods", "get list watch"),
    ];
    let mut viewers = metadata(None, "hostel:metrics-reader");
    let aggregated = (
        "rbac.authorization.k8s.io/aggregate-to-view".to_owned(),
        "true".to_owned(),
    );
    viewers.labels.get_or_insert_default().extend([aggregated]);
    let pair = keys.credential("metrics-server");
    let files = [("tls.crt", pair.certificate), ("tls.key", pair.key)];
    let secret = core::Secret {
        metadata: own(),
        data: Some(
            files
                .map(|(name, text)| (name.to_owned(), ByteString(text.into())))
                .into(),
        ),
        ..Default::default()
    };
    let port = core::ServicePort {
        port: 443,
        target_port: Some(IntOrString::Int(PORT)),
        ..Default::default()
    };
    let service = core::Service {
        metadata: own(),
        spec: Some(core::ServiceSpec {
            selector: selector(),
            ports: Some(vec![port]),
            ..Default::default()
        }),
        status: None,
    };
    [
        keep(
            guest,
            core::ServiceAccount {
                metadata: own(),
                ..Default::default()
            },
            is_wanted,
        ),
        keep(
            guest,
            rbac::cluster_role(metadata(None, ROLE), scraping),
            is_wanted,
        ),
        keep(
            guest,
            rbac::cluster_role(
                viewers,
                vec![rbac::rule(GROUP, "nodes pods", "get list watch")],
            ),
            is_wanted,
        ),
        keep(guest, bind(ROLE, ROLE), is_wanted),
        keep(
            guest,
            bind("hostel:metrics-server-delegation", "system:auth-delegator"),
            is_wanted,
        ),
        keep(
            guest,
            rbac::binding(own(), "extension-apiserver-authentication-reader", user()),
            is_wanted,
        ),
        keep(guest, secret, is_wanted),
        keep(guest, service, is_wanted),
    ]
}

/// With the authority, so that a node which carries the traffic cannot forge metrics.
fn api_service(keys: &Keys) -> APIService {
    APIService {
        metadata: metadata(None, &format!("v1beta1.{GROUP}")),
        spec: Some(APIServiceSpec {
            group: Some(GROUP.to_owned()),
            version: Some("v1beta1".to_owned()),
            service: Some(ServiceReference {
                namespace: Some(NAMESPACE.to_owned()),
                name: Some(NAME.to_owned()),
                port: None,
            }),
            ca_bundle: Some(ByteString(keys.bundle(CLUSTER_CA).into())),
            group_priority_minimum: 100,
            version_priority: 100,
            insecure_skip_tls_verify: None,
        }),
        status: None,
    }
}

fn deployment(keys: &Keys, image: &str) -> apps::Deployment {
    let probe = |path: &str| core::Probe {
        http_get: Some(core::HTTPGetAction {
            scheme: Some("HTTPS".to_owned()),
            path: Some(path.to_owned()),
            port: IntOrString::Int(PORT),
            ..Default::default()
        }),
        timeout_seconds: Some(5),
        ..Default::default()
    };
    let container = core::Container {
        name: "metrics-server".to_owned(),
        image: Some(image.to_owned()),
        args: Some(strings(&[
            &format!("--secure-port={PORT}"),
            "--tls-cert-file=/tls/tls.crt",
            "--tls-private-key-file=/tls/tls.key",
            "--kubelet-preferred-address-types=InternalIP",
            "--kubelet-use-node-status-port",
            "--metric-resolution=15s",
            &format!("--node-selector=!{}", hostel_api::keys::SIMULATED),
        ])),
        // Any CPU request would cost its node one of the whole CPUs that it can give to pinned pods.
        resources: Some(core::ResourceRequirements {
            requests: Some([("memory".to_owned(), Quantity("100Mi".to_owned()))].into()),
            ..Default::default()
        }),
        volume_mounts: Some(vec![core::VolumeMount {
            name: "tls".to_owned(),
            mount_path: "/tls".to_owned(),
            ..Default::default()
        }]),
        readiness_probe: Some(probe("/readyz")),
        liveness_probe: Some(core::Probe {
            failure_threshold: Some(12),
            ..probe("/livez")
        }),
        security_context: Some(core::SecurityContext {
            run_as_user: Some(65534),
            run_as_non_root: Some(true),
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(core::Capabilities {
                drop: Some(strings(&["ALL"])),
                add: None,
            }),
            ..Default::default()
        }),
        ..Default::default()
    };
    let volume = core::Volume {
        name: "tls".to_owned(),
        secret: Some(core::SecretVolumeSource {
            secret_name: Some(NAME.to_owned()),
            ..Default::default()
        }),
        ..Default::default()
    };
    // It reads the authority that it checks kubelets against only as it starts.
    let authority = names::digest(keys.credential(CLUSTER_CA).certificate.as_bytes(), 16);
    let template = core::PodTemplateSpec {
        metadata: Some(ObjectMeta {
            labels: selector(),
            annotations: Some(
                [
                    ("hostel.dev/authority".to_owned(), authority),
                    (
                        "cluster-autoscaler.kubernetes.io/safe-to-evict".to_owned(),
                        "true".to_owned(),
                    ),
                ]
                .into(),
            ),
            ..Default::default()
        }),
        spec: Some(core::PodSpec {
            containers: vec![container],
            volumes: Some(vec![volume]),
            service_account_name: Some(NAME.to_owned()),
            priority_class_name: Some("system-cluster-critical".to_owned()),
            affinity: Some(on_real_nodes()),
            ..Default::default()
        }),
    };
    apps::Deployment {
        metadata: own(),
        spec: Some(apps::DeploymentSpec {
            selector: LabelSelector {
                match_labels: selector(),
                match_expressions: None,
            },
            template,
            revision_history_limit: Some(1),
            ..Default::default()
        }),
        status: None,
    }
}
