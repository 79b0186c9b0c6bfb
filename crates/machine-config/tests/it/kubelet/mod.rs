//! The check of kubelet settings, and the real kubelets that it is held to.

mod real;

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::version::KubeVersion;
use hostel_packages::{DEFAULT_VERSION, known_versions};
use proptest::{prelude::*, sample::select};

use self::real::Kubelet;
use crate::*;

const GATES: &str = include_str!("../../../src/kubelet/gates.txt");

fn check(settings: &Value, version: KubeVersion) -> Result<Merged, Error> {
    let spec = json!({"kubeletConfig": settings});
    try_merge(&[document("KubeletConfig", "k", spec)])?.checked_for(version)
}

/// Each case's settings, and whether hostel refuses them although the kubelet starts.
fn cases() -> Vec<(Value, bool)> {
    let lines = include_str!("cases.txt").lines();
    let cases = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let read = |line: &str| {
        let text = format!("{{{}}}", line.trim_start_matches('!'));
        let settings = serde_saphyr::from_str(&text).unwrap();
        (settings, line.starts_with('!'))
    };
    cases.map(read).collect()
}

/// The latest patch of each minor version that hostel can fetch, oldest first.
fn versions() -> Vec<KubeVersion> {
    let by_minor = BTreeMap::from_iter(known_versions().into_iter().map(|it| (it.minor, it)));
    by_minor.into_values().collect()
}

#[tokio::test]
async fn the_check_refuses_exactly_what_the_real_kubelets_refuse() {
    if !hostel_testkit::require_root() {
        return;
    }
    let mut disagreements = Vec::new();
    for version in versions() {
        let kubelet = Kubelet::new(version).await;
        kubelet.start(&json!({})).await.unwrap();
        for (settings, is_stricter) in cases() {
            let ours = check(&settings, version).map(drop);
            // On older kubelets: all that hostel accepts, and refusals that depend on the version.
            if version != DEFAULT_VERSION
                && ours.is_err()
                && check(&settings, DEFAULT_VERSION).is_err()
                && settings.get("featureGates").is_none()
            {
                continue;
            }
            let theirs = kubelet.start(&settings).await.map(drop);
            let agree = match is_stricter {
                true => ours.is_err() && theirs.is_ok(),
                false => ours.is_ok() == theirs.is_ok(),
            };
            if !agree {
                let theirs = theirs.map_err(|log| log.lines().last().map(str::to_owned));
                disagreements.push(format!("{version} {settings}: {ours:?}, but {theirs:?}"));
            }
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

#[tokio::test]
async fn the_table_of_feature_gates_is_that_of_the_real_kubelets() {
    if !hostel_testkit::require_root() {
        return;
    }
    let mut columns = Vec::new();
    for version in versions() {
        let kubelet = Kubelet::new(version).await;
        let metrics = kubelet.gate_metrics().await;
        let gates = Vec::from_iter(metrics.lines().filter_map(|line| {
            let words = line.strip_prefix("kubernetes_feature_enabled{")?;
            let words = Vec::from_iter(words.split('"'));
            Some((words[1], words[3], line.ends_with('1')))
        }));
        let flipped = Value::from_iter(gates.iter().map(|(name, _, is_on)| (*name, !is_on)));
        let refusal = kubelet.start(&json!({"featureGates": flipped})).await;
        let refusal = refusal.unwrap_err();
        columns.push(BTreeMap::from_iter(gates.iter().map(
            |(name, stage, is_on)| {
                let stage = match *stage {
                    _ if refusal.contains(&format!("cannot set feature gate {name} to")) => {
                        "locked"
                    }
                    "ALPHA" => "alpha",
                    "BETA" => "beta",
                    _ => "other",
                };
                let default = if *is_on { "on" } else { "off" };
                (name.to_string(), format!("{stage}={default}"))
            },
        )));
    }
    let mut table = String::new();
    for name in BTreeSet::from_iter(columns.iter().flat_map(BTreeMap::keys)) {
        let cells = columns.iter().map(|it| it.get(name).map_or("-", |it| it));
        table += &format!("{name} {}\n", Vec::from_iter(cells).join(" "));
    }
    assert!(table == GATES, "gates.txt should be:\n{table}");
}

#[test]
fn a_refusal_names_the_setting_and_what_it_must_be() {
    for (settings, words) in [
        (
            json!({"maxPods": "200"}),
            "maxPods: must be a whole number from 0 to 2147483647, without quotes",
        ),
        (
            json!({"maxPods": -5}),
            "maxPods: must be a whole number from 0 to 2147483647",
        ),
        (
            json!({"cpuManagerPolicy": "statik"}),
            "cpuManagerPolicy: must be one of none, static",
        ),
        (
            json!({"maxPod": 5}),
            "maxPod: is not a kubelet setting; correct or remove it",
        ),
    ] {
        assert_eq!(
            check(&settings, DEFAULT_VERSION).unwrap_err().to_string(),
            format!("ConfigMap mine, KubeletConfig k, spec.kubeletConfig.{words}")
        );
    }
}

#[test]
fn names_that_another_version_may_know_are_only_reported() {
    let reported = |settings, minor| {
        let merged = check(&settings, KubeVersion::new(1, minor, 0)).unwrap();
        merged.unsupported.join("; ")
    };
    let later = json!({"novelty": 1, "featureGates": {"Novelty": true}});
    assert!(
        reported(later, 99).ends_with("novelty (not a known kubelet setting; passed on as it is)")
    );
    let merging = json!({"mergeDefaultEvictionSettings": true});
    assert!(reported(merging, 32).ends_with("(it needs Kubernetes 1.33)"));
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(256))]

    #[test]
    fn any_value_under_any_name_is_accepted_or_refused_by_name(
        names in select(cases()), values in select(cases()), minor in 30..37_u32,
    ) {
        let (names, values) = (names.0.as_object().unwrap(), values.0.as_object().unwrap());
        let settings = Value::from_iter(names.keys().zip(values.values().cloned()));
        if let Err(error) = check(&settings, KubeVersion::new(1, minor, 0)) {
            prop_assert!(error.to_string().contains(", spec.kubeletConfig."), "{}", error);
        }
    }
}
