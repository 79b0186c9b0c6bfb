//! Decides whether a kubelet's certificate request matches a Machine.

use std::net::IpAddr;

use hostel_api::capi::{AddressType, Machine};
use hostel_api::{keys, names};
use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec as Spec;
use kube::ResourceExt;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

use crate::machine::node::{bounded, expected_name};
use crate::objects::is_deleting;

pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
const NODES_GROUP: &str = "system:nodes";
const NODE_USER_PREFIX: &str = "system:node:";
const MAX_REQUEST_BYTES: usize = 16 * 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the request is not a PEM certificate request of at most 16 KiB")]
    Malformed,
    #[error("the subject is not CN=system:node:<name>, O=system:nodes")]
    Subject,
    #[error("the signer or the key usages are not those of a kubelet's certificate")]
    Usages,
    #[error("no Machine has the node name {0}")]
    NoMachine(String),
    #[error("the requester is neither that Node nor a new machine of its pool")]
    Requester,
    #[error("that Node has joined already, or its Machine is being deleted")]
    NotJoining,
    #[error("the Machine does not have the address {0}")]
    Address(String),
}

#[derive(Debug, PartialEq)]
enum AltName {
    Dns(String),
    Ip(IpAddr),
}

/// The name of the Machine that justifies the request. `machines` are those of the request's cluster.
pub fn review(
    spec: &Spec,
    machines: &[&Machine],
    node_exists: impl Fn(&str) -> bool,
) -> Result<String, Refusal> {
    let serving = spec.signer_name == SERVING_SIGNER;
    let purpose = if serving {
        "server auth"
    } else {
        "client auth"
    };
    let usages = spec.usages.as_deref().unwrap_or_default();
    let allowed = [purpose, "digital signature", "key encipherment"];
    if !(serving || spec.signer_name == CLIENT_SIGNER)
        || !usages.iter().any(|usage| usage == purpose)
        || !usages.iter().all(|usage| allowed.contains(&usage.as_str()))
    {
        return Err(Refusal::Usages);
    }

    let (node, alt_names) = parse(&spec.request.0)?;
    let in_group = |group: &str| spec.groups.iter().flatten().any(|other| other == group);
    let requester = spec
        .username
        .as_deref()
        .and_then(|user| user.strip_prefix(NODE_USER_PREFIX));
    let from_node = requester == Some(&node) && in_group(NODES_GROUP);

    let justify = |machine: &Machine| {
        if !from_node {
            let pool = machine
                .annotations()
                .get(keys::NODE_POOL)
                .and_then(|pool| pool.split_once('/'));
            if serving || !pool.is_some_and(|(_, pool)| in_group(&names::bootstrap_group(pool))) {
                return Err(Refusal::Requester);
            }
            if machine.node_name().is_some() || is_deleting(machine) || node_exists(&node) {
                return Err(Refusal::NotJoining);
            }
        }
        match alt_names
            .iter()
            .find(|name| !serving || !has_address(machine, name))
        {
            Some(AltName::Dns(name)) => Err(Refusal::Address(bounded(name).to_owned())),
            Some(AltName::Ip(ip)) => Err(Refusal::Address(ip.to_string())),
            None => Ok(machine.name_any()),
        }
    };
    let named = machines
        .iter()
        .filter(|machine| expected_name(machine) == Some(&node));
    let verdict = named.map(|machine| justify(machine)).reduce(Result::or);
    verdict.unwrap_or_else(|| Err(Refusal::NoMachine(bounded(&node).to_owned())))
}

/// The node that a request is for, whoever made it.
pub fn node_name(spec: &Spec) -> Option<String> {
    parse(&spec.request.0).ok().map(|(node, _)| node)
}

fn has_address(machine: &Machine, name: &AltName) -> bool {
    machine.addresses().iter().any(|known| {
        let is_ip = matches!(
            known.type_,
            AddressType::InternalIP | AddressType::ExternalIP
        );
        match name {
            AltName::Ip(ip) => is_ip && known.address.parse() == Ok(*ip),
            AltName::Dns(name) => !is_ip && known.address.eq_ignore_ascii_case(name),
        }
    })
}

/// The node name and the alternative names. The API server has checked the signature.
fn parse(pem: &[u8]) -> Result<(String, Vec<AltName>), Refusal> {
    // With a second block, the signer might read another request than the one judged here.
    let blocks = pem
        .windows(10)
        .filter(|window| window == b"-----BEGIN")
        .count();
    if pem.len() > MAX_REQUEST_BYTES || blocks != 1 {
        return Err(Refusal::Malformed);
    }
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem).map_err(|_| Refusal::Malformed)?;
    let (_, request) =
        X509CertificationRequest::from_der(&pem.contents).map_err(|_| Refusal::Malformed)?;
    let info = &request.certification_request_info;

    let common_name = info
        .subject
        .iter_common_name()
        .next()
        .and_then(|name| name.as_str().ok());
    let organization = info
        .subject
        .iter_organization()
        .next()
        .and_then(|name| name.as_str().ok());
    let node = common_name
        .and_then(|name| name.strip_prefix(NODE_USER_PREFIX))
        .filter(|_| {
            organization == Some(NODES_GROUP) && info.subject.iter_attributes().count() == 2
        })
        .ok_or(Refusal::Subject)?;

    // Likewise, only the first attribute's extensions are looked at below.
    if info.attributes().len() > 1 {
        return Err(Refusal::Malformed);
    }
    let mut alt_names = Vec::new();
    for extension in request.requested_extensions().into_iter().flatten() {
        match extension {
            ParsedExtension::SubjectAlternativeName(names) => {
                for name in &names.general_names {
                    alt_names.push(alt_name(name).ok_or(Refusal::Malformed)?);
                }
            }
            ParsedExtension::ParseError { .. } => return Err(Refusal::Malformed),
            _ => {}
        }
    }
    Ok((node.to_owned(), alt_names))
}

fn alt_name(name: &GeneralName) -> Option<AltName> {
    match name {
        GeneralName::DNSName(name) => Some(AltName::Dns((*name).to_owned())),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                .ok()
                .map(AltName::Ip)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;
    use crate::fixtures::{joined, provisioned};

    fn request(signer: &str, node: &str, organization: &str, alt_names: &[&str]) -> Spec {
        let pem = hostel_testkit::signing_request(
            &format!("system:node:{node}"),
            organization,
            alt_names,
        );
        let purpose = if signer == SERVING_SIGNER {
            "server auth"
        } else {
            "client auth"
        };
        Spec {
            request: pem,
            signer_name: signer.to_owned(),
            usages: Some(vec!["digital signature".to_owned(), purpose.to_owned()]),
            ..Spec::default()
        }
    }

    fn by_node(node: &str, spec: Spec) -> Spec {
        Spec {
            username: Some(format!("system:node:{node}")),
            groups: Some(vec![NODES_GROUP.to_owned()]),
            ..spec
        }
    }

    fn by_pool(pool: &str, spec: Spec) -> Spec {
        Spec {
            username: Some("system:bootstrap:abcdef".to_owned()),
            groups: Some(vec![names::bootstrap_group(pool)]),
            ..spec
        }
    }

    fn verdict(spec: Spec) -> Result<String, Refusal> {
        let machines = [&provisioned("new"), &joined("old"), &provisioned("taken")];
        review(&spec, &machines, |node| node != "new")
    }

    fn client(node: &str) -> Spec {
        request(CLIENT_SIGNER, node, NODES_GROUP, &[])
    }

    #[test]
    fn a_first_certificate_goes_only_to_a_waiting_machine_of_the_requesters_pool() {
        assert_eq!(
            verdict(by_pool("workers", client("new"))),
            Ok("new".to_owned())
        );
        assert_eq!(
            verdict(by_pool("workers-2", client("new"))),
            Err(Refusal::Requester)
        );
        assert_eq!(
            verdict(by_pool("workers", client("old"))),
            Err(Refusal::NotJoining)
        );
        assert_eq!(
            verdict(by_pool("workers", client("taken"))),
            Err(Refusal::NotJoining)
        );
        assert_eq!(
            verdict(by_pool("workers", client("other"))),
            Err(Refusal::NoMachine("other".to_owned()))
        );
    }

    #[test]
    fn a_node_renews_only_its_own_certificate() {
        assert_eq!(verdict(by_node("old", client("old"))), Ok("old".to_owned()));
        assert_eq!(
            verdict(by_node("old", client("new"))),
            Err(Refusal::Requester)
        );
        assert_eq!(
            verdict(by_node("gone", client("gone"))),
            Err(Refusal::NoMachine("gone".to_owned()))
        );
    }

    #[test]
    fn a_serving_certificate_names_only_the_machines_addresses() {
        let serving = |names| request(SERVING_SIGNER, "new", NODES_GROUP, names);
        assert_eq!(
            verdict(by_node("new", serving(&["NEW", "192.0.2.7"]))),
            Ok("new".to_owned())
        );
        assert_eq!(
            verdict(by_node("new", serving(&["new", "192.0.2.8"]))),
            Err(Refusal::Address("192.0.2.8".to_owned()))
        );
        assert_eq!(
            verdict(by_node("new", serving(&["old"]))),
            Err(Refusal::Address("old".to_owned()))
        );
        assert_eq!(
            verdict(by_pool("workers", serving(&["new"]))),
            Err(Refusal::Requester)
        );
    }

    #[test]
    fn anything_beyond_a_kubelets_request_is_refused() {
        let refusal = |spec| verdict(by_node("old", spec)).unwrap_err();
        let with_pem = |pem| Spec {
            request: ByteString(pem),
            ..client("old")
        };
        assert_eq!(
            refusal(request(CLIENT_SIGNER, "old", "system:masters", &[])),
            Refusal::Subject
        );
        assert_eq!(
            refusal(request(CLIENT_SIGNER, "old", NODES_GROUP, &["old"])),
            Refusal::Address("old".to_owned())
        );
        assert_eq!(
            refusal(request(
                "kubernetes.io/kube-apiserver-client",
                "old",
                NODES_GROUP,
                &[]
            )),
            Refusal::Usages
        );
        let usages = Some(vec!["client auth".to_owned(), "cert sign".to_owned()]);
        assert_eq!(
            refusal(Spec {
                usages,
                ..client("old")
            }),
            Refusal::Usages
        );
        assert_eq!(
            refusal(with_pem(b"-----BEGIN nonsense".to_vec())),
            Refusal::Malformed
        );
        assert_eq!(
            refusal(with_pem(
                [client("old").request.0, client("new").request.0].concat()
            )),
            Refusal::Malformed
        );
        assert_eq!(
            refusal(with_pem(
                [client("old").request.0, vec![b'\n'; MAX_REQUEST_BYTES]].concat()
            )),
            Refusal::Malformed
        );
    }
}
