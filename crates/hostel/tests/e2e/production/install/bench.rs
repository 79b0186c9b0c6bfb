//! An API server with nothing behind it.

use hostel_reconcile::{Connection, Filter, Object};
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::PodSpec},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::ResourceExt;
use tokio::process::Command;

use super::OPERATOR;
use crate::harness::{Ran, program_under_test, run};

pub struct Bench {
    pub server: ApiServer,
    pub api: Connection,
    pub scratch: tempfile::TempDir,
}

/// `hostel` with no home, and no cluster but one that it is told of.
pub fn hostel() -> Command {
    let mut command = Command::new(program_under_test());
    command.env_clear().kill_on_drop(true);
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    // Nothing listens there, so `install` finds that it cannot check its bucket.
    command.env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
    command
}

impl Bench {
    pub async fn start() -> Self {
        let server = ApiServer::start(Options::default()).await;
        Self {
            api: Connection::new(server.client()),
            server,
            scratch: tempfile::tempdir().unwrap(),
        }
    }

    pub async fn hostel(&self, arguments: &str) -> Ran {
        let mut command = hostel();
        command.env("KUBECONFIG", self.server.kubeconfig_path());
        run(command.args(arguments.split_whitespace()), "").await
    }

    pub async fn has<K: Object>(&self, namespace: &str, name: &str) -> bool {
        self.api.get::<K>(namespace, name).await.unwrap().is_some()
    }

    pub async fn pod_spec(&self, namespace: &str) -> PodSpec {
        self.pod_spec_of(namespace, OPERATOR).await
    }

    pub async fn pod_spec_of(&self, namespace: &str, deployment: &str) -> PodSpec {
        let deployment = self.api.get::<Deployment>(namespace, deployment).await;
        deployment
            .unwrap()
            .unwrap()
            .spec
            .unwrap()
            .template
            .spec
            .unwrap()
    }

    /// The sorted names of all CRDs.
    pub async fn definitions(&self) -> Vec<String> {
        let all = self.api.list::<CustomResourceDefinition>(Filter::default());
        all.await
            .unwrap()
            .iter()
            .map(ResourceExt::name_any)
            .collect()
    }

    pub async fn definitions_become(&self, names: &[&str]) {
        eventually(&format!("the CRDs to be {names:?}"), || async {
            (self.definitions().await == names).then_some(())
        })
        .await;
    }
}
