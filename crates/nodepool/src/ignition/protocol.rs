//! Requests and answers, as HyperShift's Ignition server defines them.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

use super::body::Body;
use crate::owner::PoolRef;

/// Why a request gets no payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("no such path")]
    NoSuchPath,
    #[error("the Authorization header must be `Bearer` and the token in base64")]
    NoToken,
    #[error("the token is unknown or has expired")]
    UnknownToken,
    #[error("the token is for the first boot of a machine that has joined or is gone")]
    Spent,
    #[error("the payload is not ready; see the NodePool's condition ValidGeneratedPayload")]
    NotReady,
}

impl Refusal {
    pub fn status(self) -> StatusCode {
        match self {
            Self::NoSuchPath => StatusCode::NOT_FOUND,
            Self::NoToken | Self::Spent => StatusCode::UNAUTHORIZED,
            // A token may be newer than our cache, and Ignition retries only after a 5xx.
            Self::UnknownToken | Self::NotReady => StatusCode::NETWORK_AUTHENTICATION_REQUIRED,
        }
    }
}

pub(super) const HEALTH_PATH: &str = "/healthz";

/// The token of a request for a payload.
pub(super) fn bearer(path: &str, headers: &HeaderMap) -> Result<Vec<u8>, Refusal> {
    if path
        .strip_prefix("/ignition")
        .is_none_or(|rest| rest.contains('/'))
    {
        return Err(Refusal::NoSuchPath);
    }
    token(headers)
}

pub(super) fn token(headers: &HeaderMap) -> Result<Vec<u8>, Refusal> {
    let encoded = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    encoded
        .and_then(|encoded| BASE64_STANDARD.decode(encoded).ok())
        .ok_or(Refusal::NoToken)
}

/// The pool and revision that a request says it is for. It serves only to place an event.
pub(super) fn claim(headers: &HeaderMap) -> Option<(PoolRef, &str)> {
    let text = |name| headers.get(name)?.to_str().ok();
    Some((
        PoolRef::parse(text("NodePool")?)?,
        text("TargetConfigVersionHash")?,
    ))
}

pub(super) fn respond(outcome: Result<Body, Refusal>) -> Response<Body> {
    let (status, content_type, body) = match outcome {
        Ok(program @ Body::File { .. }) => (StatusCode::OK, "application/octet-stream", program),
        Ok(payload) => (StatusCode::OK, "application/json; charset=utf-8", payload),
        Err(refusal) => (
            refusal.status(),
            "text/plain; charset=utf-8",
            Body::Memory(format!("{refusal}\n").into()),
        ),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_is_checked_before_the_token() {
        let cases = [
            ("/ignition", "Bearer YWJj", Ok(b"abc".to_vec())),
            ("/ignition-worker", "Bearer YWJj", Ok(b"abc".to_vec())),
            ("/ignition/", "", Err(Refusal::NoSuchPath)),
            ("/", "Bearer YWJj", Err(Refusal::NoSuchPath)),
            ("/ignition", "Basic YWJj", Err(Refusal::NoToken)),
            ("/ignition", "Bearer a-b", Err(Refusal::NoToken)),
        ];
        for (path, authorization, expected) in cases {
            let headers = HeaderMap::from_iter([(
                header::AUTHORIZATION,
                HeaderValue::from_static(authorization),
            )]);
            assert_eq!(bearer(path, &headers), expected, "{path} {authorization}");
        }
    }
}
