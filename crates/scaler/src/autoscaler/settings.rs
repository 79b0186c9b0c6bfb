//! A HostedCluster's `spec.autoscaling`.

use hostel_api::{duration, hosted_cluster::HostedClusterSpec};
use jiff::SignedDuration;
use serde_json::Value;

/// The CRD has validated the fields. The defaults are Cluster Autoscaler's.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub max_nodes_total: Option<u32>,
    pub provision_time: SignedDuration,
    /// Pods below it get no nodes and keep none.
    pub priority_threshold: i64,
    pub scales_down: bool,
    pub delay_after_add: SignedDuration,
    pub delay_after_delete: SignedDuration,
    pub delay_after_failure: SignedDuration,
    pub unneeded_time: SignedDuration,
    /// From 0 to 1.
    pub utilization_threshold: f64,
}

impl Settings {
    pub fn of(cluster: &HostedClusterSpec) -> Self {
        Self::read(cluster.other.get("autoscaling").unwrap_or(&Value::Null))
    }

    pub fn read(fields: &Value) -> Self {
        let down = |name: &str, default| fields["scaleDown"][name].as_i64().unwrap_or(default);
        let seconds = |name, default| SignedDuration::from_secs(down(name, default));
        let provision_time = (fields["maxNodeProvisionTime"].as_str())
            .and_then(|text| duration::parse(text).ok()?.try_into().ok())
            .filter(SignedDuration::is_positive);
        Self {
            max_nodes_total: (fields["maxNodesTotal"].as_u64())
                .and_then(|most| most.try_into().ok())
                .filter(|most| *most > 0),
            provision_time: provision_time.unwrap_or(SignedDuration::from_mins(15)),
            priority_threshold: fields["podPriorityThreshold"].as_i64().unwrap_or(-10),
            scales_down: fields["scaling"] != "ScaleUpOnly",
            delay_after_add: seconds("delayAfterAddSeconds", 600),
            delay_after_delete: seconds("delayAfterDeleteSeconds", 0),
            delay_after_failure: seconds("delayAfterFailureSeconds", 180),
            unneeded_time: seconds("unneededDurationSeconds", 600),
            utilization_threshold: down("utilizationThresholdPercent", 50) as f64 / 100.0,
        }
    }
}
