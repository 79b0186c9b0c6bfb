//! Tokens that the operator signs in a cluster's name, with claims that its API server would never issue.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::{Keys, SERVICE_ACCOUNT_KEY};
use crate::pki;

impl Keys {
    /// A JWT under the signing key that is in use. `None` if that cannot be read.
    pub fn token(&self, claims: &Value) -> Option<String> {
        let text = self.text(SERVICE_ACCOUNT_KEY);
        let (key, id, random) = (
            pem::parse(&text).ok()?.into_contents(),
            pki::key_id(&text)?,
            SystemRandom::new(),
        );
        let signed = |algorithm: &str| {
            let header = json!({"alg": algorithm, "kid": id});
            [&header, claims]
                .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
                .join(".")
        };
        let curves = [
            ("ES256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            ("ES384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            ("ES512", &signature::ECDSA_P521_SHA512_FIXED_SIGNING),
        ];
        for (algorithm, curve) in curves {
            if let Ok(key) = EcdsaKeyPair::from_private_key_der(curve, &key) {
                let signed = signed(algorithm);
                return Some(format!(
                    "{signed}.{}",
                    URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).ok()?)
                ));
            }
        }
        let key = RsaKeyPair::from_pkcs8(&key)
            .or_else(|_| RsaKeyPair::from_der(&key))
            .ok()?;
        let (signed, mut bytes) = (signed("RS256"), vec![0; key.public_modulus_len()]);
        key.sign(
            &signature::RSA_PKCS1_SHA256,
            &random,
            signed.as_bytes(),
            &mut bytes,
        )
        .ok()?;
        Some(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{UnparsedPublicKey, VerificationAlgorithm};
    use rcgen::KeyPair;

    use super::*;

    #[test]
    fn every_kind_of_key_that_a_user_may_bring_signs() {
        let kinds: [(_, &str, &dyn VerificationAlgorithm); 4] = [
            (
                &rcgen::PKCS_ECDSA_P256_SHA256,
                "ES256",
                &signature::ECDSA_P256_SHA256_FIXED,
            ),
            (
                &rcgen::PKCS_ECDSA_P384_SHA384,
                "ES384",
                &signature::ECDSA_P384_SHA384_FIXED,
            ),
            (
                &rcgen::PKCS_ECDSA_P521_SHA512,
                "ES512",
                &signature::ECDSA_P521_SHA512_FIXED,
            ),
            (
                &rcgen::PKCS_RSA_SHA256,
                "RS256",
                &signature::RSA_PKCS1_2048_8192_SHA256,
            ),
        ];
        for (kind, name, verifier) in kinds {
            let (key, mut keys) = (KeyPair::generate_for(kind).unwrap(), Keys::default());
            keys.entries
                .insert(SERVICE_ACCOUNT_KEY.to_owned(), key.serialize_pem());
            let token = keys.token(&json!({"sub": "a"})).unwrap();
            let (signed, bytes) = token.rsplit_once('.').unwrap();
            let decoded = |text| URL_SAFE_NO_PAD.decode(text).unwrap();
            UnparsedPublicKey::new(verifier, key.public_key_raw())
                .verify(signed.as_bytes(), &decoded(bytes))
                .unwrap();
            assert_eq!(
                serde_json::from_slice::<Value>(&decoded(signed.split('.').next().unwrap()))
                    .unwrap()["alg"],
                name
            );
        }
    }
}
