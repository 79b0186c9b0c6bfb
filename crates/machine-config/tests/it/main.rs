//! The crate as its callers use it.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod kubelet;
mod merging;
mod properties;
mod refusals;
mod rendering;

use std::io::Write;

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::GzEncoder};
use hostel_machine_config::{
    ClusterFacts, ClusterSettings, Error, Merged, Mirror, NodeConfig, Payload, Proxy, Source,
    merge, render,
};
use serde_json::{Value, json};

/// A document of every kind.
const EVERYTHING: &str = include_str!("everything.yaml");

fn source(text: impl ToString) -> Source {
    Source {
        name: "mine".into(),
        text: text.to_string(),
        generated: false,
    }
}

fn try_merge(documents: &[Value]) -> Result<Merged, Error> {
    merge(
        &documents.iter().map(source).collect::<Vec<_>>(),
        &ClusterSettings::default(),
    )
}

fn config(documents: &[Value]) -> NodeConfig {
    try_merge(documents).unwrap().config
}

fn document(kind: &str, name: &str, spec: Value) -> Value {
    let api_version = match kind {
        "ImageDigestMirrorSet" => "config.openshift.io/v1",
        _ => "machineconfiguration.openshift.io/v1",
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn ignition(name: &str, mut config: Value) -> Value {
    config["ignition"]["version"] = "3.2.0".into();
    document("MachineConfig", name, json!({"config": config}))
}

fn files(name: &str, files: Value) -> Value {
    ignition(name, json!({"storage": {"files": files}}))
}

fn file(path: &str, text: &str) -> Value {
    json!({"path": path, "contents": {"source": format!("data:,{text}")}})
}

fn gzipped(bytes: &[u8]) -> Value {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    let source = format!(
        "data:;base64,{}",
        STANDARD.encode(encoder.finish().unwrap())
    );
    json!({"source": source, "compression": "gzip"})
}

fn everything() -> NodeConfig {
    let cluster = ClusterSettings {
        ssh_keys: "# the team\nssh-ed25519 AAAAcluster\n".into(),
        pull_secret_name: Some("pull".into()),
        trust_bundle_name: Some("trust".into()),
        proxy: Proxy {
            http_proxy: None,
            https_proxy: Some("http://me:hunter2@proxy.example:3128".into()),
            no_proxy: vec!["b.example, a.example".into()],
        },
        image_content_sources: vec![Mirror {
            source: "images.example".into(),
            mirrors: vec!["z.example/cache".into()],
        }],
        fips: false,
    };
    let merged = merge(&[source(EVERYTHING)], &cluster).unwrap();
    assert_eq!(merged.unsupported, [""; 0]);
    merged.config
}

fn payload(config: &NodeConfig) -> Payload {
    let node = json!({
        "version": 1, "pool": "clusters/demo", "revision": "r1", "kubernetesVersion": "1.34.3",
        "apiServer": "https://api.example:6443", "clusterCa": "CA", "clusterDns": "172.31.0.10",
        "clusterDomain": "cluster.local", "podCidr": "10.132.0.0/14", "serviceCidr": "172.31.0.0/16",
        "managePodNetwork": true,
    });
    let facts = ClusterFacts {
        node: serde_json::from_value(node).unwrap(),
        pull_secret: config
            .pull_secret_name()
            .map(|_| b"{\"auths\":{}}".to_vec()),
        trust_bundle: config.trust_bundle_name().map(|_| b"BUNDLE".to_vec()),
    };
    render(config, &facts).unwrap()
}
