//! Throwaway keys: one CA for everything that a test server needs, and signing requests.

use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};

const LOOPBACK: &[&str] = &["127.0.0.1", "localhost"];

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

pub(crate) struct Credentials {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = subject("test-ca", &[], LOOPBACK);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(
            CertifiedIssuer::self_signed(
                params,
                KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
            )
            .unwrap(),
        )
    }

    pub fn credentials(&self) -> Credentials {
        Credentials {
            certificate: self.0.pem(),
            key: self.0.key().serialize_pem(),
        }
    }

    /// Good for a client, and for a server on loopback.
    pub fn issue(&self, user: &str, groups: &[&str]) -> Credentials {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate = subject(user, groups, LOOPBACK)
            .signed_by(&key, &self.0)
            .unwrap()
            .pem();
        Credentials {
            certificate,
            key: key.serialize_pem(),
        }
    }
}

/// What a CertificateSigningRequest holds in `spec.request`, for a key that is thrown away.
pub fn signing_request(user: &str, group: &str, alt_names: &[&str]) -> ByteString {
    let request =
        subject(user, &[group], alt_names).serialize_request(&KeyPair::generate().unwrap());
    ByteString(request.unwrap().pem().unwrap().into_bytes())
}

fn subject(user: &str, groups: &[&str], alt_names: &[&str]) -> CertificateParams {
    let alt_names = Vec::from_iter(alt_names.iter().map(ToString::to_string));
    let mut params = CertificateParams::new(alt_names).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, user);
    // rcgen keeps one value for each type, so a second group needs another name for the same type.
    let organization = [
        DnType::OrganizationName,
        DnType::CustomDnType(vec![2, 5, 4, 10]),
    ];
    assert!(
        groups.len() <= organization.len(),
        "a test certificate holds at most two groups"
    );
    for (kind, group) in organization.into_iter().zip(groups) {
        params.distinguished_name.push(kind, *group);
    }
    params
}
