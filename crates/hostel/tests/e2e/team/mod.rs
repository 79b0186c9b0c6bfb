//! What a team needs of the cluster that it is handed. The stages share one cluster.

pub mod access;
mod metrics;
mod policies;
pub mod rotation;
pub mod settings;
mod sign_in;
mod state;

use hostel_api::{conditions, hosted_cluster::HostedCluster};
use hostel_testkit::eventually;
use serde_json::Value;

use crate::harness::{Cluster, Host, Ran};

/// A hosted cluster of namespace `clusters`, on either runtime.
pub struct Hosted<'a> {
    pub host: &'a Host,
    pub management: &'a Cluster,
    pub name: &'a str,
}

impl Hosted<'_> {
    pub async fn hostel(&self, arguments: &str) -> Ran {
        let (name, kubeconfig) = (self.name, self.management.kubeconfig.display());
        self.host
            .hostel(&format!(
                "{arguments} --name {name} --kubeconfig {kubeconfig}"
            ))
            .await
    }

    /// The cluster by what `create kubeconfig` prints with `flags`.
    pub async fn as_user(&self, user: &str, flags: &str) -> Cluster {
        self.host
            .cluster(
                user,
                &self
                    .hostel(&format!("create kubeconfig {flags}"))
                    .await
                    .ok(),
            )
            .await
    }

    pub async fn patch(&self, patch: Value) {
        crate::workload::patch(
            self.management,
            &format!("-n clusters hostedcluster {}", self.name),
            patch,
        )
        .await;
    }

    pub async fn object(&self) -> HostedCluster {
        self.management
            .api
            .get("clusters", self.name)
            .await
            .unwrap()
            .unwrap()
    }

    pub async fn says(&self, kind: &str, status: bool, words: &str) -> String {
        eventually(&format!("{kind}={status} with {words:?}"), || async {
            let all = self.object().await.status?.conditions;
            let message = conditions::find(&all, kind)?.message.clone();
            (conditions::is_true(&all, kind) == status && message.contains(words))
                .then_some(message)
        })
        .await
    }
}

pub async fn is_refused(cluster: &Cluster) {
    eventually("the credentials to be refused", || async {
        cluster
            .kubectl("get --raw /api")
            .await
            .stderr
            .contains("must be logged in")
            .then_some(())
    })
    .await;
}

/// Runs `test` on the cluster that `hostel up` makes with `flags`.
fn on_a_local_cluster(flags: &str, test: impl AsyncFnOnce(&Hosted) + Send) {
    Host::with_root(async |host| {
        host.up(flags).await;
        test(&Hosted {
            host,
            management: &host.management().await,
            name: "demo",
        })
        .await;
    });
}

#[test]
fn a_team_gets_in_and_its_workloads_find_what_they_expect() {
    on_a_local_cluster("", async |hosted| {
        access::kubeconfigs_are_limited_audited_and_revoked(hosted).await;
        let guest = hosted.as_user("admin", "").await;
        policies::are_enforced(hosted, &guest).await;
        state::outlives_a_rollout(hosted, &guest).await;
    });
}

#[test]
#[ignore = "takes minutes"]
fn settings_are_tried_out_and_all_credentials_are_rotated_at_once() {
    on_a_local_cluster("--nodes 1", async |hosted| {
        let guest = hosted.as_user("admin", "").await;
        let process = async || hosted.host.pid("kube-apiserver.clusters-demo").await;
        settings::refused_ones_change_nothing(hosted, process).await;
        settings::accepted_ones_take_effect(hosted, &guest).await;
        rotation::all_at_once(hosted, &guest).await;
    });
}
