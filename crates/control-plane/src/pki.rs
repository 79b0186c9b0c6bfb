//! Certificate authorities and what they issue.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;
use x509_parser::extensions::GeneralName;

pub(crate) const AUTHORITY_LIFE: SignedDuration = SignedDuration::from_hours(24 * 3650);
const LEAF_LIFE: SignedDuration = SignedDuration::from_hours(24 * 365);
/// Its last third must be time enough to deliver a new certificate and restart what reads it.
pub const MIN_CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_mins(3);
/// Room for machines whose clocks are behind.
const BACKDATE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, thiserror::Error)]
#[error("cannot make a certificate for {subject}: {cause}")]
pub struct PkiError {
    subject: String,
    cause: rcgen::Error,
}

/// A certificate and its private key, as PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub certificate: String,
    pub key: String,
}

/// Whom a certificate names, and for what.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: &'static str,
    pub group: Option<&'static str>,
    /// DNS names and addresses to serve under.
    pub hosts: Vec<String>,
    pub client: bool,
    /// A year unless it is given.
    pub lifetime: Option<SignedDuration>,
}

impl Identity {
    pub fn client(name: &'static str) -> Self {
        Self {
            name,
            client: true,
            ..Self::default()
        }
    }

    pub fn server(name: &'static str, hosts: Vec<String>) -> Self {
        Self {
            name,
            hosts,
            ..Self::default()
        }
    }
}

fn parameters(
    identity: &Identity,
    now: Timestamp,
    life: SignedDuration,
) -> Result<CertificateParams, rcgen::Error> {
    let at = |offset: SignedDuration| {
        OffsetDateTime::from_unix_timestamp(now.as_second() + offset.as_secs())
            .map_err(|_| rcgen::Error::Time)
    };
    let mut parameters = CertificateParams::new(identity.hosts.clone())?;
    parameters.distinguished_name = DistinguishedName::new();
    if let Some(group) = identity.group {
        parameters
            .distinguished_name
            .push(DnType::OrganizationName, group);
    }
    parameters
        .distinguished_name
        .push(DnType::CommonName, identity.name);
    parameters.not_before = at(-BACKDATE)?;
    parameters.not_after = at(life)?;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(parameters)
}

/// The library's default is P-384, on which etcd spends five CPU seconds whenever an API server starts.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn generate(
    subject: &str,
    sign: impl FnOnce(&KeyPair) -> Result<rcgen::Certificate, rcgen::Error>,
) -> Result<Credential, PkiError> {
    let made = new_key().and_then(|key| {
        Ok(Credential {
            certificate: sign(&key)?.pem(),
            key: key.serialize_pem(),
        })
    });
    made.map_err(|cause| PkiError {
        subject: subject.to_owned(),
        cause,
    })
}

impl Credential {
    pub fn new_authority(name: &'static str, now: Timestamp) -> Result<Self, PkiError> {
        generate(name, |key| {
            let mut parameters = parameters(&Identity::client(name), now, AUTHORITY_LIFE)?;
            parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
            parameters.self_signed(key)
        })
    }

    pub fn issue(&self, identity: &Identity, now: Timestamp) -> Result<Self, PkiError> {
        generate(identity.name, |key| {
            let issuer =
                Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
            let mut parameters = parameters(identity, now, identity.lifetime.unwrap_or(LEAF_LIFE))?;
            parameters.is_ca = IsCa::ExplicitNoCa;
            parameters.use_authority_key_identifier_extension = true;
            if !identity.hosts.is_empty() {
                parameters
                    .extended_key_usages
                    .push(ExtendedKeyUsagePurpose::ServerAuth);
            }
            if identity.client {
                parameters
                    .extended_key_usages
                    .push(ExtendedKeyUsagePurpose::ClientAuth);
            }
            parameters.signed_by(key, &issuer)
        })
    }

    /// In seconds since the epoch.
    pub(crate) fn expiry(&self) -> Option<i64> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
        Some(pem.parse_x509().ok()?.validity().not_after.timestamp())
    }

    /// The DNS names and addresses that it serves under.
    pub(crate) fn hosts(&self) -> Option<Vec<String>> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
        let certificate = pem.parse_x509().ok()?;
        let names = certificate.subject_alternative_name().ok().flatten();
        let hosts = names
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(|name| match name {
                GeneralName::DNSName(name) => Some((*name).to_owned()),
                GeneralName::IPAddress(bytes) => (<[u8; 4]>::try_from(*bytes).map(IpAddr::from))
                    .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                    .map(|address| address.to_string())
                    .ok(),
                _ => None,
            });
        Some(hosts.collect())
    }

    /// Whether it has its key, names the hosts of `identity`, and has between a third and all of its lifetime left.
    pub fn still_serves(&self, identity: &Identity, now: Timestamp) -> bool {
        let life = identity.lifetime.unwrap_or(LEAF_LIFE).as_secs();
        // With room for an issuer whose clock was ahead.
        let allowed = life / 3 + 1..=life + life / 3;
        (self.expiry()).is_some_and(|end| allowed.contains(&(end - now.as_second())))
            && self.hosts().as_ref() == Some(&identity.hosts)
            && !self.key.is_empty()
    }
}

pub(crate) fn new_signing_key() -> Result<String, PkiError> {
    let key = new_key().map_err(|cause| PkiError {
        subject: "service accounts".to_owned(),
        cause,
    })?;
    Ok(key.serialize_pem())
}

/// `None` unless `private_key` is an RSA or ECDSA key in PEM.
pub(crate) fn public_key(private_key: &str) -> Option<String> {
    let key = KeyPair::from_pem(private_key).ok()?;
    (key.algorithm() != &rcgen::PKCS_ED25519).then(|| key.public_key_pem())
}

#[cfg(test)]
mod tests {
    use x509_parser::pem::parse_x509_pem;

    use super::*;

    #[test]
    fn new_keys_are_p256_also_under_a_stored_authority_of_p384() {
        let (identity, now) = (Identity::client("a"), Timestamp::now());
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
        let parameters = parameters(&identity, now, AUTHORITY_LIFE).unwrap();
        let stored = Credential {
            certificate: parameters.self_signed(&key).unwrap().pem(),
            key: key.serialize_pem(),
        };
        let issued = stored.issue(&identity, now).unwrap();
        let [leaf, root] =
            [&issued, &stored].map(|it| parse_x509_pem(it.certificate.as_bytes()).unwrap().1);
        let (leaf, root) = (leaf.parse_x509().unwrap(), root.parse_x509().unwrap());
        leaf.verify_signature(Some(root.public_key())).unwrap();

        let authority = Credential::new_authority("b", now).unwrap();
        for key in [issued.key, authority.key, new_signing_key().unwrap()] {
            let key = KeyPair::from_pem(&key).unwrap();
            assert_eq!(key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
        }
    }
}
