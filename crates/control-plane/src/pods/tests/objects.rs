//! What the runtime makes, and in which order.

use k8s_openapi::api::core::v1::{PodTemplateSpec, ServiceAccount};
use kube::{Api, api::PostParams};

use super::*;

/// One plane of a runtime, with no controller.
struct Bench {
    api: Connection,
    runtime: PodRuntime,
    writes: hostel_testkit::Writes,
    cluster: HostedCluster,
    keys: Keys,
}

impl Bench {
    async fn new(name: &str, fields: Value) -> Self {
        let server = ApiServer::shared().await;
        let (client, writes) = server.counting_client();
        let options = PodOptions {
            node_address: Some("192.0.2.1".to_owned()),
            ..options()
        };
        let mut cluster = fixtures::cluster(fields);
        cluster.metadata.name = Some(name.to_owned());
        let api = Connection::new(server.client());
        api.create(&crate::controller::objects::namespace(&cluster))
            .await
            .unwrap();
        let runtime = PodRuntime::new(Connection::new(client), options);
        Self {
            api,
            runtime,
            writes,
            cluster,
            keys: Keys::default(),
        }
    }

    fn plane(&self) -> Plane {
        Plane::of(&self.cluster, None).unwrap()
    }

    async fn pass(&mut self) -> Vec<ComponentState> {
        let plane = self.plane();
        let site = self.runtime.site(&plane).await.unwrap();
        let mut states = Vec::new();
        for component in described(&self.cluster, &site, &mut self.keys) {
            states.push(self.runtime.run(&plane, &component).await.unwrap());
        }
        states
    }

    async fn members(&self) -> Vec<StatefulSet> {
        self.api
            .list(Filter::namespace(self.plane().name))
            .await
            .unwrap()
    }

    /// Makes a pod of `template`, if the namespace's security level admits it.
    async fn start(&self, name: &str, template: PodTemplateSpec) {
        let namespace = self.plane().name;
        let account = json!({"metadata": {"namespace": namespace, "name": "default"}});
        self.api
            .ensure::<ServiceAccount>(&object(account))
            .await
            .unwrap();
        let mut pod = Pod {
            metadata: template.metadata.unwrap(),
            spec: template.spec,
            status: None,
        };
        pod.metadata.name = Some(name.to_owned());
        let pods = Api::namespaced(self.api.client().clone(), &namespace);
        if self
            .api
            .get::<Pod>(&namespace, name)
            .await
            .unwrap()
            .is_none()
        {
            pods.create(&PostParams::default(), &pod).await.unwrap();
        }
    }

    async fn report_members_ready(&self) {
        for set in self.members().await {
            let (plane, name) = (self.plane().name, set.name_any());
            self.start(&format!("{name}-0"), set.spec.clone().unwrap().template)
                .await;
            let claim = self
                .api
                .get::<PersistentVolumeClaim>(&plane, &name)
                .await
                .unwrap()
                .unwrap();
            self.api
                .patch(&claim, json!({"spec": {"volumeName": name}}))
                .await
                .unwrap();
            let status = json!({"observedGeneration": set.metadata.generation, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1});
            self.api
                .patch_subresource(&set, "status", json!({"status": status}))
                .await
                .unwrap();
            eventually("the runtime to see the member run", || async {
                (self.runtime.member_state(&self.plane(), &name) == ComponentState::Running)
                    .then_some(())
            })
            .await;
        }
    }
}

#[tokio::test]
async fn restricted_pods_settle_and_members_restart_one_at_a_time() {
    let mut bench = Bench::new("rolled", json!({"platform": on_aws()})).await;
    let plane = bench.plane().name;
    assert_eq!(bench.pass().await.len(), 8);
    for deployment in bench.runtime.deployments.in_namespace(&plane) {
        bench
            .start(
                &deployment.name_any(),
                deployment.spec.clone().unwrap().template,
            )
            .await;
    }
    bench.report_members_ready().await;
    assert_eq!(
        bench.pass().await[..3],
        [const { ComponentState::Running }; 3]
    );
    assert_eq!(bench.runtime.budgets.in_namespace(&plane).len(), 6);
    bench.writes.take();
    bench.pass().await;
    assert_eq!(bench.writes.take(), [""; 0]);

    bench
        .cluster
        .spec
        .other
        .insert("nodeSelector".to_owned(), json!({"tier": "planes"}));
    for expected in [[2, 1, 1], [2, 2, 1], [2, 2, 2]] {
        bench.pass().await;
        bench.pass().await;
        let members = bench.members().await;
        let generations: Vec<_> = members
            .iter()
            .map(|it| it.metadata.generation.unwrap())
            .collect();
        assert_eq!(generations, expected);
        bench.report_members_ready().await;
    }
}

#[tokio::test]
async fn a_lone_member_that_lost_its_volume_does_not_start_empty() {
    let mut bench = Bench::new(
        "lone",
        json!({"controllerAvailabilityPolicy": "SingleReplica"}),
    )
    .await;
    let plane = bench.plane().name;
    bench.pass().await;
    bench.report_members_ready().await;
    assert_eq!(bench.pass().await.len(), 5);
    assert!(bench.runtime.budgets.in_namespace(&plane).is_empty());

    let (runtime, claims) = (&bench.runtime, &bench.runtime.claims);
    let claim = claims.get(&plane, "etcd-0").unwrap();
    runtime
        .management
        .patch(claim.as_ref(), json!({"metadata": {"finalizers": null}}))
        .await
        .unwrap();
    runtime.management.delete(claim.as_ref()).await.unwrap();
    let state = bench.pass().await.remove(0);
    assert!(
        matches!(&state, ComponentState::Down(why) if why.contains("hostel restore")),
        "{state:?}"
    );
    assert!(bench.runtime.claims.in_namespace(&plane).is_empty());
}

#[tokio::test]
async fn node_ports_stay_where_they_were_published() {
    let fixed =
        json!({"type": "NodePort", "nodePort": {"address": "nodes.example", "port": 30007}});
    let bench = Bench::new(
        "fixed",
        json!({"services": services(fixed, json!({"type": "Route"}))}),
    )
    .await;
    let site = bench.runtime.site(&bench.plane()).await.unwrap();
    assert_eq!(site.api_server.published.to_string(), "nodes.example:30007");
    assert_eq!(site.tunnel.published.host, "nodes.example");

    for (name, earlier, kept) in [("restored", 30008, true), ("crowded", 30007, false)] {
        let mut bench = Bench::new(name, json!({})).await;
        let plane = Plane {
            earlier_port: Some(earlier),
            ..bench.plane()
        };
        let site = bench.runtime.site(&plane).await.unwrap();
        assert_eq!(site.api_server.published.port == earlier, kept);
        bench.runtime.options.node_address = None;
        assert_eq!(bench.runtime.site(&plane).await.unwrap(), site);
    }
}
