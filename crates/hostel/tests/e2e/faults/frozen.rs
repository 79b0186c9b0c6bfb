//! A leader stops in the middle of a rollout, with requests on their way, and wakes up much later.

use std::time::{Duration, Instant};

use hostel_api::capi::{Machine, MachineDeployment};
use hostel_reconcile::Filter;
use hostel_testkit::{eventually, proxy::Call};
use hyper::Method;
use nix::sys::signal::Signal;

use super::{
    PLANE, ROLLED, Rig,
    observer::Ask,
    operator::{Operator, RUNNING},
    rolled_pool,
};
use crate::harness::Host;

const LEASE: &str = "--lease default/hostel --lease-seconds";
const OLD: &str = "old-leader";
const NEW: &str = "new-leader";

/// The last request before a provider is asked to make a host.
fn reads_user_data(call: &Call) -> bool {
    call.method == Method::GET && call.path.contains("/secrets/user-data-")
}

fn edits_deployment(call: &Call) -> bool {
    call.method == Method::PATCH
        && call
            .path
            .ends_with(&format!("/machinedeployments/{ROLLED}"))
}

impl Rig<'_> {
    async fn deployment(&self) -> MachineDeployment {
        let found = self.management.api.get(PLANE, ROLLED).await;
        found.unwrap().unwrap()
    }

    /// The Secret that new machines boot from, once that is no longer `before`.
    async fn next_user_data(&self, before: &str) -> String {
        eventually("the MachineDeployment to get a new revision", || async {
            let bootstrap = self.deployment().await.spec.template.spec.bootstrap;
            bootstrap.data_secret_name.filter(|name| name != before)
        })
        .await
    }

    /// Those of the old leader, apart from its Lease.
    fn old_writes(&self) -> usize {
        let writes = self.proxy.writes().into_iter();
        writes
            .filter(|it| it.call.client == OLD && !it.call.path.contains("/leases"))
            .count()
    }
}

#[test]
fn a_leader_that_is_frozen_in_a_rollout_and_wakes_does_no_harm() {
    Host::with(async |host| {
        let began = Instant::now();
        let rig = Rig::start(host, 0).await;
        // Short, since it is waited out; but a slow machine must not cost the leader its Lease.
        let seconds = began.elapsed().as_secs().clamp(12, 90);
        let (proxy, observer) = (&rig.proxy, &rig.observer);
        let mut old = Operator::start(&rig, OLD, &format!("{LEASE} {seconds}"));
        old.says(RUNNING).await;
        // No machine is so slow that this one loses its Lease too.
        let mut new = Operator::start(&rig, NEW, &format!("{LEASE} 3600"));
        rig.create_cluster().await;
        rig.configure(1).await;
        observer.expect(&[(ROLLED, Ask::size(3))]);
        rig.management.apply(rolled_pool(3, 1, 1)).await;
        rig.settle().await;
        let first = rig.next_user_data("").await;

        // Two Machines of the second revision are made, and given up when a later one comes.
        let rollout = Ask {
            surge: 1,
            unavailable: 1,
            replaced: 3..=5,
            ..Ask::size(3)
        };
        observer.expect(&[(ROLLED, rollout)]);
        let old_hosts = proxy.hold(|call| call.client == OLD && reads_user_data(call));
        let new_hosts = proxy.hold(|call| call.client == NEW && reads_user_data(call));
        rig.configure(2).await;
        let second = rig.next_user_data(&first).await;
        let about_to_make = |call: &Call| call.path.ends_with(&second);
        old_hosts.catches("a new host", about_to_make).await;

        let old_edit = proxy.hold(|call| call.client == OLD && edits_deployment(call));
        rig.configure(3).await;
        old_edit.catches("the third revision", |_| true).await;
        // A write that is just leaving the process would count below as one made after waking.
        eventually("the old leader to pause", || async {
            let before = rig.old_writes();
            tokio::time::sleep(Duration::from_millis(500)).await;
            (rig.old_writes() == before).then_some(())
        })
        .await;
        old.signal(Signal::SIGSTOP);

        new.says("waits for the former leader").await;
        let third = rig.next_user_data(&second).await;
        rig.configure(4).await;
        let last = rig.next_user_data(&third).await;

        // Far later than the Lease allows for, the third revision reaches the API server.
        let generation = rig.deployment().await.metadata.generation;
        drop((old_edit, old_hosts));
        proxy.drained().await;
        let now = rig.deployment().await.metadata.generation;
        assert_eq!(now, generation, "a late write changed the deployment");

        // It wakes to the answers that it was waiting for, and to caches of a world that is gone.
        let (writes, disks) = (rig.old_writes(), rig.disks());
        old.signal(Signal::SIGCONT);
        assert_eq!(old.ends().await.code(), Some(1));
        assert!(old.log().contains("no longer the leader"), "{}", old.log());
        new.says(RUNNING).await;
        assert_eq!(rig.old_writes(), writes, "it wrote after it woke");
        let made = rig.disks().into_iter().find(|disk| !disks.contains(disk));
        assert_eq!(made, None, "it made a host after it woke");

        drop(new_hosts);
        rig.settle().await;
        let machines = rig.management.api.list::<Machine>(Filter::default());
        for machine in machines.await.unwrap() {
            assert_eq!(machine.spec.bootstrap.data_secret_name, Some(last.clone()));
        }
    });
}
