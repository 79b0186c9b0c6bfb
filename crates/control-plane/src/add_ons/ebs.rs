//! The EBS CSI driver, and an encrypted default StorageClass, for clusters on AWS.

use std::collections::BTreeMap;

use hostel_api::{
    hosted_cluster::{HostedCluster, controls::AddOn},
    keys::{ADD_ON, MANAGED_BY},
};
use hostel_reconcile::{Connection, Filter, Result, rbac};
use k8s_openapi::{
    api::{
        apps::v1 as apps,
        core::v1 as core,
        storage::v1::{CSIDriver, CSIDriverSpec, StorageClass},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector},
};
use kube::{ResourceExt, api::ObjectMeta};

use super::{Step, keep, metadata, strings};
use crate::{AddOnImages, CONTROLLER};

const DRIVER: &str = "ebs.csi.aws.com";
const NAMESPACE: &str = "kube-system";
/// The subject that the storage role trusts.
const CONTROLLER_ACCOUNT: &str = "ebs-csi-controller-sa";
const CONTROLLER_NAME: &str = "hostel-ebs-controller";
const NODE_NAME: &str = "hostel-ebs-node";
const CLASS: &str = "hostel-ebs";
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const PLUGIN_IMAGE: &str = "provider-aws/aws-ebs-csi-driver:v1.63.1";
const SOCKET: &str = "/csi/csi.sock";
const KUBELET: &str = "/var/lib/kubelet";

#[derive(Clone, serde::Serialize)]
pub(crate) struct Ebs {
    infra_id: String,
    region: String,
    role_arn: String,
    /// `None` if it depends on whether nodes can pull.
    is_wanted: Option<bool>,
}

impl Ebs {
    /// `None` for a cluster that names no role for it.
    pub fn of(cluster: &HostedCluster) -> Option<Self> {
        let aws = cluster.spec.platform.aws.as_ref()?;
        Some(Self {
            infra_id: cluster.spec.infra_id.clone()?,
            region: aws.region.clone(),
            role_arn: aws
                .roles_ref
                .as_ref()?
                .storage
                .clone()
                .filter(|it| !it.is_empty())?,
            is_wanted: cluster.wants(AddOn::Storage),
        })
    }

    pub(super) fn step<'a>(&'a self, guest: &'a Connection, images: &'a AddOnImages) -> Step<'a> {
        Box::pin(async move {
            let is_wanted = self.is_wanted.unwrap_or(images.can_be_pulled);
            // A driver that the user has installed is left to do the job.
            match guest.get::<CSIDriver>("", DRIVER).await? {
                Some(live)
                    if live
                        .labels()
                        .get(MANAGED_BY)
                        .is_none_or(|it| it != CONTROLLER) =>
                {
                    return Ok(());
                }
                None if !is_wanted => return Ok(()),
                _ => {}
            }
            let spec = CSIDriverSpec {
                attach_required: Some(true),
                fs_group_policy: Some("File".to_owned()),
                ..Default::default()
            };
            let mut steps = vec![
                keep(
                    guest,
                    CSIDriver {
                        metadata: metadata(None, DRIVER),
                        spec,
                    },
                    is_wanted,
                ),
                keep(guest, self.controller(&images.registry), is_wanted),
                keep(guest, node_plugin(&images.registry), is_wanted),
                Box::pin(offer_class(guest, is_wanted)),
            ];
            steps.splice(1..1, rights(guest, is_wanted));
            if !is_wanted {
                // The CSIDriver goes last, since it says that there is something to remove.
                steps.reverse();
            }
            for step in steps {
                step.await?;
            }
            Ok(())
        })
    }

    fn controller(&self, registry: &str) -> apps::Deployment {
        let mut plugin = plugin(
            registry,
            &[
                "controller",
                &format!("--k8s-tag-cluster-id={}", self.infra_id),
                "--batching=true",
            ],
        );
        let identity = [
            ("AWS_REGION", self.region.as_str()),
            ("AWS_ROLE_ARN", &self.role_arn),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "/token/token"),
        ];
        plugin
            .env
            .get_or_insert_default()
            .extend(identity.map(variable));
        plugin
            .volume_mounts
            .get_or_insert_default()
            .push(mount("token", "/token"));
        let helper = |name, tag, own: &[&str]| {
            sidecar(
                registry,
                name,
                tag,
                &[own, &["--leader-election", "--timeout=60s"]].concat(),
            )
        };
        let token = core::VolumeProjection {
            service_account_token: Some(core::ServiceAccountTokenProjection {
                audience: Some("sts.amazonaws.com".to_owned()),
                expiration_seconds: Some(3600),
                path: "token".to_owned(),
            }),
            ..Default::default()
        };
        let pod = core::PodSpec {
            containers: vec![
                plugin,
                helper(
                    "csi-provisioner",
                    "v6.3.0",
                    &["--extra-create-metadata", "--default-fstype=ext4"],
                ),
                helper("csi-attacher", "v4.12.0", &[]),
                helper(
                    "csi-resizer",
                    "v2.2.1",
                    &["--handle-volume-inuse-error=false"],
                ),
            ],
            volumes: Some(vec![
                core::Volume {
                    name: "socket".to_owned(),
                    empty_dir: Some(core::EmptyDirVolumeSource {
                        medium: Some("Memory".to_owned()),
                        size_limit: None,
                    }),
                    ..Default::default()
                },
                core::Volume {
                    name: "token".to_owned(),
                    projected: Some(core::ProjectedVolumeSource {
                        sources: Some(vec![token]),
                        default_mode: None,
                    }),
                    ..Default::default()
                },
            ]),
            service_account_name: Some(CONTROLLER_ACCOUNT.to_owned()),
            priority_class_name: Some("system-cluster-critical".to_owned()),
            security_context: Some(core::PodSecurityContext {
                run_as_user: Some(65534),
                fs_group: Some(65534),
                run_as_non_root: Some(true),
                ..Default::default()
            }),
            ..Default::default()
        };
        let (selector, template) = pods(CONTROLLER_NAME, pod);
        apps::Deployment {
            metadata: metadata(Some(NAMESPACE), CONTROLLER_NAME),
            spec: Some(apps::DeploymentSpec {
                selector,
                template,
                revision_history_limit: Some(1),
                ..Default::default()
            }),
            status: None,
        }
    }
}

fn rights(guest: &Connection, is_wanted: bool) -> Vec<Step<'_>> {
    let (read, storage) = ("get list watch", "storage.k8s.io");
    let of_controller = vec![
        rbac::rule("", "nodes pods", read),
        rbac::rule(
            "",
            "persistentvolumes",
            "get list watch create patch delete",
        ),
        rbac::rule("", "persistentvolumeclaims", "get list watch update"),
        rbac::rule("", "persistentvolumeclaims/status", "patch"),
        rbac::rule("", "events", "create update patch"),
        rbac::rule(
            storage,
            "csinodes storageclasses volumeattachments volumeattributesclasses",
            read,
        ),
        rbac::rule(
            storage,
            "volumeattachments volumeattachments/status",
            "patch",
        ),
    ];
    // It runs on every node, so it may change nothing.
    let of_nodes = vec![
        rbac::rule("", "nodes", read),
        rbac::rule(storage, "csinodes", "get"),
    ];
    let user = |account| rbac::user(&format!("system:serviceaccount:{NAMESPACE}:{account}"));
    let elections = rbac::rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let (role, binding) = rbac::grant(
        metadata(Some(NAMESPACE), CONTROLLER_NAME),
        elections,
        user(CONTROLLER_ACCOUNT),
    );
    let mut steps = vec![
        keep(guest, role, is_wanted),
        keep(guest, binding, is_wanted),
    ];
    for (name, account, rules) in [
        (CONTROLLER_NAME, CONTROLLER_ACCOUNT, of_controller),
        (NODE_NAME, NODE_NAME, of_nodes),
    ] {
        steps.extend([
            keep(
                guest,
                core::ServiceAccount {
                    metadata: metadata(Some(NAMESPACE), account),
                    ..Default::default()
                },
                is_wanted,
            ),
            keep(
                guest,
                rbac::cluster_role(metadata(None, name), rules),
                is_wanted,
            ),
            keep(
                guest,
                rbac::cluster_binding(metadata(None, name), name, vec![user(account)]),
                is_wanted,
            ),
        ]);
    }
    steps
}

/// It is only ever created, so that the user can make another class the default.
async fn offer_class(guest: &Connection, is_wanted: bool) -> Result<()> {
    let mut class = StorageClass {
        metadata: metadata(None, CLASS),
        provisioner: DRIVER.to_owned(),
        parameters: Some(
            [("type", "gp3"), ("encrypted", "true")]
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .into(),
        ),
        // A volume is made in the zone of its first pod.
        volume_binding_mode: Some("WaitForFirstConsumer".to_owned()),
        allow_volume_expansion: Some(true),
        ..Default::default()
    };
    if !is_wanted {
        return guest.withdraw(&class).await;
    }
    let classes = guest.list::<StorageClass>(Filter::default()).await?;
    if classes.iter().all(|it| it.name_any() != CLASS) {
        let has_default = classes.iter().any(|it| {
            it.annotations()
                .get(DEFAULT_CLASS)
                .is_some_and(|it| it == "true")
        });
        class
            .annotations_mut()
            .insert(DEFAULT_CLASS.to_owned(), (!has_default).to_string());
        guest.create(&class).await?;
    }
    Ok(())
}

fn node_plugin(registry: &str) -> apps::DaemonSet {
    let sockets = format!("{KUBELET}/plugins/{DRIVER}");
    // Pods cannot reach the metadata service, and the Node's labels say the same.
    let mut plugin = plugin(registry, &["node", "--metadata-sources=kubernetes"]);
    let node_name = core::EnvVarSource {
        field_ref: Some(core::ObjectFieldSelector {
            field_path: "spec.nodeName".to_owned(),
            api_version: None,
        }),
        ..Default::default()
    };
    plugin.env.get_or_insert_default().push(core::EnvVar {
        name: "CSI_NODE_NAME".to_owned(),
        value: None,
        value_from: Some(node_name),
    });
    let pod_volumes = core::VolumeMount {
        mount_propagation: Some("Bidirectional".to_owned()),
        ..mount("kubelet", KUBELET)
    };
    plugin
        .volume_mounts
        .get_or_insert_default()
        .extend([pod_volumes, mount("devices", "/dev")]);
    plugin.security_context = Some(core::SecurityContext {
        privileged: Some(true),
        ..Default::default()
    });
    let mut registrar = sidecar(
        registry,
        "csi-node-driver-registrar",
        "v2.17.0",
        &[&format!("--kubelet-registration-path={sockets}/csi.sock")],
    );
    // It makes a file beside the socket, under the path that the kubelet knows.
    registrar.volume_mounts.get_or_insert_default().extend([
        mount("registry", "/registration"),
        mount("socket", &sockets),
    ]);

    let paths = [
        ("socket", sockets),
        ("kubelet", KUBELET.to_owned()),
        ("registry", format!("{KUBELET}/plugins_registry")),
        ("devices", "/dev".to_owned()),
    ];
    let volumes = paths.map(|(name, path)| core::Volume {
        name: name.to_owned(),
        host_path: Some(core::HostPathVolumeSource {
            path,
            type_: Some("DirectoryOrCreate".to_owned()),
        }),
        ..Default::default()
    });
    let pod = core::PodSpec {
        containers: vec![plugin, registrar],
        volumes: Some(volumes.into()),
        service_account_name: Some(NODE_NAME.to_owned()),
        priority_class_name: Some("system-node-critical".to_owned()),
        tolerations: Some(vec![core::Toleration {
            operator: Some("Exists".to_owned()),
            ..Default::default()
        }]),
        security_context: Some(core::PodSecurityContext {
            run_as_user: Some(0),
            ..Default::default()
        }),
        ..Default::default()
    };
    let (selector, template) = pods(NODE_NAME, pod);
    apps::DaemonSet {
        metadata: metadata(Some(NAMESPACE), NODE_NAME),
        spec: Some(apps::DaemonSetSpec {
            selector,
            template,
            revision_history_limit: Some(1),
            ..Default::default()
        }),
        status: None,
    }
}

fn pods(name: &str, spec: core::PodSpec) -> (LabelSelector, core::PodTemplateSpec) {
    let labels = Some(BTreeMap::from([(ADD_ON.to_owned(), name.to_owned())]));
    let metadata = Some(ObjectMeta {
        labels: labels.clone(),
        ..Default::default()
    });
    (
        LabelSelector {
            match_labels: labels,
            match_expressions: None,
        },
        core::PodTemplateSpec {
            metadata,
            spec: Some(spec),
        },
    )
}

fn plugin(registry: &str, args: &[&str]) -> core::Container {
    let endpoint = format!("--endpoint=unix:{SOCKET}");
    core::Container {
        env: Some(vec![variable(("AWS_EC2_METADATA_DISABLED", "true"))]),
        ..container(
            "ebs-plugin",
            format!("{registry}/{PLUGIN_IMAGE}"),
            &[args, &[&endpoint]].concat(),
        )
    }
}

fn sidecar(registry: &str, name: &str, tag: &str, args: &[&str]) -> core::Container {
    container(
        name,
        format!("{registry}/sig-storage/{name}:{tag}"),
        &[args, &[&format!("--csi-address={SOCKET}")]].concat(),
    )
}

fn container(name: &str, image: String, args: &[&str]) -> core::Container {
    core::Container {
        name: name.to_owned(),
        image: Some(image),
        args: Some(strings(args)),
        volume_mounts: Some(vec![mount("socket", "/csi")]),
        // Any CPU request would cost its node one of the whole CPUs that it can give to pinned pods.
        resources: Some(core::ResourceRequirements {
            requests: Some([("memory".to_owned(), Quantity("40Mi".to_owned()))].into()),
            ..Default::default()
        }),
        security_context: Some(core::SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn variable((name, value): (&str, &str)) -> core::EnvVar {
    // A kubelet expands `$(NAME)`.
    core::EnvVar {
        name: name.to_owned(),
        value: Some(value.replace('$', "$$")),
        value_from: None,
    }
}

fn mount(name: &str, path: &str) -> core::VolumeMount {
    core::VolumeMount {
        name: name.to_owned(),
        mount_path: path.to_owned(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use hostel_testkit::{ApiServer, Options};

    use super::*;

    #[tokio::test]
    async fn the_driver_comes_and_goes_and_yields_to_the_users() {
        let server = ApiServer::start(Options {
            api_server_args: vec!["--allow-privileged=true".to_owned()],
            ..Options::default()
        })
        .await;
        let (guest, images) = (
            Connection::new(server.client()),
            AddOnImages::official(None),
        );
        let install = async |is_wanted| {
            let text = |it: &str| it.to_owned();
            let ebs = Ebs {
                infra_id: text("demo"),
                region: text("us-east-1"),
                role_arn: text("arn:aws:iam::1:role/a"),
                is_wanted,
            };
            ebs.step(&guest, &images).await.unwrap();
            guest
                .get::<apps::DaemonSet>(NAMESPACE, NODE_NAME)
                .await
                .unwrap()
                .and_then(|it| it.resource_version())
        };
        let installed = install(None).await;
        assert!(installed.is_some() && install(None).await == installed);
        let class = guest.get::<StorageClass>("", CLASS).await.unwrap().unwrap();
        assert_eq!(
            [
                &class.annotations()[DEFAULT_CLASS],
                &class.parameters.as_ref().unwrap()["encrypted"]
            ],
            ["true"; 2]
        );

        assert_eq!(install(Some(false)).await, None);
        let mut own = CSIDriver::default();
        own.metadata.name = Some(DRIVER.to_owned());
        guest.create(&own).await.unwrap();
        assert_eq!(install(Some(true)).await, None);
        assert!(
            guest
                .list::<StorageClass>(Filter::default())
                .await
                .unwrap()
                .is_empty()
        );
    }
}
