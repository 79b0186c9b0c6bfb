//! A cluster on an imitation of AWS, whose instances are real nodes.

mod arm64;
mod hypervisor;
mod metadata;
mod spot;
mod upgrade;

use hostel_api::{conditions, node_pool::NodePool};
use hostel_local::{
    network::Network,
    supervisor::{Supervisor, Unit},
};
use hostel_reconcile::Filter;
use hostel_testkit::{
    aws::{Account, ECR_PASSWORD, FakeAws, Resource},
    eventually,
};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;
use serde_json::json;

use self::hypervisor::Hardware;
use crate::harness::{Host, Ran, run};

/// The local control plane has a private address, which the instances of the imitation do reach.
const CREATE: &str = "create cluster aws --name demo --private-control-plane --wait";

#[test]
fn instances_join_roll_and_leave_the_account_as_it_was() {
    Host::with_root(async |host| {
        on_aws(host, Hardware::Sandbox, async |aws| {
            life_of_a_cluster(host, aws).await
        })
        .await
    });
}

/// Runs `test` beside an operator whose AWS is the imitation, with an image and the issuers' bucket.
async fn on_aws(host: &Host, hardware: Hardware, test: impl AsyncFnOnce(&FakeAws)) {
    let aws = FakeAws::start().await;
    aws.account()
        .add_image(Account::FLATCAR, "Flatcar-stable-1.0.0-hvm", "2030-01-01");
    host.up("--no-operator").await;
    start_operator(host, &aws).await;
    let bucket = "-n kube-public create configmap oidc-storage-provider-s3-config --from-literal name=hostel-oidc --from-literal region=us-east-1";
    host.management().await.kubectl(bucket).await.ok();
    tokio::select! {
        () = test(&aws) => {}
        never = hypervisor::run(host, &aws, hardware) => match never {},
        never = metadata::serve(host, &aws) => match never {},
    }
}

async fn hostel(host: &Host, aws: &FakeAws, arguments: &str) -> Ran {
    run(host.command(arguments).envs(aws.environment()), "").await
}

fn live_instances(aws: &FakeAws) -> Vec<Resource> {
    aws.account()
        .all("instance")
        .filter(|it| it.is_live())
        .cloned()
        .collect()
}

async fn start_operator(host: &Host, aws: &FakeAws) {
    let mut unit = Unit::new("operator", host.program());
    unit.args = vec!["operator".to_owned()];
    let places = [
        ("HOSTEL_HOME", host.home.path()),
        ("HOSTEL_CACHE", host.toolchain.cache()),
    ];
    let places = places.map(|(name, path)| (name, path.display().to_string()));
    let variables = aws.environment().into_iter().chain(places);
    unit.env
        .extend(variables.map(|(name, value)| (name.to_owned(), value)));
    let mirror = format!("file://{}/mirror", host.scratch().display());
    unit.env
        .insert("HOSTEL_KUBERNETES_MIRROR".to_owned(), mirror);
    let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
    supervisor.ensure(&unit).await.unwrap();
}

async fn life_of_a_cluster(host: &Host, aws: &FakeAws) {
    let hostel = async |arguments: &str| hostel(host, aws, arguments).await;
    let live_instance = || Some(live_instances(aws)).filter(|it| it.len() == 1)?.pop();
    let image = aws.account().all("image").next().unwrap().id.clone();
    let management = host.management().await;
    let before = aws.snapshot();

    hostel("create cluster aws --name demo")
        .await
        .failed_with("could not reach the control plane");
    assert_eq!(aws.snapshot(), before);
    hostel(&format!(
        "{CREATE} --infra-id demo --node-pool-replicas 1 --timeout 4m"
    ))
    .await
    .ok();
    let guest = host.guest("demo").await;
    let serves_as = async |instance: &Resource, pod: &str| {
        assert_eq!(guest.ready_nodes(1).await, [instance.id.as_str()]);
        let node = guest
            .api
            .get::<Node>("", &instance.id)
            .await
            .unwrap()
            .unwrap();
        assert_eq!(node.labels()["topology.kubernetes.io/zone"], "us-east-1a");
        assert_eq!(
            node.labels()["node.kubernetes.io/instance-type"],
            instance.text("instanceType")
        );
        assert_eq!(
            node.spec.unwrap().provider_id.unwrap(),
            format!("aws:///us-east-1a/{}", instance.id)
        );
        assert_eq!(instance.text("imageId"), image);
        guest.start_pod(pod, &instance.id, "exec sleep 3600").await;
    };
    let first = live_instance().unwrap();
    serves_as(&first, "first").await;
    let cache = host.toolchain.cache().display();
    let installed = format!(
        "test ! -e /host{cache} && ls /host/opt/hostel/programs/kubernetes-*/bin /host/etc/systemd/system/multi-user.target.wants"
    );
    let installed = guest.exec("first", &installed).await.ok();
    assert!(
        installed.contains("kubelet") && installed.contains("hostel-node.service"),
        "{installed}"
    );

    // What a pod could read of the instance opens nothing any more.
    let refusal = hostel_agent::payload::fetch(&hypervisor::user_data(&first))
        .await
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("401"), "{refusal}");
    nodes_pull_from_ecr_only_when_asked(host, aws, &first).await;
    guest.kubectl("delete pod first").await.ok();

    // A restarted server reads the programs anew, which is no news for the pool.
    let token_version = async || {
        let tokens = Filter::labels(hostel_nodepool::tokens::TOKEN_SELECTOR);
        let tokens = management.api.list::<Secret>(tokens).await.unwrap();
        assert_eq!(tokens.len(), 1);
        tokens[0].resource_version()
    };
    let before_restart = token_version().await;
    host.kill("operator").await;

    // The pool keeps the image that it began with.
    let newer = aws
        .account()
        .add_image(Account::FLATCAR, "Flatcar-stable-2.0.0-hvm", "2031-01-01");
    let pool = management
        .api
        .list::<NodePool>(Filter::default())
        .await
        .unwrap()
        .remove(0);
    let larger = json!({"spec": {"platform": {"aws": {"instanceType": "m5.xlarge"}}}});
    aws.fail("RunInstances", "VcpuLimitExceeded", usize::MAX);
    management.api.patch(&pool, larger).await.unwrap();
    eventually("the pool to show the quota", || async {
        let status = management
            .api
            .get::<NodePool>("clusters", &pool.name_any())
            .await
            .ok()??
            .status?;
        let message = &conditions::find(&status.conditions, "AllMachinesReady")?.message;
        message
            .contains("over quota: RunInstances: VcpuLimitExceeded")
            .then_some(())
    })
    .await;
    aws.fail("RunInstances", "VcpuLimitExceeded", 0);
    let second = eventually("the pool to roll", || async {
        live_instance().filter(|it| it.has("instanceType", "m5.xlarge"))
    })
    .await;
    serves_as(&second, "second").await;
    assert_eq!(aws.account().all("instance").count(), 2);
    assert_eq!(token_version().await, before_restart);

    // Not even --force removes anything of a protected cluster.
    let (running, protect) = (
        aws.snapshot(),
        "annotate hostedcluster demo hostel.dev/protected",
    );
    management.kubectl(&format!("{protect}=true")).await.ok();
    let forced = hostel("destroy cluster aws --name demo --force").await;
    forced.failed_with("is protected");
    assert_eq!(aws.snapshot(), running);
    management.kubectl(&format!("{protect}-")).await.ok();

    // The machines of a pool that was forced out must go while the cluster's roles still open.
    management
        .kubectl("delete nodepools --all --cascade=orphan")
        .await
        .ok();
    assert_eq!(live_instance().map(|it| it.id), Some(second.id));
    hostel("destroy cluster aws --name demo").await.ok();
    aws.account().remove("image", &newer);
    assert_eq!(aws.snapshot(), before);
}

/// Runs the kubelet's credential provider as the node has it set up. No image is pulled.
async fn nodes_pull_from_ecr_only_when_asked(host: &Host, aws: &FakeAws, instance: &Resource) {
    let flag =
        "cat /host/proc/*/cmdline | tr '\\0' '\\n' | grep -m1 'credential-providers[.]json$'";
    let config = host
        .guest("demo")
        .await
        .exec("first", &format!("cat /host$({flag})"))
        .await
        .json();
    let args: Vec<String> = serde_json::from_value(config["providers"][0]["args"].clone()).unwrap();
    let registry = "123456789012.dkr.ecr.us-east-1.amazonaws.com";
    let request = json!({"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "image": format!("{registry}/app:1")}).to_string();
    let ask = async || {
        run(
            host.command(&args.join(" "))
                .env("AWS_ENDPOINT_URL_ECR", aws.endpoint()),
            &request,
        )
        .await
    };

    // The metadata service now takes this machine for the instance.
    let gateway = Network::load(&host.home).unwrap().unwrap().gateway();
    hypervisor::edit(aws, &instance.id, |it| {
        it.fields[metadata::ALIAS] = json!(gateway)
    });
    ask().await.failed_with("403 Forbidden");
    hostel(host, aws, "create iam aws --infra-id demo --ecr-pull")
        .await
        .ok();
    hostel(host, aws, "create iam aws --infra-id demo")
        .await
        .ok();
    assert_eq!(
        ask().await.json()["auth"][registry]["password"],
        ECR_PASSWORD
    );
}
