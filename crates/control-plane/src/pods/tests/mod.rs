//! The pod runtime against a real API server. No pod runs there, so the tests report for them.

mod bench;
mod conditions;
mod objects;
mod released;
mod unmanaged;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_testkit::{ApiServer, eventually};
use serde_json::Value;

use super::*;
use crate::{Address, Keys, Settings, components, fixtures};

fn options() -> PodOptions {
    PodOptions {
        operator_namespace: "hostel".to_owned(),
        hostel_image: "hostel:1".to_owned(),
        ..PodOptions::default()
    }
}

fn object<K: Object>(value: Value) -> K {
    serde_json::from_value(value).unwrap()
}

fn services(api_server: Value, tunnel: Value) -> Value {
    let route = || json!({"type": "Route"});
    let all = [
        ("APIServer", api_server),
        ("Konnectivity", tunnel),
        ("Ignition", route()),
        ("OAuthServer", route()),
    ];
    all.map(|(service, way)| json!({"service": service, "servicePublishingStrategy": way}))
        .into()
}

fn on_aws() -> Value {
    let aws = json!({
        "region": "us-east-1",
        "rolesRef": {"kubeCloudControllerARN": "arn:aws:iam::1:role/c"},
        "cloudProviderConfig": {"vpc": "vpc-1", "subnet": {"id": "subnet-1"}},
    });
    json!({"type": "AWS", "aws": aws})
}

fn described(cluster: &HostedCluster, site: &Site, keys: &mut Keys) -> Vec<Component> {
    let version = KubeVersion::new(1, 34, 3);
    let settings = Settings::of(cluster, version, &|_| Ok(b"pem".into())).unwrap();
    *keys = keys.complete(&settings, site, fixtures::now()).unwrap();
    components(&settings, site, keys)
}

#[test]
fn the_pods_of_a_highly_available_cluster() {
    let mut cluster = fixtures::cluster(json!({
        "release": {"image": "mirror.example/k8s:v1.34.3"}, "infraID": "demo-1", "platform": on_aws(),
        "issuerURL": "https://issuer.example/$(HOME)", "nodeSelector": {"tier": "planes"},
        "tolerations": [{"key": "planes", "operator": "Exists"}],
        "labels": {"team": "a", "hostel.dev/instance": "another"},
    }));
    let requests = "resource-request-override.hypershift.openshift.io/etcd.etcd";
    cluster
        .annotations_mut()
        .insert(requests.to_owned(), "cpu=0.5, memory=1024Mi".to_owned());
    let plane = Plane::of(&cluster, cluster.spec.release.image.parse().ok().as_ref()).unwrap();
    let site = site(
        &plane,
        Address::new("api.example", 6443),
        Address::new("api.example", 8132),
    );
    let mut text = String::new();
    for mut component in described(&cluster, &site, &mut Keys::default()) {
        // The keys are random.
        component.files.0.clear();
        let pod = template(&plane, &component, &options());
        let container = &pod.spec.as_ref().unwrap().containers[0];
        text += &match component.name().as_str() {
            "etcd-1" => serde_saphyr::to_string(&pod).unwrap(),
            "etcd-0" | "etcd-2" => continue,
            _ => format!(
                "\n{}\n  {}\n",
                container.image.as_ref().unwrap(),
                container.args.as_ref().unwrap().join("\n  ")
            ),
        };
    }
    insta::assert_snapshot!(text);
}
