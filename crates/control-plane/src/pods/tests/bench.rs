//! One plane of a runtime, with no controller.

use k8s_openapi::api::core::v1::{PodTemplateSpec, ServiceAccount};
use kube::{Api, api::PostParams};

use super::*;

pub(super) struct Bench {
    pub api: Connection,
    pub runtime: PodRuntime,
    pub writes: hostel_testkit::Writes,
    pub cluster: HostedCluster,
    keys: Keys,
}

impl Bench {
    pub async fn new(name: &str, fields: Value) -> Self {
        Self::on(ApiServer::shared().await, name, fields).await
    }

    pub async fn on(server: &ApiServer, name: &str, fields: Value) -> Self {
        let (client, writes) = server.counting_client();
        let options = PodOptions {
            node_address: Some("192.0.2.1".to_owned()),
            ..options()
        };
        let mut cluster = fixtures::cluster(fields);
        cluster.metadata.name = Some(name.to_owned());
        let api = Connection::new(server.client());
        api.create(&crate::objects::namespace(&cluster))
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

    pub fn plane(&self) -> Plane {
        Plane::of(&self.cluster, None).unwrap()
    }

    pub async fn pass(&mut self) -> Vec<ComponentState> {
        let plane = self.plane();
        let site = self.runtime.site(&plane).await.unwrap();
        let mut states = Vec::new();
        for component in described(&self.cluster, &site, &mut self.keys) {
            states.push(self.runtime.run(&plane, &component).await.unwrap());
        }
        states
    }

    pub async fn members(&self) -> Vec<StatefulSet> {
        self.api
            .list(Filter::namespace(self.plane().name))
            .await
            .unwrap()
    }

    /// Makes a pod of `template`, if the namespace's security level admits it.
    pub async fn start(&self, name: &str, template: PodTemplateSpec) {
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

    pub async fn report_members_ready(&self) {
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
