//! An admission webhook and an aggregated API. BusyBox serves no TLS, so the test answers on a
//! socket in the pod's network.

use std::{convert::Infallible, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_testkit::eventually;
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::{TlsAcceptor, rustls};

use super::network::PodNetwork;
use crate::harness::Cluster;

const PORT: u16 = 8443;

/// Registers both behind a Service for `pod`, uses them, and removes them.
pub async fn is_called(guest: &Cluster, pod: &str) {
    let issued = rcgen::generate_simple_self_signed(["hook.default.svc".to_owned()]).unwrap();
    let network = PodNetwork::of(guest, pod).await;
    let listener = network.enter(|| std::net::TcpListener::bind(("0.0.0.0", PORT)).unwrap());
    let authority = STANDARD.encode(issued.cert.pem());
    let mut server = JoinSet::new();
    server.spawn(serve(listener, issued));

    let expose = format!("expose pod {pod} --name hook --port 443 --target-port {PORT}");
    guest.kubectl(&expose).await.ok();
    let service = json!({"namespace": "default", "name": "hook"});
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "hook"},
        "webhooks": [{
            "name": "hook.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "timeoutSeconds": 5,
            "clientConfig": {"service": service, "caBundle": authority},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}],
        }],
    });
    guest.apply(webhook).await;
    let create = async |name: &str| {
        guest
            .kubectl(&format!("create secret generic {name} --dry-run=server"))
            .await
    };
    eventually("the webhook to deny a Secret", || async {
        create("unwelcome")
            .await
            .stderr
            .contains("denied the request: says the webhook")
            .then_some(())
    })
    .await;
    create("welcome").await.ok();

    let api = json!({
        "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService",
        "metadata": {"name": "v1.example.com"},
        "spec": {"group": "example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 1, "service": service, "caBundle": authority},
    });
    guest.apply(api).await;
    let answer = eventually("the aggregated API to answer", || async {
        let ran = guest.kubectl("get --raw /apis/example.com/v1").await;
        (ran.code == Some(0)).then(|| ran.json())
    });
    assert_eq!(answer.await["askedBy"], "system:admin");
    let remove =
        "delete apiservice/v1.example.com validatingwebhookconfiguration/hook service/hook";
    guest.kubectl(remove).await.ok();
}

async fn serve(listener: std::net::TcpListener, issued: rcgen::CertifiedKey<rcgen::KeyPair>) {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into());
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    listener.set_nonblocking(true).unwrap();
    let (listener, mut connections) = (TcpListener::from_std(listener).unwrap(), JoinSet::new());
    while let Ok((stream, _)) = listener.accept().await {
        let handshake = acceptor.accept(stream);
        connections.spawn(async {
            let stream = TokioIo::new(handshake.await.ok()?);
            http1::Builder::new()
                .serve_connection(stream, service_fn(answer))
                .await
                .ok()
        });
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let user = request
        .headers()
        .get("x-remote-user")
        .map(|user| user.to_str().unwrap().to_owned());
    let (status, body) = match request.uri().path() {
        "/" => {
            let body = request.collect().await.unwrap().to_bytes();
            let asked = &serde_json::from_slice::<Value>(&body).unwrap()["request"];
            let verdict = json!({"uid": asked["uid"], "allowed": asked["name"] == "welcome", "status": {"message": "says the webhook"}});
            (
                200,
                json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict}),
            )
        }
        "/apis/example.com/v1" => (
            200,
            json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": "example.com/v1", "resources": [], "askedBy": user}),
        ),
        _ => (404, Value::Null),
    };
    let response = Response::builder()
        .status(status)
        .header("content-type", "application/json");
    Ok(response.body(body.to_string()).unwrap())
}
