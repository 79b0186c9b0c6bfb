//! ProvisioningRequest v1, through which Kueue asks for the nodes of a workload.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hostel_api::conditions::{self, Condition, Conditions};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplate;

use kube::CustomResource;
use serde::{Deserialize, Serialize};

use super::{Fault, Kind, PodSet, Workload, bounded, pod_count};
use crate::{
    claim,
    packing::{PodGroup, PodShape},
    record::{Record, State, reason},
};

const OUR_CLASS: &str = "atomic.hostel.dev";
const ATOMIC_CLASS: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";
const CHECK_CLASS: &str = "check-capacity.autoscaling.x-k8s.io";
/// Cluster Autoscaler gives a request up after as long.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

const PROVISIONED: &str = "Provisioned";
const FAILED: &str = "Failed";
const REVOKED: &str = "CapacityRevoked";
const BOOKING_EXPIRED: &str = "BookingExpired";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "autoscaling.x-k8s.io",
    version = "v1",
    kind = "ProvisioningRequest",
    namespaced,
    status = "Status",
    schema = "disabled"
)]
#[serde(default, rename_all = "camelCase")]
pub struct ProvisioningRequestSpec {
    provisioning_class_name: String,
    pod_sets: Vec<RequestedPods>,
    parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestedPods {
    pod_template_ref: hostel_api::common::LocalRef,
    count: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    provisioning_class_details: BTreeMap<String, String>,
}

impl ProvisioningRequest {
    /// Whether no other controller would answer it.
    pub(crate) fn has_our_class(&self) -> bool {
        self.spec.provisioning_class_name == OUR_CLASS
    }

    /// `None` for one that is another controller's.
    pub(crate) fn kind(&self) -> Option<Kind> {
        let parameter = |name: &str| self.spec.parameters.get(name).map(String::as_str);
        match self.spec.provisioning_class_name.as_str() {
            OUR_CLASS | ATOMIC_CLASS => Some(Kind::Provision),
            CHECK_CLASS if parameter("processorInstance").is_none_or(str::is_empty) => {
                let retry = parameter("noRetry") != Some("true");
                Some(Kind::Check { retry })
            }
            _ => None,
        }
    }

    /// `template` finds a PodTemplate of the request's namespace by name.
    pub(crate) fn workload(
        &self,
        template: impl Fn(&str) -> Option<Arc<PodTemplate>>,
    ) -> Option<Workload> {
        let mut workload = Workload::new(self.kind()?, &self.metadata);
        let held = self.status.as_ref().map_or(&[][..], |it| &it.conditions);
        // Whoever set one of these, Kueue has acted on it, so there is no way back.
        if [FAILED, REVOKED, BOOKING_EXPIRED].map(|it| conditions::is_true(held, it)) != [false; 3]
        {
            workload.ended.get_or_insert("is closed");
        }
        if workload.ended.is_some() {
            return Some(workload);
        }
        let sets = self
            .spec
            .pod_sets
            .iter()
            .map(|set| set.read(&workload.key.namespace, &template));
        workload.pod_sets = self.validity().and_then(|validity| {
            workload.valid_until = workload.created.checked_add(validity).ok();
            bounded(sets)
        });
        Some(workload)
    }

    fn validity(&self) -> Result<Duration, Fault> {
        let Some(text) = self.spec.parameters.get("ValidUntilSeconds") else {
            return Ok(LONGEST_WAIT);
        };
        text.parse().map(Duration::from_secs).map_err(|_| {
            Fault::Invalid(format!(
                "the parameter ValidUntilSeconds is {text:?}; write a whole number of seconds"
            ))
        })
    }

    /// The status that tells Kueue what `record` says.
    pub(crate) fn status_for(&self, workload: &Workload, record: &Record) -> Status {
        let mut status = self.status.clone().unwrap_or_default();
        let generation = self.metadata.generation;
        let mut conditions = Conditions::new(&status.conditions, generation, Timestamp::now());
        let (why, message) = (record.reason.as_str(), &record.message);
        conditions.set("Accepted", true, "Accepted", "hostel serves this request");
        match record.state {
            State::Waiting | State::Provisioning => {
                conditions.set(PROVISIONED, false, why, message)
            }
            State::Provisioned | State::InUse | State::Idle if workload.kind == Kind::Provision => {
                conditions.set(PROVISIONED, true, "CapacityIsProvisioned", message);
                let details = &mut status.provisioning_class_details;
                details.insert(claim::WORKLOAD.to_owned(), workload.id.clone());
            }
            State::Provisioned | State::InUse | State::Idle => {
                conditions.set(PROVISIONED, true, "CapacityIsFound", message);
            }
            State::Failed => {
                conditions.set(PROVISIONED, false, why, message);
                let kind = if why == reason::REVOKED {
                    REVOKED
                } else {
                    FAILED
                };
                conditions.set(kind, true, why, message);
            }
            State::Released => conditions.set(BOOKING_EXPIRED, true, why, message),
            State::Unknown => return status,
        }
        status.conditions = conditions.into_vec();
        status
    }
}

impl RequestedPods {
    fn read(
        &self,
        namespace: &str,
        find: impl Fn(&str) -> Option<Arc<PodTemplate>>,
    ) -> Result<PodSet, Fault> {
        let name = &self.pod_template_ref.name;
        let found = find(name);
        let template = (found.as_ref().and_then(|found| found.template.as_ref()))
            .ok_or_else(|| Fault::Missing(format!("PodTemplate {name} does not exist")))?;
        let pod = PodShape::of_template(namespace, template)
            .map_err(|error| Fault::Invalid(format!("PodTemplate {name}: {error}")))?;
        Ok(PodSet {
            pods: PodGroup {
                pod,
                count: pod_count(self.count),
            },
            instance_type: None,
            template: found,
        })
    }
}
