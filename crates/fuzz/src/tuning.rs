//! TuneD's language, the objects that carry it, and a node's side of it.

use hostel_api::{
    node_pool::NodePool,
    tuned::{ProfileConfig, ProfileSpec, ProfileText},
    tuning_status::{VERDICT_KEY, Verdict},
};
use hostel_machine_config::{ClusterSettings, merge};
use hostel_tuned::{Answer, Fact, Hardware, Profiles, render, split_arguments};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use crate::{
    boot::source,
    input::{text, texts},
};

/// Up to three profiles, with and without a node.
pub fn tuned(input: &[u8]) -> Option<()> {
    let texts = ["a", "b", "c"].into_iter().zip(text(input)?.split('\u{c}'));
    let profiles: Profiles = texts
        .map(|(name, text)| (name.into(), text.into()))
        .collect();
    // The last text doubles as every file, command output and stock profile.
    let anything = profiles.values().next_back().cloned();
    let node = |fact: &Fact| match fact {
        Fact::OnlineCpus | Fact::PresentCpus => Answer::Text("0-7".into()),
        _ => anything.clone().into(),
    };

    if let Ok(rendered) = render("a", &profiles, &node) {
        assert!(rendered.needs().is_empty(), "the node answered everything");
        let line = rendered.kernel_line.text().expect("nothing is missing");
        assert!(rendered.kernel_line.admits(line));
        assert!(split_arguments(line).iter().all(|word| !word.is_empty()));
    }
    let rendered = render("a", &profiles, &Hardware::default()).ok()?;
    let line = rendered.kernel_line.text();
    assert!(!line.is_err_and(|needs| needs.is_empty()));
    let settings = rendered.sections.iter().flat_map(|it| &it.settings);
    for value in settings.filter_map(|setting| setting.value.as_ref().ok()) {
        assert!(value.chars().all(|c| c < '\u{100000}'), "a hole got out");
    }
    Some(())
}

/// Tuneds and PerformanceProfiles. What they generate must be a configuration that a pool accepts.
pub fn tuning(input: &[u8]) -> Option<()> {
    let pool = json!({"metadata": {"name": "pool"}, "spec": {
        "clusterName": "demo", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"},
        "platform": {"type": "Local", "local": {"simulated": true, "instanceType": "m5.4xlarge"}},
    }});
    let pool: NodePool = serde_json::from_value(pool).unwrap();
    let preview = hostel_tuning::preview(&pool, &[text(input)?]).ok()?;
    let sources: Vec<_> = preview.generated.values().map(|it| source(it)).collect();
    merge(&sources, &ClusterSettings::default()).unwrap();
    Some(())
}

/// A profile, then `sysctl.conf`, then the record of what to undo, on a simulated machine.
pub fn node_tuning(input: &[u8]) -> Option<()> {
    let [profile, sysctls, undo] = texts(input)?;
    let spec = ProfileSpec {
        config: ProfileConfig {
            tuned_profile: "a".to_owned(),
            ..ProfileConfig::default()
        },
        profile: vec![ProfileText {
            name: "a".to_owned(),
            data: profile.to_owned(),
        }],
    };
    let mut files = vec![("/etc/sysctl.conf", sysctls)];
    files.extend((!undo.is_empty()).then_some(("/run/hostel/tuning.json", undo)));
    for report in hostel_tuning::node::fuzzing::tune(&spec, &files)? {
        let reason = report.reason.unwrap_or_default();
        for text in [report.plugin, report.name, report.value, reason] {
            assert!(text.len() <= 512 && !text.contains(char::is_control));
        }
    }
    Some(())
}

pub fn verdict(input: &[u8]) -> Option<()> {
    let read = |text: String| {
        Verdict::read(&ConfigMap {
            data: Some([(VERDICT_KEY.to_owned(), text)].into()),
            ..ConfigMap::default()
        })
    };
    let verdict = read(text(input)?.to_owned())?;
    assert_eq!(read(json!(verdict).to_string()), Some(verdict));
    Some(())
}
