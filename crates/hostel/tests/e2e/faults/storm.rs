//! A cluster's whole life under faults and `kill -9`.
//!
//! A long run: `HOSTEL_FAULT_SEED=7 HOSTEL_FAULT_ROUNDS=20 cargo test --test e2e faults::storm -- --nocapture`

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    pin::pin,
    time::{Duration, Instant},
};

use hostel_local::supervisor::Supervisor;
use hostel_reconcile::Filter;
use hostel_testkit::{
    eventually,
    proxy::{Dice, Fault, FaultProxy},
};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use serde_json::json;

use super::{
    CLUSTER, PLANE, ROLLED, Rig,
    observer::Ask,
    operator::{Operator, RUNNING},
    pool, rolled_pool,
};
use crate::harness::{Cluster, Host};

/// The pool whose nodes are updated in place, and so never replaced.
const KEPT: &str = "kept";
const KUBECONFIG: &str = "/api/v1/namespaces/clusters-demo/secrets/operator-kubeconfig";
/// Surge and unavailability.
const BUDGETS: [(usize, usize); 3] = [(1, 0), (1, 1), (0, 1)];
/// In one step. After the last the operator has to recover by itself, without a fresh start.
const MOST_KILLS: usize = 4;
/// Longer than the pause between two reconciles over a healthy control plane.
const QUIET: Duration = Duration::from_secs(6);

fn setting(variable: &str) -> u64 {
    std::env::var(variable).map_or(1, |text| {
        let number = text.parse();
        number.unwrap_or_else(|_| panic!("{variable} must be a whole number, not {text:?}"))
    })
}

#[test]
fn faults_and_kills_break_no_budget_and_leak_nothing() {
    let (seed, rounds) = (setting("HOSTEL_FAULT_SEED"), setting("HOSTEL_FAULT_ROUNDS"));
    Host::with(async |host| {
        let rig = Rig::start(host, seed).await;
        let mut storm = Storm {
            rig: &rig,
            operator: Operator::start(&rig, "operator", ""),
            dice: Dice::new(seed),
            faults: Fault::QUICK.into(),
            guest_proxy: None,
            kills: 0,
        };
        for round in 1..=rounds {
            eprintln!("seed {seed}, round {round} of {rounds}");
            if round == 2 {
                storm.faults.push(Fault::Silence);
            }
            storm.round().await;
        }
        let (injected, writes) = (rig.proxy.injected(), rig.proxy.writes().len());
        let (kills, faults) = (storm.kills, injected.values().sum::<usize>());
        eprintln!("{kills} kills, {writes} writes, {faults} faults: {injected:?}");
        for fault in storm.faults {
            assert!(injected.contains_key(&fault), "{fault:?} never struck");
        }
    });
}

struct Storm<'a> {
    rig: &'a Rig<'a>,
    operator: Operator,
    dice: Dice,
    faults: Vec<Fault>,
    /// In front of the hosted cluster, while there is one.
    guest_proxy: Option<FaultProxy>,
    kills: usize,
}

impl Storm<'_> {
    async fn round(&mut self) {
        let rig = self.rig;
        let management = &rig.management;
        let (surge, unavailable) = BUDGETS[self.dice.roll(BUDGETS.len()) - 1];
        let resize = async |size| {
            let pool = rolled_pool(size, surge, unavailable);
            management.apply(pool).await;
        };
        rig.configure(1).await;
        let before = inventory(rig).await;

        let guest = self
            .step("create the cluster", &[], 6, rig.create_cluster())
            .await;
        let servers = processes(rig).await;
        self.put_behind_a_proxy(&guest).await;

        let asks = [(ROLLED, Ask::size(3)), (KEPT, Ask::size(2))];
        self.step("create pools", &asks, 30, async {
            resize(3).await;
            management.apply(pool(KEPT, 2, "InPlace")).await;
        })
        .await;

        let replace = Ask {
            surge,
            unavailable,
            replaced: 3..=3,
            ..Ask::size(3)
        };
        let in_place = Ask {
            unavailable: 1,
            rebooted: 2,
            ..Ask::size(2)
        };
        let asks = [(ROLLED, replace), (KEPT, in_place)];
        self.step("roll", &asks, 70, rig.configure(2)).await;
        for (name, size) in [("scale up", 5), ("scale down", 2)] {
            let asks = [(ROLLED, Ask::size(size))];
            self.step(name, &asks, 15, resize(size)).await;
        }
        self.falls_quiet().await;

        self.step("delete a pool", &[(ROLLED, Ask::size(0))], 15, async {
            let delete = format!("delete nodepool {ROLLED} --wait=false");
            management.kubectl(&delete).await.ok();
            rig.nothing("traces of the pool", async || traces(rig, &guest).await)
                .await;
        })
        .await;
        assert_eq!(processes(rig).await, servers, "a server was restarted");

        rig.observer.forget_nodes();
        self.step("delete the cluster", &[(KEPT, Ask::size(0))], 15, async {
            let delete = format!("delete hostedcluster {CLUSTER} --wait=false");
            management.kubectl(&delete).await.ok();
            rig.observer.done().await;
            rig.nothing("traces of the cluster", async || {
                let running = |pid: &&u32| Path::new(&format!("/proc/{pid}")).exists();
                let survivors = servers
                    .iter()
                    .filter(running)
                    .map(|pid| format!("pid {pid}"));
                let now = inventory(rig).await;
                now.difference(&before).cloned().chain(survivors).collect()
            })
            .await;
        })
        .await;

        rig.proxy.overlay(KUBECONFIG, None);
        let injected = self.guest_proxy.take().unwrap().injected();
        eprintln!("in the hosted cluster: {injected:?}");
        assert!(injected.contains_key(&Fault::LostReply));
    }

    /// The controllers find the hosted cluster by a Secret. The simulated nodes still reach it directly.
    async fn put_behind_a_proxy(&mut self, guest: &Cluster) {
        let seed = self.dice.roll(usize::MAX) as u64;
        let proxy = FaultProxy::start(&fs::read_to_string(&guest.kubeconfig).unwrap(), seed).await;
        let data = json!({"kubeconfig": ByteString(proxy.kubeconfig("operator").into())});
        self.rig.proxy.overlay(KUBECONFIG, Some(data));
        self.guest_proxy = Some(proxy);
        self.operator.restart().await;
    }

    fn proxies(&self) -> impl Iterator<Item = &FaultProxy> {
        std::iter::once(&self.rig.proxy).chain(&self.guest_proxy)
    }

    /// Once the faults end, so do the writes.
    async fn falls_quiet(&self) {
        self.proxies().for_each(|proxy| proxy.inject(&[]));
        let written = || self.proxies().map(|it| it.writes().len()).sum::<usize>();
        let (at_start, mut seen) = (written(), written());
        let mut since = Instant::now();
        eventually("the writes to end", || {
            if written() != seen {
                (seen, since) = (written(), Instant::now());
            }
            // A few statuses may still tell of the last fault.
            assert!(seen < at_start + 30, "it writes although all is settled");
            std::future::ready((since.elapsed() > QUIET).then_some(()))
        })
        .await;
        self.rig.observer.check();
    }

    /// Makes an edit and sees it through, killing the operator after up to `span` writes each time.
    /// Counting writes, not seconds, hits the same moments on a slow machine and leaves it progress.
    async fn step<T>(
        &mut self,
        name: &str,
        asks: &[(&str, Ask)],
        span: usize,
        edit: impl Future<Output = T>,
    ) -> T {
        let (rig, began) = (self.rig, Instant::now());
        let written = || rig.proxy.writes().len();
        self.proxies().for_each(|proxy| proxy.inject(&self.faults));
        rig.observer.expect(asks);
        let mut work = pin!(async {
            let outcome = edit.await;
            rig.settle().await;
            outcome
        });
        // All drawn now, so that the number of kills that come due does not shift later steps.
        let plan: Vec<_> = (0..MOST_KILLS)
            .map(|kill| {
                let most = if kill == 0 { span / 2 } else { span };
                (self.dice.roll(most), self.dice.millis(20))
            })
            .collect();
        let (at_start, mut kills) = (written(), 0);
        let mut at_last_kill = at_start;
        let outcome = loop {
            let due = async {
                let Some((writes, a_moment)) = plan.get(kills) else {
                    return std::future::pending().await;
                };
                rig.proxy.writes_reach(at_last_kill + writes).await;
                tokio::time::sleep(*a_moment).await;
            };
            tokio::select! {
                outcome = &mut work => break outcome,
                () = due => {
                    self.operator.restart().await;
                    (kills, at_last_kill) = (kills + 1, written());
                }
                status = self.operator.ends() => {
                    // It gives up if its very first request fails, and its supervisor starts it again.
                    let log = self.operator.log();
                    let at_once = !log.contains(RUNNING) && log.contains("the cluster at");
                    assert!(at_once, "the operator ended by itself with {status}:\n{log}");
                    self.operator.restart().await;
                }
            }
        };
        let (writes, took) = (written() - at_start, began.elapsed());
        eprintln!("{name}: {kills} kills, {writes} writes, {took:.1?}");
        assert!(kills > 0, "no kill came due");
        self.kills += kills;
        outcome
    }
}

/// Those of the hosted control plane.
async fn processes(rig: &Rig<'_>) -> BTreeSet<u32> {
    let mut pids = BTreeSet::new();
    for server in ["etcd", "kube-apiserver"] {
        pids.insert(rig.host.pid(&format!("{server}.{PLANE}")).await.unwrap());
    }
    pids
}

/// All that the operator can leave behind in the management cluster and the home, but for logs and Events.
async fn inventory(rig: &Rig<'_>) -> BTreeSet<String> {
    let kinds = "hostedclusters,nodepools,cluster-api,secrets,configmaps,namespaces";
    let get = format!("get {kinds} --all-namespaces -o name");
    let objects = rig.management.kubectl(&get).await.ok();
    // Kubernetes makes these by itself, and not always before the first look.
    let ours = |line: &&str| !line.contains("/kube-") && !line.contains("/extension-apiserver");
    let mut all: BTreeSet<_> = objects.lines().filter(ours).map(str::to_owned).collect();
    for directory in ["planes", "simulated"] {
        let files = rig.files_in(directory).into_iter();
        all.extend(files.map(|path| path.display().to_string()));
    }
    let supervisor = Supervisor::connect(&rig.host.home).await.unwrap().unwrap();
    let units = supervisor.list().await.unwrap().into_iter();
    all.extend(units.map(|unit| format!("unit {}", unit.name)));
    all
}

/// What is left of the rolled pool, in both clusters. Its Nodes and disks are for [`Rig::settle`].
async fn traces(rig: &Rig<'_>, guest: &Cluster) -> Vec<String> {
    rig.observer.done().await;
    let tokens = guest.api.list::<Secret>(Filter::namespace("kube-system"));
    let lets_it_join = |secret: &Secret| {
        let mut values = secret.data.iter().flatten();
        values.any(|(_, value)| String::from_utf8_lossy(&value.0).contains(ROLLED))
    };
    let tokens = tokens.await.unwrap().into_iter().filter(lets_it_join);
    let objects = inventory(rig).await.into_iter();
    (objects.filter(|name| name.contains(ROLLED)))
        .chain(tokens.map(|secret| secret.name_any()))
        .collect()
}
