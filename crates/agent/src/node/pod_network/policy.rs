//! Keeps the node's nftables true to the cluster's NetworkPolicies and its pods' host ports.
//!
//! The table is only ever replaced by a complete one, and never removed. So the last rules stay in
//! force while the agent or the API server is away.

use std::{convert::Infallible, future::pending, os::unix::fs::PermissionsExt, time::Duration};

use futures::future::select_all;
use hostel_linux::{Attempt, Result};
use hostel_network_policy::{Attachment, Cluster, Pod, TABLE, Table, plan};
use hostel_reconcile::{Cache, Changes, Connection};
use k8s_openapi::api::{core::v1::Namespace, networking::v1::NetworkPolicy};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{RESYNC, cni, nft};
use crate::node::Node;

const RETRY: Duration = Duration::from_secs(1);

/// A plug-in that waits for its pod's rules.
struct Waiter {
    container_id: String,
    stream: UnixStream,
    since: Instant,
}

struct Enforcer<'a> {
    node: &'a Node,
    connection: &'a Connection,
    policies: Cache<NetworkPolicy>,
    /// Watched from the first policy on, so that a cluster without any pays nothing.
    peers: Option<(Cache<Pod>, Cache<Namespace>)>,
    changes: Vec<Changes>,
    /// `None` if what the kernel has is not known.
    applied: Option<Table>,
    waiters: Vec<Waiter>,
}

pub(super) async fn enforce(node: &Node, connection: &Connection) -> Infallible {
    let policies = connection.cache::<NetworkPolicy>();
    let changes = vec![policies.changes()];
    let mut enforcer = Enforcer {
        node,
        connection,
        policies,
        peers: None,
        changes,
        applied: None,
        waiters: Vec::new(),
    };
    loop {
        let Err(error) = enforcer.run().await;
        tracing::warn!("{error}");
        enforcer.applied = None;
        sleep(RETRY).await;
    }
}

impl Enforcer<'_> {
    async fn run(&mut self) -> Result<Infallible> {
        let socket = cni::socket();
        std::fs::remove_file(&socket).ok();
        let listener = UnixListener::bind(&socket).on("listen on", &socket)?;
        std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o600))
            .on("restrict", &socket)?;
        let mut next_check = Instant::now() + RESYNC;
        loop {
            let began = Instant::now();
            self.sync().await?;
            // However busy the cluster is, this takes at most half of one core.
            let pause = began.elapsed();
            let changed = async {
                sleep(pause).await;
                select_all(self.changes.iter_mut().map(|it| Box::pin(it.next()))).await;
            };
            let retry = async {
                if self.waiters.is_empty() {
                    pending().await
                } else {
                    sleep(RETRY).await
                }
            };
            tokio::select! {
                () = changed => {}
                () = retry => {}
                accepted = listener.accept() => self.waiters.extend(waiter(accepted.on("listen on", &socket)?.0).await),
                () = sleep_until(next_check) => {}
            }
            if Instant::now() >= next_check {
                // A firewall's reload may have flushed every table.
                nft(
                    self.node,
                    &format!("list chain ip {TABLE} guard"),
                    "find the pods' rules",
                )
                .await?;
                next_check = Instant::now() + RESYNC;
            }
        }
    }

    async fn sync(&mut self) -> Result<()> {
        self.policies.ready().await;
        let mut cluster = Cluster {
            node: self.node.identity.node_name.clone(),
            policies: self.policies.all(),
            attachments: cni::attachments(),
            ..Cluster::default()
        };
        if !cluster.policies.is_empty() {
            let (pods, namespaces) = self.peers.get_or_insert_with(|| {
                let (pods, namespaces) = (self.connection.cache(), self.connection.cache());
                self.changes.extend([pods.changes(), namespaces.changes()]);
                (pods, namespaces)
            });
            tokio::join!(pods.ready(), namespaces.ready());
            (cluster.pods, cluster.namespaces) = (pods.all(), namespaces.all());
        }
        let table = Table::of(&plan(&cluster));
        let script = table.script(self.applied.as_ref());
        if !script.is_empty() {
            nft(self.node, &script, "put the NetworkPolicies in force").await?;
        }
        self.applied = Some(table);

        let is_planned = |it: &Attachment| {
            cluster.policies.is_empty() || cluster.pods.iter().any(|pod| it.is_of(pod))
        };
        // A stale watch may lack the very policy that was made for the new pod.
        let is_live = self.policies.is_live();
        for mut waiter in std::mem::take(&mut self.waiters) {
            let attachment = cluster
                .attachments
                .iter()
                .find(|it| it.container_id == waiter.container_id);
            if is_live && attachment.is_some_and(is_planned) {
                waiter.stream.write_all(b"\n").await.ok();
            } else if waiter.since.elapsed() < cni::TIME_LIMIT {
                self.waiters.push(waiter);
            }
        }
        Ok(())
    }
}

/// `None` for a plug-in that only tells of a pod's end.
async fn waiter(mut stream: UnixStream) -> Option<Waiter> {
    let mut line = String::new();
    timeout(RETRY, BufReader::new(&mut stream).read_line(&mut line))
        .await
        .ok()?
        .ok()?;
    let container_id = line.strip_suffix('\n')?.to_owned();
    Some(Waiter {
        container_id,
        stream,
        since: Instant::now(),
    })
}
