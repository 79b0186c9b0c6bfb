//! The Ignition server's answers, and what it writes.

use hostel_api::tuning_status::{STARTUP_TAINT, TUNING_SERVED};
use hostel_machine_config::PULL_SECRET_PATH;
use k8s_openapi::api::core::v1::Event;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;

use super::{client::authorization, *};

fn any(_: &Payload) -> bool {
    true
}

fn claiming(token: &Token) -> String {
    format!(
        "NodePool: {}\r\nTargetConfigVersionHash: {}\r\n",
        token.pool, token.revision
    )
}

fn metric(name: &str) -> u64 {
    let text = hostel_reconcile::metrics::encode();
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
        .unwrap_or_default()
}

fn renderings() -> u64 {
    metric("ign_server_payload_generation_seconds_count")
}

fn reason(token: &Token) -> &str {
    token.report.as_ref().map_or("", |report| &report.reason)
}

impl Site {
    /// How often the server has written the token's Secret since this was last asked.
    fn writes_to(&self, token: &Token) -> usize {
        let path = format!("{}/secrets/{}", self.home, token.name);
        self.writes
            .take()
            .iter()
            .filter(|write| write.contains(&path))
            .count()
    }

    async fn events(&self, reason: &str) -> Vec<Event> {
        let listed = || {
            self.admin
                .list(Filter::fields(format!("reason={reason}")).in_namespace(&self.home))
        };
        eventually(reason, || async {
            Some(listed().await.unwrap()).filter(|events| !events.is_empty())
        })
        .await
    }
}

#[tokio::test]
async fn only_the_token_opens_a_payload_and_picks_the_pool() {
    let site = Site::start().await;
    let (mine, other) = (
        site.pool("mine", json!({})).await,
        site.pool("mine-2", json!({})).await,
    );
    let bearer = authorization(&mine.current.bearer);
    for (path, headers, status) in [
        ("/healthz", String::new(), 200),
        ("/other", bearer.clone(), 404),
        ("/ignition", claiming(&mine), 401),
        (
            "/ignition",
            format!("Authorization: Bearer {}\r\n", mine.current.bearer),
            401,
        ),
        ("/ignition", authorization("wrong") + &claiming(&mine), 511),
        ("/ignition", authorization(""), 401),
        ("/ignition", authorization(&mine.current.bootstrap), 511),
    ] {
        let answer = site.client.get(path, &headers).await.unwrap();
        assert_eq!(answer.status, status, "{path}");
        assert!(Payload::from_json(&answer.body).is_err());
    }
    assert_eq!(site.events("GetPayloadFailed").await.len(), 1);

    let answer = site
        .client
        .fetch(&mine.current.bearer, &claiming(&other))
        .await;
    assert!(
        answer
            .head
            .contains("content-type: application/json; charset=utf-8"),
        "{}",
        answer.head
    );
    let payload = Payload::from_json(&answer.body).unwrap();
    let spec = payload.node_spec().unwrap();
    assert_eq!(
        (spec.pool, spec.revision),
        (mine.pool.to_string(), mine.revision.clone())
    );
    assert_eq!(
        (&*spec.api_server, &*spec.cluster_ca),
        ("https://api.invalid:6443", "the cluster's CA")
    );
    assert_eq!(
        payload.registration().unwrap().bootstrap_token,
        mine.current.bootstrap
    );
    assert_eq!(payload.file(PULL_SECRET_PATH), Some(PULL_SECRET.as_bytes()));

    site.token("mine", |token| token.reached).await;
    assert!(!site.token("mine-2", |_| true).await.reached);
    assert_eq!(
        site.events("GetPayload").await[0].involved_object.name,
        Some(mine.name)
    );
    assert_eq!(
        metric(&format!(
            r#"ign_server_get_request_total{{nodePool="{}"}}"#,
            mine.pool
        )),
        1
    );
}

#[tokio::test]
async fn expired_deleted_and_misplaced_tokens_get_nothing() {
    let mut site = Site::start().await;
    let (expired, deleted) = (
        site.pool("expired", json!({})).await,
        site.pool("deleted", json!({})).await,
    );
    site.payload(&expired, any).await;
    site.payload(&deleted, any).await;
    site.operator.stop().await;

    // A look-alike outside the pool's control plane namespace.
    let mut copy: Secret = site
        .admin
        .get(&site.home, &deleted.name)
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        copy.metadata.finalizers, None,
        "a token's deletion must not wait for the server"
    );
    (copy.metadata.namespace, copy.metadata.resource_version) =
        (Some(site.namespace.clone()), None);
    copy.data.as_mut().unwrap().get_mut("token").unwrap().0 = b"misplaced".to_vec();
    site.admin.create(&copy).await.unwrap();

    site.annotate(
        &expired,
        "ignition-token-expiration-timestamp",
        json!("2020-01-01T00:00:00Z"),
    )
    .await;
    site.is_revoked(&expired).await;
    assert_eq!(site.client.fetch("misplaced", "").await.status, 511);

    site.operator
        .delete(&site.home, "Secret", &deleted.name)
        .await;
    site.is_revoked(&deleted).await;
    let dropped = || async { (metric("ign_server_payload_cache_total") == 1).then_some(()) };
    eventually("the deleted token's payload to be dropped", dropped).await;
}

#[tokio::test]
async fn a_rotation_renders_nothing_and_honours_two_tokens() {
    let site = Site::start().await;
    let first = site.pool("p", json!({})).await;
    let before = renderings();
    let second = site.rotate(&first).await;
    for token in [&second, &first] {
        let registration = site.payload(token, any).await.registration().unwrap();
        assert_eq!(registration.bootstrap_token, token.current.bootstrap);
    }
    site.rotate(&second).await;
    site.is_revoked(&first).await;
    site.payload(&second, any).await;
    assert_eq!(renderings(), before);
}

#[tokio::test]
async fn a_token_keeps_its_own_configuration_while_the_rest_stays_current() {
    let site = Site::start().await;
    site.put(motd("one")).await;
    let old = site.pool("p", with_config()).await;
    site.put(motd("two")).await;
    let new = site
        .token("p", |token| token.revision != old.revision)
        .await;
    site.edit(
        "HostedCluster",
        "c",
        json!({"configuration": {"oauth": {"identityProviders": []}}}),
    )
    .await;
    site.edit("NodePool", "p", json!({"nodeLabels": {"team": "a"}}))
        .await;
    let patch = json!({"stringData": {".dockerconfigjson": "{}"}});
    site.operator
        .patch(&site.namespace, "Secret", "pull", patch)
        .await
        .unwrap();

    for (token, text) in [(&old, "one"), (&new, "two")] {
        let current = |payload: &Payload| {
            payload.file(PULL_SECRET_PATH) == Some(b"{}")
                && payload.registration().unwrap().labels.contains_key("team")
        };
        assert_eq!(
            site.payload(token, current).await.file("/etc/motd"),
            Some(text.as_bytes())
        );
    }
}

#[tokio::test]
async fn a_failure_is_written_once_and_heals() {
    let site = Site::start().await;
    let ca = keys::CLUSTER_CA_CONFIG_MAP;
    site.operator.delete(&site.home, "ConfigMap", ca).await;
    let token = site.pool("p", json!({})).await;
    assert_eq!(reason(&token), "ClusterNotReady");
    for round in 0..5 {
        assert_eq!(
            site.client.fetch(&token.current.bearer, "").await.status,
            511
        );
        site.annotate(&token, "nudge", json!(round.to_string()))
            .await;
    }
    site.pool("later", json!({})).await;
    assert_eq!(site.writes_to(&token), 1);

    let restored = config_map(ca, "ca.crt", "the cluster's CA");
    site.operator.put(&site.home, restored).await.unwrap();
    site.token("p", |token| reason(token) == "AsExpected").await;
    site.payload(&token, any).await;

    // What was built stays good enough to boot from.
    site.operator
        .delete(&site.namespace, "Secret", "pull")
        .await;
    let failed = site
        .token("p", |token| reason(token) == "InvalidConfig")
        .await;
    let missing = format!("{}/pull", site.namespace);
    assert!(failed.report.unwrap().message.contains(&missing));
    assert_eq!(
        site.client.fetch(&token.current.bearer, "").await.status,
        200
    );
}

#[tokio::test]
async fn a_tuned_pools_nodes_wait_only_where_tuning_is_served() {
    let mut site = Site::start().await;
    let token = site.pool("p", json!({})).await;
    site.operator.stop().await;
    site.edit(
        "NodePool",
        "p",
        json!({"tuningConfig": [{"name": "t"}], "nodeLabels": {"tuned": "yes"}}),
    )
    .await;
    let edited = site
        .payload(&token, |payload| {
            payload.registration().unwrap().labels.contains_key("tuned")
        })
        .await;
    assert_eq!(edited.registration().unwrap().taints, []);

    let served = json!({"type": TUNING_SERVED, "status": "True", "reason": "AsExpected", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    site.operator
        .patch(
            &site.namespace,
            "HostedCluster",
            "c",
            json!({"status": {"conditions": [served]}}),
        )
        .await
        .unwrap();
    let tainted = site
        .payload(&token, |payload| {
            !payload.registration().unwrap().taints.is_empty()
        })
        .await;
    assert_eq!(tainted.registration().unwrap().taints[0].key, STARTUP_TAINT);
}

#[tokio::test]
async fn a_client_that_says_too_much_or_nothing_is_dropped() {
    let site = Site::start().await;
    let token = site.pool("p", json!({})).await;
    let mut before_handshake = tokio::net::TcpStream::connect(site.client.address)
        .await
        .unwrap();
    let mut after_handshake = site.client.connect().await.unwrap();

    let padded = format!(
        "{}Padding: {}\r\n",
        authorization(&token.current.bearer),
        "a".repeat(20 << 10)
    );
    let status = site
        .client
        .get("/ignition", &padded)
        .await
        .map(|answer| answer.status);
    assert!(matches!(status, Ok(431) | Err(_)), "{status:?}");
    site.payload(&token, any).await;

    assert_eq!(before_handshake.read(&mut [0]).await.unwrap_or(0), 0);
    assert_eq!(after_handshake.read(&mut [0]).await.unwrap_or(0), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_machines_at_once_cost_one_rendering_and_one_write() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let site = Site::start().await;
    site.put(motd(&"x".repeat(100_000))).await;
    let token = site.pool("p", with_config()).await;
    let before = renderings();
    site.writes.take();

    let mut machines = JoinSet::new();
    for _ in 0..1000 {
        let (client, headers) = (site.client.clone(), authorization(&token.current.bearer));
        machines.spawn(async move {
            let answer = eventually("an answer", || async {
                client.get("/ignition", &headers).await.ok()
            })
            .await;
            (answer.status, answer.body.len())
        });
    }
    let answers = machines.join_all().await;
    let whole = site.payload(&token, any).await.to_json().len();
    assert_eq!(answers, [(200, whole); 1000]);
    site.token("p", |token| token.reached).await;
    assert_eq!((renderings() - before, site.writes_to(&token)), (0, 1));
    assert_eq!(site.events("GetPayload").await.len(), 1);
}
