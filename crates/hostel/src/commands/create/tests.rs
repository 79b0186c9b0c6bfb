use clap::Parser;
use hostel_reconcile::ObjectKey;
use serde_json::{Value, json};

use super::{On, cluster, kubeconfig};

#[derive(Parser)]
struct CreateCluster {
    #[command(subcommand)]
    on: On<cluster::Flags, super::aws::ClusterFlags>,
}

fn render(arguments: &str) -> anyhow::Result<Vec<Value>> {
    let words = ["create"]
        .into_iter()
        .chain(arguments.split(' '))
        .chain(["--render"]);
    let (flags, nodes, _) = CreateCluster::try_parse_from(words)?.on.split();
    Ok(serde_saphyr::from_multiple(
        &flags.submit.rendered(&flags.manifests(nodes)?)?,
    )?)
}

fn kinds(objects: &[Value]) -> Vec<&str> {
    objects
        .iter()
        .map(|object| object["kind"].as_str().unwrap())
        .collect()
}

#[test]
fn flags_land_in_their_fields() {
    let flags = "--release-image v1.33.4 --node-pool-replicas 3 --simulated --instance-type m5.xlarge --service-cidr 10.96.0.0/16 --pausedUntil true --labels a=1 --auto-repair";
    let objects = render(&format!("local --name dev -n team {flags}")).unwrap();
    assert_eq!(kinds(&objects), ["Namespace", "HostedCluster", "NodePool"]);
    let (cluster, pool) = (&objects[1], &objects[2]["spec"]);
    assert_eq!(
        cluster["metadata"],
        json!({"namespace": "team", "name": "dev", "labels": {"a": "1"}})
    );
    assert_eq!(
        cluster["spec"]["networking"]["serviceNetwork"],
        json!([{"cidr": "10.96.0.0/16"}])
    );
    assert_eq!(
        [&cluster["spec"]["pausedUntil"], &pool["pausedUntil"]],
        ["true", "true"]
    );
    assert_eq!(
        pool["platform"],
        json!({"type": "Local", "local": {"simulated": true, "instanceType": "m5.xlarge"}})
    );
    assert_eq!(
        pool["management"],
        json!({"upgradeType": "Replace", "autoRepair": true})
    );
    assert_eq!(
        (&pool["replicas"], &pool["release"]["image"]),
        (&json!(3), &json!("v1.33.4"))
    );
}

#[test]
fn only_a_local_cluster_defaults_to_the_pinned_version() {
    for (platform, version) in [("local", "1.34.3"), ("none", "1.36.4")] {
        for object in &render(&format!("{platform} --name a")).unwrap()[1..] {
            assert_eq!(object["spec"]["release"]["image"], version);
        }
    }
}

#[test]
fn brought_machines_update_in_place_and_the_pool_is_optional() {
    assert_eq!(
        render("none --name edge").unwrap()[2]["spec"]["management"]["upgradeType"],
        "InPlace"
    );
    assert_eq!(
        kinds(&render("none --name edge --node-pool-replicas -1").unwrap()),
        ["Namespace", "HostedCluster"]
    );
}

#[test]
fn secrets_are_printed_only_on_request_and_never_in_errors() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!("local --name dev --pull-secret {}", file.path().display());
    std::fs::write(&file, r#"{"auths": {}}"#).unwrap();
    assert!(!kinds(&render(&arguments).unwrap()).contains(&"Secret"));
    let objects = render(&format!("{arguments} --render-sensitive")).unwrap();
    assert_eq!(
        objects[2]["spec"]["pullSecret"]["name"],
        objects[1]["metadata"]["name"]
    );

    std::fs::write(&file, "user:hunter2").unwrap();
    let message = format!("{:#}", render(&arguments).unwrap_err());
    assert!(
        message.starts_with("--pull-secret") && !message.contains("hunter2"),
        "{message}"
    );
}

#[test]
fn what_could_not_work_is_refused() {
    for (flags, words) in [
        ("--name Dev", "lowercase"),
        ("--name dev --release-image 4.19.0", "OpenShift"),
        ("--name dev --node-upgrade-type inplace", "InPlace"),
        ("--name dev --simulated --instance-type z9.tiny", "z9.tiny"),
        ("--name dev --ssh-key /dev/zero", "1 MiB"),
    ] {
        let message = format!("{:#}", render(&format!("local {flags}")).unwrap_err());
        assert!(message.contains(words), "{flags}: {message}");
    }
}

#[test]
fn merged_kubeconfigs_keep_each_cluster_with_its_user() {
    let one = |name: &str| {
        (
            ObjectKey::new("clusters", name),
            json!({"clusters": [{"cluster": {"server": name}}], "users": [{"user": {"token": name}}]}),
        )
    };
    let merged = kubeconfig::merge(&[one("a"), one("b")]).unwrap();
    assert_eq!(merged["current-context"], "clusters-a");
    assert_eq!(merged["contexts"][1]["context"]["user"], "clusters-b-admin");
    assert_eq!(
        merged["users"][1],
        json!({"name": "clusters-b-admin", "user": {"token": "b"}})
    );
    assert_eq!(kubeconfig::merge(&[]), None);
}
