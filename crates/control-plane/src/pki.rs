//! Certificate authorities and what they issue.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hostel_trust::{hosts_of, read_certificate};

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SigningKey,
};
use sha2::{Digest, Sha256};
use time::OffsetDateTime;
use yasna::models::ObjectIdentifier;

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
    pub name: String,
    pub groups: Vec<String>,
    /// DNS names and addresses to serve under.
    pub hosts: Vec<String>,
    pub client: bool,
    /// A year unless it is given.
    pub lifetime: Option<SignedDuration>,
}

impl Identity {
    pub fn client(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            client: true,
            ..Self::default()
        }
    }

    pub fn server(name: &str, hosts: Vec<String>) -> Self {
        Self {
            name: name.to_owned(),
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
    parameters
        .distinguished_name
        .push(DnType::CommonName, &identity.name);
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
    sign: impl FnOnce(&KeyPair) -> Result<String, rcgen::Error>,
) -> Result<Credential, PkiError> {
    let made = new_key().and_then(|key| {
        Ok(Credential {
            certificate: sign(&key)?,
            key: key.serialize_pem(),
        })
    });
    made.map_err(|cause| PkiError {
        subject: subject.to_owned(),
        cause,
    })
}

fn authority_parameters(name: &str, now: Timestamp) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = parameters(&Identity::client(name), now, AUTHORITY_LIFE)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(parameters)
}

/// `certificate` with the groups of `identity` in its subject, signed again. Kubernetes reads
/// groups from repeated organisations, and rcgen holds only one attribute of a type.
fn with_groups(
    certificate: &[u8],
    identity: &Identity,
    signer: &KeyPair,
) -> Result<Vec<u8>, rcgen::Error> {
    const SUBJECT: usize = 5;
    const COMMON_NAME: u64 = 3;
    const ORGANIZATION: u64 = 10;
    let split = |der: &[u8]| {
        yasna::parse_der(der, |it| it.collect_sequence_of(|part| part.read_der()))
            .map_err(|_| rcgen::Error::CouldNotParseCertificate)
    };
    let join = |parts: &[Vec<u8>]| {
        yasna::construct_der(|it| {
            it.write_sequence(|it| parts.iter().for_each(|part| it.next().write_der(part)))
        })
    };
    let attribute = |(kind, text): (u64, &String)| {
        let pair = join(&[
            yasna::construct_der(|it| {
                it.write_oid(&ObjectIdentifier::from_slice(&[2, 5, 4, kind]))
            }),
            yasna::construct_der(|it| it.write_utf8_string(text)),
        ]);
        yasna::construct_der(|it| it.write_set(|it| it.next().write_der(&pair)))
    };
    let subject = (identity.groups.iter().map(|group| (ORGANIZATION, group)))
        .chain([(COMMON_NAME, &identity.name)]);
    let mut parts = split(certificate)?;
    let mut body = split(&parts[0])?;
    body[SUBJECT] = join(&Vec::from_iter(subject.map(attribute)));
    parts[0] = join(&body);
    let signature = signer.sign(&parts[0])?;
    parts[2] = yasna::construct_der(|it| it.write_bitvec_bytes(&signature, signature.len() * 8));
    Ok(join(&parts))
}

impl Credential {
    pub fn new_authority(name: &str, now: Timestamp) -> Result<Self, PkiError> {
        generate(name, |key| {
            Ok(authority_parameters(name, now)?.self_signed(key)?.pem())
        })
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>, rcgen::Error> {
        Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)
    }

    /// A certificate for the authority `successor`, by which clients that trust only this one
    /// accept what the successor issues.
    pub(crate) fn cross_sign(&self, successor: &Self, now: Timestamp) -> Result<String, PkiError> {
        let name = read_certificate(&successor.certificate, |it| {
            Some(
                it.subject()
                    .iter_common_name()
                    .next()?
                    .as_str()
                    .ok()?
                    .to_owned(),
            )
        });
        let subject = name.flatten().unwrap_or_default();
        let signed = authority_parameters(&subject, now).and_then(|mut parameters| {
            parameters.use_authority_key_identifier_extension = true;
            parameters.signed_by(&KeyPair::from_pem(&successor.key)?, &self.issuer()?)
        });
        Ok(signed.map_err(|cause| PkiError { subject, cause })?.pem())
    }

    pub fn issue(&self, identity: &Identity, now: Timestamp) -> Result<Self, PkiError> {
        generate(&identity.name, |key| {
            let issuer = self.issuer()?;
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
            let certificate = with_groups(
                parameters.signed_by(key, &issuer)?.der(),
                identity,
                issuer.key(),
            )?;
            let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            Ok(pem::encode_config(
                &pem::Pem::new("CERTIFICATE", certificate),
                lines,
            ))
        })
    }

    /// In seconds since the epoch.
    pub(crate) fn expiry(&self) -> Option<i64> {
        read_certificate(&self.certificate, |it| it.validity().not_after.timestamp())
    }

    /// Whether it has its key, names the hosts of `identity`, and has between a third and all of its lifetime left.
    pub fn still_serves(&self, identity: &Identity, now: Timestamp) -> bool {
        let life = identity.lifetime.unwrap_or(LEAF_LIFE).as_secs();
        // With room for an issuer whose clock was ahead.
        let allowed = life / 3 + 1..=life + life / 3;
        (self.expiry()).is_some_and(|end| allowed.contains(&(end - now.as_second())))
            && hosts_of(&self.certificate).as_ref() == Some(&identity.hosts)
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

/// The name by which tokens and an issuer's documents refer to a signing key.
pub(crate) fn key_id(private_key: &str) -> Option<String> {
    let public_key = KeyPair::from_pem(private_key)
        .ok()?
        .subject_public_key_info();
    Some(URL_SAFE_NO_PAD.encode(Sha256::digest(public_key)))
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
    fn every_group_is_in_the_signed_subject() {
        let authority = Credential::new_authority("a", Timestamp::now()).unwrap();
        let identity = Identity {
            groups: ["x", "y, z", "é"].map(str::to_owned).into(),
            ..Identity::client("alice")
        };
        let issued = authority.issue(&identity, Timestamp::now()).unwrap();
        let groups = read_certificate(&issued.certificate, |leaf| {
            read_certificate(&authority.certificate, |root| {
                leaf.verify_signature(Some(root.public_key())).unwrap()
            })
            .unwrap();
            Vec::from_iter(
                leaf.subject()
                    .iter_organization()
                    .map(|it| it.as_str().unwrap().to_owned()),
            )
        });
        assert_eq!(groups, Some(identity.groups));
    }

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
