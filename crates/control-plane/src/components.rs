//! The components of a control plane, described once for every runtime.

use std::fmt::Display;

use serde_json::json;

use crate::{
    Component, Keys, Role, Settings, Site,
    keys::{
        self, CLUSTER_CA, ENCRYPTION_KEY, ETCD_CA, FRONT_PROXY_CA, FRONT_PROXY_CLIENT,
        SERVICE_ACCOUNT_KEY,
    },
};

/// Each gets only the keys that it needs.
pub fn components(settings: &Settings, site: &Site, keys: &Keys) -> Vec<Component> {
    let roles = Role::ALL
        .into_iter()
        .filter(|role| *role != Role::Scheduler || settings.pods.is_some());
    roles
        .map(|role| {
            let component = Component {
                role,
                version: settings.version,
                args: Vec::new(),
                files: Default::default(),
            };
            let mut builder = Builder {
                settings,
                site,
                keys,
                component,
            };
            match role {
                Role::Etcd => builder.etcd(),
                Role::ApiServer => builder.api_server(),
                Role::ControllerManager => builder.controller_manager(),
                Role::Scheduler => builder.api_client(),
            }
            builder.component
        })
        .collect()
}

struct Builder<'a> {
    settings: &'a Settings,
    site: &'a Site,
    keys: &'a Keys,
    component: Component,
}

impl Builder<'_> {
    fn flag(&mut self, name: &str, value: impl Display) {
        self.component.args.push(format!("--{name}={value}"));
    }

    fn file(&mut self, flag: &str, name: &str, contents: String) {
        self.flag(
            flag,
            self.site.files_of(self.component.role).join(name).display(),
        );
        self.component.files.insert(name.to_owned(), contents);
    }

    fn certificate(&mut self, flag: &str, name: &str) {
        self.file(
            flag,
            &format!("{name}.crt"),
            self.keys.credential(name).certificate,
        );
    }

    fn credential(&mut self, certificate_flag: &str, key_flag: &str, name: &str) {
        self.certificate(certificate_flag, name);
        self.file(
            key_flag,
            &format!("{name}.key"),
            self.keys.credential(name).key,
        );
    }

    fn signing_key(&self) -> String {
        self.settings
            .signing_key
            .clone()
            .unwrap_or_else(|| self.keys.text(SERVICE_ACCOUNT_KEY))
    }

    fn etcd(&mut self) {
        let client = format!("https://{}", self.site.etcd);
        let peer = format!("https://{}", self.site.etcd_peer);
        self.flag("name", "etcd-0");
        self.flag("data-dir", self.site.directory.join("data").display());
        self.flag("listen-client-urls", &client);
        self.flag("advertise-client-urls", &client);
        self.flag("listen-peer-urls", &peer);
        self.flag("initial-advertise-peer-urls", &peer);
        self.flag("initial-cluster", format!("etcd-0={peer}"));
        for side in ["", "peer-"] {
            self.credential(
                &format!("{side}cert-file"),
                &format!("{side}key-file"),
                "etcd",
            );
            self.certificate(&format!("{side}trusted-ca-file"), ETCD_CA);
            self.flag(&format!("{side}client-cert-auth"), true);
        }
        // A lone member still sits out an election timeout before it serves.
        self.flag("heartbeat-interval", 30);
        self.flag("election-timeout", 150);
        self.flag("snapshot-count", 10_000);
        self.flag("enable-grpc-gateway", false);
        self.flag("logger", "zap");
        self.flag("log-level", "warn");
    }

    fn api_server(&mut self) {
        let address = self.site.api_server;
        self.flag("bind-address", address.ip());
        self.flag("advertise-address", address.ip());
        self.flag("secure-port", address.port());
        if address.ip().is_loopback() {
            // Endpoints may not hold a loopback address.
            self.flag("endpoint-reconciler-type", "none");
        }
        self.credential("tls-cert-file", "tls-private-key-file", "kube-apiserver");
        self.certificate("client-ca-file", CLUSTER_CA);
        self.flag("anonymous-auth", false);
        self.flag("authorization-mode", "Node,RBAC");
        self.flag("profiling", false);
        // Without it, open watches hold a stopping server for a minute.
        self.flag("shutdown-watch-termination-grace-period", "1s");
        if self.settings.version.minor == 34 {
            // Each minute it waits on every watch cache for progress that etcd 3.4 cannot report,
            // and a stopping server sits out those waits one after another.
            self.flag("feature-gates", "SizeBasedListCostEstimate=false");
        }

        self.flag("etcd-servers", format!("https://{}", self.site.etcd));
        self.certificate("etcd-cafile", ETCD_CA);
        self.credential("etcd-certfile", "etcd-keyfile", "etcd-client");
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
        }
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

    fn api_client(&mut self) {
        let kubeconfig =
            self.keys
                .kubeconfig("cluster", &self.component.role.to_string(), self.site);
        self.file("kubeconfig", "kubeconfig", kubeconfig);
        self.flag("secure-port", 0);
        self.flag("leader-elect", false);
        // At the default rate, starting the controllers alone takes seconds.
        self.flag("kube-api-qps", 200);
        self.flag("kube-api-burst", 400);
    }

    fn controller_manager(&mut self) {
        self.api_client();
        self.flag("use-service-account-credentials", true);
        let Some(pods) = self.settings.pods else {
            self.flag(
                "controllers",
                "garbage-collector-controller,namespace-controller",
            );
            return;
        };
        self.flag("controllers", "*,token-cleaner-controller");
        self.file(
            "service-account-private-key-file",
            SERVICE_ACCOUNT_KEY,
            self.signing_key(),
        );
        self.certificate("root-ca-file", CLUSTER_CA);
        self.credential(
            "cluster-signing-cert-file",
            "cluster-signing-key-file",
            CLUSTER_CA,
        );
        self.flag("allocate-node-cidrs", true);
        self.flag("cluster-cidr", pods.network);
        self.flag("node-cidr-mask-size", pods.host_prefix);
        self.flag("service-cluster-ip-range", self.settings.service_network);
        // The default is under /usr, and is created if it is missing.
        self.flag(
            "flex-volume-plugin-dir",
            self.site.directory.join("volume-plugins").display(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{now, settings, site};

    fn described(settings: &Settings) -> String {
        let keys = Keys::default().complete(settings, &site(), now()).unwrap();
        let lines = components(settings, &site(), &keys)
            .into_iter()
            .map(|component| {
                let files: Vec<_> = component.files.into_keys().collect();
                format!(
                    "{} reads {}\n  {}\n",
                    component.role,
                    files.join(" "),
                    component.args.join("\n  ")
                )
            });
        lines.collect()
    }

    #[test]
    fn hosted_components() {
        insta::assert_snapshot!(described(&settings()));
    }

    #[test]
    fn a_key_that_left_the_spec_still_decrypts() {
        let with = |key: u8| Settings {
            encryption_keys: vec![vec![key; 32]],
            ..settings()
        };
        let keys = Keys::default().complete(&with(1), &site(), now()).unwrap();
        let keys = keys.complete(&with(2), &site(), now()).unwrap();
        let file = components(&with(2), &site(), &keys)[1].files["encryption.json"].clone();
        let config: serde_json::Value = serde_json::from_str(&file).unwrap();
        let providers = config["resources"][0]["providers"].as_array().unwrap();
        let names: Vec<_> = providers
            .iter()
            .map(|p| p.as_object().unwrap().values().next().unwrap()["keys"][0]["name"].clone())
            .collect();
        assert_eq!(
            names,
            [
                keys::user_key_name(&[2; 32]),
                "hostel".to_owned(),
                keys::user_key_name(&[1; 32])
            ]
        );
    }
}
