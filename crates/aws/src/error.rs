//! What went wrong, in the classes that callers act on.

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use futures::FutureExt;
use futures::future::BoxFuture;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// AWS has no such machines to give at the moment.
    NoCapacity,
    /// A limit of the account is reached.
    Quota,
    Throttled,
    /// The credentials are missing, wrong, or may not do this.
    NotAllowed,
    /// The resource does not exist, or is too new to be seen.
    Gone,
    /// Something else still depends on the resource.
    InUse,
    Exists,
    /// Asking again will not help.
    Invalid,
    /// AWS failed, or was not reached. The call may have had its effect.
    Unavailable,
}

/// Its text holds no request ID, so that the same failure always reads the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub class: Class,
    /// AWS's error code, or empty.
    pub code: String,
    text: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(class: Class, text: impl Into<String>) -> Self {
        Self {
            class,
            code: String::new(),
            text: text.into(),
        }
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(Class::Invalid, text)
    }

    /// Says first what was being done.
    pub(crate) fn about(mut self, subject: impl std::fmt::Display) -> Self {
        self.text = format!("{subject}: {}", self.text);
        self
    }

    pub(crate) fn refused(
        action: &str,
        status: u16,
        code: Option<&str>,
        message: Option<&str>,
    ) -> Self {
        let code = code.map_or_else(|| format!("HTTP {status}"), str::to_owned);
        // EC2 appends a kilobyte of ciphertext that differs every time.
        let message = message
            .unwrap_or_default()
            .split(" Encoded authorization")
            .next();
        Self {
            class: classify(&code, status),
            text: match message.filter(|message| !message.is_empty()) {
                Some(message) => format!("{action}: {code}: {message}"),
                None => format!("{action}: {code}"),
            },
            code,
        }
    }
}

impl From<aws_sdk_ec2::error::BuildError> for Error {
    fn from(error: aws_sdk_ec2::error::BuildError) -> Self {
        Self::invalid(error.to_string())
    }
}

fn classify(code: &str, status: u16) -> Class {
    let has = |parts: &[&str]| parts.iter().any(|part| code.contains(part));
    if has(&[
        "Throttl",
        "RequestLimitExceeded",
        "SlowDown",
        "PriorRequestNotComplete",
    ]) {
        Class::Throttled
    } else if has(&[
        "InsufficientFreeAddresses",
        "SpotMaxPriceTooLow",
        "UnfulfillableCapacity",
        "ReservationCapacityExceeded",
    ]) || code == "Unsupported"
        || (code.starts_with("Insufficient") && code.contains("Capacity"))
    {
        Class::NoCapacity
    } else if has(&["LimitExceeded", "CountExceeded", "TooMany"]) {
        Class::Quota
    } else if has(&[
        "Unauthorized",
        "AccessDenied",
        "AuthFailure",
        "ExpiredToken",
        "RequestExpired",
        "InvalidClientTokenId",
        "InvalidIdentityToken",
        "OptInRequired",
        "Blocked",
    ]) || matches!(status, 401 | 403)
    {
        Class::NotAllowed
    } else if has(&["NotFound", "NoSuch", "Gateway.NotAttached"]) || status == 404 {
        Class::Gone
    } else if has(&["DependencyViolation", "InUse", "DeleteConflict", "NotEmpty"]) {
        Class::InUse
    } else if has(&[
        "AlreadyExists",
        "Duplicate",
        "AlreadyAssociated",
        "InvalidSubnet.Conflict",
        "ConflictingDomainExists",
    ]) {
        Class::Exists
    } else if status >= 500 || has(&["ConcurrentModification", "IDPCommunicationError"]) {
        Class::Unavailable
    } else {
        Class::Invalid
    }
}

/// Awaits a call of the SDK. Its future is boxed, as it takes tens of kilobytes.
pub(crate) fn call<'a, T, E>(
    action: &'static str,
    request: impl Future<Output = Result<T, SdkError<E>>> + Send + 'a,
) -> BoxFuture<'a, Result<T>>
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    Box::pin(request.map(move |answer| {
        answer.map_err(|error| match &error {
            SdkError::ServiceError(refusal) => Error::refused(
                action,
                refusal.raw().status().as_u16(),
                error.code(),
                error.message(),
            ),
            _ => unanswered(action, &error),
        })
    }))
}

fn unanswered(action: &str, error: &(dyn std::error::Error + 'static)) -> Error {
    let causes = || std::iter::successors(Some(error), |error| error.source());
    // A credentials provider of ours has classed its own failure.
    if let Some(ours) = causes().find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let lacks_credentials =
        causes().any(|cause| cause.is::<aws_credential_types::provider::error::CredentialsError>());
    let class = if lacks_credentials {
        Class::NotAllowed
    } else {
        Class::Unavailable
    };
    Error::new(
        class,
        format!("{action}: {}", hostel_reconcile::describe(error)),
    )
}

/// Takes a failure of one class for an answer.
pub(crate) fn unless<T>(class: Class, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.class == class => Ok(None),
        other => other.map(Some),
    }
}

/// A field that AWS documents as always there.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Error::new(Class::Unavailable, format!("AWS's answer has no {name}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_that_look_alike_are_told_apart() {
        for (code, status, class) in [
            ("RequestLimitExceeded", 503, Class::Throttled),
            ("VcpuLimitExceeded", 400, Class::Quota),
            ("MaxSpotInstanceCountExceeded", 400, Class::Quota),
            ("InsufficientInstanceCapacity", 500, Class::NoCapacity),
            ("Unsupported", 400, Class::NoCapacity),
            ("UnsupportedOperation", 400, Class::Invalid),
            ("UnauthorizedOperation", 403, Class::NotAllowed),
            ("InvalidVpcID.NotFound", 400, Class::Gone),
            ("NoSuchEntity", 404, Class::Gone),
            ("DeleteConflict", 409, Class::InUse),
            ("InvalidSubnet.Conflict", 400, Class::Exists),
            ("InternalError", 500, Class::Unavailable),
        ] {
            assert_eq!(classify(code, status), class, "{code}");
        }
    }

    #[test]
    fn a_refusal_reads_the_same_every_time() {
        let message = "Not authorized. Encoded authorization failure message: x8Fq";
        let error = Error::refused(
            "RunInstances",
            403,
            Some("UnauthorizedOperation"),
            Some(message),
        );
        assert_eq!(
            error.to_string(),
            "RunInstances: UnauthorizedOperation: Not authorized."
        );
    }
}
