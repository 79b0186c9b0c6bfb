//! Replacing a credential in phases. A phase is stored with the keys that it changes, in one write,
//! so the operator may die at any point. What ends a phase is decided in `planner::rotation`.

use std::collections::BTreeMap;

use hostel_api::hosted_cluster::controls::Rotated;
use hostel_trust::{Trust, certificates_in};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AUTHORITIES, CLUSTER_CA, KUBECONFIG_CA, Keys, SERVICE_ACCOUNT_KEY};
use crate::{Credential, PkiError, Settings, pki};

pub(super) const ROTATIONS: &str = "rotations";
const NEXT_SIGNING_KEY: &str = "next-service-account.key";
const PREVIOUS_SIGNING_KEY: &str = "previous-service-account.key";
/// How many rotations a client may sleep through. TLS libraries limit the length of a chain.
const CROSS_CERTIFICATES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    /// Both are accepted, and the old one is used.
    Trust,
    /// Both are accepted, and the new one is used.
    Use,
    /// Only tokens that were handed out need the old signing key.
    Overlap,
    /// The old one is being taken from everything that accepts it.
    Retire,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Rotation {
    /// The last value of the annotation that was acted on.
    request: String,
    /// `None` once it is over.
    pub phase: Option<Phase>,
    pub since: Timestamp,
    /// How often its phase has changed.
    pub(super) steps: u64,
    /// The ID of the encryption key that it moves to.
    target: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Rotations {
    pub origin: Option<String>,
    /// Of what nodes are told. It follows the clock, so that it grows even from keys that were restored.
    generation: u64,
    credentials: BTreeMap<Rotated, Rotation>,
}

/// Certificates name their issuer, so each successor gets a name of its own.
fn successor_of(authority: &str, now: Timestamp) -> Result<Credential, PkiError> {
    Credential::new_authority(&format!("{authority}-{:08x}", rand::random::<u32>()), now)
}

impl Keys {
    pub(super) fn rotations(&self) -> Rotations {
        serde_json::from_str(&self.text(ROTATIONS)).unwrap_or_default()
    }

    pub(crate) fn rotation(&self, credential: Rotated) -> Rotation {
        self.rotations()
            .credentials
            .remove(&credential)
            .unwrap_or_default()
    }

    fn record(&mut self, credential: Rotated, rotation: Rotation) {
        let mut all = self.rotations();
        all.origin = self.origin();
        if rotation.phase.is_some() && credential != Rotated::EncryptionKey {
            all.generation = (all.generation + 1).max(rotation.since.as_second().unsigned_abs());
        }
        all.credentials.insert(credential, rotation);
        self.entries
            .insert(ROTATIONS.to_owned(), serde_json::json!(all).to_string());
    }

    fn enter(
        &mut self,
        credential: Rotated,
        mut rotation: Rotation,
        phase: Option<Phase>,
        now: Timestamp,
    ) {
        (rotation.phase, rotation.since) = (phase, hostel_api::conditions::whole_seconds(now));
        rotation.steps += 1;
        self.record(credential, rotation);
    }

    pub(crate) fn is_rotating(&self) -> bool {
        self.rotations()
            .credentials
            .values()
            .any(|it| it.phase.is_some())
    }

    /// The requests that have been carried out.
    pub(crate) fn finished_rotations(&self) -> BTreeMap<String, String> {
        let all = self.rotations().credentials.into_iter();
        let finished = all.filter(|(_, it)| it.phase.is_none() && !it.request.is_empty());
        finished
            .map(|(credential, it)| (credential.to_string(), it.request))
            .collect()
    }

    /// Makes the user's keys the ones in use, with no rotation.
    pub(crate) fn adopt_user_keys(&mut self, settings: &Settings) {
        let own = settings.signing_key.clone();
        self.entries
            .extend(own.map(|key| (SERVICE_ACCOUNT_KEY.to_owned(), key)));
        self.encrypt_with(&self.wanted_encryption_key(settings));
    }

    /// Begins what `settings` asks for, unless that credential's last rotation is still under way.
    pub(super) fn begin_rotations(
        &mut self,
        settings: &Settings,
        is_new: bool,
        now: Timestamp,
    ) -> Result<(), PkiError> {
        // Keys without this entry have never been rotated, so those of the spec are the ones in use.
        if self.text(ROTATIONS).is_empty() {
            self.adopt_user_keys(settings);
            for credential in Rotated::ALL {
                let request = settings.rotations.get(&credential).filter(|_| is_new);
                let request = request.cloned().unwrap_or_default();
                self.record(
                    credential,
                    Rotation {
                        request,
                        ..Rotation::default()
                    },
                );
            }
        }
        for credential in Rotated::ALL {
            let mut rotation = self.rotation(credential);
            if rotation.phase.is_some() {
                continue;
            }
            let request =
                (settings.rotations.get(&credential)).filter(|it| **it != rotation.request);
            let is_asked = request.is_some();
            match credential {
                Rotated::Kubeconfigs => {
                    self.revoke_kubeconfigs(request, now)?;
                    continue;
                }
                Rotated::Authorities if is_asked => {
                    for authority in AUTHORITIES {
                        self.store(&format!("next-{authority}"), successor_of(authority, now)?);
                    }
                }
                Rotated::Authorities => continue,
                Rotated::SigningKey => {
                    let public_key = |key: &str| pki::public_key(key);
                    let next = match &settings.signing_key {
                        Some(key)
                            if public_key(key) != public_key(&self.text(SERVICE_ACCOUNT_KEY)) =>
                        {
                            key.clone()
                        }
                        None if is_asked => pki::new_signing_key()?,
                        _ => continue,
                    };
                    self.entries.insert(NEXT_SIGNING_KEY.to_owned(), next);
                }
                Rotated::EncryptionKey => {
                    rotation.target = match self.wanted_encryption_key(settings) {
                        _ if is_asked && settings.encryption_keys.is_empty() => {
                            self.add_encryption_key()
                        }
                        wanted if wanted != self.active_encryption_key() => wanted,
                        _ => continue,
                    };
                }
            }
            rotation.request = request.cloned().unwrap_or(rotation.request);
            self.enter(credential, rotation, Some(Phase::Trust), now);
        }
        Ok(())
    }

    /// It has no phases, since its purpose is that the old ones stop working.
    pub(crate) fn revoke_kubeconfigs(
        &mut self,
        request: Option<&String>,
        now: Timestamp,
    ) -> Result<(), PkiError> {
        let rotation = self.rotation(Rotated::Kubeconfigs);
        let can_revoke = !self.credential(KUBECONFIG_CA).key.is_empty();
        if let Some(request) = request.filter(|it| can_revoke && **it != rotation.request) {
            self.store(KUBECONFIG_CA, successor_of(KUBECONFIG_CA, now)?);
            self.enter(
                Rotated::Kubeconfigs,
                Rotation {
                    request: request.clone(),
                    ..rotation
                },
                None,
                now,
            );
        }
        Ok(())
    }

    /// Ends the present phase. [`Self::complete`] then issues certificates under a new authority.
    pub(crate) fn advance(&mut self, credential: Rotated, now: Timestamp) -> Result<(), PkiError> {
        let rotation = self.rotation(credential);
        let next = match (rotation.phase, credential) {
            (None, _) | (_, Rotated::Kubeconfigs) => return Ok(()),
            (Some(Phase::Retire), _) => None,
            (Some(Phase::Trust), Rotated::Authorities) => {
                for authority in AUTHORITIES {
                    self.promote(authority, now)?;
                }
                Some(Phase::Use)
            }
            (Some(Phase::Trust), Rotated::SigningKey) => {
                if let Some(next) = self.entries.remove(NEXT_SIGNING_KEY) {
                    let previous = self.entries.insert(SERVICE_ACCOUNT_KEY.to_owned(), next);
                    self.entries
                        .extend(previous.map(|key| (PREVIOUS_SIGNING_KEY.to_owned(), key)));
                }
                Some(Phase::Use)
            }
            (Some(Phase::Trust), Rotated::EncryptionKey) => {
                self.encrypt_with(&rotation.target);
                Some(Phase::Use)
            }
            (Some(Phase::Use), Rotated::SigningKey) => Some(Phase::Overlap),
            (Some(Phase::Use | Phase::Overlap), _) => {
                self.retire(credential);
                Some(Phase::Retire)
            }
        };
        self.enter(credential, rotation, next, now);
        Ok(())
    }

    fn promote(&mut self, authority: &str, now: Timestamp) -> Result<(), PkiError> {
        let name = format!("next-{authority}");
        let (old, new) = (self.credential(authority), self.credential(&name));
        let chain = old.cross_sign(&new, now)? + &self.cross_certificates(authority);
        let kept = certificates_in(&chain)
            .take(CROSS_CERTIFICATES)
            .map(|it| format!("{it}\n"));
        self.entries
            .insert(format!("{authority}.cross"), kept.collect());
        self.entries
            .insert(format!("previous-{authority}.crt"), old.certificate);
        self.entries.retain(|entry, _| !entry.starts_with(&name));
        self.store(authority, new);
        Ok(())
    }

    fn retire(&mut self, credential: Rotated) {
        match credential {
            Rotated::Authorities => (self.entries)
                .retain(|name, _| !(name.starts_with("previous-") && name.ends_with(".crt"))),
            Rotated::SigningKey => drop(self.entries.remove(PREVIOUS_SIGNING_KEY)),
            Rotated::EncryptionKey => self.drop_idle_encryption_keys(),
            Rotated::Kubeconfigs => {}
        }
    }

    /// They go with each certificate of `authority`, and lead to its predecessors. Running pods and
    /// users' kubeconfigs hold one of those, and never read another.
    pub(super) fn cross_certificates(&self, authority: &str) -> String {
        self.text(&format!("{authority}.cross"))
    }

    /// The certificates under which `authority` is accepted now, its own first.
    pub(crate) fn bundle(&self, authority: &str) -> String {
        ["", "next-", "previous-"]
            .map(|role| self.text(&format!("{role}{authority}.crt")))
            .concat()
    }

    /// The private keys whose tokens are accepted now. The first one signs.
    pub(crate) fn signing_keys(&self) -> impl Iterator<Item = &String> {
        let names = [SERVICE_ACCOUNT_KEY, NEXT_SIGNING_KEY, PREVIOUS_SIGNING_KEY];
        names.into_iter().filter_map(|name| self.entries.get(name))
    }

    /// What nodes are told. Its generation is 0 until something of theirs is rotated.
    pub(crate) fn trust(&self) -> Trust {
        Trust {
            generation: self.rotations().generation,
            authorities: self.bundle(CLUSTER_CA),
            retiring_key: self
                .entries
                .get(PREVIOUS_SIGNING_KEY)
                .and_then(|key| pki::key_id(key)),
            ..Trust::default()
        }
    }
}

#[cfg(test)]
mod tests;
