//! Every shell and JSON block, in the order in which the test takes them on one home.
//!
//! A YAML block needs no entry unless it cannot be checked, and neither does a block of only `cargo` and `scripts/` commands.

use super::step::{
    Step,
    Why::{self, DoneBy, Needs},
    on,
};

const AWS_CLUSTER: Why =
    DoneBy("hostel/tests/e2e/aws: instances_join_roll_and_leave_the_account_as_it_was");
const PODS: Why = DoneBy(
    "hostel/tests/e2e/production: a_cluster_of_pods_serves_through_upgrade_losses_and_renewal",
);
const SCALER: Why = DoneBy(
    "hostel/tests/e2e/standalone_scaler.rs: it_takes_instascale_s_place_and_survives_being_killed",
);
const RESTORE: Why =
    DoneBy("hostel/tests/e2e/backup.rs: a_cluster_comes_back_with_its_objects_and_its_node");
const ENGINE: Why = Needs("a container engine");

pub fn steps() -> Vec<Step> {
    let parts = [offline, with_the_operator, without_it, elsewhere];
    parts.into_iter().flat_map(|part| part()).collect()
}

fn offline() -> Vec<Step> {
    vec![
        on("docs/guides/plan.md", "$ hostel plan -f examples/plan/after"),
        on("docs/guides/plan.md", "$ hostel plan -f cluster.yaml")
            .given(
                "hostel create cluster local --name demo --node-pool-replicas=-1 --render > cluster.yaml
                 sed s/1.34.3/1.33.4/ cluster.yaml > live.yaml",
            )
            .with("cluster.yaml", "cluster.yaml --from live.yaml"),
        on("docs/guides/plan.md", "\"pools\"")
            .by("hostel plan -f examples/plan/after/web.yaml --from examples/plan/before -o json"),
        on("examples/plan/before/fleet.yaml", ""),
        on("docs/reference/tuning-profiles.md", "hostel tuning render")
            .given("cp examples/tuning-hugepages.yaml tuned.yaml; mkdir -p stock")
            .with("/usr/lib/tuned", "stock")
            .then("grep hugepages=128 printed"),
    ]
}

fn with_the_operator() -> Vec<Step> {
    vec![
        on("docs/reference/commands.md", "export KUBECONFIG")
            .with("~/.local/share/hostel", "$HOSTEL_HOME")
            .then("grep '^demo ' printed"),
        on("docs/reference/commands.md", "$ hostel status")
            .output_varies()
            .then("grep '^cluster clusters/demo  Ready  1.34.3  Local  https://' printed"),
        on("docs/reference/commands.md", "hostel create cluster local")
            .then("kubectl apply --dry-run=server -f edge.yaml"),
        on("docs/reference/commands.md", "hostel create kubeconfig")
            .then("kubectl --kubeconfig dev.kubeconfig get nodes -o name | grep node/dev-"),
        on("docs/reference/commands.md", "hostel destroy nodepool")
            .except("hostel destroy cluster aws", AWS_CLUSTER),
        on("docs/reference/commands.md", "hostel load image")
            .given("cp \"$AN_IMAGE\" app.tar")
            .except("docker save", ENGINE),
        on("docs/internals/local.md", "hostel load image")
            .given("gzip < \"$AN_IMAGE\" > app.tar.gz")
            .except("docker save", ENGINE),
        on("docs/reference/node-pools.md", "scale nodepool batch")
            // The page's pool, but simulated: five real nodes would take minutes.
            .given("sed 's/{type: Local}/{type: Local, local: {simulated: true}}/' page.yaml > pool.yaml")
            .then(
                "grep 'spec.replicas: 5 -> 2' printed
                 kubectl delete -f pool.yaml",
            ),
        on("docs/reference/machines.md", "kubectl get cluster-api").with(
            "demo-3f1c9-a07b2",
            "$(kubectl get machines -n clusters-demo -o jsonpath='{.items[0].metadata.name}')",
        ),
        on("docs/guides/bring-your-own-nodes.md", "hostel node invite").then("grep 192.0.2.21 rack-1.json"),
        on("docs/guides/bring-your-own-nodes.md", "delete machine"),
        on("docs/guides/backup.md", "hostel backup")
            .except("hostel restore -f demo.tar.gz    ", RESTORE)
            .except("hostel restore -f demo.tar.gz --replace", RESTORE)
            .then("tar -xzf demo.tar.gz; sha256sum -c SHA256SUMS"),
        on("docs/guides/workloads.md", "annotate hostedcluster"),
        on("docs/guides/access.md", "hostel logs").then("grep auditID printed"),
        on("docs/guides/access.md", "--user alice").except("hostel rotate", DoneBy("hostel/tests/e2e/team/mod.rs: a_team_gets_in_and_its_workloads_find_what_they_expect")).then("kubectl --kubeconfig alice.kubeconfig auth whoami | grep team-a"),
        on("docs/guides/production.md", "podman build")
            .except("podman", ENGINE)
            .then("kubectl --kubeconfig team-a.kubeconfig get namespace default; hostel destroy cluster --name team-a"),
    ]
}

/// Other tests follow what these objects lead to. Here they would only start nodes and control planes.
fn without_it() -> Vec<Step> {
    vec![
        on("docs/guides/tuning.md", "hostel tuning render").given("hostel up --no-operator"),
        on("examples/tuning-hugepages.yaml", ""),
        on("examples/tuning-performance.yaml", ""),
        on("examples/tuning-sysctl.yaml", ""),
        on("examples/cluster.yaml", ""),
        on("examples/in-place.yaml", ""),
        on("examples/node-config.yaml", ""),
        on("examples/numa/pool.yaml", ""),
        on("examples/numa/topology.yaml", ""),
        on("docs/guides/numa.md", "hostel numa show"),
        on("docs/guides/numa.md", "hostel numa operator"),
        on("docs/guides/production.md", "hostel:0.2.0")
            .then("kubectl -n hostel get deployment hostel-operator -o wide | grep hostel:0.2.0"),
        on("docs/guides/production.md", "--shards east,west").then("grep 'team-a .* east' printed"),
        on("docs/guides/production.md", "--controllers scaler,numa").given("hostel install --reset --image a:1"),
        on("docs/reference/security.md", "watch-limit-mib"),
        // The management plane has an installation by now.
        on("docs/guides/production.md", "helm install").given("export KUBECONFIG=demo.kubeconfig"),
        on("docs/guides/scaler-standalone.md", "instascale-config --from-literal")
            .given("echo dummy > token")
            .except("hostel scaler", SCALER),
        on("docs/reference/aws-machines.md", "create configmap"),
        on("docs/guides/aws.md", "hostel create infra aws")
            .on_aws()
            .then("grep vpc- infra.json"),
        on("docs/guides/aws.md", "hostel create iam aws")
            .on_aws()
            .then("grep role/prod-1-node-pool iam.json"),
        on("docs/guides/aws.md", "\"vpcID\"")
            .on_aws()
            .by("hostel create cluster aws --name prod --infra-json block.json --iam-json iam.json --node-pool-replicas 1 --render")
            .then("grep subnet-0123456789abcdef0 printed; kubectl apply --dry-run=server -f printed"),
        on("README.md", "hostel down --purge").then("test ! -e \"$HOSTEL_HOME\""),
    ]
}

fn elsewhere() -> Vec<Step> {
    vec![
        on("examples/scaling/README.md", "").not_run(DoneBy(
            "hostel/tests/e2e/scaling/mod.rs: simulated_gpus_serve_the_walk_through_and_instascales_examples",
        )),
        on("docs/guides/sleep.md", "hostel sleep").not_run(DoneBy("hostel/tests/e2e/policies/sleep.rs: a_cluster_sleeps_without_its_nodes_and_gets_them_back")),
        on("docs/guides/policies.md", "--take-over").not_run(DoneBy("hostel/tests/e2e/policies/backups.rs: a_fleet_comes_back_from_s3_with_its_nodes")),
        on("docs/guides/rotation.md", "hostel rotate").not_run(DoneBy("hostel/tests/e2e/team/rotation.rs: every_credential_is_rotated_while_the_operator_crashes")),
        on("docs/guides/aws.md", "hostel create bucket aws").not_run(AWS_CLUSTER),
        on("docs/guides/aws.md", "\"Statement\"").not_run(DoneBy("aws/tests/it: the_documented_policy_is_exactly_what_is_called")),
        on("docs/guides/bring-your-own-nodes.md", "hostel node join").not_run(DoneBy(
            "hostel/tests/e2e/own_machine.rs: an_invited_machine_joins_runs_pods_and_goes_with_its_pool",
        )),
        on("examples/vm/realtime.yaml", "kubectl apply").not_run(DoneBy(
            "hostel/tests/e2e/vm/performance.rs: a_performance_profile_reaches_a_real_kernel",
        )),
        on("docs/reference/control-planes.md", "hostel create cluster").not_run(DoneBy(
            "hostel/tests/e2e/commands.rs: clusters_and_pools_are_created_shown_and_destroyed",
        )),
        on("docs/reference/control-planes.md", "delete pvc").not_run(PODS),
        on("docs/guides/install.md", "HOSTEL_PROGRAMS=").not_run(Needs("a Kubernetes release that hostel does not pin")),
        on("docs/guides/scaler-standalone.md", "--template").not_run(SCALER),
        on("docs/guides/kueue.md", "").not_run(DoneBy("hostel/tests/e2e/scaling/kueue.rs: real_kueue_gets_its_nodes_by_the_guide")),
    ]
}
