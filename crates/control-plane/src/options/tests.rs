use proptest::prelude::*;

use super::*;
use crate::{
    Keys, Settings, components,
    fixtures::{cluster, now, site},
};

/// The API server's flags, or why the cluster is refused.
fn api_server(configuration: Value, annotations: Value) -> Result<Vec<String>, String> {
    let mut cluster = cluster(json!({"configuration": configuration}));
    cluster.metadata.annotations = serde_json::from_value(annotations).unwrap();
    let settings = Settings::of(&cluster, KubeVersion::new(1, 34, 3), &|_| Ok(b"pem".into()))?;
    let keys = Keys::default().complete(&settings, &site(), now()).unwrap();
    let mut components = components(&settings, &site(), &keys);
    refuse_overrides(&settings.options, &components)?;
    Ok(components.remove(1).args)
}

fn extra(flags: &str) -> Result<Vec<String>, String> {
    api_server(
        json!({}),
        json!({"extra-flags.hostel.dev/kube-apiserver": flags}),
    )
}

#[test]
fn extra_flags_come_last_however_they_are_typed() {
    let args = extra(" --profiling\r\n\t--audit-log-maxage=7 --x=a b\n").unwrap();
    assert_eq!(
        args[args.len() - 3..],
        ["--profiling", "--audit-log-maxage=7", "--x=a b"]
    );
}

#[test]
fn each_slip_is_refused_with_its_field() {
    let provider = |field: &str, value: Value| {
        let mut provider = json!({
            "name": "corp", "issuer": {"issuerURL": "https://id.example", "audiences": ["a"]},
            "claimMappings": {"username": {"claim": "sub"}},
        });
        provider[field] = value;
        api_server(
            json!({"authentication": {"type": "OIDC", "oidcProviders": [provider]}}),
            json!({}),
        )
    };
    let server = |fields: Value| api_server(json!({"apiServer": fields}), json!({}));
    for (outcome, words) in [
        (
            extra("--authorization-mode=AlwaysAllow"),
            "hostel sets --authorization-mode itself",
        ),
        (extra("--etcd-prefix=/other"), "--etcd-prefix is not safe"),
        (
            extra("--etcd_servers=https://other"),
            "write each flag like",
        ),
        (extra("--v 4"), "write each flag like"),
        (
            api_server(
                json!({}),
                json!({"extra-flags.hostel.dev/kubelet": "--v=4"}),
            ),
            "the components are etcd,",
        ),
        (
            provider("claimValidationRule", json!([])),
            "oidcProviders[0].claimValidationRule: unknown field",
        ),
        (
            provider("claimValidationRules", json!([{"type": "CEL"}])),
            "either requiredClaim or cel",
        ),
        (
            server(json!({"audit": {"profile": "Everything"}})),
            "apiServer.audit.profile: unknown variant",
        ),
        (
            server(
                json!({"tlsSecurityProfile": {"type": "Custom", "custom": {"ciphers": ["RC4"]}}}),
            ),
            "has no \"RC4\"",
        ),
    ] {
        let refusal = outcome.unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

/// The automated flag checks of the CIS Kubernetes Benchmark 1.11, sections 1.2 to 2.
#[test]
fn the_default_flags_meet_the_cis_benchmark() {
    let settings = crate::fixtures::settings();
    let keys = Keys::default().complete(&settings, &site(), now()).unwrap();
    for component in components(&settings, &site(), &keys) {
        let (required, forbidden) = match component.role {
            Role::Etcd => (
                "cert-file= key-file= client-cert-auth=true peer-cert-file= peer-key-file= peer-client-cert-auth=true",
                "auto-tls peer-auto-tls",
            ),
            Role::ApiServer => (
                "anonymous-auth=false kubelet-client-certificate= kubelet-client-key= kubelet-certificate-authority= \
                 authorization-mode=Node,RBAC enable-admission-plugins=NodeRestriction profiling=false audit-log-path= \
                 audit-log-maxage=30 audit-log-maxbackup=10 audit-log-maxsize=100 service-account-key-file= etcd-certfile= \
                 etcd-keyfile= etcd-cafile= tls-cert-file= tls-private-key-file= client-ca-file= encryption-provider-config= \
                 tls-cipher-suites= service-account-extend-token-expiration=false",
                "token-auth-file disable-admission-plugins service-account-lookup",
            ),
            Role::ControllerManager => (
                "terminated-pod-gc-threshold= profiling=false use-service-account-credentials=true service-account-private-key-file= root-ca-file=",
                "bind-address feature-gates",
            ),
            Role::Scheduler => ("profiling=false", "bind-address"),
            Role::Tunnel | Role::CloudControllerManager => continue,
        };
        let has = |start: &&str| {
            component
                .args
                .iter()
                .any(|it| it.starts_with(&format!("--{start}")))
        };
        assert_eq!(
            required.split(' ').find(|it| !has(it)),
            None,
            "{}",
            component.role
        );
        assert_eq!(forbidden.split(' ').find(has), None, "{}", component.role);
    }
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(64))]

    #[test]
    fn no_text_becomes_anything_but_flags_that_leave_the_data_alone(
        words in prop::collection::vec("(-{0,3})(etcd[-_]servers|etcd-prefix|v|)(=[a-z\"]{0,2})?[ \n]?", 0..5),
    ) {
        let own = extra("").unwrap();
        for flag in extra(&words.concat()).iter().flat_map(|args| &args[own.len()..]) {
            let name = flag.split('=').next().unwrap();
            prop_assert!(name.starts_with("--") && !["--etcd-servers", "--etcd_servers", "--etcd-prefix"].contains(&name), "{flag}");
        }
    }
}
