//! Previews, and what a PerformanceProfile comes to.

use hostel_api::manifest;
use hostel_api::node_pool::{Arch, NodePool};
use hostel_machine_config::{ClusterSettings, Source, merge};
use hostel_tuned::Hardware;
use hostel_tuning::{Preview, evaluate, preview};
use serde_json::{Value, json};

use crate::world::{performance, tuned};

fn pool(arch: &str, instance_type: Option<&str>) -> NodePool {
    serde_json::from_value(json!({"metadata": {"name": "p"}, "spec": {
        "clusterName": "c", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"}, "arch": arch,
        "platform": {"type": "Local", "local": {"simulated": true, "instanceType": instance_type}},
    }}))
    .unwrap()
}

/// The pool must be able to use whatever is generated.
fn kernel_arguments(preview: &Preview) -> Vec<String> {
    let source = |(name, text): (&String, &String)| Source {
        name: name.clone(),
        text: text.clone(),
        generated: true,
    };
    let sources: Vec<_> = preview.generated.iter().map(source).collect();
    merge(&sources, &ClusterSettings::default())
        .unwrap()
        .config
        .kernel_arguments()
        .to_vec()
}

#[test]
fn a_sysctl_is_live_and_an_argument_is_generated() {
    let of =
        |text: &str| preview(&pool("amd64", None), &[&tuned("t", text, 20, json!([]))]).unwrap();
    let base =
        of("[main]\ninclude=openshift-node\n[sysctl]\na=1\n[bootloader]\ncmdline=y 1 b=\"c d\" 1");
    assert_eq!(kernel_arguments(&base), ["y", "1", "b=\"c d\"", "1"]);
    assert_eq!(
        base.live.keys().collect::<Vec<_>>(),
        ["rule 20 for profile t", "sysctl a"]
    );
    assert_eq!(
        base,
        of(
            "# remark\n[bootloader]\ncmdline = y  1 b=\"c d\" 1\n[sysctl]\na = \"1\"\n[main]\ninclude=openshift-node"
        )
    );

    let by_node = |cores: &str, sysctl: u32| {
        of(&format!(
            "[variables]\nv={cores}\n[sysctl]\na={sysctl}\n[bootloader]\ncmdline=x=${{f:cpulist_invert:${{v}}}}"
        ))
    };
    assert!(by_node("0", 1).generated.is_empty());
    assert_eq!(by_node("0", 1).node_decides, by_node("0", 2).node_decides);
    assert_ne!(by_node("0", 1).node_decides, by_node("1", 1).node_decides);
    assert_eq!(
        preview(&pool("amd64", None), &[]).unwrap(),
        Preview::default()
    );
}

#[test]
fn a_performance_profile_becomes_arguments_settings_and_a_kubelet_config() {
    let spec = json!({
        "cpu": {"reserved": "0,1", "isolated": "2-6", "offlined": "7", "balanceIsolated": false},
        "hugepages": {"defaultHugepagesSize": "1G", "pages": [
            {"size": "1G", "count": 2, "node": 0}, {"size": "1G", "count": 3, "node": 1},
            {"size": "2M", "count": 64}, {"size": "2M", "count": 40, "node": 1},
        ]},
        "numa": {"topologyPolicy": "single-numa-node"},
        "additionalKernelArgs": ["audit=0"],
        "globallyDisableIrqLoadBalancing": true,
        "workloadHints": {"highPowerConsumption": true},
        "hardwareTuning": {"reservedCpuFreq": 2_000_000},
        "net": {"userLevelNetworking": true, "devices": [{"interfaceName": "ens*", "vendorID": "0x8086"}]},
    });
    let mut profile: Value = serde_json::from_str(&performance(spec)).unwrap();
    profile["metadata"]["annotations"] =
        json!({"kubeletconfig.experimental": r#"{"systemReserved": {"memory": "1Gi"}}"#});
    let preview = preview(&pool("amd64", Some("m5.2xlarge")), &[&profile.to_string()]).unwrap();
    let settings: String = preview
        .live
        .iter()
        .map(|(name, value)| format!("{name} = {value}\n"))
        .collect();
    let kubelet: Value = serde_saphyr::from_str(&preview.generated["kubeletconfig-p"]).unwrap();
    let text = format!(
        "{}\n\n{settings}\n{:#}",
        kernel_arguments(&preview).join("\n"),
        kubelet["spec"]
    );
    insta::assert_snapshot!(text);
}

#[test]
fn a_bad_performance_profile_names_its_field() {
    for (field, value, expected) in [
        (
            "cpu",
            json!({"reserved": "", "isolated": "1"}),
            "must each name a CPU",
        ),
        (
            "cpu",
            json!({"reserved": "0", "isolated": "3-1"}),
            "spec.cpu.isolated: \"3-1\" is not",
        ),
        (
            "cpu",
            json!({"reserved": "0", "isolated": "1-3", "offlined": "2-3"}),
            "overlap in CPUs 2-3",
        ),
        (
            "cpu",
            json!({"reserved": "0", "isolated": "1-4"}),
            "names CPU 4, but m5.xlarge has only 4",
        ),
        (
            "hugepages",
            json!({"pages": [{"size": "4M", "count": 1}]}),
            "size \"4M\" is not one of 2M, 1G",
        ),
        (
            "hugepages",
            json!({"pages": [{"size": "2M", "count": 1}, {"size": "2M", "count": 2}]}),
            "listed twice",
        ),
        (
            "numa",
            json!({"topologyPolicy": "single"}),
            "topologyPolicy",
        ),
        ("kernelPageSize", json!("64k"), "not possible on amd64"),
        (
            "workloadHints",
            json!({"highPowerConsumption": true, "perPodPowerManagement": true}),
            "choose one",
        ),
        (
            "additionalKernelArgs",
            json!(["a\n[script]"]),
            "additionalKernelArgs",
        ),
        (
            "additionalKernelArgs",
            json!(["${f:exec:id}"]),
            "additionalKernelArgs",
        ),
        (
            "net",
            json!({"devices": [{"interfaceName": "a\nb"}]}),
            "spec.net.devices[0]",
        ),
        ("typo", json!(1), "typo"),
    ] {
        let mut spec = json!({"cpu": {"reserved": "0", "isolated": "1"}});
        spec[field] = value;
        let message = preview(&pool("amd64", Some("m5.xlarge")), &[&performance(spec)])
            .unwrap_err()
            .to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn upstreams_performance_profiles_need_no_node() {
    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    let mut count = 0;
    for document in manifest::read_paths(&[upstream.join("manifests-addons")]).unwrap() {
        let text = document.value["data"]["tuning"]
            .as_str()
            .map_or_else(|| document.value.to_string(), str::to_owned);
        if text.contains("PerformanceProfile") {
            let arch = if text.contains("64k") {
                "arm64"
            } else {
                "amd64"
            };
            let preview = preview(&pool(arch, None), &[&text]).unwrap();
            assert!(
                kernel_arguments(&preview)
                    .iter()
                    .any(|argument| argument.starts_with("isolcpus="))
            );
            count += 1;
        }
    }
    assert!(count >= 5);
}

#[test]
fn the_examples_evaluate_without_warnings() {
    for name in ["hugepages", "sysctl", "performance"] {
        let path = format!(
            "{}/../../examples/tuning-{name}.yaml",
            env!("CARGO_MANIFEST_DIR")
        );
        let evaluation = evaluate(
            manifest::read_file(path.as_ref()).unwrap(),
            None,
            Arch::Amd64,
            &Hardware::default(),
        )
        .unwrap();
        assert!(
            evaluation.warnings.is_empty() && evaluation.rendered.needs().is_empty(),
            "{name}"
        );
    }
}

#[test]
fn a_performance_profile_keeps_the_kubelets_eviction_defaults() {
    let eviction = |settings: &str| {
        let spec = json!({"cpu": {"reserved": "0", "isolated": "1"}, "additionalKernelArgs": null});
        let mut profile: Value = serde_json::from_str(&performance(spec)).unwrap();
        profile["apiVersion"] = "performance.openshift.io/v1".into();
        profile["metadata"]["annotations"] = json!({"kubeletconfig.experimental": settings});
        let preview = preview(&pool("amd64", None), &[&profile.to_string()]).unwrap();
        assert!(kernel_arguments(&preview).contains(&"irqaffinity=0".to_owned()));
        let kubelet: Value = serde_saphyr::from_str(&preview.generated["kubeletconfig-p"]).unwrap();
        kubelet["spec"]["kubeletConfig"]["evictionHard"].clone()
    };
    assert_eq!(eviction("{}"), Value::Null);
    let own = eviction(r#"{"evictionHard": {"memory.available": "1Gi"}}"#);
    assert_eq!(
        [&own["memory.available"], &own["nodefs.available"]],
        ["1Gi", "10%"]
    );
}
