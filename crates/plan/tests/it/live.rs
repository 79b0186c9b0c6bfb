//! Plans against a real API server.

use hostel_api::{
    capi::{Machine, MachineDeployment},
    keys, names,
    node_pool::NodePool,
};
use hostel_plan::{Baseline, Plan};
use hostel_reconcile::Connection;
use hostel_testkit::{ApiServer, eventually};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::fixtures::*;

struct Site {
    server: &'static ApiServer,
    namespace: String,
}

impl Site {
    async fn with(objects: &[Value]) -> Self {
        let server = ApiServer::shared().await;
        let namespace = server.namespace("plan").await;
        let site = Self { server, namespace };
        site.apply(objects).await;
        site
    }

    async fn apply(&self, objects: &[Value]) {
        self.server
            .apply_yaml(&self.namespace, &text(objects))
            .await;
    }

    async fn plan(&self, objects: &[Value]) -> Plan {
        let (client, writes) = self.server.counting_client();
        let input = input(objects, &self.namespace);
        let baseline = Baseline::live(&Connection::new(client), &input)
            .await
            .unwrap();
        assert_eq!(writes.count(), 0);
        plan_against(&baseline, &input)
    }

    fn pools(&self) -> Api<NodePool> {
        Api::namespaced(self.server.client(), &self.namespace)
    }
}

#[tokio::test]
async fn what_was_applied_plans_as_nothing() {
    let uses = pool(json!({"config": [{"name": "k"}]}));
    let objects = [cluster(json!({})), kernel_arguments("k", &["quiet"]), uses];
    let site = Site::with(&objects).await;
    expect(&site.plan(&objects).await, ("none", 0, 0), "");
    let edited = site.plan(&[kernel_arguments("k", &["nosmt"])]).await;
    expect(&edited, ("replace", 4, 4), "kernel argument quiet removed");
    let orphan = named("b", pool(json!({"clusterName": "typo"})));
    expect(
        &site.plan(&[orphan]).await,
        ("invalid", 0, 0),
        "typo does not exist",
    );
}

#[tokio::test]
async fn only_fields_that_were_applied_are_removed() {
    let site = Site::with(&[cluster(json!({}))]).await;
    let labelled = pool(json!({"nodeLabels": {"applied": "1"}}));
    let by_hand = Patch::Merge(json!({"spec": {"nodeLabels": {"patched": "1"}}}));
    let server_side = PatchParams::apply("kubectl");
    site.pools()
        .patch("a", &server_side, &Patch::Apply(&labelled))
        .await
        .unwrap();
    let annotation =
        json!({"kubectl.kubernetes.io/last-applied-configuration": labelled.to_string()});
    let client_side = patched(
        labelled,
        json!({"metadata": {"name": "b", "annotations": annotation}}),
    );
    let client_side = serde_json::from_value(client_side).unwrap();
    site.pools()
        .create(&Default::default(), &client_side)
        .await
        .unwrap();

    for name in ["a", "b"] {
        site.pools()
            .patch(name, &Default::default(), &by_hand)
            .await
            .unwrap();
        let plan = site
            .plan(&[named(name, pool(json!({"nodeLabels": {"new": "1"}})))])
            .await;
        expect(&plan, ("update", 4, 0), "nodeLabels.applied: 1 -> unset");
        assert!(!plan.to_string().contains("patched"), "{plan}");
    }
}

/// The node pool controller runs, and its MachineDeployment shows whether a rollout began.
#[tokio::test]
async fn the_controller_does_what_was_predicted() {
    let status = json!({"kubeconfig": {"name": "k"}, "ignitionEndpoint": "ignition.example:443"});
    let ready = patched(
        cluster(json!({"infraID": "demo"})),
        json!({"status": status}),
    );
    let site = Site::with(&[ready, kernel_arguments("k", &["quiet"])]).await;
    let home = names::control_plane_namespace(&site.namespace, "demo");
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": home}});
    let ca = secret(keys::IGNITION_CA_SECRET, "tls.crt", "a certificate");
    site.server.apply_yaml(&home, &text(&[namespace, ca])).await;
    let controller = tokio::spawn(hostel_nodepool::run(Connection::new(site.server.client())));

    let deployments = Api::<MachineDeployment>::namespaced(site.server.client(), &home);
    let apply = async |object: &Value| {
        let params = PatchParams::apply("kubectl");
        let applied = site
            .pools()
            .patch("a", &params, &Patch::Apply(object))
            .await
            .unwrap();
        let generation = applied.metadata.generation;
        eventually("the controller to see the pool", || async {
            let conditions = site.pools().get("a").await.ok()?.status?.conditions;
            conditions
                .iter()
                .find(|it| it.observed_generation == generation)?;
            Some(deployments.get("a").await.ok()?.spec.template.spec)
        })
        .await
    };
    let mut spec = pool(json!({}));
    let mut machine = apply(&spec).await;
    let first = machine.clone();
    for (change, outcome, rolls) in [
        (
            json!({"nodeLabels": {"tier": "web"}}),
            ("update", 4, 0),
            false,
        ),
        (json!({"replicas": 3}), ("scale", 1, 0), false),
        (json!({"config": [{"name": "k"}]}), ("replace", 3, 3), true),
        (
            json!({"config": [{"name": "typo"}]}),
            ("invalid", 0, 0),
            false,
        ),
        // The nodes never left the last good revision.
        (json!({"config": [{"name": "k"}]}), ("none", 0, 0), false),
        (json!({"pausedUntil": "true"}), ("update", 0, 0), false),
        (
            json!({"release": {"image": "1.34.2"}}),
            ("replace", 3, 3),
            false,
        ),
        (json!({"pausedUntil": null}), ("replace", 3, 3), true),
    ] {
        spec = patched(spec, json!({"spec": change}));
        expect(&site.plan(&[spec.clone()]).await, outcome, "");
        let next = apply(&spec).await;
        assert_eq!(next.bootstrap != machine.bootstrap, rolls, "{change}");
        machine = next;
    }

    // Taking the changes back spares a machine that still has the first revision.
    let mut old = Machine::new("old", first);
    old.metadata.annotations =
        Some([(keys::NODE_POOL.into(), format!("{}/a", site.namespace))].into());
    let machines = Api::namespaced(site.server.client(), &home);
    machines.create(&Default::default(), &old).await.unwrap();
    expect(
        &site.plan(&[pool(json!({"replicas": 3}))]).await,
        ("replace", 2, 2),
        "a rollout is already stuck: Machine old",
    );
    // The pool's template is the new one, and only that Machine shows that the rollout is unfinished.
    apply(&patched(
        spec.clone(),
        json!({"spec": {"pausedUntil": "true"}}),
    ))
    .await;
    expect(
        &site.plan(&[spec]).await,
        ("replace", 3, 3),
        "the pause had stopped",
    );

    // The pool goes without its finalizer, and a new one of its name would take over that Machine.
    controller.abort();
    let released = Patch::Merge(json!({"metadata": {"finalizers": null}}));
    let (pools, params) = (site.pools(), PatchParams::default());
    pools.patch("a", &params, &released).await.unwrap();
    pools.delete("a", &Default::default()).await.unwrap();
    let same = site.plan(&[pool(json!({}))]).await;
    expect(&same, ("create", 4, 0), "takes over");
    let other = site.plan(&[pool(json!({"config": [{"name": "k"}]}))]).await;
    expect(&other, ("replace", 1, 1), "another configuration");
}

#[tokio::test]
async fn a_pool_is_invalid_while_its_clusters_pull_secret_cannot_be_used() {
    let site = Site::with(&[
        cluster(json!({"pullSecret": {"name": "pull"}})),
        pool(json!({})),
    ])
    .await;
    let upgrade = pool(json!({"release": {"image": "1.34.2"}}));
    for (key, outcome) in [
        ("misspelt", ("invalid", 0, 0)),
        (".dockerconfigjson", ("replace", 4, 4)),
    ] {
        let plan = site
            .plan(&[upgrade.clone(), secret("pull", key, "{}")])
            .await;
        expect(&plan, outcome, "pull");
    }
    expect(
        &site.plan(&[upgrade]).await,
        ("invalid", 0, 0),
        "Secret pull",
    );
}
