//! Hosted clusters that hang, flood and send nonsense, beside a healthy one.

mod clusters;
mod fake;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use hostel_api::capi::{Machine, condition};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;

use self::fake::{Fake, HANGING_NODES, node_name};
use crate::harness::Host;

/// What the kernel takes of an answer that nobody reads.
const SOCKET_BUFFERS: usize = 40 << 20;

async fn cut_off_at(fake: &Fake) -> usize {
    let sent = || async { Some(fake.counts.cut_off_at.load(Relaxed)).filter(|sent| *sent > 0) };
    eventually("the operator to hang up", sent).await
}

#[test]
fn clusters_that_hang_flood_and_garble_keep_no_other_from_scaling() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, healthy) = (host.management().await, host.guest("demo").await);
        let (api, operator) = (&management.api, host.pid("operator").await);
        let (flaps_began, flap_writes) = (Instant::now(), Arc::new(AtomicU64::new(0)));
        let counter = Arc::clone(&flap_writes);
        let flapping = api.cache_where::<Machine>(Filter::namespace("clusters-flaps"));
        flapping.on_touch(move |_| {
            counter.fetch_add(1, Relaxed);
        });
        let [hangs, floods, _flaps, endless_list, endless_event, _garbles] =
            clusters::one_of_each_fault(api).await;

        // With workers in common, some Machines would wait for one, and every other cluster with them.
        let all_hang =
            || async { (hangs.counts.hanging.load(Relaxed) >= HANGING_NODES).then_some(()) };
        eventually("a request of every Machine to hang", all_hang).await;
        for count in [3, 2] {
            let scale = format!("scale nodepool demo --replicas {count}");
            management.kubectl(&scale).await.ok();
            healthy.ready_nodes(count).await;
        }
        eventually("those requests to hang still", all_hang).await;

        cut_off_at(&floods).await;
        assert!(cut_off_at(&endless_list).await < (32 << 20) + SOCKET_BUFFERS);
        assert!(cut_off_at(&endless_event).await < (4 << 20) + SOCKET_BUFFERS);

        let node_ready = async |index| {
            let machine = api
                .get::<Machine>("clusters-garbles", &node_name(index))
                .await;
            Some(
                machine
                    .ok()??
                    .condition(condition::NODE_READY)?
                    .reason
                    .clone(),
            )
        };
        let readable = || async { node_ready(1).await.filter(|it| it == "NodeNotReady") };
        eventually("the readable Node to be seen", readable).await;
        assert_eq!(node_ready(0).await.unwrap(), "ConnectionDown");

        // A slow machine only widens this bound. Five writes are the test's own and the first pass's.
        let written = || async { Some(flap_writes.load(Relaxed)).filter(|it| *it >= 10) };
        let writes = eventually("a Machine to follow its Node", written).await;
        let allowed = 5 + 51 + 2 * flaps_began.elapsed().as_secs();
        assert!(writes <= allowed, "{writes} of {allowed}");

        assert_eq!(host.pid("operator").await, operator);
        let log = hostel_local::supervisor::log_path(&host.home, "operator");
        let log = std::fs::read_to_string(log).unwrap();
        for told in [
            "cannot watch /api/v1/nodes: its watched objects pass their memory limit",
            "Node node-0 is malformed",
        ] {
            assert!(log.contains(told), "{told}");
        }
        assert!(!log.contains("panicked") && log.lines().count() < 500);
    });
}
