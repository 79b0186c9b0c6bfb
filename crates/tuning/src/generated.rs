//! Node configuration that the pool picks up from the control plane namespace.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// ConfigMap name to contents.
pub(crate) type Generated = BTreeMap<String, Config>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Config {
    pub yaml: String,
    #[serde(default)]
    pub is_kubelet_config: bool,
}

impl Config {
    pub fn machine(name: &str, spec: Value) -> Self {
        Self {
            yaml: document("MachineConfig", name, spec),
            is_kubelet_config: false,
        }
    }

    pub fn kubelet(name: &str, settings: Value) -> Self {
        Self {
            yaml: document("KubeletConfig", name, json!({"kubeletConfig": settings})),
            is_kubelet_config: true,
        }
    }

    /// `None` for no arguments, which need no MachineConfig.
    pub fn kernel_arguments(pool: &str, arguments: &[String]) -> Option<Self> {
        (!arguments.is_empty()).then(|| {
            Self::machine(
                &format!("50-nto-{pool}"),
                json!({"kernelArguments": arguments}),
            )
        })
    }
}

/// The ConfigMap that holds a pool's kernel arguments.
pub(crate) fn arguments_name(pool: &str) -> String {
    format!("nto-mc-{pool}")
}

fn document(kind: &str, name: &str, spec: Value) -> String {
    let object = json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    // JSON is YAML too.
    serde_saphyr::to_string(&object).unwrap_or_else(|_| object.to_string())
}
