//! Signing in at a real OpenID Connect provider.

use std::os::unix::fs::PermissionsExt;

use hostel_control_plane::{Credential, Identity};
use hostel_testkit::eventually;
use jiff::Timestamp;
use serde_json::json;
use tokio::process::Command;

use super::{access, is_refused, on_a_local_cluster};
use crate::harness::run;

const ISSUER: &str = "https://127.0.0.1:9400";

/// It stands in for the plug-in and the browser, and takes the authorization code flow as `$WHO`.
const PLUG_IN: &str = r#"#!/bin/bash
set -euo pipefail
for argument; do case $argument in
    --oidc-issuer-url=*) issuer=${argument#*=} ;;
    --oidc-client-id=*) client=${argument#*=} ;;
    --oidc-extra-scope=*) scope=${argument#*=} ;;
    --certificate-authority-data=*) base64 -d <<<"${argument#*=}" >"$0.crt" ;;
esac; done
ask() { curl --silent --fail --noproxy '*' --cacert "$0.crt" "$@"; }
back=http://localhost:8000
code=$(ask -o /dev/null -w '%{redirect_url}' -d "sub=$WHO" "$issuer/oauth2/authorize?response_type=code&client_id=$client&scope=openid+$scope&redirect_uri=$back")
token=$(ask -u "$client:unchecked" -d "grant_type=authorization_code&code=${code##*code=}&redirect_uri=$back" "$issuer/oauth2/token" | grep -o '"id_token": *"[^"]*"' | cut -d'"' -f4)
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "'"$token"'"}}'
"#;

#[test]
#[ignore = "needs oidc-provider-mock"]
fn a_user_signs_in_is_limited_by_rbac_and_is_audited() {
    let Some(flask) = std::env::var_os("HOSTEL_TEST_OIDC_FLASK") else {
        return hostel_testkit::skip(
            "HOSTEL_TEST_OIDC_FLASK does not name the flask of an installation of oidc-provider-mock",
        );
    };
    on_a_local_cluster("--simulated", async |hosted| {
        let (host, scratch) = (hosted.host, hosted.host.scratch());
        let authority = Credential::new_authority("corp", Timestamp::now()).unwrap();
        let serving = authority
            .issue(
                &Identity::server("id", vec!["127.0.0.1".to_owned()]),
                Timestamp::now(),
            )
            .unwrap();
        for (name, text) in [
            ("ca.crt", &*authority.certificate),
            ("id.crt", &serving.certificate),
            ("id.key", &serving.key),
            ("kubectl-oidc_login", PLUG_IN),
        ] {
            std::fs::write(scratch.join(name), text).unwrap();
            std::fs::set_permissions(scratch.join(name), PermissionsExt::from_mode(0o700)).unwrap();
        }
        let serve = "--app oidc_provider_mock:app run --host 127.0.0.1 --port 9400 --cert id.crt --key id.key";
        let _provider = Command::new(flask)
            .args(serve.split(' '))
            .current_dir(scratch)
            .stderr(std::process::Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        for (user, group) in [("alice", "viewers"), ("eve", "system:masters")] {
            let claims = json!({"email": format!("{user}@corp.example"), "groups": [group]});
            let add = format!(
                "curl -sf --noproxy '*' --cacert ca.crt -X PUT --json '{claims}' {ISSUER}/users/{user}"
            );
            eventually("the provider", || async {
                run(&mut host.shell(&add), "")
                    .await
                    .code
                    .filter(|it| *it == 0)
            })
            .await;
        }

        let process = async || host.pid("kube-apiserver.clusters-demo").await;
        let (before, admin) = (process().await, hosted.as_user("admin", "").await);
        let bundle = format!(
            "create configmap corp-ca --from-file ca-bundle.crt={}/ca.crt",
            scratch.display()
        );
        hosted.management.kubectl(&bundle).await.ok();
        let provider = json!({
            "name": "corp",
            "issuer": {"issuerURL": ISSUER, "audiences": ["kubernetes"], "issuerCertificateAuthority": {"name": "corp-ca"}},
            "claimMappings": {"username": {"claim": "email"}, "groups": {"claim": "groups"}},
            "oidcClients": [{"componentName": "cli", "componentNamespace": "openshift-console", "clientID": "kubernetes", "extraScopes": ["email"]}],
        });
        hosted.patch(json!({"spec": {"configuration": {"authentication": {"type": "OIDC", "oidcProviders": [provider]}}}})).await;
        std::fs::write(
            scratch.join("team.kubeconfig"),
            hosted.hostel("create kubeconfig --oidc").await.ok(),
        )
        .unwrap();
        admin
            .kubectl("create rolebinding viewers --clusterrole view --group viewers")
            .await
            .ok();
        let kubectl = async |user: &str, arguments: &str| {
            run(
                &mut host.shell(&format!(
                    "WHO={user} kubectl --kubeconfig team.kubeconfig {arguments}"
                )),
                "",
            )
            .await
        };

        eventually("alice to get in", || async {
            kubectl("alice", "get pods")
                .await
                .code
                .filter(|it| *it == 0)
        })
        .await;
        kubectl("alice", "get secrets")
            .await
            .failed_with("User \"alice@corp.example\" cannot list");
        assert_eq!(
            access::audited(hosted, "alice@corp.example", "secrets").await["responseStatus"]["code"],
            403
        );
        kubectl("eve", "get --raw /api")
            .await
            .failed_with("must be logged in");

        let credential = run(&mut host.shell(&format!(
            "WHO=alice kubectl oidc-login --oidc-issuer-url={ISSUER} --oidc-client-id=kubernetes --oidc-extra-scope=email"
        )), "").await.json();
        let alice = admin
            .with_user(host, "alice", credential["status"].clone())
            .await;
        alice.kubectl("get pods").await.ok();
        hosted.patch(json!({"spec": {"configuration": null}})).await;
        is_refused(&alice).await;
        assert_eq!(process().await, before);
    });
}
