//! Small files that stand for much more.

use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

pub const MACHINE_CONFIG: &str =
    "apiVersion: machineconfiguration.openshift.io/v1\nkind: MachineConfig\n";
pub const TUNED: &str = "apiVersion: tuned.openshift.io/v1\nkind: Tuned\n";

/// Aliases of aliases, for a billion values.
pub fn laughs() -> String {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    format!("a0: &a0 ha\n{}", String::from_iter((1..10).map(level)))
}

/// So many aliases of a text of 64 KiB, as a value.
pub fn long_text(aliases: usize) -> String {
    format!("[&a {}{}]", "x".repeat(64 << 10), ", *a".repeat(aliases))
}

/// Each document stays below the limit for aliases, and its mappings take 10 MB.
pub fn many_documents(head: &str) -> String {
    let nest = format!("{}x{}", "{a: ".repeat(50), "}".repeat(50));
    let document = format!("---\n{head}a: &a {nest}\nb: [{}]\n", "*a, ".repeat(300));
    document.repeat(40)
}

pub fn deep() -> String {
    format!("a: {}", "[".repeat(100_000))
}

/// JSON without commas, of which a byte takes over a hundred in memory.
pub fn nested_json() -> String {
    format!("{}1{}", r#"{"":"#.repeat(60), "}".repeat(60)).repeat(8000)
}

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// gzip members that unpack to so many MiB of `byte`.
pub fn gzipped_mib(byte: u8, mib: usize) -> Vec<u8> {
    gzip(&vec![byte; 1 << 20]).repeat(mib)
}

/// A MachineConfig with a file of 512 MiB.
pub fn gzip_data_url() -> String {
    let source = format!(
        "data:;base64,{}",
        BASE64_STANDARD.encode(gzipped_mib(0, 512))
    );
    let file = json!({"path": "/etc/a", "contents": {"compression": "gzip", "source": source}});
    let config = json!({"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}});
    format!("{MACHINE_CONFIG}spec: {{config: {config}}}")
}

/// A MachineConfig whose long name would be repeated for each of its unknown fields.
pub fn long_name() -> String {
    let fields = String::from_iter((0..2000).map(|n| format!("f{n}: 1\n")));
    format!(
        "{MACHINE_CONFIG}metadata: {{name: {}}}\n{fields}",
        "x".repeat(200_000)
    )
}

pub fn tar_header(kind: tar::EntryType, name: &str, size: usize) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_path(name).unwrap();
    header.set_size(size as u64);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// A backup that is sound up to these objects, and its first page.
pub fn backup(objects: &[u8], page: Option<&[u8]>) -> Vec<u8> {
    let manifest = json!({
        "format": 1, "namespace": "clusters", "name": "demo", "created": "2030-01-01T00:00:00Z",
        "kubernetesVersion": "1.34.3", "revision": 1,
    });
    let manifest = manifest.to_string();
    let mut members = vec![
        ("manifest.json", manifest.as_bytes()),
        ("objects.json", objects),
    ];
    members.extend(page.map(|page| ("etcd/000000", page)));
    let digest = |contents| hostel_api::names::digest(contents, 64);
    let sums = members
        .iter()
        .map(|(name, contents)| format!("{}  {name}\n", digest(contents)));
    let sums = String::from_iter(sums);
    let mut tar = Vec::new();
    for (name, contents) in members.into_iter().chain([("SHA256SUMS", sums.as_bytes())]) {
        tar.extend(tar_header(tar::EntryType::Regular, name, contents.len()));
        tar.extend_from_slice(contents);
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
    gzip(&tar)
}

/// A pool of cluster `demo` whose `config` or `tuning` is in these ConfigMaps, after them.
pub fn pool(name: &str, key: &str, texts: &[String]) -> Value {
    let names: Vec<_> = (0..texts.len())
        .map(|n| json!({"name": format!("{name}-{n}")}))
        .collect();
    let config_map = |(name, text)| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": name, "data": {key: text}});
    let mut items: Vec<_> = names.iter().zip(texts).map(config_map).collect();
    let field = if key == "tuning" { "tuningConfig" } else { key };
    items.push(json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": name},
        "spec": {
            "clusterName": "demo", "release": {"image": "1.34.3"}, "replicas": 0, field: names,
            "management": {"upgradeType": "Replace"},
            "platform": {"type": "Local", "local": {"simulated": true}},
        },
    }));
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}
