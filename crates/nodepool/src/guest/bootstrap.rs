//! The Secrets that make a hosted cluster accept its pools' bootstrap tokens.

use hostel_api::{keys, names};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::ObjectMeta;

use crate::tokens::Token;

/// The only namespace in which the API server looks for bootstrap tokens.
pub(super) const NAMESPACE: &str = "kube-system";
/// The value of `keys::MANAGED_BY` that tells ours from those that others made.
pub(super) const MANAGER: &str = "ignition";

/// One Secret for each credential of the token.
pub(super) fn secrets(token: &Token) -> impl Iterator<Item = Secret> {
    token.credentials().filter_map(|credential| {
        let (id, secret) = credential.bootstrap.split_once('.')?;
        let mut data = vec![
            ("token-id", id.to_owned()),
            ("token-secret", secret.to_owned()),
            ("usage-bootstrap-authentication", "true".to_owned()),
            (
                "auth-extra-groups",
                names::bootstrap_group(&token.pool.name),
            ),
            (
                "description",
                format!("Lets machines of NodePool {} join.", token.pool.name),
            ),
        ];
        // The API server enforces it, also while the operator is down.
        data.extend(
            token
                .expires_at
                .map(|deadline| ("expiration", deadline.to_string())),
        );
        Some(Secret {
            metadata: ObjectMeta {
                namespace: Some(NAMESPACE.to_owned()),
                name: Some(format!("bootstrap-token-{id}")),
                labels: Some([(keys::MANAGED_BY.to_owned(), MANAGER.to_owned())].into()),
                ..ObjectMeta::default()
            },
            type_: Some("bootstrap.kubernetes.io/token".to_owned()),
            data: Some(
                data.into_iter()
                    .map(|(key, text)| (key.to_owned(), ByteString(text.into_bytes())))
                    .collect(),
            ),
            ..Secret::default()
        })
    })
}
