//! Getting the payload that the operator offers an updating node.

use hostel_api::{
    keys,
    node_update::{OFFER, offer},
};
use hostel_reconcile::Connection;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;

use super::UpdateError;
use crate::payload::{FetchError, Fetcher, Payload};

#[derive(Clone)]
pub(super) struct Offer {
    pub revision: String,
    pub payload: Payload,
    pub drain_timeout: Option<SignedDuration>,
}

impl Offer {
    /// Reads the Secret every time, since its drain timeout may change, but fetches the payload
    /// only if `held` is for another revision.
    pub async fn obtain(
        connection: &Connection,
        node: &Node,
        revision: &str,
        held: Option<&Self>,
    ) -> Result<Self, UpdateError> {
        let not_offered =
            || UpdateError::Waiting(format!("waiting for revision {revision} to be offered"));
        let name = node.annotations().get(OFFER).ok_or_else(not_offered)?;
        let secret = match connection.get::<Secret>(keys::SYSTEM_NAMESPACE, name).await {
            // The API server learns of a new RoleBinding a moment after it is written.
            Err(error) if error.code == Some(403) => None,
            outcome => outcome?,
        };
        let data = secret.and_then(|secret| secret.data).unwrap_or_default();
        let text = |key| str::from_utf8(&data.get(key)?.0).ok();
        let user_data = text(offer::USER_DATA).filter(|_| text(offer::REVISION) == Some(revision));
        let user_data = user_data.ok_or_else(not_offered)?;
        let payload = match held.filter(|held| held.revision == revision) {
            Some(held) => held.payload.clone(),
            None => fetch(user_data, revision).await?,
        };
        let seconds = text(offer::DRAIN_TIMEOUT).and_then(|seconds| seconds.parse().ok());
        let drain_timeout = seconds.map(SignedDuration::from_secs);
        Ok(Self {
            revision: revision.to_owned(),
            payload,
            drain_timeout,
        })
    }
}

async fn fetch(user_data: &str, revision: &str) -> Result<Payload, UpdateError> {
    let payload = Fetcher::new(user_data.as_bytes())?.attempt().await?;
    match payload.node_spec().map_err(FetchError::from)?.revision {
        found if found == revision => Ok(payload),
        found => Err(UpdateError::Failed(format!(
            "the payload is of revision {found}, not {revision}"
        ))),
    }
}

impl From<FetchError> for UpdateError {
    fn from(error: FetchError) -> Self {
        match error {
            // A refused token is about to be replaced by its successor.
            FetchError::Unavailable(_) | FetchError::Refused(_) => Self::Waiting(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
