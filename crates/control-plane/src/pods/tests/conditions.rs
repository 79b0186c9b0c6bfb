//! What the controller says of clusters that cannot come up.

use hostel_api::{conditions, names, node_pool::NodePool};
use k8s_openapi::api::core::v1::Namespace;
use tokio::{net::TcpSocket, task::JoinSet};

use super::*;

/// Sends the controller's probes to a port that refuses them, instead of a Service's name.
struct OnLoopback(PodRuntime, TcpSocket);

#[async_trait]
impl Runtime for OnLoopback {
    async fn supports(&self, version: KubeVersion) -> Result<()> {
        self.0.supports(version).await
    }

    fn is_orchestrated(&self) -> bool {
        self.0.is_orchestrated()
    }

    fn own_network(&self) -> Option<Ipv4Net> {
        self.0.own_network()
    }

    fn add_on_images(&self, plane: &Plane) -> AddOnImages {
        self.0.add_on_images(plane)
    }
    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict> {
        self.0.try_out(plane, component).await
    }

    async fn listen_in_place(&self, plane: &Plane) -> Result<TcpListener> {
        self.0.listen_in_place(plane).await
    }

    async fn divert(&self, plane: &Plane, port: Option<u16>) -> Result<()> {
        self.0.divert(plane, port).await
    }

    fn api_servers(&self, plane: &str) -> Vec<SocketAddr> {
        self.0.api_servers(plane)
    }

    async fn site(&self, plane: &Plane) -> Result<Site> {
        let mut site = self.0.site(plane).await?;
        site.api_server.internal = self.1.local_addr().unwrap().into();
        Ok(site)
    }

    async fn run(&self, plane: &Plane, component: &Component) -> Result<ComponentState> {
        self.0.run(plane, component).await
    }

    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<()> {
        self.0.renew(plane, keys).await
    }

    async fn stored_data(&self, plane: &str) -> Result<Option<StoredData>> {
        self.0.stored_data(plane).await
    }

    async fn stop(&self, plane: &str, role: Role) -> Result<bool> {
        self.0.stop(plane, role).await
    }

    async fn remove(&self, plane: &str) -> Result<()> {
        self.0.remove(plane).await
    }
}

/// One HostedCluster under the controller.
struct Watched {
    api: Connection,
    key: ObjectKey,
    plane: String,
}

impl Watched {
    async fn new(api: Connection, name: &str, mut fields: Value) -> Self {
        let server = ApiServer::shared().await;
        fields["platform"] = json!({"type": "None"});
        let key = ObjectKey::new(server.namespace("pods").await, name);
        let metadata = json!({"namespace": key.namespace, "name": name});
        let cluster = json!({"metadata": metadata, "spec": fixtures::cluster(fields).spec});
        api.create::<HostedCluster>(&object(cluster)).await.unwrap();
        let plane = names::control_plane_namespace(&key.namespace, name);
        Self { api, key, plane }
    }

    async fn cluster(&self) -> HostedCluster {
        self.api
            .get(&self.key.namespace, &self.key.name)
            .await
            .unwrap()
            .unwrap()
    }

    async fn edit(&self, spec: Value) {
        self.api
            .patch(&self.cluster().await, json!({"spec": spec}))
            .await
            .unwrap();
    }

    async fn says(&self, kind: &str, status: bool, words: &str) {
        eventually(
            &format!("{}: {kind}={status} with {words:?}", self.key),
            || async {
                let cluster = self.cluster().await;
                let all = cluster.status?.conditions;
                let condition = conditions::find(&all, kind)?;
                (condition.observed_generation == cluster.metadata.generation
                    && conditions::is_true(&all, kind) == status
                    && condition.message.contains(words))
                .then_some(())
            },
        )
        .await;
    }

    async fn get<K: Object>(&self, name: &str) -> K {
        eventually(name, || async {
            self.api.get(&self.plane, name).await.unwrap()
        })
        .await
    }

    async fn give_load_balancer(&self, ip: &str) -> Service {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}});
        let service: Service = self.get("kube-apiserver").await;
        self.api
            .patch_subresource(&service, "status", status)
            .await
            .unwrap()
    }
}

#[tokio::test]
async fn conditions_name_what_a_cluster_waits_for() {
    let api = Connection::new(ApiServer::shared().await.client());
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let runtime = Arc::new(OnLoopback(PodRuntime::new(api.clone(), options()), closed));
    let mut controller = JoinSet::new();
    controller.spawn(crate::run(api.clone(), runtime, None, None));
    tokio::join!(
        Box::pin(waits_for_a_load_balancer_and_then_for_storage(api.clone())),
        Box::pin(refuses_what_a_node_port_cannot_enforce(api.clone())),
        Box::pin(uses_the_users_etcd_and_waits_for_old_pools(api.clone())),
    );
}

async fn waits_for_a_load_balancer_and_then_for_storage(api: Connection) {
    let storage =
        json!({"type": "PersistentVolume", "persistentVolume": {"storageClassName": "fast"}});
    let route = || json!({"type": "Route"});
    let fields = json!({
        "pausedUntil": "true", "services": services(route(), route()),
        "etcd": {"managementType": "Managed", "managed": {"storage": storage}},
        "networking": {"apiServer": {"allowedCIDRBlocks": ["198.51.100.0/24"]}},
    });
    let cluster = Watched::new(api, "waiting", fields).await;
    cluster.says("Available", false, "pausedUntil").await;
    assert!(
        cluster
            .api
            .get::<Namespace>("", &cluster.plane)
            .await
            .unwrap()
            .is_none()
    );
    let soon = Timestamp::now() + jiff::SignedDuration::from_secs(2);
    cluster
        .edit(json!({"pausedUntil": conditions::whole_seconds(soon)}))
        .await;
    cluster
        .says(
            "InfrastructureReady",
            false,
            "is waiting for a load balancer",
        )
        .await;
    cluster
        .says("Available", false, "is waiting for a load balancer")
        .await;
    cluster.says("Degraded", false, "").await;

    let service = cluster.give_load_balancer("172.31.0.9").await.spec.unwrap();
    assert_eq!(
        service.load_balancer_source_ranges.unwrap(),
        ["198.51.100.0/24"]
    );
    assert_eq!(service.ports.unwrap().len(), 2);
    cluster
        .says(
            "ValidConfiguration",
            false,
            "overlaps the control plane's address",
        )
        .await;
    cluster.give_load_balancer("192.0.2.9").await;
    let instead =
        "Konnectivity asks for a Route, and is served by a load balancer at 192.0.2.9:8132";
    cluster.says("InfrastructureReady", true, instead).await;
    cluster
        .says(
            "EtcdAvailable",
            false,
            "storage class \"fast\" does not exist",
        )
        .await;
    cluster
        .says(
            "UnsupportedFields",
            true,
            ": spec.services[Ignition], spec.services[OAuthServer]",
        )
        .await;
    let series = format!(
        "namespace=\"{}\",name=\"waiting\",certificate=\"etcd\"",
        cluster.key.namespace
    );
    assert!(hostel_reconcile::metrics::encode().contains(&series));
}

async fn refuses_what_a_node_port_cannot_enforce(api: Connection) {
    let node_port = || json!({"type": "NodePort", "nodePort": {"address": "192.0.2.1"}});
    let fields = json!({
        "services": services(node_port(), node_port()),
        "networking": {"apiServer": {"allowedCIDRBlocks": ["198.51.100.0/24"]}},
    });
    let cluster = Watched::new(api, "open", fields).await;
    cluster
        .says(
            "ValidConfiguration",
            false,
            "only a load balancer enforces it",
        )
        .await;
    assert!(
        cluster
            .api
            .get::<Service>(&cluster.plane, "kube-apiserver")
            .await
            .unwrap()
            .is_none()
    );
    cluster
        .edit(json!({"networking": {"apiServer": null}}))
        .await;
    cluster
        .says("Degraded", true, "no default storage class")
        .await;
}

async fn uses_the_users_etcd_and_waits_for_old_pools(api: Connection) {
    let unmanaged =
        json!({"endpoint": "https://etcd.example:2379", "tls": {"clientSecret": {"name": "etcd"}}});
    let fields = json!({"release": {"image": "1.33.4"}, "etcd": {"managementType": "Unmanaged", "unmanaged": unmanaged}});
    let cluster = Watched::new(api, "skewed", fields).await;
    let (api, namespace) = (&cluster.api, &cluster.key.namespace);
    cluster
        .says(
            "ValidConfiguration",
            false,
            "hold PEM under \"etcd-client-ca.crt\"",
        )
        .await;
    let pair = crate::Credential::new_authority("etcd", Timestamp::now()).unwrap();
    let entries = json!({"etcd-client-ca.crt": pair.certificate, "etcd-client.crt": pair.certificate, "etcd-client.key": pair.key});
    let secret =
        json!({"metadata": {"namespace": namespace, "name": "etcd"}, "stringData": entries});
    api.create::<Secret>(&object(secret)).await.unwrap();
    cluster.give_load_balancer("192.0.2.10").await;
    let api_server = async || {
        let pod = cluster
            .get::<Deployment>("kube-apiserver")
            .await
            .spec
            .unwrap()
            .template;
        pod.spec.unwrap().containers.remove(0)
    };
    assert!(
        api_server()
            .await
            .args
            .unwrap()
            .contains(&"--etcd-servers=https://etcd.example:2379".to_owned())
    );
    assert!(
        api.list::<StatefulSet>(Filter::namespace(&cluster.plane))
            .await
            .unwrap()
            .is_empty()
    );
    cluster
        .says("Available", false, "waiting for the API server")
        .await;

    let spec = json!({
        "clusterName": "skewed", "release": {"image": "1.30.3"},
        "management": {"upgradeType": "Replace"}, "platform": {"type": "None"},
    });
    let pool = json!({"metadata": {"namespace": namespace, "name": "old"}, "spec": spec});
    let pool: NodePool = api.create(&object(pool)).await.unwrap();
    cluster.edit(json!({"release": {"image": "1.34.3"}})).await;
    cluster
        .says("ValidReleaseImage", false, "NodePool old (1.30.3)")
        .await;
    assert_eq!(
        api_server().await.image.unwrap(),
        "registry.k8s.io/kube-apiserver:v1.33.4"
    );
    api.patch(&pool, json!({"spec": {"release": {"image": "1.31.4"}}}))
        .await
        .unwrap();
    cluster.says("ValidReleaseImage", true, "").await;
    assert_eq!(
        api_server().await.image.unwrap(),
        "registry.k8s.io/kube-apiserver:v1.34.3"
    );
}
