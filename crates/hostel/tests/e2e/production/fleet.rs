//! A management cluster with hostel installed, and the one HostedCluster that it runs as pods.

use std::time::Instant;

use hostel_api::{conditions, hosted_cluster::HostedCluster};
use hostel_packages::{DEFAULT_VERSION, write_program_image};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::install;
use crate::harness::{Cluster, Host, OLDER_VERSION, Ran};

pub const NAME: &str = "prod";
pub const PLANE: &str = "clusters-prod";
const MIRROR: &str = "hostel.local/k8s";
/// Three members, one replacement, and three more after a restore.
const VOLUMES: usize = 7;

pub struct Fleet<'a> {
    pub host: &'a Host,
    pub management: Cluster,
    began: Instant,
}

impl<'a> Fleet<'a> {
    pub async fn install(host: &'a Host) -> Self {
        let began = Instant::now();
        host.up("--nodes 1").await;
        let fleet = Self {
            host,
            management: host.guest("demo").await,
            began,
        };
        let management = &fleet.management;
        let name = management.ready_nodes(1).await.remove(0);
        let node = management
            .api
            .get::<Node>("", &name)
            .await
            .unwrap()
            .unwrap();
        let addresses = node.status.unwrap().addresses.unwrap();
        let address = &addresses
            .iter()
            .find(|it| it.type_ == "InternalIP")
            .unwrap()
            .address;
        fleet.provide_storage(&name).await;
        let flags = format!(
            "--node-address {address} --image-mirror {MIRROR} --dns-image {}",
            hostel_packages::COREDNS_IMAGE
        );
        install::from_image(host, management, &flags).await;
        fleet.note("hostel is installed");
        fleet.load_images().await;
        fleet
    }

    pub fn note(&self, what: &str) {
        eprintln!("{:4} s  {what}", self.began.elapsed().as_secs());
    }

    pub async fn hostel(&self, arguments: &str) -> Ran {
        let kubeconfig = self.management.kubeconfig.display();
        (self
            .host
            .hostel(&format!("{arguments} --kubeconfig {kubeconfig}")))
        .await
    }

    async fn load_images(&self) {
        let mut images = Vec::new();
        for version in [OLDER_VERSION, DEFAULT_VERSION] {
            let programs = self.host.toolchain.server_programs(version).await.unwrap();
            if version == OLDER_VERSION {
                images.push(("3.6.11-0".to_owned(), programs.etcd));
            }
            let kubernetes = [
                programs.kube_apiserver,
                programs.kube_controller_manager,
                programs.kube_scheduler,
            ];
            images.extend(kubernetes.map(|program| (format!("v{version}"), program)));
        }
        let archive = self.host.scratch().join("image.tar");
        for (tag, program) in images {
            let name = format!("{MIRROR}/{}:{tag}", program.file_name().unwrap().display());
            write_program_image(&name, &program, &archive).unwrap();
            let loaded = hostel_local::load_image(&self.host.home, "clusters-demo", &archive);
            assert_eq!(loaded.await.unwrap(), 1);
        }
    }

    /// Also starts pod `tools`, which sees the node's processes and can mount over the volumes.
    async fn provide_storage(&self, node: &str) {
        let script = format!(
            "for n in $(seq {VOLUMES}); do mkdir -m 777 /volumes/$n; done; exec sleep 3600"
        );
        let mut objects = vec![
            json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
                "metadata": {"name": "disks"}, "provisioner": "kubernetes.io/no-provisioner",
            }),
            json!({
                "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tools"},
                "spec": {
                    "nodeName": node, "hostPID": true,
                    "volumes": [{"name": "volumes", "hostPath": {"path": "/var/lib/volumes", "type": "DirectoryOrCreate"}}],
                    "containers": [{
                        "name": "main", "image": hostel_packages::BUSYBOX_IMAGE, "command": ["sh", "-c", script],
                        "securityContext": {"privileged": true},
                        "volumeMounts": [{"name": "volumes", "mountPath": "/volumes", "mountPropagation": "Bidirectional"}],
                    }],
                },
            }),
        ];
        objects.extend((1..=VOLUMES).map(|number| {
            json!({
                "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("disk-{number}")},
                "spec": {
                    "storageClassName": "disks", "capacity": {"storage": "8Gi"}, "accessModes": ["ReadWriteOnce"],
                    "hostPath": {"path": format!("/var/lib/volumes/{number}"), "type": "Directory"},
                },
            })
        }));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.management.apply(list).await;
    }

    /// With services as OpenShift's manifests have them.
    pub async fn create_cluster(&self, availability: &str) {
        let services = ["APIServer", "Konnectivity", "Ignition", "OAuthServer"].map(
            |service| json!({"service": service, "servicePublishingStrategy": {"type": "Route"}}),
        );
        let storage =
            json!({"type": "PersistentVolume", "persistentVolume": {"storageClassName": "disks"}});
        let spec = json!({
            "release": {"image": OLDER_VERSION}, "platform": {"type": "None"}, "services": services,
            "controllerAvailabilityPolicy": availability,
            "etcd": {"managementType": "Managed", "managed": {"storage": storage}},
        });
        let cluster = {
            // Test nodes pull no image.
            let annotations = json!({"add-on.hostel.dev/metrics-server": "false"});
            json!({"metadata": {"namespace": "clusters", "name": NAME, "annotations": annotations}, "spec": spec})
        };
        self.management
            .kubectl("create namespace clusters")
            .await
            .ok();
        let cluster: HostedCluster = serde_json::from_value(cluster).unwrap();
        self.management.api.create(&cluster).await.unwrap();
        self.becomes("IgnitionEndpointAvailable", true).await;
        self.becomes("KubeAPIServerAvailable", true).await;
        self.becomes("Available", true).await;
        self.runs(&OLDER_VERSION.to_string()).await;
    }

    pub async fn cluster(&self) -> HostedCluster {
        let cluster = self.management.api.get("clusters", NAME).await;
        cluster.unwrap().unwrap()
    }

    /// Returns the condition's message.
    pub async fn becomes(&self, kind: &str, wanted: bool) -> String {
        eventually(&format!("{kind} to be {wanted}"), || async {
            let all = self.cluster().await.status?.conditions;
            let message = conditions::find(&all, kind)?.message.clone();
            (conditions::is_true(&all, kind) == wanted).then_some(message)
        })
        .await
    }

    pub async fn runs(&self, version: &str) {
        eventually(&format!("every component to run {version}"), || async {
            let newest = self.cluster().await.status?.version?.history.remove(0);
            (newest.version == version && newest.completion_time.is_some()).then_some(())
        })
        .await;
    }

    pub async fn admin_kubeconfig(&self) -> String {
        self.hostel(&format!("create kubeconfig --name {NAME}"))
            .await
            .ok()
    }

    pub async fn admin(&self) -> Cluster {
        self.host
            .cluster("admin", &self.admin_kubeconfig().await)
            .await
    }

    /// As a service account, whose token outlasts the administrator's certificate.
    pub async fn guest(&self) -> Cluster {
        let admin = self.admin().await;
        admin.kubectl("create serviceaccount tester").await.ok();
        let binding = "create clusterrolebinding tester --clusterrole cluster-admin --serviceaccount default:tester";
        admin.kubectl(binding).await.ok();
        let token = admin
            .kubectl("create token tester --duration 2h")
            .await
            .ok();
        admin
            .with_user(self.host, NAME, json!({"token": token.trim()}))
            .await
    }

    /// The component's pods that are not being deleted.
    pub async fn pods(&self, component: &str) -> Vec<Pod> {
        let filter =
            Filter::labels(format!("hostel.dev/component={component}")).in_namespace(PLANE);
        let mut pods = self.management.api.list::<Pod>(filter).await.unwrap();
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        pods
    }

    /// `kill -9` of a pod's program, by the ID of its container.
    pub async fn crash(&self, namespace: &str, pod: &str) {
        let pod = self
            .management
            .api
            .get::<Pod>(namespace, pod)
            .await
            .unwrap()
            .unwrap();
        let name = pod.name_any();
        let id = pod
            .status
            .unwrap()
            .container_statuses
            .unwrap()
            .remove(0)
            .container_id
            .unwrap();
        let id = id.rsplit('/').next().unwrap();
        let script = format!("kill -9 $(grep -l {id} /proc/[0-9]*/cgroup | cut -d/ -f3)");
        self.management.exec("tools", &script).await.ok();
        self.note(&format!("{name} is killed"));
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let conditions =
            r#"{range.items[*].status.conditions[*]}{.type}={.status}:{.message}{"\n"}{end}"#;
        for arguments in [
            format!("get hostedclusters,nodepools -A -o jsonpath={conditions}"),
            "get pods,persistentvolumeclaims,services -A".to_owned(),
            "get events -A --field-selector type=Warning".to_owned(),
            format!("-n {PLANE} logs -l hostel.dev/component --prefix --tail=4 --ignore-errors"),
            "-n hostel logs -l app.kubernetes.io/name=hostel --prefix --tail=30".to_owned(),
        ] {
            let output = self
                .management
                .command(&arguments)
                .as_std_mut()
                .output()
                .unwrap();
            eprintln!("--- kubectl {arguments}");
            let text =
                String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            text.lines().for_each(|line| eprintln!("{line:.330}"));
        }
    }
}
