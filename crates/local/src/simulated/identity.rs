//! TLS bootstrap and certificate renewal, by the same requests as a kubelet's.

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_reconcile::{Cache, Connection};
use hostel_trust::{Offers, is_issued_by, read_certificate, request_certificate};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{Config, config::AuthInfo};
use rcgen::KeyPair;
use x509_parser::pem::Pem;

use super::{
    Image,
    disk::Disk,
    machine::{Error, Session},
};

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
    let authorities = (stored.trust.as_ref()).map_or(&image.spec.cluster_ca, |it| &it.authorities);
    let connect = |auth_info| connect(&image.spec.api_server, authorities, auth_info);
    let is_outdated = |held: &str| stored.trust.is_some() && !is_issued_by(held, authorities);
    let as_node = |certificate: &str| {
        let client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
        let client_key_data = Some(BASE64_STANDARD.encode(&key).into());
        connect(AuthInfo {
            client_certificate_data,
            client_key_data,
            ..AuthInfo::default()
        })
    };
    let requester = match &stored.certificate {
        Some(held) if renewal_time(held)? > Timestamp::now() && !is_outdated(held) => {
            return Ok((as_node(held)?, renewal_time(held)?));
        }
        Some(held) => as_node(held)?,
        None => {
            let token = Some(image.registration.bootstrap_token.clone().into());
            connect(AuthInfo {
                token,
                ..AuthInfo::default()
            })?
        }
    };

    // The same name after a restart, and another for each renewal.
    let attempt = format!(
        "{}{}",
        stored.id.uid,
        stored.certificate.as_deref().unwrap_or_default()
    );
    let pair = KeyPair::from_pem(&key)?;
    let certificate =
        request_certificate(&requester.0, &attempt, &stored.id.name, &pair, Vec::new()).await?;
    let signed_in = (as_node(&certificate)?, renewal_time(&certificate)?);
    disk.update(|stored| stored.certificate = Some(certificate))
        .await?;
    Ok(signed_in)
}

fn connect(url: &str, authorities: &str, auth_info: AuthInfo) -> Result<Session, Error> {
    let url = url
        .parse()
        .map_err(|_| Error::Unreadable("the API server's URL"))?;
    let roots: Option<Vec<_>> = Pem::iter_from_buffer(authorities.as_bytes())
        .map(|pem| Some(pem.ok()?.contents))
        .collect();
    let mut config = Config::new(url);
    config.root_cert = Some(roots.ok_or(Error::Unreadable("the cluster's CA"))?);
    config.auth_info = auth_info;
    Ok(Session(Connection::from_config(config)?.untrusted()))
}

/// Returns when a rotation has given the machine something new to sign in with.
pub(super) async fn follow_trust(
    disk: &Disk,
    connection: &Connection,
    own: &Cache<Node>,
) -> Result<(), Error> {
    let offers = Offers::of(connection);
    let (mut offered, mut changed) = (offers.changes(), own.changes());
    loop {
        let stored = disk.read();
        let certificate = stored.certificate.unwrap_or_default();
        if let Some(offer) = offers.newer_than(stored.trust.as_ref(), &certificate) {
            return Ok(disk.update(|stored| stored.trust = Some(offer)).await?);
        }
        if let Some((trust, node)) = stored.trust.zip(own.get("", &stored.id.name)) {
            if !is_issued_by(&certificate, &trust.authorities) {
                return Ok(());
            }
            trust.report(connection, &node).await?;
        }
        tokio::select! {
            () = offered.next() => {}
            () = changed.next() => {}
        }
    }
}

/// Four fifths into the certificate's life.
fn renewal_time(certificate: &str) -> Result<Timestamp, Error> {
    let renewal = read_certificate(certificate, |it| {
        let validity = it.validity();
        let (from, until) = (
            validity.not_before.timestamp(),
            validity.not_after.timestamp(),
        );
        Timestamp::from_second(until - (until - from) / 5).ok()
    });
    renewal
        .flatten()
        .ok_or(Error::Unreadable("the Node's certificate"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_renewed_with_a_fifth_of_its_life_left() {
        let mut params = rcgen::CertificateParams::default();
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
