//! What other processes send. The peers are pipes within this process.

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_api::{capi::Machine, keys, names::bootstrap_group};
use hostel_machines::fuzzing::{CLIENT_SIGNER, SERVING_SIGNER, review};
use hostel_nodepool::ignition::fuzzing as ignition;
use hostel_tunnel::fuzzing as tunnel;
use http::{HeaderMap, HeaderValue};
use k8s_openapi::{ByteString, api::certificates::v1::CertificateSigningRequestSpec};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    net::UnixStream,
    runtime::{Builder, Runtime},
};

use crate::input::texts;

/// Room for any input and all answers to it, so that no write waits.
const PIPE_BYTES: usize = 1 << 20;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap();
    }
    RUNTIME.with(|runtime| runtime.block_on(future))
}

pub fn tunnel_request(input: &[u8]) -> Option<()> {
    let (ours, mut caller) = duplex(PIPE_BYTES);
    let targets = block_on(async {
        caller.write_all(input).await.unwrap();
        caller.shutdown().await.unwrap();
        tunnel::targets(ours).await
    });
    for target in &targets {
        let port = target.port().unwrap();
        assert_eq!(
            target.as_str(),
            format!("{}:{}", target.host(), port.as_str())
        );
    }
    targets.first().map(drop)
}

/// No refusal passes for a success, or brings more than one short line into a log.
pub fn tunnel_reply(input: &[u8]) -> Option<()> {
    let (ours, mut peer) = duplex(PIPE_BYTES);
    let answer = async {
        peer.read_u8().await.unwrap();
        peer.write_all(input).await.unwrap();
        peer.shutdown().await.unwrap();
    };
    let (outcome, ()) = block_on(async { tokio::join!(tunnel::ask(ours), answer) });
    if let Err((status, reason)) = &outcome {
        assert!((400..600).contains(status), "{status}");
        assert!(reason.len() <= 200 && !reason.contains(char::is_control));
    }
    outcome.ok()
}

/// The path, and the values of three headers.
pub fn ignition_request(input: &[u8]) -> Option<()> {
    let [path, authorization, pool, revision] = texts(input)?;
    let mut headers = HeaderMap::new();
    let names = ["authorization", "nodepool", "targetconfigversionhash"];
    for (name, value) in names.into_iter().zip([authorization, pool, revision]) {
        headers.insert(name, HeaderValue::from_bytes(value.as_bytes()).ok()?);
    }
    if let Some(claim) = ignition::claim(&headers) {
        assert_eq!((claim.0.to_string().as_str(), claim.1), (pool, revision));
    }
    let token = BASE64_STANDARD.encode(ignition::bearer(path, &headers)?);
    assert_eq!(
        authorization,
        format!("Bearer {token}"),
        "it has one spelling"
    );
    assert!(path.starts_with("/ignition") && path.matches('/').count() == 1);
    Some(())
}

/// A request in DER or in PEM, to a cluster whose only Machine waits to join as `one`.
pub fn certificate_request(input: &[u8]) -> Option<()> {
    let machine = json!({
        "metadata": {"name": "one", "annotations": {keys::NODE_POOL: "clusters/ours"}},
        "spec": {"clusterName": "demo", "bootstrap": {}, "infrastructureRef": {"apiGroup": "a", "kind": "B", "name": "c"}},
        "status": {"addresses": [{"type": "Hostname", "address": "one"}, {"type": "InternalIP", "address": "192.0.2.7"}]},
    });
    let machine: Machine = serde_json::from_value(machine).unwrap();
    let approves = |pem: &[u8], signer: &str, user: &str, group: &str| {
        let is_serving = signer == SERVING_SIGNER;
        let usage = if is_serving {
            "server auth"
        } else {
            "client auth"
        };
        let spec = CertificateSigningRequestSpec {
            request: ByteString(pem.to_vec()),
            signer_name: signer.to_owned(),
            usages: Some(vec![usage.to_owned()]),
            username: Some(user.to_owned()),
            groups: Some(vec![group.to_owned()]),
            ..CertificateSigningRequestSpec::default()
        };
        review(&spec, &[&machine], |_| false).is_ok()
    };
    let is_pem = input.starts_with(b"-");
    let (label, body) = ("CERTIFICATE REQUEST-----", BASE64_STANDARD.encode(input));
    let wrapped = format!("-----BEGIN {label}\n{body}\n-----END {label}\n");
    let pem = if is_pem { input } else { wrapped.as_bytes() };

    assert!(!approves(
        pem,
        CLIENT_SIGNER,
        "new",
        &bootstrap_group("theirs")
    ));
    assert!(!approves(
        pem,
        SERVING_SIGNER,
        "new",
        &bootstrap_group("ours")
    ));
    assert!(!approves(
        pem,
        SERVING_SIGNER,
        "system:node:two",
        "system:nodes"
    ));
    let approved = approves(pem, CLIENT_SIGNER, "new", &bootstrap_group("ours"))
        || approves(pem, SERVING_SIGNER, "system:node:one", "system:nodes");
    let name = b"system:node:one";
    approved.then(|| assert!(is_pem || input.windows(name.len()).any(|it| it == name)))
}

/// A message that was read is written in one line, which reads the same.
pub fn supervisor(input: &[u8]) -> Option<()> {
    let echo = async |message: &[u8], is_request| {
        let (mut ours, mut peer) = UnixStream::pair().unwrap();
        peer.write_all(message).await.unwrap();
        peer.shutdown().await.unwrap();
        hostel_local::fuzzing::echo(&mut ours, is_request)
            .await
            .ok()?;
        ours.shutdown().await.unwrap();
        let mut line = Vec::new();
        peer.read_to_end(&mut line).await.unwrap();
        Some(line)
    };
    [true, false].into_iter().find_map(|is_request| {
        let line = block_on(echo(input, is_request))?;
        assert_eq!(block_on(echo(&line, is_request)), Some(line));
        Some(())
    })
}

/// However a hosted cluster's reply is cut up, it costs the same, and no long piece gets through.
pub fn guest_reply(input: &[u8]) -> Option<()> {
    const MOST_BYTES: usize = 200;
    let cost = |size: usize, is_watch| {
        hostel_reconcile::fuzzing::cost(input.chunks(size), MOST_BYTES, is_watch)
    };
    for is_watch in [false, true] {
        assert_eq!(cost(usize::MAX, is_watch), cost(1, is_watch));
    }
    assert_eq!(cost(7, false).is_some(), input.len() <= MOST_BYTES);
    assert!(cost(7, true)? as usize >= input.len());
    let mut lines = input.split(|byte| *byte == b'\n');
    assert!(lines.all(|line| line.len() <= MOST_BYTES));
    Some(())
}
