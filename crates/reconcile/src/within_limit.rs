//! A time limit for the requests that are made with kube's own client.

use std::time::Duration;

use crate::{Connection, describe};

const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Why a request failed, in the server's words if it had any.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The HTTP status, or 0 without an answer.
    pub code: u16,
    pub message: String,
}

impl Connection {
    /// [`within_limit`], once it is the turn of a request in `namespace`.
    pub async fn in_turn<T>(
        &self,
        namespace: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Refusal> {
        let _permit = self.permit(namespace).await;
        within_limit(request).await
    }
}

pub async fn within_limit<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
    let (code, message) = match tokio::time::timeout(TIME_LIMIT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => (status.code, status.message),
        Ok(Err(error)) => (0, describe(&error)),
        Err(_) => (0, format!("no answer within {} s", TIME_LIMIT.as_secs())),
    };
    Err(Refusal { code, message })
}
