//! A bare client that sends the writes which the operator sent, with nothing to watch or decide.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use hostel_api::keys;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::server::{AT_ONCE, Audit, Bare, Server};

pub const DEPLOYMENTS: (&str, &str) = ("cluster.x-k8s.io/v1beta2", "MachineDeployment");

/// Each pool as the operator left it, with the objects that it created.
pub struct Recording(Vec<(Value, Vec<Value>)>);

/// What is left of a stored object when the server's own fields are gone.
pub fn as_created(mut object: Value) -> Value {
    let ours = [
        "name",
        "namespace",
        "labels",
        "annotations",
        "ownerReferences",
    ];
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.retain(|field, _| ours.contains(&field.as_str()));
    object
}

impl Recording {
    pub async fn of(client: &Bare) -> Self {
        let mut created = BTreeMap::<String, Vec<Value>>::new();
        let templates = "infrastructure.cluster.x-k8s.io/v1beta2";
        for (api, kind) in [
            ("v1", "Secret"),
            (templates, "AWSMachineTemplate"),
            DEPLOYMENTS,
        ] {
            for object in client.list(api, kind).await {
                let owner = object["metadata"]["annotations"][keys::NODE_POOL].as_str();
                if let Some((_, pool)) = owner.and_then(|it| it.split_once('/')) {
                    let objects = created.entry(pool.to_owned()).or_default();
                    objects.push(as_created(object));
                }
            }
        }
        let pools = client.list("hypershift.openshift.io/v1beta1", "NodePool");
        let with_objects = |pool: Value| {
            let objects = created.remove(pool["metadata"]["name"].as_str().unwrap());
            (pool, objects.unwrap())
        };
        Self(pools.await.into_iter().map(with_objects).collect())
    }

    /// Returns the seconds to the last MachineDeployment, and what the server saw.
    pub async fn replay(&self, server: &mut Server) -> (f64, Audit) {
        let (client, began) = (server.measured_client(), Timestamp::now());
        let write = async |(pool, objects): &(Value, Vec<Value>)| {
            let Value::Object(meta) = &pool["metadata"] else {
                panic!("{pool}");
            };
            let (finalizers, owners) = (&meta["finalizers"], &meta["ownerReferences"]);
            let claim = json!({"metadata": {"finalizers": finalizers, "ownerReferences": owners}});
            client.patch(pool, "", &claim).await;
            for object in objects {
                client.create(object).await;
            }
            let status = json!({"status": pool["status"]});
            client.patch(pool, "/status", &status).await;
        };
        stream::iter(&self.0)
            .for_each_concurrent(AT_ONCE, write)
            .await;
        let mut audit = Audit::default();
        // The server logs a request after it has answered.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        server.read_audit(&mut audit);
        let took = began.duration_until(audit.last_deployment);
        (took.as_secs_f64(), audit)
    }
}
