//! What the server holds in memory: the tokens that it honours, and their payloads.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use hostel_api::{names, node_spec::Registration, token_secret::MachineBearer};
use hostel_machine_config::{ClusterFacts, Payload, Software};
use hostel_reconcile::ObjectKey;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{metrics::METRICS, protocol::Refusal};
use crate::{
    revision::Revision,
    tokens::{Credential, Token},
};

/// The least time between two events of one kind on one token Secret.
const EVENT_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Catalog(RwLock<Index>);

#[derive(Default)]
struct Index {
    by_secret: BTreeMap<ObjectKey, Entry>,
    /// By digest, so that the time a look-up takes says nothing about any token.
    by_bearer: HashMap<String, ObjectKey>,
}

/// One token Secret. Its `state` outlives rotations.
#[derive(Clone)]
pub(super) struct Entry {
    pub token: Arc<Token>,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(super) struct State {
    /// Unpacked on first use.
    pub revision: Option<Arc<Revision>>,
    /// The last that could be built: a later failure does not stop machines from booting.
    pub rendered: Option<Arc<Rendered>>,
    pub fetched: bool,
    served_event: Option<Instant>,
    refused_event: Option<Instant>,
}

impl State {
    /// Whether a request with this outcome is worth an event now.
    pub fn event_is_due(&mut self, refusal: Option<Refusal>) -> bool {
        let last = if refusal.is_some() {
            &mut self.refused_event
        } else {
            &mut self.served_event
        };
        let due = last.is_none_or(|last| last.elapsed() >= EVENT_INTERVAL);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}

impl Catalog {
    /// Follows a token Secret; `None` when it is gone or unreadable, which revokes it. It is read
    /// under the lock, so that of two racing updates the later state wins.
    pub fn update(&self, key: &ObjectKey, read: impl FnOnce() -> Option<Token>) {
        let mut index = self.0.write();
        let token = read();
        let old = index.by_secret.remove(key);
        for digest in old.iter().flat_map(|old| digests(&old.token)) {
            if index.by_bearer.get(&digest) == Some(key) {
                index.by_bearer.remove(&digest);
            }
        }
        let Some(token) = token else { return };
        for digest in digests(&token) {
            index.by_bearer.entry(digest).or_insert_with(|| key.clone());
        }
        let same =
            old.filter(|old| old.token.pool == token.pool && old.token.packed == token.packed);
        let state = same.map(|old| old.state).unwrap_or_default();
        index.by_secret.insert(
            key.clone(),
            Entry {
                token: Arc::new(token),
                state,
            },
        );
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Entry> {
        self.0.read().by_secret.get(key).cloned()
    }

    /// The entry that `bearer` opens, and the credential that it is part of.
    pub fn open(&self, bearer: &[u8]) -> Option<(Entry, Credential)> {
        let digest = digest(bearer);
        let index = self.0.read();
        let entry = index.by_secret.get(index.by_bearer.get(&digest)?)?;
        let credential = entry
            .token
            .credentials()
            .find(|credential| credential.bearer.as_bytes() == bearer)?;
        Some((entry.clone(), credential.clone()))
    }

    /// The same for a `bearer` that was derived for `machine`.
    pub fn open_for(&self, machine: MachineBearer, bearer: &[u8]) -> Option<(Entry, Credential)> {
        let presented = digest(bearer);
        let mut entries = self
            .keys_in(machine.namespace, |_| true)
            .into_iter()
            .filter_map(|key| self.get(&key));
        entries.find_map(|entry| {
            let fits =
                |it: &&Credential| digest(machine.derive(&it.bearer).as_bytes()) == presented;
            Some((entry.clone(), entry.token.credentials().find(fits)?.clone()))
        })
    }

    /// The token Secrets of one control plane namespace that are `wanted`.
    pub fn keys_in(&self, namespace: &str, wanted: impl Fn(&Token) -> bool) -> Vec<ObjectKey> {
        let index = self.0.read();
        (index.by_secret.range(ObjectKey::new(namespace, "")..))
            .take_while(|(key, _)| key.namespace == namespace)
            .filter(|(_, entry)| wanted(&entry.token))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Those whose payload may be made from the Secret or ConfigMap `input`.
    pub fn keys_reading(&self, input: &ObjectKey) -> Vec<ObjectKey> {
        // A revision is unpacked before anything that it names is read.
        let names_it = |entry: &Entry| {
            entry.state.lock().revision.as_ref().is_some_and(|it| {
                [it.config.pull_secret_name(), it.config.trust_bundle_name()]
                    .contains(&Some(input.name.as_str()))
            })
        };
        let index = self.0.read();
        let readers = index.by_secret.iter().filter(|(key, entry)| {
            key.namespace == input.namespace
                || entry.token.pool.namespace == input.namespace && names_it(entry)
        });
        readers.map(|(key, _)| key.clone()).collect()
    }
}

fn digest(bearer: &[u8]) -> String {
    names::digest(bearer, 64)
}

fn digests(token: &Token) -> impl Iterator<Item = String> {
    token
        .credentials()
        .map(|credential| digest(credential.bearer.as_bytes()))
}

/// The programs that a payload installs, and the address at which machines ask for them.
#[derive(PartialEq)]
pub(super) struct Installation {
    pub software: Software,
    pub endpoint: String,
}

/// A revision's payload, and the bodies lately made from it.
pub(super) struct Rendered {
    facts: ClusterFacts,
    installation: Option<Installation>,
    payload: Payload,
    bodies: tokio::sync::Mutex<VecDeque<(Registration, Bytes)>>,
}

impl Rendered {
    /// One for the current credential and one for the previous.
    const BODIES: usize = 2;

    pub fn new(facts: ClusterFacts, installation: Option<Installation>, payload: Payload) -> Self {
        METRICS.payloads.inc();
        Self {
            facts,
            installation,
            payload,
            bodies: Default::default(),
        }
    }

    pub fn is_from(&self, facts: &ClusterFacts, installation: Option<&Installation>) -> bool {
        let ClusterFacts {
            node,
            pull_secret,
            trust_bundle,
        } = &self.facts;
        self.installation.as_ref() == installation
            && *node == facts.node
            && *pull_secret == facts.pull_secret
            && *trust_bundle == facts.trust_bundle
    }

    /// All machines with the same registration share one buffer, however many ask at once. Its
    /// bootstrap token goes with one `bearer`.
    pub async fn body(&self, registration: Registration, bearer: &str) -> Option<Bytes> {
        let mut bodies = self.bodies.lock().await;
        if let Some((_, body)) = bodies
            .iter()
            .find(|(made_for, _)| *made_for == registration)
        {
            return Some(body.clone());
        }
        let mut payload = self.payload.with_registration(&registration);
        if let Some(Installation { software, endpoint }) = &self.installation {
            payload = payload.with_software(software, endpoint, bearer);
        }
        let body = Bytes::from(
            tokio::task::spawn_blocking(move || payload.to_json())
                .await
                .ok()?,
        );
        bodies.truncate(Self::BODIES - 1);
        bodies.push_front((registration, body.clone()));
        Some(body)
    }
}

impl Drop for Rendered {
    fn drop(&mut self) {
        METRICS.payloads.dec();
    }
}
