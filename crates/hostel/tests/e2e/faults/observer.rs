//! Holds every change to a Machine or a Node against what the user has asked for.

use std::{collections::BTreeMap, fmt::Debug, ops::RangeInclusive, sync::Arc};

use hostel_api::{capi::Machine, keys};
use hostel_reconcile::Object;
use hostel_testkit::{eventually, follow};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::harness::Cluster;

/// What one edit may do to one pool, and must.
#[derive(Clone, Debug)]
pub struct Ask {
    pub size: usize,
    pub surge: usize,
    pub unavailable: usize,
    /// How many go and come again, beyond the change of size.
    pub replaced: RangeInclusive<usize>,
    pub rebooted: usize,
}

impl Ask {
    /// This many, and no other change.
    pub fn size(size: usize) -> Self {
        Self {
            size,
            surge: 0,
            unavailable: 0,
            replaced: 0..=0,
            rebooted: 0,
        }
    }
}

/// A Machine or a Node.
#[derive(Debug)]
struct Member {
    name: String,
    /// Only the operator takes this away. Readiness would also go when the test's machine is slow.
    serving: bool,
    boot: Option<String>,
}

/// One pool's Machines, or its Nodes, since the last edit.
#[derive(Debug)]
struct Ledger {
    ask: Ask,
    size_before: usize,
    /// By UID.
    members: BTreeMap<String, Member>,
    added: usize,
    removed: usize,
    rebooted: usize,
}

impl Ledger {
    fn new(ask: Ask, members: BTreeMap<String, Member>) -> Self {
        Self {
            ask,
            size_before: members.len(),
            members,
            added: 0,
            removed: 0,
            rebooted: 0,
        }
    }

    fn serving(&self) -> usize {
        self.members.values().filter(|it| it.serving).count()
    }

    /// Returns the rule that the change breaks.
    fn note(&mut self, uid: String, member: Option<Member>) -> Option<&'static str> {
        let served = self.serving();
        let old = self.members.remove(&uid);
        match (&old, &member) {
            (None, Some(_)) => self.added += 1,
            (Some(_), None) => self.removed += 1,
            (Some(old), Some(new)) if old.boot != new.boot => self.rebooted += 1,
            _ => {}
        }
        self.members.extend(member.map(|member| (uid, member)));

        let (ask, before) = (&self.ask, self.size_before);
        let floor = ask.size.min(before).saturating_sub(ask.unavailable);
        if self.members.len() > ask.size.max(before) + ask.surge {
            Some("there are more than the surge allows")
        } else if self.serving() < served && self.serving() < floor {
            Some("more are out of service than the budget allows")
        } else if self.added > ask.size.saturating_sub(before) + ask.replaced.end() {
            Some("one was made that nobody asked for")
        } else if self.removed > before.saturating_sub(ask.size) + ask.replaced.end() {
            Some("one was removed unasked")
        } else if self.rebooted > ask.rebooted {
            Some("one was rebooted unasked")
        } else {
            None
        }
    }

    fn is_done(&self) -> bool {
        [self.members.len(), self.serving()] == [self.ask.size; 2]
            && self.added.min(self.removed) >= *self.ask.replaced.start()
            && (self.rebooted == self.ask.rebooted
                || self.members.values().all(|it| it.boot.is_none()))
    }
}

#[derive(Default)]
struct Books {
    /// By kind, then by pool.
    ledgers: BTreeMap<&'static str, BTreeMap<String, Ledger>>,
    first_breach: Option<String>,
}

/// Watches the API servers directly, not through the proxy.
#[derive(Default)]
pub struct Observer {
    books: Arc<Mutex<Books>>,
    watches: Mutex<BTreeMap<&'static str, JoinHandle<()>>>,
}

impl Observer {
    pub fn watch_machines(&self, management: &Cluster) {
        self.watch("Machine", management, |machine: &Machine| {
            let owner = machine.annotations().get(keys::NODE_POOL);
            let pool = owner.and_then(|owner| owner.rsplit('/').next());
            let member = Member {
                name: machine.name_any(),
                serving: machine.node_name().is_some()
                    && machine.metadata.deletion_timestamp.is_none(),
                boot: None,
            };
            (pool.map(str::to_owned), member)
        });
    }

    pub fn watch_nodes(&self, guest: &Cluster) {
        self.watch("Node", guest, |node: &Node| {
            let info = node.status.as_ref().and_then(|it| it.node_info.as_ref());
            let member = Member {
                name: node.name_any(),
                serving: node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true),
                boot: info.map(|info| info.boot_id.clone()),
            };
            (node.labels().get(keys::NODE_POOL).cloned(), member)
        });
    }

    /// For when their cluster is about to go.
    pub fn forget_nodes(&self) {
        self.watches.lock().remove("Node").unwrap().abort();
        self.books.lock().ledgers.remove("Node");
    }

    fn watch<K: Object + Debug>(
        &self,
        kind: &'static str,
        cluster: &Cluster,
        read: fn(&K) -> (Option<String>, Member),
    ) {
        self.books.lock().ledgers.insert(kind, BTreeMap::new());
        let (api, books) = (Api::all(cluster.api.client().clone()), self.books.clone());
        let note = move |object: &K, exists: bool| {
            let (pool, member) = read(object);
            let name = member.name.clone();
            let books = &mut *books.lock();
            let ledgers = books.ledgers.entry(kind).or_default();
            let ledger = (ledgers.entry(pool.unwrap_or_default()))
                .or_insert_with(|| Ledger::new(Ask::size(0), BTreeMap::new()));
            if let Some(rule) = ledger.note(object.uid().unwrap(), exists.then_some(member)) {
                let breach = format!("at {kind} {name}: {rule}\n{ledger:#?}");
                books.first_breach.get_or_insert(breach);
            }
        };
        let watch = tokio::spawn(follow(api, note));
        self.watches.lock().insert(kind, watch);
    }

    /// Call it before the edit, once the last one is done. Other pools must stay as they are.
    pub fn expect(&self, asks: &[(&str, Ask)]) {
        for ledgers in self.books.lock().ledgers.values_mut() {
            let mut before = std::mem::take(ledgers);
            for (pool, ask) in asks {
                let members = before.remove(*pool).map(|ledger| ledger.members);
                let ledger = Ledger::new(ask.clone(), members.unwrap_or_default());
                ledgers.insert((*pool).to_owned(), ledger);
            }
            for (pool, Ledger { members, .. }) in before {
                ledgers.insert(pool, Ledger::new(Ask::size(members.len()), members));
            }
        }
    }

    /// Fails the test if any rule has been broken so far.
    pub fn check(&self) {
        if let Some(breach) = &self.books.lock().first_breach {
            panic!("{breach}");
        }
        let missed = self.watches.lock().values().any(JoinHandle::is_finished);
        assert!(!missed, "the observer may have missed a change");
    }

    /// Waits until all that was asked has happened. Returns each pool that has machines, and how many.
    pub async fn done(&self) -> Vec<(String, usize)> {
        eventually("what was asked to happen", || async {
            self.check();
            let books = self.books.lock();
            let mut all = books.ledgers.values().flat_map(BTreeMap::values);
            all.all(Ledger::is_done).then(|| {
                let pools = books.ledgers["Machine"].iter();
                let sizes = pools.map(|(pool, ledger)| (pool.clone(), ledger.ask.size));
                sizes.filter(|(_, size)| *size > 0).collect()
            })
        })
        .await
    }
}
