//! What the runtime makes, and in which order.

use super::{bench::Bench, *};

#[tokio::test]
async fn restricted_pods_settle_and_members_restart_one_at_a_time() {
    let mut bench = Bench::new("rolled", json!({"platform": on_aws()})).await;
    let plane = bench.plane().name;
    assert_eq!(bench.pass().await.len(), 8);
    for deployment in bench.runtime.deployments.in_namespace(&plane) {
        bench
            .start(
                &deployment.name_any(),
                deployment.spec.clone().unwrap().template,
            )
            .await;
    }
    bench.report_members_ready().await;
    assert_eq!(
        bench.pass().await[..3],
        [const { ComponentState::Running }; 3]
    );
    assert_eq!(bench.runtime.budgets.in_namespace(&plane).len(), 6);
    bench.writes.take();
    bench.pass().await;
    assert_eq!(bench.writes.take(), [""; 0]);

    bench
        .cluster
        .spec
        .other
        .insert("nodeSelector".to_owned(), json!({"tier": "planes"}));
    for expected in [[2, 1, 1], [2, 2, 1], [2, 2, 2]] {
        bench.pass().await;
        bench.pass().await;
        let members = bench.members().await;
        let generations: Vec<_> = members
            .iter()
            .map(|it| it.metadata.generation.unwrap())
            .collect();
        assert_eq!(generations, expected);
        bench.report_members_ready().await;
    }
}

#[tokio::test]
async fn a_lone_member_that_lost_its_volume_does_not_start_empty() {
    let mut bench = Bench::new(
        "lone",
        json!({"controllerAvailabilityPolicy": "SingleReplica"}),
    )
    .await;
    let plane = bench.plane().name;
    bench.pass().await;
    bench.report_members_ready().await;
    assert_eq!(bench.pass().await.len(), 5);
    assert!(bench.runtime.budgets.in_namespace(&plane).is_empty());

    let (runtime, claims) = (&bench.runtime, &bench.runtime.claims);
    let claim = claims.get(&plane, "etcd-0").unwrap();
    runtime
        .management
        .patch(claim.as_ref(), json!({"metadata": {"finalizers": null}}))
        .await
        .unwrap();
    runtime.management.delete(claim.as_ref()).await.unwrap();
    let state = bench.pass().await.remove(0);
    assert!(
        matches!(&state, ComponentState::DataLost(why) if why.contains("hostel restore")),
        "{state:?}"
    );
    assert!(bench.runtime.claims.in_namespace(&plane).is_empty());
}

#[tokio::test]
async fn node_ports_stay_where_they_were_published() {
    let fixed =
        json!({"type": "NodePort", "nodePort": {"address": "nodes.example", "port": 30007}});
    let bench = Bench::new(
        "fixed",
        json!({"services": services(fixed, json!({"type": "Route"}))}),
    )
    .await;
    let site = bench.runtime.site(&bench.plane()).await.unwrap();
    assert_eq!(site.api_server.published.to_string(), "nodes.example:30007");
    assert_eq!(site.tunnel.published.host, "nodes.example");

    for (name, earlier, kept) in [("restored", 30008, true), ("crowded", 30007, false)] {
        let mut bench = Bench::new(name, json!({})).await;
        let plane = Plane {
            earlier_port: Some(earlier),
            ..bench.plane()
        };
        let site = bench.runtime.site(&plane).await.unwrap();
        assert_eq!(site.api_server.published.port == earlier, kept);
        bench.runtime.options.node_address = None;
        assert_eq!(bench.runtime.site(&plane).await.unwrap(), site);
    }
}

#[tokio::test]
async fn the_quota_follows_a_large_volume() {
    for (size, expected) in [
        ("1", None),
        ("8", None),
        ("16", Some(4_u64)),
        ("99", Some(8)),
    ] {
        let storage =
            json!({"type": "PersistentVolume", "persistentVolume": {"size": format!("{size}Gi")}});
        let etcd = json!({"managementType": "Managed", "managed": {"storage": storage}});
        let mut bench = Bench::new(&format!("quota-{size}"), json!({"etcd": etcd})).await;
        bench.pass().await;
        let pod = bench.members().await.remove(0).spec.unwrap().template.spec;
        let args = pod.unwrap().containers.remove(0).args.unwrap();
        let quota =
            (args.iter()).find_map(|it| it.strip_prefix("--quota-backend-bytes=")?.parse().ok());
        assert_eq!(quota, expected.map(|gib| gib << 30), "{size}");
    }
}
