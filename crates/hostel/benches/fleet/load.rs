//! The fleet: AWS clusters of ten pools each, all in one namespace.

use hostel_packages::DEFAULT_VERSION;
use serde_json::{Value, json};

pub const NAMESPACE: &str = "clusters";
pub const POOLS_A_CLUSTER: usize = 10;
const API: &str = "hypershift.openshift.io/v1beta1";

pub fn cluster_name(index: usize) -> String {
    format!("c{index:04}")
}

pub fn pool_name(cluster: &str, index: usize) -> String {
    format!("{cluster}-p{index}")
}

pub fn object(api: &str, kind: &str, namespace: &str, name: &str, mut rest: Value) -> Value {
    rest["apiVersion"] = api.into();
    rest["kind"] = kind.into();
    rest["metadata"]["name"] = name.into();
    if !namespace.is_empty() {
        rest["metadata"]["namespace"] = namespace.into();
    }
    rest
}

pub fn namespace(name: &str) -> Value {
    object("v1", "Namespace", "", name, json!({}))
}

pub fn machine_config(name: &str, spec: &Value) -> String {
    let api = "machineconfiguration.openshift.io/v1";
    let document = object(api, "MachineConfig", "", name, json!({"spec": spec}));
    serde_saphyr::to_string(&document).unwrap()
}

/// What a cluster's pools need beside the cluster, in an order in which it can be created.
pub fn surroundings(cluster: &str) -> Vec<Value> {
    let home = format!("{NAMESPACE}-{cluster}");
    let secret = |namespace: &str, name: &str, key: &str, text: &str| {
        let data = json!({"stringData": {key: text}});
        object("v1", "Secret", namespace, name, data)
    };
    let core = |name: &str, spec: Value| {
        let labels = json!({"hypershift.openshift.io/core-ignition-config": "true"});
        let data = json!({"config": machine_config(name, &spec)});
        let rest = json!({"metadata": {"labels": labels}, "data": data});
        object("v1", "ConfigMap", &home, name, rest)
    };
    let (pull, admin) = (format!("{cluster}-pull"), format!("{cluster}-admin"));
    let users = json!({"ignition": {"version": "3.2.0"}, "passwd": {"users": [{"name": "core"}]}});
    vec![
        namespace(&home),
        secret(NAMESPACE, &pull, ".dockerconfigjson", r#"{"auths":{}}"#),
        secret(NAMESPACE, &admin, "kubeconfig", "kind: Config"),
        secret(&home, "ignition-server-ca-cert", "tls.crt", "a certificate"),
        core("30-fips", json!({"fips": false})),
        core("99-ssh", json!({"config": users})),
    ]
}

pub fn cluster(name: &str) -> Value {
    let role = "arn:aws:iam::000000000000:role/unused";
    let roles = [
        "ingress",
        "imageRegistry",
        "storage",
        "network",
        "kubeCloudController",
        "nodePoolManagement",
        "controlPlaneOperator",
    ];
    let roles = Value::from_iter(roles.map(|name| (format!("{name}ARN"), role)));
    let publish =
        |service, how| json!({"service": service, "servicePublishingStrategy": {"type": how}});
    let spec = json!({
        "release": {"image": DEFAULT_VERSION},
        "infraID": format!("{name}-infra"),
        "pullSecret": {"name": format!("{name}-pull")},
        "dns": {"baseDomain": "fleet.invalid"},
        "networking": {
            "clusterNetwork": [{"cidr": "10.132.0.0/14"}],
            "serviceNetwork": [{"cidr": "172.31.0.0/16"}],
            "machineNetwork": [{"cidr": "10.0.0.0/16"}],
        },
        "platform": {"type": "AWS", "aws": {"region": "us-east-1", "rolesRef": roles}},
        "services": [
            publish("APIServer", "LoadBalancer"),
            publish("OAuthServer", "Route"),
            publish("Konnectivity", "Route"),
            publish("Ignition", "Route"),
        ],
    });
    object(API, "HostedCluster", NAMESPACE, name, json!({"spec": spec}))
}

pub fn cluster_status(name: &str) -> Value {
    let (version, time) = (DEFAULT_VERSION, "2026-01-01T00:00:00Z");
    json!({"status": {
        "ignitionEndpoint": "ignition.fleet.invalid",
        "kubeconfig": {"name": format!("{name}-admin")},
        "payloadArch": "Multi",
        "platform": {"aws": {"defaultWorkerSecurityGroupID": "sg-0workers"}},
        "version": {
            "desired": {"version": version, "image": version},
            "observedGeneration": 1,
            "history": [{
                "state": "Completed", "version": version, "image": version,
                "verified": false, "startedTime": time, "completionTime": time,
            }],
        },
    }})
}

pub fn pool(cluster: &str, index: usize) -> Value {
    let spec = json!({
        "clusterName": cluster,
        "release": {"image": DEFAULT_VERSION},
        "replicas": 2,
        "management": {"upgradeType": "Replace"},
        "platform": {"type": "AWS", "aws": {
            "instanceType": "m5.large",
            "instanceProfile": "workers",
            "ami": "ami-0123456789abcdef0",
            "subnet": {"id": "subnet-0123456789abcdef0"},
        }},
    });
    let name = pool_name(cluster, index);
    object(API, "NodePool", NAMESPACE, &name, json!({"spec": spec}))
}
