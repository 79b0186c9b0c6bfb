//! Reading certificates in PEM. Of a chain, the first counts.

use std::net::IpAddr;

use x509_parser::{certificate::X509Certificate, extensions::GeneralName, pem::parse_x509_pem};

/// `None` if `pem` does not start with a certificate.
pub fn read_certificate<T>(pem: &str, read: impl FnOnce(&X509Certificate) -> T) -> Option<T> {
    let (_, pem) = parse_x509_pem(pem.as_bytes()).ok()?;
    Some(read(&pem.parse_x509().ok()?))
}

pub fn certificates_in(bundle: &str) -> impl Iterator<Item = &str> {
    const END: &str = "-----END CERTIFICATE-----";
    (bundle.split_inclusive(END).filter(|it| it.ends_with(END))).map(str::trim_start)
}

/// By name alone: each authority that replaces another has a name of its own.
pub fn is_issued_by(certificate: &str, authority: &str) -> bool {
    let issuer = read_certificate(certificate, |it| it.issuer().to_string());
    issuer.is_some() && issuer == read_certificate(authority, |it| it.subject().to_string())
}

/// The DNS names and addresses that it serves under.
pub fn hosts_of(certificate: &str) -> Option<Vec<String>> {
    read_certificate(certificate, |certificate| {
        let names = certificate.subject_alternative_name().ok().flatten();
        let names = names.iter().flat_map(|names| &names.value.general_names);
        Vec::from_iter(names.filter_map(|name| {
            match name {
                GeneralName::DNSName(name) => Some((*name).to_owned()),
                GeneralName::IPAddress(bytes) => (<[u8; 4]>::try_from(*bytes).map(IpAddr::from))
                    .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                    .map(|address| address.to_string())
                    .ok(),
                _ => None,
            }
        }))
    })
}
