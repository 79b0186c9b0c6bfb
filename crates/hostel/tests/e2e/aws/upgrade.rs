//! A cluster and an account that the last release made, under this one.

use std::path::{Path, PathBuf};

use hostel_api::{conditions, hosted_cluster::HostedCluster};
use hostel_testkit::eventually;

use super::{Hardware, hostel, live_instances, on_aws};
use crate::harness::{Host, program_under_test};

/// Names the `hostel` of the last release.
const RELEASE: &str = "HOSTEL_TEST_RELEASE";

#[test]
#[ignore = "slow: needs a build of the last release"]
fn what_the_last_release_made_is_isolated_in_place_and_destroyed_whole() {
    let Some(release) = std::env::var_os(RELEASE).map(PathBuf::from) else {
        return hostel_testkit::skip(format_args!("{RELEASE} names no binary"));
    };
    Host::with_root(async |host| {
        install(host, &release);
        on_aws(host, Hardware::SandboxWithoutMetadata, async |aws| {
            let before = aws.snapshot();
            hostel(host, aws, "create cluster aws --name demo --infra-id demo --base-domain example.com --node-pool-replicas 1 --wait").await.ok();
            let (management, guest) = (host.management().await, host.guest("demo").await);
            let (instance, machines) = (live_instances(aws).remove(0), management.machines("demo").await);
            assert!(instance.has("metadataOptions.httpPutResponseHopLimit", "2"));
            guest.start_pod("survivor", &instance.id, "exec sleep 3600").await;

            install(host, &program_under_test());
            host.up("--no-operator").await;
            super::start_operator(host, aws).await;
            let shows = async |kind: &str, status: &str| eventually(&format!("{kind}={status}"), || async {
                let all = management.api.get::<HostedCluster>("clusters", "demo").await.ok()??.status?.conditions;
                (conditions::find(&all, kind)?.status == status).then_some(())
            }).await;
            shows("AWSRolesIsolated", "False").await;
            hostel(host, aws, "create iam aws --infra-id demo").await.ok();
            // Or it would take ten minutes to be noticed.
            host.kill("operator").await;
            shows("AWSRolesIsolated", "True").await;
            shows("ValidOIDCConfiguration", "True").await;
            eventually("the instance to hide its metadata", || async {
                live_instances(aws)[0].has("metadataOptions.httpPutResponseHopLimit", "1").then_some(())
            }).await;
            management.settled_pool("demo-us-east-1a", 1).await;
            assert_eq!(management.machines("demo").await, machines);
            assert_eq!(aws.account().all("instance").count(), 1);
            eventually("the pod to be entered", || async { (guest.exec("survivor", "true").await.code == Some(0)).then_some(()) }).await;
            assert!(!aws.account().all("role-policy").any(|it| it.has("RoleName", "demo-worker-role")));

            // A new instance starts under the narrower roles, and can join.
            management.kubectl("scale nodepool demo-us-east-1a --replicas 2").await.ok();
            guest.ready_nodes(2).await;
            hostel(host, aws, "destroy cluster aws --name demo").await.ok();
            assert_eq!(aws.snapshot(), before);
        }).await;
    });
}

/// As an upgrade does: processes that run keep their file.
fn install(host: &Host, program: &Path) {
    for name in ["hostel", "hostel-node"] {
        let (built, placed) = (
            program.with_file_name(name),
            host.program().with_file_name(name),
        );
        let _ = std::fs::remove_file(&placed);
        assert!(
            !built.exists()
                || std::process::Command::new("cp")
                    .arg(built)
                    .arg(placed)
                    .status()
                    .unwrap()
                    .success()
        );
    }
}
