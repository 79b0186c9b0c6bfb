//! Configurations that cannot be used, and what the user is told.

use serde_json::{Value, json};

use crate::*;

#[track_caller]
fn refusal(documents: &[Value]) -> String {
    try_merge(documents).unwrap_err().to_string()
}

#[test]
fn messages_name_the_config_map_the_field_and_a_remedy() {
    let one_file = |file| vec![files("m", json!([file]))];
    let contents = |contents| one_file(json!({"path": "/etc/a", "contents": contents}));
    let machine = |spec| vec![document("MachineConfig", "m", spec)];
    let config = |config| vec![ignition("m", config)];
    let kubelet = |name, spec| document("KubeletConfig", name, spec);
    let runtime = |settings| {
        vec![document(
            "ContainerRuntimeConfig",
            "r",
            json!({"containerRuntimeConfig": settings}),
        )]
    };
    let mirror = |rule| {
        vec![document(
            "ImageDigestMirrorSet",
            "i",
            json!({"imageDigestMirrors": [rule]}),
        )]
    };
    let cases = [
        vec![json!(["a list"])],
        vec![json!({"apiVersion": "v1", "kind": "Pod"})],
        vec![json!({"apiVersion": "v1", "kind": "MachineConfig"})],
        machine(json!({"fips": true})),
        machine(json!({"kernelArguments": "hunter2"})),
        machine(json!({"kernelArguments": ["a=\"b"]})),
        machine(json!({"kernelArguments": ["x".repeat(2000)]})),
        machine(json!({"config": {"ignition": {"version": "4.0.0"}}})),
        one_file(json!({"mode": 420})),
        one_file(json!({"path": "/etc/a", "mode": 644})),
        one_file(json!({"path": "/etc/a", "user": {"id": -1}})),
        one_file(json!({"path": "/etc/a", "append": [{"source": "data:,x"}]})),
        contents(json!("hunter2")),
        contents(json!({"source": "https://files.example/hunter2"})),
        contents(json!({"source": "data:;base64,hunter2!"})),
        contents(json!({"source": "data:,#hunter2"})),
        contents(json!({"source": "data:,hunter2\nmore"})),
        contents(json!({"source": "data:,hunter2 is no archive", "compression": "gzip"})),
        contents(json!({"source": "data:,hunter2", "verification": {"hash": "sha256-00"}})),
        vec![files(
            "m",
            json!([file("/etc/a", "1"), file("/etc//a", "1")]),
        )],
        vec![
            files("m", json!([file("/etc/a", "1")])),
            files("m", json!([file("/etc/a", "2")])),
        ],
        config(json!({"storage": {"luks": [{"name": "root"}]}})),
        config(json!({"storage": {"links": [{"path": "/a", "target": "/b", "hard": true}]}})),
        config(json!({"systemd": {"units": [{"name": "../../hostel/x.service"}]}})),
        config(
            json!({"systemd": {"units": [{"name": "a.service", "dropins": [{"name": "../b.conf"}]}]}}),
        ),
        config(json!({
            "systemd": {"units": [{"name": "a.service", "contents": "x"}]},
            "storage": {"files": [file("/etc/systemd/system/a.service", "y")]},
        })),
        Vec::from(["a", "b"].map(|name| kubelet(name, json!({"logLevel": 2})))),
        vec![kubelet(
            "a",
            json!({"kubeletConfig": {"authorization": {"mode": "AlwaysAllow"}}}),
        )],
        vec![kubelet(
            "a",
            json!({"tlsSecurityProfile": {"type": "Modern"}}),
        )],
        runtime(json!({"logLevel": "loud"})),
        runtime(json!({"logSizeMax": "big"})),
        mirror(json!({"source": "../../hostel", "mirrors": ["m.example"]})),
        mirror(
            json!({"source": "a.example/x", "mirrors": ["m.example/x"], "mirrorSourcePolicy": "NeverContactSource"}),
        ),
    ];
    let messages = cases.map(|documents| refusal(&documents)).join("\n");
    assert!(!messages.contains("hunter2"), "{messages}");
    insta::assert_snapshot!(messages);
}

#[test]
fn paths_may_not_escape_or_replace_what_is_not_the_users() {
    for path in [
        "etc/a",
        "/",
        "/etc/../../a",
        "/etc/a\nb",
        "/etc/hostel/node.json",
        "//etc/./hostel/x",
        "/etc",
        "/var/lib",
        "/var/lib/hostel/payload/ledger.json",
        "/var/lib/kubelet/config.json",
        "/var/lib/kubelet/pki/kubelet.crt",
        "/proc/sys/kernel/panic",
        "/dev/null",
    ] {
        assert!(
            refusal(&[files("m", json!([file(path, "x")]))]).contains("path"),
            "{path}"
        );
    }
    config(&[files(
        "m",
        json!([
            file("/etc/hostel-notes", "x"),
            file("/var/lib/kubelet/x", "x")
        ]),
    )]);
}

#[test]
fn nothing_is_written_through_a_link_of_another_document() {
    let link = ignition(
        "a",
        json!({"storage": {"links": [{"path": "/x", "target": "/etc/hostel"}]}}),
    );
    let message = refusal(&[link, files("b", json!([file("/x/node.json", "{}")]))]);
    assert!(message.contains("lies below /x"), "{message}");
}

#[test]
fn archives_that_are_small_enough_alone_are_bounded_together() {
    let contents = gzipped(&vec![0; 5 << 20]);
    let big = |name| {
        files(
            name,
            json!([{"path": format!("/{name}"), "contents": contents}]),
        )
    };
    config(&[big("a")]);
    assert!(refusal(&[big("a"), big("b")]).contains("exceed 8 MiB"));
}

#[test]
fn the_numbers_of_documents_and_files_are_bounded() {
    let documents = vec![document("MachineConfig", "m", json!({"fips": false})); 257];
    assert!(refusal(&documents).contains("256 documents"));
    let many = (0..2049)
        .map(|index| file(&format!("/f{index}"), ""))
        .collect();
    assert!(refusal(&[files("m", many)]).contains("2048 files"));
}

#[test]
fn broken_and_explosive_yaml_is_refused_without_being_quoted() {
    let mut laughs = "a0: &a0 [hunter2]\n".to_owned();
    for level in 1..40 {
        laughs += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    for text in ["kind: [hunter2".to_owned(), "[".repeat(100_000), laughs] {
        let message = merge(&[source(text)], &ClusterSettings::default())
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with("ConfigMap mine: is not valid YAML"),
            "{message}"
        );
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_cluster_that_wants_fips_or_has_a_bad_proxy_is_refused() {
    let fips = ClusterSettings {
        fips: true,
        ..ClusterSettings::default()
    };
    assert!(
        merge(&[], &fips)
            .unwrap_err()
            .to_string()
            .starts_with("HostedCluster, spec.fips")
    );
    let proxy = Proxy {
        http_proxy: Some("me:hunter2@proxy".into()),
        ..Proxy::default()
    };
    let error = merge(
        &[],
        &ClusterSettings {
            proxy,
            ..ClusterSettings::default()
        },
    )
    .unwrap_err();
    assert_eq!(
        error.to_string(),
        "HostedCluster, proxy.httpProxy: must be an http:// or https:// URL"
    );
}

#[test]
fn an_emptied_source_or_document_is_no_wish_for_less() {
    for text in ["", "# a comment\n---\n"] {
        let error = merge(&[source(text)], &ClusterSettings::default()).unwrap_err();
        assert!(error.to_string().contains("out of the pool's spec.config"));
    }
    for spec in [json!(null), json!({}), json!({"kernelArguments": null})] {
        let message = refusal(&[document("MachineConfig", "m", spec)]);
        assert!(message.contains("spec: is empty"), "{message}");
    }
}

/// Every field below `value`, as its parent's pointer and its name.
fn fields(value: &Value, pointer: &str) -> Vec<(String, String)> {
    match value {
        Value::Object(map) => (map.iter())
            .flat_map(|(key, it)| {
                let below = fields(it, &format!("{pointer}/{key}"));
                below.into_iter().chain([(pointer.to_owned(), key.clone())])
            })
            .collect(),
        Value::Array(items) => (items.iter().enumerate())
            .flat_map(|(index, it)| fields(it, &format!("{pointer}/{index}")))
            .collect(),
        _ => Vec::new(),
    }
}

#[test]
fn no_misspelt_field_changes_what_nodes_get() {
    let checked = |documents: &[Value]| {
        let merged = try_merge(documents)?.checked_for(hostel_packages::DEFAULT_VERSION)?;
        Ok::<_, Error>(merged.config)
    };
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(EVERYTHING, options).unwrap();
    let (good, documents) = (checked(&documents).unwrap(), Value::from(documents));
    let all = fields(&documents, "");
    assert!(all.len() > 80);
    for (parent, name) in all {
        let mut slipped = documents.clone();
        let object = slipped.pointer_mut(&parent).unwrap();
        let value = object.as_object_mut().unwrap().remove(&name).unwrap();
        object[format!("{name}x")] = value;
        if let Ok(config) = checked(slipped.as_array().unwrap()) {
            assert_eq!(config, good, "{parent}/{name}");
        }
    }
}

#[test]
fn fields_of_other_ignition_versions_do_not_count_as_misspelt() {
    let file = json!({"path": "/etc/a", "filesystem": "root"});
    let disk = json!({"name": "a", "device": "/dev/vdb", "discard": true});
    let merged = try_merge(&[files("m", json!([file]))]).unwrap();
    assert_eq!(merged.unsupported.len(), 1);
    let message = refusal(&[ignition("m", json!({"storage": {"luks": [disk]}}))]);
    assert!(message.contains("does not encrypt"), "{message}");
}
