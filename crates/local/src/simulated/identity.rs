//! TLS bootstrap and certificate renewal, by the same requests as a kubelet's.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_api::{names, node_spec::NodeSpec};
use hostel_reconcile::{Connection, Filter};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
};
use kube::{Config, api::ObjectMeta, config::AuthInfo};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use x509_parser::pem::{Pem, parse_x509_pem};

use super::{
    Image,
    disk::Disk,
    machine::{Error, Session},
};

const SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
/// After this the request is made again, in case it was cleaned up or our credential was replaced.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Connects as the Node, after joining or renewing if that is due. Also says when to renew next.
pub(super) async fn sign_in(disk: &Disk, image: &Image) -> Result<(Session, Timestamp), Error> {
    let stored = disk.read();
    let key = match stored.key {
        Some(key) => key,
        None => {
            let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem();
            let kept = key.clone();
            disk.update(|stored| stored.key = Some(kept)).await?;
            key
        }
    };
    let as_node = |certificate: &str| {
        let client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
        let client_key_data = Some(BASE64_STANDARD.encode(&key).into());
        connect(
            &image.spec,
            AuthInfo {
                client_certificate_data,
                client_key_data,
                ..AuthInfo::default()
            },
        )
    };
    let requester = match &stored.certificate {
        Some(held) if renewal_time(held)? > Timestamp::now() => {
            return Ok((as_node(held)?, renewal_time(held)?));
        }
        Some(held) => as_node(held)?,
        None => {
            let token = Some(image.registration.bootstrap_token.clone().into());
            connect(
                &image.spec,
                AuthInfo {
                    token,
                    ..AuthInfo::default()
                },
            )?
        }
    };

    // The same name after a restart, and another for each renewal.
    let attempt = format!(
        "{}{}",
        stored.id.uid,
        stored.certificate.unwrap_or_default()
    );
    let name = format!("node-csr-{}", names::digest(attempt.as_bytes(), 32));
    let certificate = obtain(
        &requester.0,
        &signing_request(&name, &stored.id.name, &key)?,
    )
    .await?;
    let signed_in = (as_node(&certificate)?, renewal_time(&certificate)?);
    disk.update(|stored| stored.certificate = Some(certificate))
        .await?;
    Ok(signed_in)
}

fn connect(spec: &NodeSpec, auth_info: AuthInfo) -> Result<Session, Error> {
    let url = spec
        .api_server
        .parse()
        .map_err(|_| Error::Unreadable("the API server's URL"))?;
    let roots: Option<Vec<_>> = Pem::iter_from_buffer(spec.cluster_ca.as_bytes())
        .map(|pem| Some(pem.ok()?.contents))
        .collect();
    let mut config = Config::new(url);
    config.root_cert = Some(roots.ok_or(Error::Unreadable("the cluster's CA"))?);
    config.auth_info = auth_info;
    Ok(Session(Connection::from_config(config)?.untrusted()))
}

fn signing_request(name: &str, node: &str, key: &str) -> Result<CertificateSigningRequest, Error> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "system:nodes");
    params
        .distinguished_name
        .push(DnType::CommonName, format!("system:node:{node}"));
    Ok(CertificateSigningRequest {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            ..ObjectMeta::default()
        },
        spec: CertificateSigningRequestSpec {
            request: ByteString(
                params
                    .serialize_request(&KeyPair::from_pem(key)?)?
                    .pem()?
                    .into_bytes(),
            ),
            signer_name: SIGNER.to_owned(),
            usages: Some(vec![
                "digital signature".to_owned(),
                "client auth".to_owned(),
            ]),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    })
}

async fn obtain(
    connection: &Connection,
    request: &CertificateSigningRequest,
) -> Result<String, Error> {
    if let Err(error) = connection.create(request).await
        && !error.is_conflict()
    {
        return Err(error.into());
    }
    let name = request.metadata.name.clone().unwrap_or_default();
    let watched = connection.cache_where::<CertificateSigningRequest>(Filter::name(&name));
    let mut changes = watched.changes();
    let signed = async {
        loop {
            if let Some(certificate) = watched
                .get("", &name)
                .and_then(|request| request.status.clone()?.certificate)
            {
                return String::from_utf8_lossy(&certificate.0).into_owned();
            }
            changes.next().await;
        }
    };
    tokio::time::timeout(TIME_LIMIT, signed)
        .await
        .map_err(|_| Error::NotSigned(name.clone()))
}

/// Four fifths into the certificate's life.
fn renewal_time(certificate: &str) -> Result<Timestamp, Error> {
    let read = || {
        let (_, pem) = parse_x509_pem(certificate.as_bytes()).ok()?;
        let validity = pem.parse_x509().ok()?.validity().clone();
        let (from, until) = (
            validity.not_before.timestamp(),
            validity.not_after.timestamp(),
        );
        Timestamp::from_second(until - (until - from) / 5).ok()
    };
    read().ok_or(Error::Unreadable("the Node's certificate"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_renewed_with_a_fifth_of_its_life_left() {
        let mut params = CertificateParams::default();
        params.not_before = rcgen::date_time_ymd(2030, 1, 1);
        params.not_after = rcgen::date_time_ymd(2030, 1, 11);
        let certificate = params
            .self_signed(&KeyPair::generate().unwrap())
            .unwrap()
            .pem();
        assert_eq!(
            renewal_time(&certificate).unwrap().to_string(),
            "2030-01-09T00:00:00Z"
        );
        assert!(renewal_time("junk").is_err());
    }
}
