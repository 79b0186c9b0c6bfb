//! The two Secrets of each revision: its token, and the user data that presents that token.

pub(crate) mod lifecycle;

use std::fmt;

use hostel_api::keys::{self, SUPERSEDED};
use hostel_api::token_secret::{FORMAT, key};
use hostel_reconcile::{Write, plan::Change};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use rand::Rng;

use crate::owner::{PoolRef, annotation};
use crate::revision::{PackedRevision, Revision, UnpackError};

/// Label on both Secrets, `token` or `user-data`.
pub const LABEL: &str = keys::POOL_SECRET;
pub const SELECTOR: &str = LABEL;
pub const TOKEN_SELECTOR: &str = "hostel.dev/pool-secret=token";
pub const USER_DATA_SELECTOR: &str = "hostel.dev/pool-secret=user-data";

/// Keys under which the Ignition server says whether it could build the payload.
pub const REASON: &str = "reason";
pub const MESSAGE: &str = "message";
/// Annotation that the Ignition server sets to `True` when a machine has fetched the payload.
pub const REACHED: &str = "hypershift.openshift.io/ignition-reached";

const GENERATED_AT: &str = "hypershift.openshift.io/last-token-generation-time";
const EXPIRES_AT: &str = "hypershift.openshift.io/ignition-token-expiration-timestamp";

const USER_DATA: &str = "value";

pub fn token_secret_name(pool: &str, revision: &str) -> String {
    format!("token-{pool}-{revision}")
}

pub fn user_data_secret_name(pool: &str, revision: &str) -> String {
    format!("user-data-{pool}-{revision}")
}

/// What a machine boots from.
pub fn user_data(secret: &Secret) -> Option<&[u8]> {
    bytes(secret, USER_DATA)
}

/// What lets a machine join.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    /// Opens the payload on the Ignition server.
    pub bearer: String,
    /// A Kubernetes bootstrap token, `id.secret`.
    pub bootstrap: String,
}

impl Credential {
    pub fn random() -> Self {
        const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";
        let word = |length: usize| -> String {
            let letter = |_| char::from(ALPHABET[rand::rng().random_range(0..ALPHABET.len())]);
            (0..length).map(letter).collect()
        };
        Self {
            bearer: uuid::Uuid::new_v4().to_string(),
            bootstrap: format!("{}.{}", word(6), word(16)),
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").finish_non_exhaustive()
    }
}

/// The Ignition server's word on a revision's payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub reason: String,
    pub message: String,
}

/// A token Secret, read.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// The Secret's own namespace and name.
    pub namespace: String,
    pub name: String,
    pub pool: PoolRef,
    pub revision: String,
    pub current: Credential,
    /// Honoured until the next rotation, for machines that were given the earlier user data.
    pub previous: Option<Credential>,
    pub generated_at: Option<Timestamp>,
    /// The pool has moved on to another revision.
    pub superseded: bool,
    pub expires_at: Option<Timestamp>,
    pub reached: bool,
    pub report: Option<Report>,
    /// See [`hostel_api::keys::PROGRAMS`].
    pub programs: Option<String>,
    pub packed: PackedRevision,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("token Secret {secret} has no valid {part}")]
    Damaged { secret: String, part: &'static str },
    #[error(
        "token Secret {secret} has format {format}, from a later release of hostel; \
         upgrade hostel to read it"
    )]
    Newer { secret: String, format: u32 },
}

impl Token {
    pub fn from_secret(secret: &Secret) -> Result<Self, TokenError> {
        let meta = &secret.metadata;
        let name = meta.name.clone().unwrap_or_default();
        let damaged = |part| TokenError::Damaged {
            secret: name.clone(),
            part,
        };
        let text = |key| {
            let text = str::from_utf8(bytes(secret, key)?).ok()?;
            (!text.is_empty()).then(|| text.to_owned())
        };
        let required = |key| text(key).ok_or_else(|| damaged(key));
        let format = required(key::FORMAT)?;
        if format != FORMAT {
            return Err(match format.parse() {
                Ok(format @ 2..) => TokenError::Newer {
                    secret: name,
                    format,
                },
                _ => damaged(key::FORMAT),
            });
        }
        let revision = required(key::REVISION)?;
        Ok(Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            pool: PoolRef::owner_of(meta).ok_or_else(|| damaged(keys::NODE_POOL))?,
            current: Credential {
                bearer: required(key::BEARER)?,
                bootstrap: required(key::BOOTSTRAP)?,
            },
            previous: text(key::OLD_BEARER)
                .zip(text(key::OLD_BOOTSTRAP))
                .map(|(bearer, bootstrap)| Credential { bearer, bootstrap }),
            generated_at: annotation(meta, GENERATED_AT).and_then(|time| time.parse().ok()),
            superseded: annotation(meta, SUPERSEDED).is_some(),
            // A deadline that cannot be read must not keep a credential alive.
            expires_at: annotation(meta, EXPIRES_AT)
                .map(|time| time.parse().unwrap_or(Timestamp::UNIX_EPOCH)),
            reached: annotation(meta, REACHED).is_some(),
            programs: annotation(meta, hostel_api::keys::PROGRAMS).map(str::to_owned),
            report: text(REASON).map(|reason| Report {
                reason,
                message: text(MESSAGE).unwrap_or_default(),
            }),
            packed: PackedRevision {
                id: revision.clone(),
                config_id: required(key::CONFIG_ID)?,
                kubernetes_version: required(key::VERSION)?
                    .parse()
                    .map_err(|_| damaged(key::VERSION))?,
                config: bytes(secret, key::CONFIG)
                    .ok_or_else(|| damaged(key::CONFIG))?
                    .into(),
            },
            revision,
            name,
        })
    }

    /// The current credential, then the previous one.
    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        std::iter::once(&self.current).chain(&self.previous)
    }

    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|deadline| deadline <= now)
    }

    /// Unpacks what the payload is rendered from. It never changes for one Secret name.
    pub fn revision_inputs(&self) -> Result<Revision, UnpackError> {
        self.packed.unpack()
    }
}

/// Of one pool's tokens, the one whose revision new and updating nodes get.
pub fn target<'a>(tokens: impl IntoIterator<Item = &'a Token>) -> Option<&'a Token> {
    // There are two for the moment between making a revision and superseding the last.
    tokens
        .into_iter()
        .filter(|token| !token.superseded)
        .max_by_key(|token| (token.generated_at, &token.revision))
}

fn bytes<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(key)?.0)
}

/// Whether `write` replaces a token's bearer.
pub(crate) fn rotates(write: &Write) -> bool {
    let Change::Update(update) = &write.change else {
        return false;
    };
    let secrets = update
        .live
        .downcast::<Secret>()
        .zip(update.wanted.downcast());
    secrets.is_some_and(|(live, wanted)| bytes(&live, key::BEARER) != bytes(&wanted, key::BEARER))
}
