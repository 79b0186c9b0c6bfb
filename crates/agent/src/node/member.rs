//! What a node does with its own identity, once the kubelet has been given one.

use std::{convert::Infallible, fs, future::pending, path::PathBuf, sync::Arc, time::Duration};

use hostel_api::keys::PROGRAMS;
use hostel_api::node_spec::{NodeSpec, Registration};
use hostel_reconcile::{Connection, Filter, describe};
use hostel_tuning::node as tuning;
use hostel_tunnel as tunnel;
use k8s_openapi::api::core::v1 as core;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use super::{
    Node, ProgramSource, daemon, images::Imported, kube_proxy, kubelet, pod_network::PodNetwork,
    trust,
};
use crate::{
    os,
    update::{self, RealHost},
};

const FIRST_CERTIFICATE_POLL: Duration = Duration::from_millis(50);
const RENEWAL_POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Starts over whenever the kubelet renews its certificate, since a client keeps the one it was made with.
pub(super) async fn run(
    node: &Node,
    network: Option<&PodNetwork<'_>>,
    has_images: &Imported,
    updates: &RealHost,
    restart: &kubelet::Restart,
) -> Infallible {
    loop {
        let Some(certificate) = current_certificate() else {
            tokio::time::sleep(FIRST_CERTIFICATE_POLL).await;
            continue;
        };
        let renewed = async {
            while current_certificate().as_ref() == Some(&certificate) {
                tokio::time::sleep(RENEWAL_POLL).await;
            }
        };
        tokio::select! {
            () = renewed => tracing::info!("the kubelet has a new certificate"),
            ended = serve(node, network, has_images, updates, restart) => if let Err(error) = ended {
                tracing::warn!("cannot act as the node: {}", describe(&*error));
                tokio::time::sleep(RETRY).await;
            },
        }
    }
}

/// Returns when the node has new credentials or authorities.
async fn serve(
    node: &Node,
    network: Option<&PodNetwork<'_>>,
    has_images: &Imported,
    updates: &RealHost,
    restart: &kubelet::Restart,
) -> Result<(), Failure> {
    let session = Session::as_node().await?;
    let (connection, name) = (&session.0, &node.identity.node_name);
    let mut proxy = kube_proxy::configure(node)?;
    let credential = fs::read(kubelet::CERTIFICATE)?;
    let tls = tunnel::Tls::from_pem(
        trust::authorities(&node.spec).as_bytes(),
        &credential,
        &credential,
    )?;

    let pods = async {
        // A node becomes Ready when it has a pod network, and should not before it has its images.
        has_images.subscribe().wait_for(|done| *done).await.ok();
        match network {
            Some(network) => network.follow(connection).await,
            None => pending().await,
        }
    };
    let services = async {
        // Started before its Node exists, kube-proxy would back off for seconds.
        wait_until_registered(connection, name).await;
        daemon::keep_running("kube-proxy", &mut proxy, None).await
    };
    let updated = async {
        // With the API server in reach, a correction can come, so the kernel is good enough to keep.
        let own = wait_until_registered(connection, name).await;
        os::confirm_trial().await?;
        if matches!(node.program_source, ProgramSource::Payload) {
            let note = json!({"metadata": {"annotations": {PROGRAMS: node.programs.digest()}}});
            connection.patch(&*own, note).await?;
        }
        update::run(connection.clone(), name.clone(), updates.clone()).await;
        Err("the update loop ended".into())
    };
    let tunnel = async {
        // The tunnel admits no node before that.
        wait_until_registered(connection, name).await;
        tunnel::run_agent(connection, &tls, node.identity.address).await
    };
    let interruption = async {
        wait_until_registered(connection, name).await;
        match &node.ec2 {
            Some(metadata) => metadata.report_interruption(connection, name).await,
            None => pending().await,
        }
    };
    let tuned = tuning::Host::real(std::path::Path::new("/"), node.identity.shares_kernel);
    tokio::select! {
        () = tuning::run(connection.clone(), name.clone(), tuned) => Err("the tuning loop ended".into()),
        never = pods => match never {},
        never = services => match never {},
        never = tunnel => match never {},
        never = interruption => match never {},
        () = trust::follow(node, connection, restart) => Ok(()),
        ended = updated => ended,
    }
}

/// Ends the connection's watches when it is dropped.
pub(super) struct Session(pub Connection);

impl Session {
    pub async fn as_node() -> Result<Self, Failure> {
        let kubeconfig = Kubeconfig::read_from(kubelet::KUBECONFIG)?;
        let mut config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        // A proxy in the agent's own environment is for downloads.
        config.proxy_url = None;
        Ok(Self(Connection::from_config(config)?))
    }

    /// With the bootstrap token.
    pub fn as_newcomer(spec: &NodeSpec, registration: &Registration) -> Result<Self, Failure> {
        let mut config = Config::new(spec.api_server.parse()?);
        let roots = CertificateDer::pem_slice_iter(spec.cluster_ca.as_bytes());
        let roots: Result<_, _> = roots.map(|root| root.map(|root| root.to_vec())).collect();
        config.root_cert = Some(roots?);
        config.auth_info.token = Some(registration.bootstrap_token.clone().into());
        Ok(Self(Connection::from_config(config)?))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn current_certificate() -> Option<PathBuf> {
    fs::canonicalize(kubelet::CERTIFICATE).ok()
}

pub(super) fn has_certificate() -> bool {
    current_certificate().is_some()
}

async fn wait_until_registered(connection: &Connection, name: &str) -> Arc<core::Node> {
    let own = connection.cache_where::<core::Node>(Filter::name(name));
    let mut changes = own.changes();
    loop {
        if let Some(node) = own.get("", name) {
            return node;
        }
        changes.next().await;
    }
}
