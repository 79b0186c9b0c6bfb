//! The components of a control plane, described once for every runtime.

mod api_server;
mod cloud;

use std::{fmt::Display, path::PathBuf};

pub(crate) use self::cloud::Cloud;
use crate::{
    Component, Credential, Keys, Member, Membership, Role, Settings, Site,
    files::KUBECONFIG,
    keys::{CLUSTER_CA, ETCD_CA, SERVICE_ACCOUNT_KEY},
};

/// Where components of an orchestrated site answer probes.
pub(crate) const ETCD_HEALTH_PORT: u16 = 2381;
pub(crate) const CONTROLLER_HEALTH_PORT: u16 = 10257;

/// In the order of their roles. Each gets only the keys that it needs.
pub fn components(settings: &Settings, site: &Site, keys: &Keys) -> Vec<Component> {
    let mut components = Vec::new();
    let mut add = |role, describe: &dyn Fn(&mut Builder)| {
        let component = Component {
            role,
            version: settings.version,
            args: Vec::new(),
            env: Default::default(),
            files: Default::default(),
            secret: None,
            membership: None,
        };
        let mut builder = Builder {
            settings,
            site,
            keys,
            component,
        };
        describe(&mut builder);
        builder
            .component
            .args
            .extend_from_slice(settings.options.flags(role));
        components.push(builder.component);
    };
    if settings.external_etcd.is_none() {
        for member in &site.members {
            add(Role::Etcd, &|builder| builder.etcd(member));
        }
    }
    add(Role::ApiServer, &|builder| builder.api_server());
    if let Some(pods) = settings.pods {
        add(Role::Tunnel, &|builder| builder.tunnel(pods.network));
    }
    add(Role::ControllerManager, &|it| it.controller_manager());
    if settings.pods.is_some() {
        add(Role::Scheduler, &|builder| builder.api_client());
    }
    if let Some(cloud) = settings.cloud.as_ref().filter(|_| site.orchestrated) {
        add(Role::CloudControllerManager, &|it| it.cloud(cloud));
    }
    components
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

    /// Returns the file's path.
    fn write(&mut self, name: &str, contents: String) -> PathBuf {
        self.component.files.0.insert(name.to_owned(), contents);
        self.site.files_of(self.component.role).join(name)
    }

    fn file(&mut self, flag: &str, name: &str, contents: String) {
        let path = self.write(name, contents);
        self.flag(flag, path.display());
    }

    fn certificate(&mut self, flag: &str, authority: &str) {
        self.file(
            flag,
            &format!("{authority}.crt"),
            self.keys.bundle(authority),
        );
    }

    fn credential(&mut self, certificate_flag: &str, key_flag: &str, name: &str) {
        self.pair(certificate_flag, key_flag, name, self.keys.credential(name));
    }

    fn pair(&mut self, certificate_flag: &str, key_flag: &str, name: &str, pair: Credential) {
        let (certificate, key) = (format!("{name}.crt"), format!("{name}.key"));
        self.file(certificate_flag, &certificate, pair.certificate);
        self.file(key_flag, &key, pair.key);
    }

    fn signing_key(&mut self, flag: &str) {
        self.file(
            flag,
            SERVICE_ACCOUNT_KEY,
            self.keys.text(SERVICE_ACCOUNT_KEY),
        );
    }

    fn etcd(&mut self, member: &Member) {
        let site = self.site;
        let seed = self.keys.restore().first_revision;
        let all = (site.members.iter()).map(|it| format!("{}=https://{}", it.name, it.peer));
        self.flag("name", &member.name);
        self.flag("data-dir", site.etcd_data().display());
        for (flag, address) in [
            ("listen-client-urls", &site.etcd as &dyn Display),
            ("advertise-client-urls", &member.client),
            ("listen-peer-urls", &site.etcd_peer),
            ("initial-advertise-peer-urls", &member.peer),
        ] {
            self.flag(flag, format!("https://{address}"));
        }
        self.flag("initial-cluster", all.collect::<Vec<_>>().join(","));
        if let Some(seed) = seed {
            self.flag("initial-cluster-token", format!("restored-{seed}"));
        }
        for side in ["", "peer-"] {
            self.credential(
                &format!("{side}cert-file"),
                &format!("{side}key-file"),
                "etcd",
            );
            self.certificate(&format!("{side}trusted-ca-file"), ETCD_CA);
            self.flag(&format!("{side}client-cert-auth"), true);
        }
        let mut others = site.members.clone();
        others.retain(|other| other != member);
        if others.is_empty() {
            // A lone member still sits out an election timeout before it serves.
            self.flag("heartbeat-interval", 30);
            self.flag("election-timeout", 150);
        } else {
            // Members share their machines, so a pause must not be taken for a lost leader.
            self.flag("heartbeat-interval", 200);
            self.flag("election-timeout", 2000);
            self.flag("pre-vote", true);
            // A member calls from its pod's address, and is named by its Service's.
            self.flag("experimental-peer-skip-client-san-verification", true);
        }
        if site.orchestrated {
            let url = format!("http://0.0.0.0:{ETCD_HEALTH_PORT}");
            self.flag("listen-metrics-urls", url);
        }
        self.flag("snapshot-count", 10_000);
        self.flag("enable-grpc-gateway", false);
        self.flag("logger", "zap");
        self.flag("log-level", "warn");
        self.component.membership = Some(Membership {
            member: member.clone(),
            others,
            seed,
            keys: self.keys.clone(),
        });
    }

    fn tunnel(&mut self, pod_network: impl Display) {
        self.component.args.push("tunnel".to_owned());
        self.flag("listen", self.site.tunnel.listen);
        self.certificate("ca-file", CLUSTER_CA);
        self.credential("cert-file", "key-file", "tunnel");
        self.flag("cluster-network", pod_network);
        self.flag("cluster-network", self.settings.service_network);
        self.flag("api-server", &self.site.api_server.internal);
        if let Some(peers) = &self.site.tunnel_peers {
            self.flag("peers", peers);
        }
    }

    fn api_client(&mut self) {
        let identity = self.component.role.to_string();
        let server = &self.site.api_server.internal;
        let kubeconfig = self.keys.kubeconfig("cluster", &identity, server);
        self.file("kubeconfig", KUBECONFIG, kubeconfig);
        let orchestrated = self.site.orchestrated;
        let port = orchestrated.then_some(CONTROLLER_HEALTH_PORT);
        self.flag("secure-port", port.unwrap_or(0));
        // Even a single copy overlaps with the one that replaces it.
        self.flag("leader-elect", orchestrated);
        self.flag("profiling", false);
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
        self.signing_key("service-account-private-key-file");
        self.file("root-ca-file", "root-ca.crt", self.keys.bundle(CLUSTER_CA));
        self.flag("terminated-pod-gc-threshold", 12_500);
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
                let files: Vec<_> = component.files.0.into_keys().collect();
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
    fn renewal_restarts_only_what_cannot_reload() {
        let keys = Keys::default()
            .complete(&settings(), &site(), now())
            .unwrap();
        let later = now() + jiff::SignedDuration::from_hours(24 * 300);
        let renewed = keys.complete(&settings(), &site(), later).unwrap();
        let [before, after] = [keys, renewed].map(|keys| components(&settings(), &site(), &keys));
        let restarted: Vec<_> = std::iter::zip(before, after)
            .inspect(|(before, after)| assert!(before.files != after.files))
            .filter(|(before, after)| before.files.revision() != after.files.revision())
            .map(|(component, _)| component.role)
            .collect();
        assert_eq!(restarted, [Role::ControllerManager, Role::Scheduler]);
    }
}
