//! kube-apiserver's flags and files.

use serde_json::json;

use super::Builder;
use crate::keys::{
    self, CLUSTER_CA, ENCRYPTION_KEY, ETCD_CA, FRONT_PROXY_CA, FRONT_PROXY_CLIENT,
    SERVICE_ACCOUNT_KEY,
};

impl Builder<'_> {
    pub(super) fn api_server(&mut self) {
        self.serving();
        self.credential("tls-cert-file", "tls-private-key-file", "kube-apiserver");
        self.certificate("client-ca-file", CLUSTER_CA);

        self.flag("authorization-mode", "Node,RBAC");
        self.flag("profiling", false);
        // Without it, open watches hold a stopping server for a minute.
        self.flag("shutdown-watch-termination-grace-period", "1s");
        if self.settings.version.minor == 34 {
            // Each minute it waits on every watch cache for progress that etcd 3.4 cannot report,
            // and a stopping server sits out those waits one after another.
            self.flag("feature-gates", "SizeBasedListCostEstimate=false");
        }

        self.storage();
        self.file(
            "encryption-provider-config",
            "encryption.json",
            self.encryption(),
        );

        self.flag("service-cluster-ip-range", self.settings.service_network);
        self.flag("service-account-issuer", &self.settings.issuer_url);
        self.file(
            "service-account-signing-key-file",
            SERVICE_ACCOUNT_KEY,
            self.signing_key(),
        );
        let public_key = crate::pki::public_key(&self.signing_key()).unwrap_or_default();
        self.file(
            "service-account-key-file",
            "service-account.pub",
            public_key,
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
        }
    }

    fn serving(&mut self) {
        let endpoint = &self.site.api_server;
        let address = endpoint.listen;
        self.flag("bind-address", address.ip());
        self.flag("secure-port", address.port());
        if !self.site.orchestrated {
            self.flag("advertise-address", address.ip());
            if address.ip().is_loopback() {
                // Endpoints may not hold a loopback address.
                self.flag("endpoint-reconciler-type", "none");
            }
            self.flag("anonymous-auth", false);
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
        // A kubelet's probe carries no credentials.
        let version = if self.settings.version.minor < 34 {
            "v1beta1"
        } else {
            "v1"
        };
        let authentication = json!({
            "apiVersion": format!("apiserver.config.k8s.io/{version}"),
            "kind": "AuthenticationConfiguration",
            "anonymous": {"enabled": true, "conditions": [{"path": "/livez"}, {"path": "/readyz"}]},
        });
        self.file(
            "authentication-config",
            "authentication.json",
            authentication.to_string(),
        );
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
            &self.write(
                "cluster-ca.crt",
                self.keys.credential(CLUSTER_CA).certificate,
            ),
            &self.write("tunnel-client.crt", client.certificate),
            &self.write("tunnel-client.key", client.key),
        );
        self.file("egress-selector-config-file", "egress.json", configuration);
    }

    /// The first provider encrypts; the others only read what older keys wrote.
    fn encryption(&self) -> String {
        let active = self
            .settings
            .encryption_keys
            .first()
            .map(|key| keys::user_key_name(key));
        let mut providers = vec![
            json!({"secretbox": {"keys": [{"name": "hostel", "secret": self.keys.text(ENCRYPTION_KEY)}]}}),
        ];
        for (name, secret) in self.keys.user_keys() {
            let position = if Some(name) == active.as_ref() {
                0
            } else {
                providers.len()
            };
            providers.insert(
                position,
                json!({"aescbc": {"keys": [{"name": name, "secret": secret}]}}),
            );
        }
        let resources = json!([{"resources": ["secrets"], "providers": providers}]);
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources}).to_string()
    }
}
