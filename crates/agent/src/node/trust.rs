//! The node's half of a rotation of its cluster's authorities or signing key.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use hostel_api::node_spec::NodeSpec;
use hostel_linux::Attempt;
use hostel_reconcile::{Connection, Filter, describe};
use hostel_trust::{Offers, Trust, hosts_of, is_issued_by, request_certificate};
use k8s_openapi::api::core::v1 as core;
use rcgen::KeyPair;
use tokio::time::sleep;

use super::{Node, files, kubelet, member::Failure};

/// It takes the place of the payload's authority, which is as old as the node.
const STORED: &str = "/var/lib/hostel/trust.json";
const PODS: &str = "/var/lib/kubelet/pods";
/// A token is far smaller, and a projected ConfigMap can be far larger.
const MAX_TOKEN_BYTES: u64 = 16 << 10;
const RETRY: Duration = Duration::from_secs(1);
/// After its restart, a kubelet shows pods as unready until it has probed them. The next node's
/// turn comes with this one's report, so that waits.
const SETTLING: Duration = Duration::from_secs(5);
const BETWEEN_RESTARTS: Duration = Duration::from_secs(120);

fn stored() -> Option<Trust> {
    files::read_json(STORED).ok()
}

/// What the node accepts as its cluster's authorities.
pub(super) fn authorities(spec: &NodeSpec) -> String {
    stored().map_or_else(|| spec.cluster_ca.clone(), |it| it.authorities)
}

enum State {
    Settled,
    Waiting,
    /// The node's connections were made with what has just been replaced.
    Replaced,
}

/// Returns when the node's connections must be made anew.
pub(super) async fn follow(node: &Node, cluster: &Connection, restart: &kubelet::Restart) {
    let follower = Follower {
        node,
        cluster,
        restart,
        offers: Offers::of(cluster),
    };
    let own = cluster.cache_where::<core::Node>(Filter::name(&node.identity.node_name));
    let (mut offered, mut changed) = (follower.offers.changes(), own.changes());
    loop {
        match follower
            .step(own.get("", &node.identity.node_name).as_deref())
            .await
        {
            Ok(State::Replaced) => return,
            Ok(State::Waiting) => sleep(RETRY).await,
            Ok(State::Settled) => tokio::select! {
                () = offered.next() => {}
                () = changed.next() => {}
            },
            Err(error) => {
                tracing::warn!(
                    "cannot follow the cluster's rotation: {}",
                    describe(&*error)
                );
                sleep(RETRY * 10).await;
            }
        }
    }
}

struct Follower<'a> {
    node: &'a Node,
    cluster: &'a Connection,
    restart: &'a kubelet::Restart,
    offers: Offers,
}

impl Follower<'_> {
    async fn step(&self, own: Option<&core::Node>) -> Result<State, Failure> {
        let client = fs::read_to_string(kubelet::CERTIFICATE)?;
        if let Some(offer) = self.offers.newer_than(stored().as_ref(), &client) {
            let is_news = offer.authorities != authorities(&self.node.spec);
            files::write(kubelet::CLUSTER_CA.as_ref(), offer.authorities.as_bytes())?;
            files::write_json(STORED, &offer)?;
            if is_news {
                return Ok(State::Replaced);
            }
        }
        let Some((trust, own)) = stored()
            .zip(own)
            .filter(|(trust, own)| !trust.is_taken_up_by(own))
        else {
            return Ok(State::Settled);
        };
        let Ok(serving) = fs::read_to_string(kubelet::SERVING_CERTIFICATE) else {
            return Ok(State::Waiting);
        };
        let has_turn = self.offers.is_turn_of(&self.node.identity.node_name);
        if [&client, &serving]
            .iter()
            .any(|it| !is_issued_by(it, &trust.authorities))
        {
            if !has_turn {
                return Ok(State::Waiting);
            }
            let new_client = self.obtain(&trust, Vec::new()).await?;
            let new_serving = self
                .obtain(&trust, hosts_of(&serving).unwrap_or_default())
                .await?;
            install(kubelet::CERTIFICATE.as_ref(), &new_client, trust.generation)?;
            install(
                kubelet::SERVING_CERTIFICATE.as_ref(),
                &new_serving,
                trust.generation,
            )?;
            self.restart.ask();
            return Ok(State::Replaced);
        }
        if let Some(token) = outdated_token(&trust) {
            // A kubelet holds its pods' tokens in memory only, and so asks for new ones.
            if has_turn && !self.restart.was_within(BETWEEN_RESTARTS) {
                tracing::info!(
                    "{} was signed by a key that is being retired",
                    token.display()
                );
                self.restart.ask();
            }
            return Ok(State::Waiting);
        }
        if self.restart.was_within(SETTLING) {
            return Ok(State::Waiting);
        }
        trust.report(self.cluster, own).await?;
        Ok(State::Settled)
    }

    /// A certificate followed by its key, as the kubelet stores them.
    async fn obtain(&self, trust: &Trust, hosts: Vec<String>) -> Result<String, Failure> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let name = &self.node.identity.node_name;
        let certificate =
            request_certificate(self.cluster, &key.public_key_pem(), name, &key, hosts).await?;
        match is_issued_by(&certificate, &trust.authorities) {
            true => Ok(certificate + &key.serialize_pem()),
            false => Err("the cluster still signs with its old authority".into()),
        }
    }
}

fn install(link: &Path, pair: &str, generation: u64) -> hostel_linux::Result<()> {
    let (file, draft) = (
        link.with_extension(format!("{generation}.pem")),
        link.with_extension("new"),
    );
    files::write(&file, pair.as_bytes())?;
    fs::remove_file(&draft).ok();
    symlink(&file, &draft)
        .and_then(|()| fs::rename(&draft, link))
        .on("replace", link)
}

fn outdated_token(trust: &Trust) -> Option<std::path::PathBuf> {
    trust.retiring_key.as_ref()?;
    let pods = fs::read_dir(PODS).into_iter().flatten().flatten();
    let volumes = pods.map(|pod| pod.path().join("volumes/kubernetes.io~projected"));
    let files = volumes.flat_map(walkdir::WalkDir::new).flatten();
    let mut small = files.filter(|it| {
        it.metadata()
            .is_ok_and(|it| it.is_file() && it.len() <= MAX_TOKEN_BYTES)
    });
    let found =
        small.find(|it| fs::read(it.path()).is_ok_and(|token| trust.outdates_token(&token)));
    found.map(walkdir::DirEntry::into_path)
}
