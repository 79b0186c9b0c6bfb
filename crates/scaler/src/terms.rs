//! What the workloads of one cluster may have.

use std::{collections::BTreeMap, time::Duration};

use hostel_api::{node_pool::TaintEffect, shapes::Shape};

/// A CapacityPolicy, or InstaScale's settings, in the scaler's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Over all of the scaler's pools, those that are warm or being deleted included.
    pub max_nodes: u32,
    /// `None` allows whichever type a workload names, and chooses among all known ones otherwise.
    pub instance_types: Option<Vec<String>>,
    /// These win over the provider's shapes and the built-in ones.
    pub shapes: BTreeMap<String, Shape>,
    /// The preferred one first. Without any, nodes are wherever the back end puts them.
    pub zones: Vec<String>,
    /// The values that each of these node labels may have.
    pub node_labels: BTreeMap<String, Vec<String>>,
    pub provision_timeout: Duration,
    pub keep_warm: Duration,
    /// Of the taint that keeps a pool for its workload.
    pub taint_effect: TaintEffect,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            max_nodes: 0,
            instance_types: None,
            shapes: BTreeMap::new(),
            zones: Vec::new(),
            node_labels: BTreeMap::new(),
            provision_timeout: Duration::from_secs(15 * 60),
            keep_warm: Duration::ZERO,
            // The one effect that needs no tolerations on the cluster's DaemonSets.
            taint_effect: TaintEffect::PreferNoSchedule,
        }
    }
}
