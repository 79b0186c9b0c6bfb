//! Fetches the node programs of each pool's version, so that no node is given up for a version that cannot be had.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use hostel_api::{
    node_pool::NodePool,
    platform::ForeignPrograms,
    version::{KubeVersion, Release},
};
use hostel_packages::Toolchain;
use hostel_reconcile::{ObjectKey, Queue};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use crate::planner::Programs;

/// Programs in the cache are found well within this, so a pool does not report a download of them.
const LOOKUP_TIME: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);

type Key = (KubeVersion, Option<ForeignPrograms>);
type Fetches = Arc<Mutex<HashMap<Key, Fetch>>>;

struct Fetch {
    state: watch::Receiver<Programs>,
    began: Instant,
    /// The pools to wake after the next attempt.
    waiting: HashSet<ObjectKey>,
}

pub(super) struct Fetcher {
    /// Without one, nodes are taken to come with their programs.
    toolchain: Option<Toolchain>,
    queue: Queue,
    fetches: Fetches,
    tasks: Mutex<JoinSet<()>>,
}

impl Fetcher {
    pub fn new(toolchain: Option<Toolchain>, queue: Queue) -> Self {
        Self {
            toolchain,
            queue,
            fetches: Fetches::default(),
            tasks: Mutex::default(),
        }
    }

    /// The pool is queued again when the answer may have changed.
    pub async fn programs_of(&self, pool: &NodePool) -> Programs {
        let toolchain = self
            .toolchain
            .as_ref()
            .filter(|_| pool.hardware().programs().is_the_operator());
        let release = pool.spec.release.image.parse::<Release>();
        let (Some(toolchain), Ok(Release { version, .. })) = (toolchain, release) else {
            return Programs::Available;
        };
        let key = match pool.foreign_programs() {
            Ok(foreign) => (version, foreign),
            Err(problem) => return Programs::Unavailable(problem),
        };
        let (mut state, began) = {
            let mut fetches = self.fetches.lock();
            let fetch =
                (fetches.entry(key)).or_insert_with_key(|key| self.start(toolchain, key.clone()));
            if *fetch.state.borrow() != Programs::Available {
                fetch.waiting.insert(ObjectKey::of(pool));
            }
            (fetch.state.clone(), fetch.began)
        };
        let answered = state.wait_for(|state| !matches!(state, Programs::Fetching(_)));
        drop(timeout_at(began + LOOKUP_TIME, answered).await);
        state.borrow().clone()
    }

    fn start(&self, toolchain: &Toolchain, key: Key) -> Fetch {
        let (sender, state) = watch::channel(Programs::Fetching(key.0));
        let (toolchain, queue) = (toolchain.clone(), self.queue.clone());
        let fetches = Arc::clone(&self.fetches);
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(keep_trying(toolchain, key, sender, fetches, queue));
        Fetch {
            state,
            began: Instant::now(),
            waiting: HashSet::new(),
        }
    }
}

/// Ends with the programs, or when no pool wants them any more.
async fn keep_trying(
    toolchain: Toolchain,
    key: Key,
    state: watch::Sender<Programs>,
    fetches: Fetches,
    queue: Queue,
) {
    loop {
        let outcome = match &key {
            (version, None) => toolchain.node_programs(*version).await,
            (version, Some(foreign)) => toolchain.foreign_node_programs(*version, foreign).await,
        };
        state.send_replace(match &outcome {
            Ok(_) => Programs::Available,
            Err(error) => Programs::Unavailable(format!("spec.release.image: {error}")),
        });
        if let Some(fetch) = fetches.lock().get_mut(&key) {
            fetch
                .waiting
                .drain()
                .for_each(|pool| queue.push(pool, "programs fetched"));
        }
        if outcome.is_ok() {
            return;
        }
        sleep(RETRY).await;
        let mut fetches = fetches.lock();
        if fetches.get(&key).is_none_or(|it| it.waiting.is_empty()) {
            fetches.remove(&key);
            return;
        }
    }
}
