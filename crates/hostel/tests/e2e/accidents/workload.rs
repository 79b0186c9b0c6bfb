//! A cluster that is destroyed and restored while an AppWrapper runs in it.

use std::{fs, path::Path};

use hostel_api::{capacity_policy, node_pool::NodePool};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use kube::ResourceExt;
use serde_json::json;

use super::victim::Victim;
use crate::harness::run;

impl Victim<'_> {
    pub async fn keeps_a_workloads_pool(&self, upstream: &Path) {
        let (management, guest, name) = (self.management, self.guest, self.name);
        let crd = upstream.join("crds/appwrappers.workload.codeflare.dev.v1beta1.yaml");
        guest.apply(fs::read_to_string(crd).unwrap()).await;
        let policy = include_str!("../../../../../examples/scaling/policy.yaml")
            .replace("clusterName: demo", &format!("clusterName: {name}"))
            .replace(
                "1.34.3",
                self.manifest().await["spec"]["release"]["image"]
                    .as_str()
                    .unwrap(),
            );
        let mut apply = management.command("-n clusters apply -f -");
        run(&mut apply, &policy).await.ok();
        let established = "wait crd/appwrappers.workload.codeflare.dev --for condition=Established";
        guest.kubectl(established).await.ok();
        let pods = json!({"replicas": 1, "requests": {"cpu": "1"}});
        guest
            .apply(json!({
                "apiVersion": "workload.codeflare.dev/v1beta1", "kind": "AppWrapper",
                "metadata": {"name": "train", "labels": {"orderedinstance": "m5.xlarge"}},
                "spec": {"resources": {"GenericItems": [{"custompodresources": [pods]}]}},
            }))
            .await;
        let set_state = async |state: &str| {
            let condition =
                json!({"type": "Backoff", "status": "True", "message": "Insufficient resources"});
            let status = json!({"status": {"state": state, "conditions": [condition]}});
            let mut patch =
                guest.command("patch appwrapper train --subresource status --type merge -p");
            run(patch.arg(status.to_string()), "").await.ok();
        };
        let state = r"jsonpath={.metadata.annotations.hostel\.dev/capacity-state}";
        let pools = async || {
            let pools = management
                .api
                .list::<NodePool>(Filter::labels(capacity_policy::LABEL));
            Vec::from_iter(pools.await.unwrap().iter().map(ResourceExt::name_any))
        };
        set_state("Pending").await;
        let provisioned = format!("wait appwrapper/train --timeout 2m --for {state}=Provisioned");
        guest.kubectl(&provisioned).await.ok();
        set_state("Running").await;
        let held = pools().await;

        self.hostel(&format!("backup --name {name} -f busy.tar.gz"))
            .await
            .ok();
        self.hostel(&format!("destroy cluster --name {name}"))
            .await
            .ok();
        self.hostel("restore -f busy.tar.gz --timeout 3m")
            .await
            .ok();
        assert_eq!(pools().await, held);
        management.settled_pool(&held[0], 1).await;
        let told = guest
            .kubectl(&format!("get appwrapper/train -o {state}"))
            .await;
        assert_eq!(told.ok(), "Provisioned");

        // The scaler is at work again.
        set_state("Completed").await;
        eventually("the pool to go", || async {
            pools().await.is_empty().then_some(())
        })
        .await;
    }
}
