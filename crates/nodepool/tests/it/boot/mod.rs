//! From a pool to a joined Node: the Ignition server and the hosted cluster's side, fed by the real pool controller.

mod client;
mod guest;
mod real_ignition;
mod server;

use hostel_api::{keys, names::control_plane_namespace};
use hostel_machine_config::{Payload, UserData};
use hostel_nodepool::{
    ignition,
    tokens::{self, Token},
};
use hostel_reconcile::{Connection, Filter, Guests};
use hostel_testkit::{Writes, eventually};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use self::client::Client;
use crate::harness::Operator;

const KUBECONFIG: &str = "boot-kubeconfig";
const PULL_SECRET: &str = r#"{"auths":{"registry.example":{"auth":"dTpw"}}}"#;

/// A cluster whose hosted API server is the management one again.
struct Site {
    _tasks: JoinSet<()>,
    served: Connection,
    /// What the Ignition server has written.
    writes: Writes,
    admin: Connection,
    client: Client,
    namespace: String,
    home: String,
    operator: Operator,
}

impl Site {
    async fn start() -> Self {
        let operator = Operator::start().await;
        let admin = Connection::new(operator.server.client());
        // Without these, the clusters of earlier tests render nothing and prune nothing.
        for old in admin
            .list::<ConfigMap>(Filter::name(keys::CLUSTER_CA_CONFIG_MAP))
            .await
            .unwrap()
        {
            admin.delete(&old).await.unwrap();
        }
        for old in admin
            .list::<Secret>(Filter::name(KUBECONFIG))
            .await
            .unwrap()
        {
            admin.delete(&old).await.unwrap();
        }

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());

        let namespace = operator.server.namespace("boot").await;
        let home = control_plane_namespace(&namespace, "c");
        operator.make_namespace(&home).await;
        let cluster = json!({
            "kind": "HostedCluster",
            "metadata": {"name": "c"},
            "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}, "infraID": "c", "pullSecret": {"name": "pull"}},
            "status": {
                "kubeconfig": {"name": KUBECONFIG},
                "ignitionEndpoint": address.to_string(),
                "controlPlaneEndpoint": {"host": "api.invalid", "port": 6443},
            },
        });
        for (namespace, object) in [
            (
                &home,
                secret(keys::IGNITION_CA_SECRET, "tls.crt", &certificate),
            ),
            (
                &home,
                config_map(keys::CLUSTER_CA_CONFIG_MAP, "ca.crt", "the cluster's CA"),
            ),
            (
                &namespace,
                secret(KUBECONFIG, "kubeconfig", &operator.server.kubeconfig()),
            ),
            (&namespace, secret("pull", ".dockerconfigjson", PULL_SECRET)),
            (&namespace, cluster),
        ] {
            operator.put(namespace, object).await.unwrap();
        }

        let (client, writes) = operator.server.counting_client();
        let served = Connection::new(client);
        let tls = ignition::Tls::from_pem(certificate.as_bytes(), key.as_bytes()).unwrap();
        let mut tasks = JoinSet::new();
        tasks.spawn(ignition::serve(served.clone(), listener, tls));
        tasks.spawn(hostel_nodepool::guest::run(
            served.clone(),
            Guests::new(&served),
        ));
        let client = Client::new(address, identity.cert.der().clone());
        Self {
            _tasks: tasks,
            served,
            writes,
            admin,
            client,
            namespace,
            home,
            operator,
        }
    }

    async fn put(&self, object: Value) {
        self.operator.put(&self.namespace, object).await.unwrap();
    }

    async fn edit(&self, kind: &str, name: &str, spec: Value) {
        self.operator
            .patch(&self.namespace, kind, name, json!({"spec": spec}))
            .await
            .unwrap();
    }

    /// Creates a pool, and returns its token once the server has judged it.
    async fn pool(&self, name: &str, mut spec: Value) -> Token {
        spec["clusterName"] = json!("c");
        spec["release"] = json!({"image": "1.34.3"});
        spec["platform"] = json!({"type": "Local"});
        spec["management"] = json!({"upgradeType": "Replace"});
        self.put(json!({"kind": "NodePool", "metadata": {"name": name}, "spec": spec}))
            .await;
        self.token(name, |token| token.report.is_some()).await
    }

    async fn token(&self, pool: &str, wanted: impl Fn(&Token) -> bool) -> Token {
        eventually("the pool's token", || async {
            let secrets = self
                .admin
                .list::<Secret>(Filter::labels(tokens::TOKEN_SELECTOR).in_namespace(&self.home));
            let mut tokens = secrets
                .await
                .unwrap()
                .into_iter()
                .map(|secret| Token::from_secret(&secret).unwrap());
            tokens.find(|token| token.pool.name == pool && wanted(token))
        })
        .await
    }

    async fn annotate(&self, token: &Token, key: &str, value: Value) {
        let patch =
            json!({"metadata": {"annotations": {format!("hypershift.openshift.io/{key}"): value}}});
        self.operator
            .patch(&self.home, "Secret", &token.name, patch)
            .await
            .unwrap();
    }

    /// Has the pool controller rotate the token now.
    async fn rotate(&self, token: &Token) -> Token {
        self.annotate(token, "last-token-generation-time", Value::Null)
            .await;
        self.token(&token.pool.name, |new| {
            new.previous.as_ref() == Some(&token.current)
        })
        .await
    }

    async fn user_data(&self, token: &Token) -> UserData {
        let name = tokens::user_data_secret_name(&token.pool.name, &token.revision);
        let secret: Secret = eventually("user data", || async {
            self.admin.get(&self.home, &name).await.unwrap()
        })
        .await;
        UserData::from_json(tokens::user_data(&secret).unwrap()).unwrap()
    }

    /// Asks, as Ignition does, until the answer is a payload that is `wanted`.
    async fn payload(&self, token: &Token, wanted: impl Fn(&Payload) -> bool) -> Payload {
        eventually("the payload", || async {
            let answer = self.client.fetch(&token.current.bearer, "").await;
            (answer.status == 200)
                .then(|| Payload::from_json(&answer.body).unwrap())
                .filter(&wanted)
        })
        .await
    }

    async fn is_revoked(&self, token: &Token) {
        let refused = || async {
            (self.client.fetch(&token.current.bearer, "").await.status == 511).then_some(())
        };
        eventually("the token to be refused", refused).await;
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.served.close();
    }
}

fn secret(name: &str, key: &str, text: &str) -> Value {
    json!({"kind": "Secret", "metadata": {"name": name}, "stringData": {key: text}})
}

fn config_map(name: &str, key: &str, text: &str) -> Value {
    json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {key: text}})
}

/// ConfigMap `config`, with a MachineConfig that writes `/etc/motd` and enables a unit.
fn motd(text: &str) -> Value {
    let document = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "motd"},
        "spec": {"config": {
            "ignition": {"version": "3.2.0"},
            "storage": {"files": [{"path": "/etc/motd", "mode": 0o640, "contents": {"source": format!("data:,{text}")}}]},
            "systemd": {"units": [{"name": "hello.service", "enabled": true, "contents": "[Install]\nWantedBy=multi-user.target\n"}]},
        }},
    });
    config_map("config", "config", &document.to_string())
}

fn with_config() -> Value {
    json!({"config": [{"name": "config"}]})
}
