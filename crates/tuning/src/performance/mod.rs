//! A PerformanceProfile as a Tuned, a MachineConfig and a KubeletConfig.

mod check;
mod kubelet;
mod profile;

use hostel_api::performance::PerformanceProfile;
use hostel_api::tuned::{ProfileText, Recommend, TunedSpec};
use hostel_api::tuning_status::digest;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Invalid;
use crate::catalog::NamedTuned;
use crate::generated::{Config, Generated};
use crate::target::Target;

const PRIORITY: i64 = 20;
const PAUSE: &str = "performance.openshift.io/pause-reconcile";
/// JSON with kubelet settings that the profile has no fields for.
const KUBELET_SETTINGS: &str = "kubeletconfig.experimental";

/// What a PerformanceProfile came to. It is stored, so that a later hostel with other ideas
/// changes nothing until the user does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Performance {
    pub name: String,
    /// Of what the user wrote.
    digest: String,
    pub tuned: NamedTuned,
    pub generated: Generated,
    pub notes: Vec<String>,
}

impl Performance {
    /// `copy` is the name of the ConfigMap that the profile came in.
    pub fn new(
        profile: &PerformanceProfile,
        copy: &str,
        target: &Target,
        earlier: Option<&Self>,
    ) -> Result<Self, Invalid> {
        let name = profile.metadata.name.clone().unwrap_or_default();
        let invalid = |problem| Invalid::Performance {
            name: name.clone(),
            problem,
        };
        let annotation = |key| {
            profile
                .metadata
                .annotations
                .as_ref()
                .and_then(|all| all.get(key))
                .map(String::as_str)
        };
        let overrides = annotation(KUBELET_SETTINGS);
        let spec = &profile.spec;
        let cpus = check::check(&name, spec, target).map_err(invalid)?;

        let mut written = json!([name, overrides, spec]);
        written.sort_all_objects();
        let digest = digest([written.to_string().as_str()]);
        if let Some(earlier) =
            earlier.filter(|earlier| earlier.digest == digest || annotation(PAUSE) == Some("true"))
        {
            return Ok(earlier.clone());
        }

        let kernel_type = match spec.kernel_page_size.as_deref() {
            _ if check::has_real_time_kernel(spec) => "realtime",
            Some("64k") => "64k-pages",
            _ => "default",
        };
        let machine = Config::machine(
            &format!("50-performance-{name}"),
            json!({"kernelType": kernel_type}),
        );
        let settings = kubelet::settings(spec, &cpus, overrides)
            .map_err(|problem| invalid(format!("annotation {KUBELET_SETTINGS}: {problem}")))?;
        let kubelet = Config::kubelet(&format!("performance-{name}"), settings);

        let tuned_name = format!("openshift-node-performance-{name}");
        let tuned = TunedSpec {
            profile: vec![ProfileText {
                name: tuned_name.clone(),
                data: profile::text(spec, &cpus, target.arch),
            }],
            recommend: vec![Recommend {
                profile: tuned_name.clone(),
                priority: PRIORITY,
                ..Recommend::default()
            }],
            ..TunedSpec::default()
        };
        let ignored = [
            ("cpu.shared", spec.cpu.shared.is_some()),
            ("cpu.ovsDpdk", spec.cpu.ovs_dpdk.is_some()),
            (
                "workloadHints.mixedCpus",
                spec.workload_hints
                    .as_ref()
                    .is_some_and(|hints| hints.mixed_cpus == Some(true)),
            ),
        ];
        let ignored = ignored.into_iter().filter(|(_, is_set)| *is_set);
        Ok(Self {
            notes: ignored
                .map(|(field, _)| {
                    format!("PerformanceProfile {name:?}: spec.{field} has no effect")
                })
                .collect(),
            name,
            digest,
            tuned: NamedTuned {
                name: tuned_name,
                spec: tuned,
            },
            generated: [
                (format!("machineconfig-{copy}"), machine),
                (format!("kubeletconfig-{copy}"), kubelet),
            ]
            .into(),
        })
    }
}
