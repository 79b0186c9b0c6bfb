//! Getting a node's certificate, by the same request as a kubelet's.

use std::time::Duration;

use hostel_api::names;
use hostel_reconcile::{Connection, Filter};
use k8s_openapi::{
    ByteString,
    api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
};
use kube::api::ObjectMeta;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

/// After this the request is made again, in case it was cleaned up or our credential was replaced.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
    #[error("cannot make a certificate request: {0}")]
    Key(#[from] rcgen::Error),
    #[error("CertificateSigningRequest {0} has not been approved and signed")]
    NotSigned(String),
}

/// A serving certificate for `hosts`, or without any a client's. Calls with the same `attempt`
/// share one request.
pub async fn request_certificate(
    cluster: &Connection,
    attempt: &str,
    node: &str,
    key: &KeyPair,
    hosts: Vec<String>,
) -> Result<String, RequestError> {
    let (signer, usage) = match hosts.is_empty() {
        true => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        false => ("kubernetes.io/kubelet-serving", "server auth"),
    };
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationName, "system:nodes");
    subject.push(DnType::CommonName, format!("system:node:{node}"));
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = subject;
    let name = format!("node-csr-{}", names::digest(attempt.as_bytes(), 32));
    let request = CertificateSigningRequest {
        metadata: ObjectMeta {
            name: Some(name.clone()),
            ..ObjectMeta::default()
        },
        spec: CertificateSigningRequestSpec {
            request: ByteString(parameters.serialize_request(key)?.pem()?.into_bytes()),
            signer_name: signer.to_owned(),
            usages: Some(["digital signature", usage].map(str::to_owned).into()),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    };
    if let Err(error) = cluster.create(&request).await
        && !error.is_conflict()
    {
        return Err(error.into());
    }
    let watched = cluster.cache_where::<CertificateSigningRequest>(Filter::name(&name));
    let mut changes = watched.changes();
    let signed = async {
        loop {
            if let Some(certificate) = watched
                .get("", &name)
                .and_then(|it| it.status.clone()?.certificate)
            {
                return String::from_utf8_lossy(&certificate.0).into_owned();
            }
            changes.next().await;
        }
    };
    let signed = tokio::time::timeout(TIME_LIMIT, signed).await;
    signed.map_err(|_| RequestError::NotSigned(name))
}
