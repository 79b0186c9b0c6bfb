//! kube-apiserver's flags and files.

use serde_json::json;

use super::Builder;
use crate::{
    files::{AUTHENTICATION, CLIENT_CA},
    keys::{CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, FRONT_PROXY_CLIENT},
    pki,
};

impl Builder<'_> {
    pub(super) fn api_server(&mut self) {
        self.serving();
        self.credential("tls-cert-file", "tls-private-key-file", "kube-apiserver");
        self.authentication();
        let (version, ciphers) = self.settings.options.tls();
        self.flag("tls-min-version", version);
        self.flag("tls-cipher-suites", ciphers);

        self.flag("authorization-mode", "Node,RBAC");
        self.flag("profiling", false);
        // Without it, open watches hold a stopping server for a minute.
        self.flag("shutdown-watch-termination-grace-period", "1s");
        if self.settings.version.minor == 34 {
            // Each minute it waits on every watch cache for progress that etcd 3.4 cannot report,
            // and a stopping server sits out those waits one after another.
            self.flag("feature-gates", "SizeBasedListCostEstimate=false");
        }

        if !self.site.orchestrated && self.settings.version.minor <= 36 {
            // With it, a watch that names no version waits for that same progress, and fails.
            self.flag("feature-gates", "WatchList=false");
        }
        self.storage();
        self.file(
            "encryption-provider-config",
            "encryption.json",
            self.encryption(),
        );

        self.flag("service-cluster-ip-range", self.settings.service_network);
        self.flag("service-account-issuer", &self.settings.issuer_url);
        self.signing_key("service-account-signing-key-file");
        let public_keys = self
            .keys
            .signing_keys()
            .filter_map(|key| pki::public_key(key));
        self.file(
            "service-account-key-file",
            "service-account.pub",
            public_keys.collect(),
        );
        self.certificate("requestheader-client-ca-file", FRONT_PROXY_CA);
        self.flag("requestheader-allowed-names", FRONT_PROXY_CLIENT);
        self.flag("requestheader-username-headers", "X-Remote-User");
        self.flag("requestheader-group-headers", "X-Remote-Group");
        self.flag("requestheader-extra-headers-prefix", "X-Remote-Extra-");
        self.credential(
            "proxy-client-cert-file",
            "proxy-client-key-file",
            "front-proxy-client",
        );

        if self.settings.pods.is_some() {
            self.flag("allow-privileged", true);
            self.flag("enable-admission-plugins", "NodeRestriction");
            self.flag("enable-bootstrap-token-auth", true);
            self.flag("kubelet-preferred-address-types", "InternalIP");
            self.certificate("kubelet-certificate-authority", CLUSTER_CA);
            self.credential(
                "kubelet-client-certificate",
                "kubelet-client-key",
                "kubelet-client",
            );
            self.egress();
            // Otherwise a pod's token lasts a year, whatever it asked for.
            self.flag("service-account-extend-token-expiration", false);
            self.audit();
            self.named_certificates();
            self.component
                .env
                .clone_from(&self.settings.options.api_server_env);
        }
    }

    fn serving(&mut self) {
        let endpoint = &self.site.api_server;
        let address = endpoint.listen;
        self.flag("bind-address", address.ip());
        self.flag("secure-port", address.port());
        if !self.site.orchestrated {
            self.flag("advertise-address", address.ip());
            // It would withdraw its endpoint at each restart, and kube-proxy takes up to 30 s to see it again.
            self.flag("endpoint-reconciler-type", "none");
            self.flag("anonymous-auth", false);
            // The operator listens on the same port while the cluster falls asleep and wakes.
            self.flag("permit-port-sharing", self.settings.pods.is_some());
            return;
        }
        // Nodes cannot reach a pod's address, so the controller publishes the endpoints.
        self.flag("advertise-address", self.settings.service_address(1));
        self.flag("endpoint-reconciler-type", "none");
        let jwks = format!("https://{}/openid/v1/jwks", endpoint.published);
        self.flag("service-account-jwks-uri", jwks);
        // It serves on until the Service has stopped sending it connections.
        self.flag("shutdown-delay-duration", "5s");
        self.flag("shutdown-send-retry-after", true);
    }

    /// The API server reads both files again when they change.
    fn authentication(&mut self) {
        let options = &self.settings.options;
        let authorities = self.keys.client_authorities(&options.client_authorities);
        self.file("client-ca-file", CLIENT_CA, authorities);
        let version = if self.settings.version.minor < 34 {
            "v1beta1"
        } else {
            "v1"
        };
        let mut authentication = json!({
            "apiVersion": format!("apiserver.config.k8s.io/{version}"),
            "kind": "AuthenticationConfiguration",
            "jwt": options.authenticators,
        });
        if self.site.orchestrated {
            // A kubelet's probe carries no credentials.
            authentication["anonymous"] =
                json!({"enabled": true, "conditions": [{"path": "/livez"}, {"path": "/readyz"}]});
        }
        self.file(
            "authentication-config",
            AUTHENTICATION,
            authentication.to_string(),
        );
    }

    fn audit(&mut self) {
        let options = &self.settings.options;
        self.file(
            "audit-policy-file",
            "audit-policy.json",
            options.audit_policy.to_string(),
        );
        // A pod's output is rotated by its kubelet, and is what log collectors read.
        let path = if self.site.orchestrated {
            "-".into()
        } else {
            crate::Site::audit_log(&self.site.directory)
        };
        self.flag("audit-log-path", path.display());
        self.flag("audit-log-maxsize", 100);
        self.flag("audit-log-maxbackup", 10);
        self.flag("audit-log-maxage", 30);
        self.flag("audit-log-compress", true);
        if let Some(kubeconfig) = &options.audit_webhook {
            self.file(
                "audit-webhook-config-file",
                "audit-webhook.yaml",
                kubeconfig.clone(),
            );
        }
    }

    fn named_certificates(&mut self) {
        for (index, named) in self.settings.options.named_certificates.iter().enumerate() {
            let certificate = self.write(
                &format!("named-{index}.crt"),
                named.pair.certificate.clone(),
            );
            let key = self.write(&format!("named-{index}.key"), named.pair.key.clone());
            let files = format!("{},{}", certificate.display(), key.display());
            match named.names.join(",").as_str() {
                "" => self.flag("tls-sni-cert-key", files),
                names => self.flag("tls-sni-cert-key", format!("{files}:{names}")),
            }
        }
    }

    fn storage(&mut self) {
        if let Some(etcd) = &self.settings.external_etcd {
            self.flag("etcd-servers", &etcd.endpoint);
            self.flag("etcd-prefix", &etcd.prefix);
            self.file("etcd-cafile", "etcd-ca.crt", etcd.authority.clone());
            self.pair(
                "etcd-certfile",
                "etcd-keyfile",
                "etcd-client",
                etcd.client.clone(),
            );
            return;
        }
        let servers = (self.site.members.iter()).map(|member| format!("https://{}", member.client));
        self.flag("etcd-servers", servers.collect::<Vec<_>>().join(","));
        self.certificate("etcd-cafile", ETCD_CA);
        self.credential("etcd-certfile", "etcd-keyfile", "etcd-client");
    }

    /// The API server reads this certificate only once.
    fn egress(&mut self) {
        let client = self.keys.credential("tunnel-client");
        let configuration = hostel_tunnel::egress_configuration(
            &self.site.tunnel.internal.to_string(),
            &self.write("cluster-ca.crt", self.keys.bundle(CLUSTER_CA)),
            &self.write("tunnel-client.crt", client.certificate),
            &self.write("tunnel-client.key", client.key),
        );
        self.file("egress-selector-config-file", "egress.json", configuration);
    }

    fn encryption(&self) -> String {
        let resources =
            json!([{"resources": ["secrets"], "providers": self.keys.encryption_providers()}]);
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources}).to_string()
    }
}
