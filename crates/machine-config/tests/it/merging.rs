//! What wins, what is reported, and the encoding that revisions hash.

use hostel_machine_config::{Kind, NodeConfig};
use serde_json::json;

use crate::*;

/// A change to either value replaces every node of every pool when hostel is upgraded.
#[test]
fn the_encoding_is_pinned() {
    assert_eq!(config(&[]).encode(), br#"{"version":1}"#);
    let encoded = String::from_utf8(everything().encode()).unwrap();
    assert_eq!(encoded, include_str!("everything.golden.json").trim_end());
    assert_eq!(
        NodeConfig::decode(encoded.as_bytes()).unwrap(),
        everything()
    );
}

#[test]
fn a_later_format_is_refused() {
    let error = NodeConfig::decode(br#"{"version":2}"#).unwrap_err();
    assert!(error.to_string().contains("upgrade hostel"), "{error}");
}

#[test]
fn the_later_name_wins_and_may_append() {
    let append = json!({"path": "/etc/b", "append": [{"source": "data:,+more"}]});
    let late = files("90-late", json!([file("/etc/a", "late"), append]));
    let early = files(
        "10-early",
        json!([file("/etc/a", "early"), file("/etc/b", "b")]),
    );
    let payload = payload(&config(&[late, early]));
    assert_eq!(payload.file("/etc/a").unwrap(), b"late");
    assert_eq!(payload.file("/etc/b").unwrap(), b"b+more");
}

#[test]
fn a_document_listed_twice_counts_once() {
    let arguments = |name, list| document("MachineConfig", name, json!({"kernelArguments": list}));
    let (a, b) = (
        arguments("a", json!(["x=\"1 2\"  y"])),
        arguments("b", json!(["y"])),
    );
    assert_eq!(
        config(&[b, a.clone(), a]).kernel_arguments(),
        ["x=\"1 2\"", "y", "y"]
    );
}

#[test]
fn documents_that_ask_for_nothing_change_nothing() {
    let idle = document(
        "MachineConfig",
        "idle",
        json!({"fips": false, "config": null}),
    );
    let merged = try_merge(&[idle]).unwrap();
    assert_eq!(merged.config, NodeConfig::default());
    assert!(merged.unsupported.is_empty());
}

#[test]
fn kinds_are_listed_in_the_order_written() {
    let kinds = source(EVERYTHING).kinds().unwrap();
    assert_eq!(
        kinds[..3],
        [
            Kind::MachineConfig,
            Kind::KubeletConfig,
            Kind::ContainerRuntimeConfig
        ]
    );
}

#[test]
fn every_field_that_is_not_acted_on_is_named() {
    let mut machine = ignition(
        "m",
        json!({
            "ignition": {"config": {"merge": [{"source": "https://elsewhere.example"}]}},
            "storage": {
                "disks": [{"device": "/dev/vdb"}],
                "files": [{"path": "/etc/a", "overwrite": false, "filesystem": "root"}],
            },
            "passwd": {"groups": [{"name": "g"}], "users": [{"name": "u", "gecos": "U"}]},
        }),
    );
    machine["spec"]["kernelType"] = "realtime".into();
    machine["spec"]["extensions"] = json!(["usbguard"]);
    let kubelet = json!({"autoSizingReserved": true, "kubeletConfig": {"maxPods": 3}});
    let runtime =
        json!({"containerRuntimeConfig": {"overlaySize": "8G", "defaultRuntime": "crun"}});
    let mirrors = json!({"imageDigestMirrors": [
        {"source": "a.example/x", "mirrors": ["m.example/renamed"]},
        {"source": "*.b.example", "mirrors": ["m.example"]},
    ]});
    let merged = try_merge(&[
        machine,
        document("KubeletConfig", "k", kubelet),
        document("ContainerRuntimeConfig", "r", runtime),
        document("ImageDigestMirrorSet", "i", mirrors),
    ]);
    insta::assert_snapshot!(merged.unwrap().unsupported.join("\n"));
}

#[test]
fn what_has_no_effect_on_a_local_node_is_named() {
    let named = everything().not_applied_locally();
    let named: Vec<_> = named
        .iter()
        .map(|line| line.split(" (").next().unwrap())
        .collect();
    assert_eq!(
        named,
        ["unit hello.service", "unit noisy.timer", "user core"]
    );
    let paths = ["/usr/bin/x", "/usr/local/bin/x", "/library"].map(|path| file(path, ""));
    let named = config(&[files("m", json!(paths))]).not_applied_locally();
    assert_eq!(named, ["path /usr/bin/x (on local nodes it is the host's)"]);
}

#[test]
fn a_diff_names_what_changed_but_no_contents() {
    let edited = EVERYTHING
        .replace("hello%0A", "hunter2")
        .replace("0640", "0600")
        .replace("target: motd", "target: issue")
        .replace("/srv/data", "/srv/other")
        .replace("hugepagesz=2M", "nosmt")
        .replace("maxPods: 300", "maxPods: 200")
        .replace("Nice=5", "Nice=6");
    let new = merge(&[source(edited)], &ClusterSettings::default())
        .unwrap()
        .config;
    let changes: Vec<_> = everything()
        .diff(&new)
        .iter()
        .map(ToString::to_string)
        .collect();
    insta::assert_snapshot!(changes.join("\n"));
    assert!(!format!("{changes:?} {new:?} {:?}", payload(&everything())).contains("hunter2"));
}

#[test]
fn the_examples_are_applied_in_full() {
    for example in [
        include_str!("../../../../examples/node-config.yaml"),
        include_str!("../../../../examples/in-place.yaml"),
    ] {
        let objects: Vec<Value> = serde_saphyr::from_multiple(example).unwrap();
        let text = objects[0]["data"]["config"].as_str().unwrap();
        let merged = merge(&[source(text)], &ClusterSettings::default()).unwrap();
        assert_eq!(merged.config.kernel_arguments().len(), 1);
        assert!(merged.unsupported.is_empty() && merged.config.not_applied_locally().is_empty());
    }
}

#[test]
fn ignition_2_gives_what_ignition_3_does() {
    let mut old = file("/etc/a", "text");
    old["filesystem"] = "root".into();
    let mut older = files("a", json!([old]));
    older["spec"]["config"]["ignition"]["version"] = "2.2.0".into();
    let merged = try_merge(&[older]).unwrap();
    assert_eq!(
        merged.config,
        config(&[files("a", json!([file("/etc/a", "text")]))])
    );
    assert!(merged.unsupported.is_empty());
}

#[test]
fn a_file_system_reaches_machines_that_run_ignition_and_is_reported_for_others() {
    let wanted = json!([{"device": "/dev/vdb", "format": "xfs", "label": "data"}]);
    let documents = [
        ignition("a", json!({"storage": {"filesystems": wanted}})),
        files("b", json!([file("/usr/local/bin/tool", "text")])),
    ];
    let system = |runs_ignition, has_read_only_usr| hostel_api::platform::NodeSystem {
        runs_ignition,
        chooses_kernel: false,
        has_read_only_usr,
    };
    for runs_ignition in [true, false] {
        let mut merged = try_merge(&documents).unwrap();
        merged.fit_to(system(runs_ignition, false)).unwrap();
        let payload: Value = serde_json::from_slice(&payload(&merged.config).to_json()).unwrap();
        assert_eq!(payload["storage"]["filesystems"] == wanted, runs_ignition);
        assert_eq!(merged.unsupported.is_empty(), runs_ignition);
    }
    let refusal = try_merge(&documents)
        .unwrap()
        .fit_to(system(true, true))
        .unwrap_err();
    assert!(
        refusal.to_string().contains("/usr/local/bin/tool"),
        "{refusal}"
    );
}
