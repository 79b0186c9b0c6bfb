//! What the scaler has told each workload of a cluster, for those who only look.

use hostel_reconcile::{Connection, Filter, Object, ObjectKey, Result};
use jiff::Timestamp;

use crate::{
    demand::{Kind, Workload, app_wrapper::AppWrapper, provisioning_request::ProvisioningRequest},
    record::State,
};

pub struct Applicant {
    /// As [`Holder::id`](crate::Holder::id) has it.
    pub id: String,
    pub kind: &'static str,
    pub key: ObjectKey,
    pub state: String,
    /// It has asked for nodes, and does not have them yet.
    pub waits: bool,
    pub message: String,
    pub since: Timestamp,
}

/// The one that has been in its state for longest comes first.
pub async fn applicants(cluster: &Connection) -> Result<Vec<Applicant>> {
    let (wrappers, requests) = tokio::try_join!(
        of::<AppWrapper>(cluster, Kind::AppWrapper),
        of::<ProvisioningRequest>(cluster, Kind::Provision)
    )?;
    let mut all = Vec::from_iter(wrappers.into_iter().chain(requests));
    all.sort_by_key(|it| it.since);
    Ok(all)
}

async fn of<K: Object>(cluster: &Connection, kind: Kind) -> Result<Vec<Applicant>> {
    let objects = match cluster.list::<K>(Filter::default()).await {
        Err(error) if error.is_not_found() => Vec::new(),
        listed => listed?,
    };
    let applicant = |object: &K| {
        let Workload {
            id, key, record, ..
        } = Workload::new(kind, object.meta());
        let record = record?;
        Some(Applicant {
            id,
            kind: kind.name(),
            key,
            state: format!("{:?}", record.state),
            waits: matches!(record.state, State::Waiting | State::Provisioning),
            message: record.message,
            since: record.since,
        })
    };
    Ok(objects.iter().filter_map(applicant).collect())
}
