//! How nodes follow a change of their cluster's authorities and signing key, in place.
//!
//! The operator publishes a [`Trust`] in the hosted cluster. Each node stores it, replaces what it
//! outdates, and then names its generation on its Node.

mod certificate;
mod request;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hostel_api::node_spec::V1;
use hostel_reconcile::{Cache, Changes, Connection, Filter, rbac};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::{
    certificate::{certificates_in, hosts_of, is_issued_by, read_certificate},
    request::{RequestError, request_certificate},
};

const NAMESPACE: &str = "kube-system";
const CONFIG_MAP: &str = "hostel-trust";
const TRUST: &str = "trust.json";
/// The entry that names the nodes which may restart their kubelets now, one on each line.
const TURN: &str = "turn";
/// Annotation on a Node with the generation that it has taken up.
const GENERATION: &str = "hostel.dev/trust";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    pub version: V1,
    /// It only grows.
    pub generation: u64,
    /// The authorities to accept, as PEM. The first one must have issued the node's certificates.
    pub authorities: String,
    /// The ID of a key that must have signed no pod's token.
    pub retiring_key: Option<String>,
}

pub fn metadata(manager: &str) -> ObjectMeta {
    rbac::metadata(manager, Some(NAMESPACE), CONFIG_MAP)
}

impl Trust {
    pub fn config_map(&self, manager: &str, turn: &[String]) -> ConfigMap {
        let data = [(TRUST, json!(self).to_string()), (TURN, turn.join("\n"))];
        ConfigMap {
            metadata: metadata(manager),
            data: Some(data.map(|(name, text)| (name.to_owned(), text)).into()),
            ..ConfigMap::default()
        }
    }

    pub fn is_taken_up_by(&self, node: &Node) -> bool {
        let reported = node
            .annotations()
            .get(GENERATION)
            .and_then(|it| it.parse().ok());
        reported == Some(self.generation)
    }

    pub async fn report(&self, cluster: &Connection, node: &Node) -> hostel_reconcile::Result<()> {
        if !self.is_taken_up_by(node) {
            let annotations = json!({GENERATION: self.generation.to_string()});
            cluster
                .patch(node, json!({"metadata": {"annotations": annotations}}))
                .await?;
        }
        Ok(())
    }

    /// Restored data holds an earlier offer, which would lock out the node that has `certificate`.
    fn may_replace(&self, held: Option<&Self>, certificate: &str) -> bool {
        held.is_none_or(|held| held.generation < self.generation)
            && certificates_in(&self.authorities).any(|it| is_issued_by(certificate, it))
    }

    pub fn outdates_token(&self, token: &[u8]) -> bool {
        self.retiring_key.is_some() && key_id_of(token) == self.retiring_key
    }
}

fn key_id_of(token: &[u8]) -> Option<String> {
    let header = token.split(|byte| *byte == b'.').next()?;
    let header: serde_json::Value =
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(header).ok()?).ok()?;
    Some(header["kid"].as_str()?.to_owned())
}

/// A node's watch on what the operator publishes.
pub struct Offers(Cache<ConfigMap>);

impl Offers {
    pub fn of(cluster: &Connection) -> Self {
        Self(cluster.cache_where(Filter::name(CONFIG_MAP).in_namespace(NAMESPACE)))
    }

    pub fn changes(&self) -> Changes {
        self.0.changes()
    }

    fn entry(&self, name: &str) -> Option<String> {
        self.0
            .get(NAMESPACE, CONFIG_MAP)?
            .data
            .as_ref()?
            .get(name)
            .cloned()
    }

    /// What is to replace `held` on the node that has `certificate`.
    pub fn newer_than(&self, held: Option<&Trust>, certificate: &str) -> Option<Trust> {
        let offered: Trust = serde_json::from_str(&self.entry(TRUST)?).ok()?;
        offered.may_replace(held, certificate).then_some(offered)
    }

    pub fn is_turn_of(&self, node: &str) -> bool {
        self.entry(TURN)
            .is_some_and(|turn| turn.lines().any(|name| name == node))
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;

    fn authority(name: &str) -> String {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters
            .self_signed(&KeyPair::generate().unwrap())
            .unwrap()
            .pem()
    }

    #[test]
    fn a_node_takes_no_offer_that_is_older_or_would_lock_it_out() {
        let (old, new) = (authority("old"), authority("new"));
        let trust = |generation, authorities: &[&str]| Trust {
            generation,
            authorities: authorities.concat(),
            ..Trust::default()
        };
        let held = trust(2, &[&new, &old]);
        assert!(trust(3, &[&new]).may_replace(Some(&held), &new));
        assert!(!trust(3, &[&new]).may_replace(Some(&held), &old));
        assert!(!trust(1, &[&old, &new]).may_replace(Some(&held), &new));
        assert!(!trust(1, &[&old]).may_replace(None, &new));
        assert!(trust(1, &[&old, &new]).may_replace(None, &new));
    }
}
