//! Clients for a test server. Each belongs to the runtime that made it, so every test makes its own.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::Mutex;
use serde_json::json;

use crate::ApiServer;

const ADMIN: &str = "admin";
const ADMIN_GROUPS: &[&str] = &["system:masters"];

/// The requests other than reads that a client has sent, each as `METHOD /path`.
#[derive(Clone, Debug, Default)]
pub struct Writes(Arc<Mutex<Vec<String>>>);

impl Writes {
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Returns the writes so far and forgets them.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

impl ApiServer {
    /// An administrator's kubeconfig, as text.
    pub fn kubeconfig(&self) -> String {
        self.kubeconfig_as(ADMIN, ADMIN_GROUPS)
    }

    pub fn config(&self) -> Config {
        self.config_as(ADMIN, ADMIN_GROUPS)
    }

    pub fn client(&self) -> Client {
        self.client_as(ADMIN, ADMIN_GROUPS)
    }

    /// With a client certificate for this user and up to two groups.
    pub fn kubeconfig_as(&self, user: &str, groups: &[&str]) -> String {
        let credentials = self.authority.issue(user, groups);
        let [ca, certificate, key] = [self.ca_pem(), credentials.certificate, credentials.key]
            .map(|pem| BASE64_STANDARD.encode(pem));
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority-data": ca}}],
            "users": [{"name": "test", "user": {"client-certificate-data": certificate, "client-key-data": key}}],
        })
        .to_string()
    }

    pub fn config_as(&self, user: &str, groups: &[&str]) -> Config {
        let kubeconfig = Kubeconfig::from_yaml(&self.kubeconfig_as(user, groups)).unwrap();
        let loaded = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
            .now_or_never();
        let mut config = loaded
            .expect("inline credentials load without waiting")
            .unwrap();
        config.proxy_url = None;
        config
    }

    pub fn client_as(&self, user: &str, groups: &[&str]) -> Client {
        Client::try_from(self.config_as(user, groups)).unwrap()
    }

    /// An administrator's client that records its writes.
    pub fn counting_client(&self) -> (Client, Writes) {
        let (inner, writes) = (self.client(), Writes::default());
        let recorded = writes.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            if request.method() != http::Method::GET {
                recorded
                    .0
                    .lock()
                    .push(format!("{} {}", request.method(), request.uri().path()));
            }
            let inner = inner.clone();
            async move { inner.send(request).await }
        });
        (Client::new(service, "default"), writes)
    }
}
