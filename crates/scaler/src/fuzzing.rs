//! What the fuzz targets need of private parsers.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{PodTemplate, Secret};
use reqwest::StatusCode;
use serde_json::Value;

use crate::{
    autoscaler::settings::Settings,
    backend::{
        Pool,
        machine_set::shares::{Present, Shares},
        ocm::{Credentials, client::Reply, credentials::Session, wire::OcmPool},
    },
    demand::{Workload, app_wrapper::AppWrapper, provisioning_request::ProvisioningRequest},
    packing::{NodeSettings, PodGroup},
    pool_nodes,
};

/// The pods that an AppWrapper asks for, and the labels that its nodes would get.
pub fn app_wrapper(object: Value) -> Option<Demand> {
    let wrapper: AppWrapper = serde_json::from_value(object).ok()?;
    demand(wrapper.workload()?)
}

/// Likewise for a ProvisioningRequest, all of whose pod sets have `template`.
pub fn provisioning_request(object: Value, template: PodTemplate) -> Option<Demand> {
    let request: ProvisioningRequest = serde_json::from_value(object).ok()?;
    let template = Arc::new(template);
    demand(request.workload(|_| Some(Arc::clone(&template)))?)
}

pub struct Demand {
    pub groups: Vec<PodGroup>,
    pub node_labels: Vec<(String, String)>,
}

fn demand(workload: Workload) -> Option<Demand> {
    let node_labels = workload.node_labels("pool", 1).into_iter().collect();
    let sets = workload.pod_sets.ok()?.into_iter();
    Some(Demand {
        groups: sets.map(|set| set.pods).collect(),
        node_labels,
    })
}

pub fn ocm_pool(reply: &[u8]) -> Option<Pool> {
    serde_json::from_slice(reply).ok().map(OcmPool::into_pool)
}

/// What would be logged of `reply` if it were a refusal, and the token if it were a grant.
pub fn ocm_reply(token: &str, reply: &[u8]) -> (String, Option<String>) {
    let mut session = Session::new(Credentials::Token(token.to_owned()));
    let refusal = Reply {
        status: StatusCode::BAD_REQUEST,
        retry_after: None,
        body: reply.to_vec(),
    };
    let logged = refusal.explain("OCM", &session);
    let granted = session.accept(reply, Timestamp::UNIX_EPOCH);
    session.next(Timestamp::UNIX_EPOCH);
    (logged, granted)
}

/// A MachineSet's record as it would be written back after a reconcile that finds no Machines.
pub fn machine_set_record(text: &str) -> Option<String> {
    let mut shares = Shares::decode(text).ok()?;
    shares.assign(&Present::default());
    shares.resize(1);
    shares.encode()
}

pub fn stored_settings(secret: &Secret) -> Option<NodeSettings> {
    pool_nodes::stored_settings(secret)
}

/// The cap and the time limit for a node in `spec.autoscaling`.
pub fn autoscaling(fields: &Value) -> (Option<u32>, SignedDuration) {
    let settings = Settings::read(fields);
    (settings.max_nodes_total, settings.provision_time)
}
