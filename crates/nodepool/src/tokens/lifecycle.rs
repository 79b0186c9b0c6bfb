//! Makes, rotates, expires and sweeps a pool's Secrets. Knows nothing of what a revision holds.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::conditions::whole_seconds;
use hostel_machine_config::{Proxy, UserData};
use hostel_reconcile::{Write, Writes, named};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;

use super::*;
use crate::owner::{annotate, label, set_label};

/// A credential is honoured for two of these: one as the current, one as the previous.
pub(crate) const ROTATE_AFTER: SignedDuration = SignedDuration::from_mins(330);
/// How long machines that are still booting may use a token that no new machine gets.
pub(crate) const GRACE: SignedDuration = SignedDuration::from_hours(2);

/// Upstream's mark on token Secrets.
const IGNITION_CONFIG: &str = "hypershift.openshift.io/ignition-config";

/// How a machine finds and trusts the Ignition server.
pub(crate) struct Endpoint {
    pub address: String,
    pub ca_pem: String,
    pub proxy: Proxy,
}

/// The user-data Secrets, by name, that machines still depend on.
#[derive(Default)]
pub(crate) struct Usage {
    /// Something may still make a machine from these, so their tokens must work.
    pub launching: BTreeSet<String>,
    /// A machine was made from these, and its provider may read them until it is gone.
    pub launched: BTreeSet<String>,
}

/// One reconcile of one pool's Secrets.
pub(crate) struct Keeper<'a> {
    pub pool: &'a PoolRef,
    pub namespace: &'a str,
    pub secrets: &'a [Arc<Secret>],
    /// Without it, user data stays as it is.
    pub endpoint: Option<&'a Endpoint>,
    pub now: Timestamp,
    pub mint: &'a mut dyn FnMut() -> Credential,
    /// When the next rotation or expiry is due.
    pub due: Option<Timestamp>,
}

impl Keeper<'_> {
    /// Makes `revision` the one that new machines get. Write this before anything refers to it.
    pub fn activate(&mut self, revision: &PackedRevision, writes: &mut Writes) {
        self.keep_working(revision, false, writes);
    }

    /// Retires every revision but `target`. Write this after nothing new refers to them.
    pub fn retire_others(&mut self, target: &str, usage: &Usage, writes: &mut Writes) {
        let mut working = BTreeSet::from([user_data_secret_name(&self.pool.name, target)]);
        let target = token_secret_name(&self.pool.name, target);
        let secrets = self.secrets;
        for secret in of_kind(secrets, "token").filter(|secret| secret.name_any() != target) {
            let token = match Token::from_secret(secret) {
                Ok(token) => token,
                Err(TokenError::Newer { .. }) => continue,
                Err(TokenError::Damaged { .. }) => {
                    writes.delete([secret]);
                    continue;
                }
            };
            let user_data = user_data_secret_name(&self.pool.name, &token.revision);
            if usage.launching.contains(&user_data) {
                self.keep_working(&token.packed, true, writes);
            } else if token.is_expired(self.now) {
                writes.delete([secret]);
                continue;
            } else {
                // Stamped once: a deadline that moved with every reconcile would never come.
                let deadline = token.expires_at.unwrap_or(whole_seconds(self.now + GRACE));
                self.wake_at(deadline);
                writes.push(Write::edit(secret, |secret| {
                    annotate(&mut secret.metadata, SUPERSEDED, "true".to_owned());
                    annotate(&mut secret.metadata, EXPIRES_AT, deadline.to_string());
                }));
            }
            working.insert(user_data);
        }
        writes.delete(of_kind(secrets, "user-data").filter(|secret| {
            let name = secret.name_any();
            ![&working, &usage.launching, &usage.launched]
                .iter()
                .any(|set| set.contains(&name))
        }));
    }

    fn keep_working(&mut self, revision: &PackedRevision, superseded: bool, writes: &mut Writes) {
        let name = token_secret_name(&self.pool.name, &revision.id);
        let live = named(self.secrets, &name);
        let token = match live.map(|secret| Token::from_secret(secret)) {
            Some(Err(TokenError::Newer { .. })) => return,
            Some(Ok(token)) => Some(token),
            Some(Err(TokenError::Damaged { .. })) | None => None,
        };
        let now = whole_seconds(self.now);
        let (current, previous, generated_at) = match &token {
            // What has expired stays expired, even if its revision comes back.
            Some(token) if !token.is_expired(now) => match token.generated_at {
                Some(at) if (now - ROTATE_AFTER) < at && at <= now + ROTATE_AFTER => {
                    (token.current.clone(), token.previous.clone(), at)
                }
                _ => ((self.mint)(), Some(token.current.clone()), now),
            },
            _ => ((self.mint)(), None, now),
        };
        self.wake_at(generated_at + ROTATE_AFTER);

        let new = || self.pool.child(self.namespace, &name);
        writes.push(Write::ensure(live, new, |secret| {
            let meta = &mut secret.metadata;
            set_label(meta, LABEL, "token");
            annotate(meta, IGNITION_CONFIG, "true".to_owned());
            annotate(meta, GENERATED_AT, generated_at.to_string());
            annotate(meta, SUPERSEDED, superseded.then(|| "true".to_owned()));
            annotate(meta, EXPIRES_AT, None);
            if token.is_none() {
                store_revision(secret, revision);
            }
            put(secret, key::BEARER, Some(&current.bearer));
            put(secret, key::BOOTSTRAP, Some(&current.bootstrap));
            put(
                secret,
                key::OLD_BEARER,
                previous.as_ref().map(|old| &old.bearer),
            );
            put(
                secret,
                key::OLD_BOOTSTRAP,
                previous.as_ref().map(|old| &old.bootstrap),
            );
        }));
        self.write_user_data(&revision.id, &current, writes);
    }

    fn write_user_data(&self, revision: &str, credential: &Credential, writes: &mut Writes) {
        let Some(endpoint) = self.endpoint else {
            return;
        };
        let stub = UserData {
            endpoint: endpoint.address.clone(),
            ca_pem: endpoint.ca_pem.clone(),
            token: credential.bearer.clone(),
            node_pool: self.pool.to_string(),
            revision: revision.to_owned(),
            proxy: endpoint.proxy.clone(),
        };
        let name = user_data_secret_name(&self.pool.name, revision);
        let new = || self.pool.child(self.namespace, &name);
        writes.push(Write::ensure(named(self.secrets, &name), new, |secret| {
            set_label(&mut secret.metadata, LABEL, "user-data");
            put(secret, USER_DATA, Some(stub.to_json()));
        }));
    }

    fn wake_at(&mut self, time: Timestamp) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

/// Revokes the tokens of a pool that is gone, and drops the user data that no machine needs.
pub(crate) fn revoke(secrets: &[Arc<Secret>], in_use: &BTreeSet<String>, writes: &mut Writes) {
    writes.delete(
        secrets
            .iter()
            .filter(|secret| !in_use.contains(&secret.name_any())),
    );
}

/// The tokens among a pool's Secrets.
pub(crate) fn read(secrets: &[Arc<Secret>]) -> impl Iterator<Item = Result<Token, TokenError>> {
    of_kind(secrets, "token").map(|secret| Token::from_secret(secret))
}

fn of_kind<'a>(secrets: &'a [Arc<Secret>], kind: &'a str) -> impl Iterator<Item = &'a Arc<Secret>> {
    secrets
        .iter()
        .filter(move |secret| label(&secret.metadata, LABEL) == Some(kind))
}

fn store_revision(secret: &mut Secret, revision: &PackedRevision) {
    put(secret, key::FORMAT, Some(FORMAT));
    put(secret, key::REVISION, Some(&revision.id));
    put(secret, key::CONFIG_ID, Some(&revision.config_id));
    put(
        secret,
        key::VERSION,
        Some(revision.kubernetes_version.to_string()),
    );
    put(secret, key::CONFIG, Some(&revision.config));
}

fn put(secret: &mut Secret, key: &str, value: Option<impl AsRef<[u8]>>) {
    let data = secret.data.get_or_insert_default();
    match value {
        Some(value) => data.insert(key.to_owned(), ByteString(value.as_ref().to_vec())),
        None => data.remove(key),
    };
}
