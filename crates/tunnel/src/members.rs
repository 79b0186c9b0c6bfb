//! Which nodes may use the tunnel: those that the cluster has a Node for. A certificate alone does
//! not say, since it outlasts its machine.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_reconcile::{Connection, describe};
use k8s_openapi::api::core::v1::Node;
use kube::{Config, ResourceExt, core::PartialObjectMeta};
use tokio::{sync::watch, time::sleep};

use super::{KeyFiles, files::REREAD_INTERVAL, tls::certificates};

/// A large cluster's Nodes change all the time, and each look goes through them all.
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// The names of the Nodes. Until they are known, every node is admitted: the API server may need
/// the tunnel for a webhook before it can give the tunnel its role.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members(pub(super) Option<BTreeSet<String>>);

impl Members {
    pub(super) fn admit(&self, node: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.contains(node))
    }

    /// Keeps `members` equal to the Nodes of the API server at `host:port`.
    pub async fn follow(
        members: &watch::Sender<Self>,
        api_server: &str,
        files: &KeyFiles,
    ) -> Infallible {
        loop {
            let keys = files.read().ok();
            let renewed = async {
                loop {
                    sleep(REREAD_INTERVAL).await;
                    if files.read().ok() != keys {
                        break;
                    }
                }
            };
            match keys.as_ref().map(|keys| connect(api_server, keys)) {
                Some(Ok(cluster)) => {
                    tokio::select! {
                        never = Self::watch(members, &cluster) => return never,
                        () = renewed => cluster.close(),
                    }
                }
                Some(Err(error)) => {
                    tracing::warn!(
                        "cannot ask {api_server} for its Nodes: {}",
                        describe(&*error)
                    );
                    renewed.await;
                }
                None => renewed.await,
            }
        }
    }

    async fn watch(members: &watch::Sender<Self>, cluster: &Connection) -> Infallible {
        let nodes = cluster.cache::<PartialObjectMeta<Node>>();
        let mut changes = nodes.changes();
        nodes.ready().await;
        loop {
            let found = Self(Some(nodes.all().iter().map(|it| it.name_any()).collect()));
            if *members.borrow() != found {
                members.send_replace(found);
            }
            sleep(BETWEEN_LOOKS).await;
            changes.next().await;
        }
    }
}

fn connect(
    api_server: &str,
    [authority, certificate, key]: &[Vec<u8>; 3],
) -> Result<Connection, Box<dyn std::error::Error + Send + Sync>> {
    let mut config = Config::new(format!("https://{api_server}").parse()?);
    config.root_cert =
        certificates(authority).map(|all| Vec::from_iter(all.iter().map(|it| it.to_vec())));
    config.auth_info.client_certificate_data = Some(STANDARD.encode(certificate));
    config.auth_info.client_key_data = Some(STANDARD.encode(key).into());
    Ok(Connection::from_config(config)?.untrusted())
}
