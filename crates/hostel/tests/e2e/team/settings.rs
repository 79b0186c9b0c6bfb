//! Settings of the components, good and bad.

use std::{fmt::Debug, io::Read, net::TcpListener};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_control_plane::{Credential, Identity};
use hostel_testkit::eventually;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Hosted;
use crate::harness::Cluster;

fn annotated(key: &str, value: Value) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

/// `api_servers` tells the running copies from any others.
pub async fn refused_ones_change_nothing<T: PartialEq + Debug>(
    hosted: &Hosted<'_>,
    api_servers: impl AsyncFn() -> T,
) {
    let before = api_servers().await;
    for (component, flag, words) in [
        (
            "etcd",
            "--auto-compaction-mode=never",
            "auto-compaction-mode",
        ),
        ("kube-apiserver", "--goaway-chance=0.5", "goaway-chance"),
        (
            "kube-scheduler",
            "--no-such-flag",
            "unknown flag: --no-such-flag",
        ),
    ] {
        let key = format!("extra-flags.hostel.dev/{component}");
        hosted.patch(annotated(&key, flag.into())).await;
        let message = hosted
            .says(
                "ValidConfiguration",
                false,
                &format!("annotation {key}: {component} refuses this"),
            )
            .await;
        assert!(message.contains(words), "{message}");
        hosted.says("Available", true, "").await;
        hosted.patch(annotated(&key, Value::Null)).await;
    }
    // The API server would pass over this while it runs, and fail at its next start.
    let provider = json!({
        "name": "corp", "issuer": {"issuerURL": "https://127.0.0.1:1", "audiences": ["a"]},
        "claimMappings": {"username": {"expression": "claims.sub +"}},
    });
    hosted
        .patch(
            json!({"spec": {"configuration": {"authentication": {"oidcProviders": [provider]}}}}),
        )
        .await;
    let message = hosted
        .says(
            "ValidConfiguration",
            false,
            "oidcProviders: kube-apiserver refuses this",
        )
        .await;
    assert!(
        message.contains("claimMappings.username.expression"),
        "{message}"
    );
    hosted.patch(json!({"spec": {"configuration": null}})).await;
    hosted.says("ValidConfiguration", true, "").await;
    assert_eq!(api_servers().await, before);
}

pub async fn accepted_ones_take_effect(hosted: &Hosted<'_>, guest: &Cluster) {
    const NAME: &str = "api.team.example";
    let authority = Credential::new_authority("corp", Timestamp::now()).unwrap();
    let serving = authority
        .issue(
            &Identity::server("api", vec![NAME.to_owned()]),
            Timestamp::now(),
        )
        .unwrap();
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{}", collector.local_addr().unwrap())}}],
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
    });
    let entries = json!({"tls.crt": serving.certificate, "tls.key": serving.key, "webhook-kubeconfig": webhook.to_string()});
    hosted.management.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "corp"}, "stringData": entries})).await;
    hosted.patch(json!({
        "metadata": {"annotations": {
            "hypershift.openshift.io/kube-apiserver-gogc": "80",
            "extra-flags.hostel.dev/kube-apiserver": "--audit-webhook-batch-max-wait=1s",
            "extra-flags.hostel.dev/etcd": "--snapshot-count=5000",
        }},
        "spec": {"kubeAPIServerDNSName": NAME, "auditWebhook": {"name": "corp"}, "configuration": {
            "featureGate": {"featureSet": "CustomNoUpgrade", "customNoUpgrade": {"enabled": ["ComponentFlagz"]}},
            "apiServer": {
                "audit": {"profile": "WriteRequestBodies"},
                "tlsSecurityProfile": {"type": "Modern"},
                "servingCerts": {"namedCertificates": [{"servingCertificate": {"name": "corp"}}]},
            },
        }},
    })).await;
    let flags = eventually("the feature gate to take effect", || async {
        Some(guest.kubectl("get --raw /flagz").await.stdout).filter(|it| !it.is_empty())
    })
    .await;
    assert!(flags.contains("VersionTLS13"), "{flags}");
    eventually("the kubeconfig for the name", || async {
        hosted.object().await.status?.custom_kubeconfig
    })
    .await;
    hosted.says("UnsupportedFields", false, "").await;

    // The name resolves nowhere here, so the client is only told to ask for it.
    let printed = hosted.hostel("create kubeconfig -o json").await.json();
    assert!(
        printed["clusters"][0]["cluster"]["server"]
            .as_str()
            .unwrap()
            .contains(NAME)
    );
    let mut named = json!(kube::config::Kubeconfig::read_from(&guest.kubeconfig).unwrap());
    named["clusters"][0]["cluster"]["tls-server-name"] = NAME.into();
    for trusted in [
        STANDARD.encode(authority.certificate).into(),
        printed["clusters"][0]["cluster"]["certificate-authority-data"].clone(),
    ] {
        named["clusters"][0]["cluster"]["certificate-authority-data"] = trusted;
        hosted
            .host
            .cluster("named", &named.to_string())
            .await
            .kubectl("get nodes")
            .await
            .ok();
    }

    guest
        .kubectl("create secret generic plans --from-literal when=at-dawn")
        .await
        .ok();
    guest.kubectl("create serviceaccount audited").await.ok();
    assert_eq!(
        super::access::audited(hosted, "system:admin", "serviceaccounts").await["requestObject"]["metadata"]
            ["name"],
        "audited"
    );
    assert!(
        !hosted
            .hostel("logs audit")
            .await
            .ok()
            .contains(&STANDARD.encode("at-dawn"))
    );
    collector.set_nonblocking(true).unwrap();
    eventually("the webhook to get events", || async {
        let (mut request, _) = collector.accept().ok()?;
        let mut start = [0; 5];
        request
            .read_exact(&mut start)
            .ok()
            .filter(|()| start == *b"POST ")
    })
    .await;

    hosted
        .patch(json!({"spec": {"kubeAPIServerDNSName": null}}))
        .await;
    eventually("that kubeconfig to go", || async {
        hosted
            .object()
            .await
            .status?
            .custom_kubeconfig
            .is_none()
            .then_some(())
    })
    .await;
}
