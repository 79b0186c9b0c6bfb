//! What ends each phase of a rotation. Nothing is asked before every component runs with the
//! phase's keys.

use hostel_api::hosted_cluster::{
    DEFAULT_ISSUER_URL,
    controls::{OVERLAP, Rotated},
};
use hostel_reconcile::Write;
use jiff::Timestamp;

use super::{Desired, Observed, Stop, keys};
use crate::{
    Keys, Settings,
    keys::{Phase, Rotation},
    pki,
};

/// What must be made true in the hosted cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Every node has taken up the keys, and answers through the tunnel.
    NodesFollow,
    /// No Secret holds a service account token of the retiring key.
    TokenSecretsRenewed,
    SecretsRewritten,
}

/// A rotation that is under way, as the status shows it.
#[derive(Clone, Debug)]
pub struct Rotating {
    pub reason: &'static str,
    pub message: String,
}

/// Whether a rotation needs the control plane now. An overlap passes without it.
pub(super) fn has_work(keys: &Keys, settings: &Settings, now: Timestamp) -> bool {
    Rotated::ALL
        .into_iter()
        .map(|it| keys.rotation(it))
        .any(|it| match it.phase {
            None => false,
            Some(Phase::Overlap) => it
                .since
                .checked_add(settings.signing_key_overlap)
                .is_ok_and(|end| end <= now),
            Some(_) => true,
        })
}

impl Desired {
    pub fn rotations(&self) -> impl Iterator<Item = Rotated> {
        Rotated::ALL
            .into_iter()
            .filter(|it| self.keys.rotation(*it).phase.is_some())
    }

    pub fn needs(&self, credential: Rotated) -> &'static [Need] {
        match (credential, self.keys.rotation(credential).phase) {
            (Rotated::Authorities, _) => &[Need::NodesFollow],
            (Rotated::SigningKey, Some(Phase::Use)) => {
                &[Need::TokenSecretsRenewed, Need::NodesFollow]
            }
            (Rotated::EncryptionKey, Some(Phase::Use)) => &[Need::SecretsRewritten],
            _ => &[],
        }
    }

    /// What those who hold or check tokens outside the cluster still need.
    pub fn obstacle_outside(
        &self,
        observed: &Observed,
        credential: Rotated,
        now: Timestamp,
    ) -> Option<String> {
        let Rotation { phase, since, .. } = self.keys.rotation(credential);
        let end = since
            .checked_add(self.settings.signing_key_overlap)
            .unwrap_or(Timestamp::MAX);
        let aws =
            (observed.cluster.status.as_ref()).and_then(|it| it.platform.as_ref()?.aws.as_ref());
        let published = aws.map_or(&[][..], |it| &it.issuer_key_ids);
        match phase.filter(|_| credential == Rotated::SigningKey)? {
            Phase::Overlap => (now < end).then(|| format!("tokens of the old key are accepted until {end}")),
            Phase::Use => None,
            Phase::Trust if published.is_empty() => {
                (self.settings.issuer_url != DEFAULT_ISSUER_URL && now < end).then(|| {
                    format!("publish the API server's /openid/v1/jwks at spec.issuerURL by {end}, when the new key starts to sign")
                })
            }
            Phase::Trust | Phase::Retire => {
                let accepted = Vec::from_iter(self.keys.signing_keys().filter_map(|key| pki::key_id(key)));
                let is_published = published.is_empty()
                    || accepted.len() == published.len() && accepted.iter().all(|id| published.contains(id));
                (!is_published).then(|| "waiting for the issuer's documents on AWS; see ValidOIDCConfiguration".to_owned())
            }
        }
    }

    pub fn describe_rotation(&self, credential: Rotated, obstacle: &str) -> Rotating {
        let (reason, doing) = match self.keys.rotation(credential).phase {
            Some(Phase::Trust) => ("Trust", "trusting old and new"),
            Some(Phase::Use) => ("Use", "moving to the new"),
            Some(Phase::Overlap) => (OVERLAP, "using the new"),
            Some(Phase::Retire) | None => ("Retire", "retiring the old"),
        };
        Rotating {
            reason,
            message: format!("{credential}: {doing}; {obstacle}"),
        }
    }

    /// The write that begins the next phase of each of `ready`.
    pub fn advance(
        &self,
        observed: &Observed,
        ready: &[Rotated],
        now: Timestamp,
    ) -> Result<Write, Stop> {
        let mut keys = self.keys.clone();
        for credential in ready {
            keys.advance(*credential, now)?;
        }
        Ok(keys::store(
            observed,
            &keys.complete(&self.settings, &self.site, now)?,
        ))
    }
}
