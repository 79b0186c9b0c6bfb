//! Payloads to test with, and a server that hands them out.

mod applying;
mod fetching;

use std::{collections::VecDeque, sync::Arc};

use hostel_machine_config::{ClusterFacts, ClusterSettings, Source, UserData, merge, render};
use parking_lot::Mutex;
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    task::JoinSet,
};

use super::Payload;

/// The payload of a MachineConfig with this `storage` section.
pub(crate) fn payload(revision: &str, storage: Value) -> Payload {
    let document = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig",
        "spec": {"config": {"ignition": {"version": "3.3.0"}, "storage": storage}},
    });
    let source = Source {
        text: document.to_string(),
        ..Source::default()
    };
    let config = merge(&[source], &ClusterSettings::default())
        .unwrap()
        .config;
    let node = json!({
        "version": 1, "pool": "clusters/demo", "revision": revision, "kubernetesVersion": "1.34.3",
        "apiServer": "https://api.invalid", "clusterCa": "", "clusterDns": "172.31.0.10",
        "clusterDomain": "cluster.local", "podCidr": "", "serviceCidr": "", "managePodNetwork": true,
    });
    let node = serde_json::from_value(node).unwrap();
    render(
        &config,
        &ClusterFacts {
            node,
            pull_secret: None,
            trust_bundle: None,
        },
    )
    .unwrap()
}

/// A payload with these paths and contents.
pub(crate) fn with_files(revision: &str, files: &[(&str, &str)]) -> Payload {
    let file = |(path, text): &(_, _)| json!({"path": path, "contents": {"source": format!("data:,{text}")}});
    payload(
        revision,
        json!({"files": files.iter().map(file).collect::<Value>()}),
    )
}

/// Answers on loopback with each status and body in turn, and then with the last again.
pub(crate) struct Server {
    pub user_data: UserData,
    /// The head of each request.
    pub requests: Arc<Mutex<Vec<String>>>,
    _task: JoinSet<()>,
}

impl Server {
    pub async fn start(answers: Vec<(u16, Vec<u8>)>) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let tls = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let user_data = UserData {
            endpoint: listener.local_addr().unwrap().to_string(),
            ca_pem: identity.cert.pem(),
            token: "secret".into(),
            node_pool: "clusters/demo".into(),
            revision: "r1".into(),
            ..UserData::default()
        };
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (seen, mut answers, mut task) =
            (requests.clone(), VecDeque::from(answers), JoinSet::new());
        task.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(socket).await else {
                    continue;
                };
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while stream
                    .read_line(&mut head)
                    .await
                    .is_ok_and(|length| length > 2)
                {}
                seen.lock().push(head);
                let (status, body) = &answers[0];
                let head =
                    format!("HTTP/1.1 {status} X\r\nlocation: /moved\r\nconnection: close\r\n\r\n");
                let _ = stream.write_all(&[head.as_bytes(), body].concat()).await;
                let _ = stream.shutdown().await;
                if answers.len() > 1 {
                    answers.pop_front();
                }
            }
        });
        Self {
            user_data,
            requests,
            _task: task,
        }
    }
}
