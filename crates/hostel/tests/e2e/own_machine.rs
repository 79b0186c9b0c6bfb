//! `node invite` and `node join`. The user's machine is a sandbox that the test makes.

use std::{fs, os::unix::fs::PermissionsExt};

use hostel_api::{capi::Machine, infra::UserMachine, node_pool::NodePool};
use hostel_local::supervisor::Supervisor;
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Node;

use crate::harness::{Host, UsersMachine, run};

const NOBODY: u32 = 65534;

#[test]
fn an_invited_machine_joins_runs_pods_and_goes_with_its_pool() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let local = guest.ready_nodes(1).await.remove(0);
        host.hostel("create nodepool none --cluster-name demo --name rack")
            .await
            .ok();

        let machine = UsersMachine::new(host).await;
        let invite = async |pool: &str, name: &str, address: &str| {
            host.hostel(&format!(
                "node invite {pool} --name {name} --address {address}"
            ))
            .await
        };
        let address = &machine.address;
        let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
        let boot_with = async |invitation: &str| machine.boot_with(invitation).await;
        let refuses_with = async |words: &str| {
            let stopped = eventually("the join to end", || async {
                supervisor
                    .state(&machine.sandbox.unit_name())
                    .await
                    .unwrap()
                    .filter(|unit| !unit.running)
            });
            let log = stopped.await.log_tail;
            assert!(log.contains(words), "{log}");
        };

        invite("demo", "rack-1", address)
            .await
            .failed_with("makes its own machines");
        invite("rack", &local, address)
            .await
            .failed_with("already has a machine");
        let for_another = invite("rack", "rack-2", "192.0.2.7").await.ok();
        invite("rack", "rack-2", address)
            .await
            .failed_with("already has a machine");
        boot_with(&for_another).await;
        refuses_with("which this one does not have").await;

        let invitation = invite("rack", "rack-1", address).await.ok();
        assert_eq!(invite("rack", "rack-1", address).await.ok(), invitation);
        fs::set_permissions(host.scratch(), fs::Permissions::from_mode(0o755)).unwrap();
        run(host.command("node join -").uid(NOBODY), &invitation)
            .await
            .failed_with("needs root");

        boot_with(&invitation).await;
        assert!(guest.ready_nodes(2).await.contains(&"rack-1".to_owned()));
        let serve = "mkdir /www; echo served > /www/index.html; exec httpd -f -p 8080 -h /www";
        tokio::join!(
            guest.start_pod("web", &local, serve),
            guest.start_pod("client", "rack-1", "exec sleep 3600")
        );
        guest
            .kubectl("expose pod web --port 80 --target-port 8080")
            .await
            .ok();
        let is_served = || async {
            (guest
                .exec("client", "timeout 3 wget -qO- http://web")
                .await
                .stdout
                == "served\n")
                .then_some(())
        };
        eventually(
            "the Service to answer a pod on the user's machine",
            is_served,
        )
        .await;
        eventually("the pool to count the node", || async {
            (management
                .api
                .get::<NodePool>("clusters", "rack")
                .await
                .ok()??
                .status?
                .replicas
                == 1)
                .then_some(())
        })
        .await;
        let joined = management
            .api
            .get::<Machine>("clusters-demo", "rack-1")
            .await;
        let user_data = joined.unwrap().unwrap().spec.bootstrap.data_secret_name;
        assert!(user_data.unwrap().starts_with("user-data-rack-"));

        boot_with(&invite("rack", "rack-3", address).await.ok()).await;
        refuses_with("already joined a cluster as node rack-1").await;
        boot_with(&invitation).await;
        eventually("the pod to be served after a reboot", is_served).await;

        management
            .kubectl("delete nodepool rack --timeout 120s")
            .await
            .ok();
        assert!(
            management
                .api
                .list::<UserMachine>(Filter::default())
                .await
                .unwrap()
                .is_empty()
        );
        assert!(guest.api.get::<Node>("", "rack-1").await.unwrap().is_none());
    });
}
