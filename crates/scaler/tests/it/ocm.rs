//! The OCM back ends against the strict fake.

use std::time::Duration;

use hostel_reconcile::Connection;
use hostel_scaler::{
    backend::{
        Backend,
        BackendError::{self, Refused, Unavailable},
        Pool, PoolSpec,
        ocm::{Credentials, Ocm, PoolKind, Settings},
    },
    claim, pool_name,
};
use hostel_testkit::{ApiServer, eventually};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::{
    ocm_fake::{CLIENT_SECRET, EXTERNAL_ID, FakeOcm, Fault, OFFLINE_TOKEN},
    pool_specs::pool,
};

fn settings(fake: &FakeOcm) -> Settings {
    Settings {
        retry_delay: Duration::from_millis(1),
        ..Settings::new(
            fake.url.parse().unwrap(),
            fake.token_url.parse().unwrap(),
            Credentials::Token(OFFLINE_TOKEN.to_owned()),
        )
    }
}

async fn cluster() -> Connection {
    Connection::new(ApiServer::shared().await.client())
}

async fn connect(external_id: &str, settings: Settings) -> Result<Ocm, BackendError> {
    Ocm::connect(cluster().await, external_id, settings).await
}

async fn start(hosted: bool) -> (FakeOcm, Ocm) {
    let fake = FakeOcm::start(hosted).await;
    let ocm = connect(EXTERNAL_ID, settings(&fake)).await.unwrap();
    (fake, ocm)
}

/// Other tests' Nodes show up as pools that are being deleted, so each test looks only at its own.
async fn listed(ocm: &Ocm, prefix: &str) -> Vec<Pool> {
    let mut pools = ocm.list().await.unwrap();
    pools.retain(|pool| pool.spec.name.starts_with(prefix));
    pools
}

fn job() -> PoolSpec {
    pool("ocm", "m5.xlarge", 2, "w1")
}

fn stored(spec: PoolSpec) -> Pool {
    Pool {
        spec,
        ..Pool::default()
    }
}

#[tokio::test]
async fn each_kind_of_cluster_gets_its_kind_of_pool_made_once_resized_and_deleted() {
    for (hosted, kind, limit) in [
        (true, PoolKind::NodePool, 15),
        (false, PoolKind::MachinePool, 30),
    ] {
        let (fake, ocm) = start(hosted).await;
        assert_eq!((ocm.kind(), ocm.max_name_length()), (kind, limit));
        let name = pool_name(&format!("9.ocm{}", "x".repeat(240)), &["uid"], limit);
        assert_eq!(name.len(), limit);
        let spec = pool(&name, "g4dn.xlarge", 2, "w1");
        ocm.create(&spec).await.unwrap();
        ocm.create(&spec).await.unwrap();
        assert_eq!(listed(&ocm, "ocm").await, [stored(spec)]);

        let changed = pool(&name, "g4dn.xlarge", 10, "w2");
        ocm.update(&changed).await.unwrap();
        assert_eq!(listed(&ocm, "ocm").await, [stored(changed.clone())]);
        assert_eq!(fake.state().count("POST"), 1);

        ocm.delete(&stored(changed.clone())).await.unwrap();
        ocm.delete(&stored(changed.clone())).await.unwrap();
        assert!(matches!(ocm.update(&changed).await, Err(Unavailable(_))));
        assert_eq!(Vec::from_iter(fake.state().pools.keys()), ["workers"]);

        let too_long = ocm
            .create(&pool(&format!("{name}x"), "m5.xlarge", 1, "w1"))
            .await;
        assert!(matches!(too_long, Err(Refused(why)) if why.contains("CLUSTERS-MGMT-400")));
    }
}

#[tokio::test]
async fn a_refused_creation_is_an_error_and_another_s_pool_is_not_taken() {
    let (fake, ocm) = start(true).await;
    let refusal = ocm.create(&pool("ocm", "m5.huge", 1, "w1")).await;
    assert!(matches!(refusal, Err(Refused(why)) if why.contains("not supported (operation op-1)")));
    let taken = ocm.create(&pool("workers", "m5.xlarge", 1, "w1")).await;
    assert!(matches!(taken, Err(Refused(why)) if why.contains("did not make")));
    fake.fail("POST", [Fault::Status(403)]);
    assert!(matches!(ocm.create(&job()).await, Err(Refused(_))));
    assert_eq!(fake.state().pools.len(), 1);
    assert_eq!(listed(&ocm, "workers").await, []);
}

#[tokio::test]
async fn every_page_is_read_even_when_the_list_shifts() {
    let (fake, ocm) = start(false).await;
    for index in 0..8 {
        ocm.create(&pool(&format!("ocm{index}"), "m5.xlarge", 1, "w1"))
            .await
            .unwrap();
    }
    assert_eq!(listed(&ocm, "ocm").await.len(), 8);

    // Between two pages, the first item of the second moves to the first.
    let shift = Fault::Meanwhile(|state| drop(state.pools.remove("ocm0")));
    fake.fail("GET", [Fault::Meanwhile(|_| {}), shift]);
    let names: Vec<_> = (listed(&ocm, "ocm").await.into_iter())
        .map(|pool| pool.spec.name)
        .collect();
    assert_eq!(
        names,
        Vec::from_iter((1..8).map(|index| format!("ocm{index}")))
    );

    fake.fail("GET", [Fault::Meanwhile(|_| {}), Fault::Status(403)]);
    assert!(matches!(ocm.list().await, Err(Unavailable(_))));
}

#[tokio::test]
async fn tokens_are_renewed_before_they_expire_and_when_they_are_rejected() {
    let (fake, ocm) = start(true).await;
    ocm.list().await.unwrap();
    assert_eq!(fake.state().exchanges, 1);

    fake.state().access_tokens.clear();
    fake.state().token_seconds = 30;
    ocm.list().await.unwrap();
    assert_eq!(fake.state().exchanges, 2);

    let calls = fake.state().count("GET");
    ocm.list().await.unwrap();
    let state = fake.state();
    assert_eq!((state.exchanges, state.count("GET")), (3, calls + 1));
}

#[tokio::test]
async fn credentials_never_reach_a_message() {
    let (fake, ocm) = start(true).await;
    let account = |secret: &str| Credentials::ServiceAccount {
        id: "robot".into(),
        secret: secret.into(),
    };
    let with = |credentials| Settings {
        credentials,
        ..settings(&fake)
    };
    assert!(
        connect(EXTERNAL_ID, with(account(CLIENT_SECRET)))
            .await
            .is_ok()
    );

    let mut messages = vec![format!("{:?}", settings(&fake))];
    // The last is an access token, with the claims `{}`.
    let tokens = ["dummy-wrong", "dummy.e30.x"].map(|token| Credentials::Token(token.into()));
    for credentials in tokens.into_iter().chain([account("dummy-wrong")]) {
        let error = connect(EXTERNAL_ID, with(credentials)).await.err().unwrap();
        assert!(error.to_string().contains("[redacted]"), "{error}");
        messages.push(error.to_string());
    }
    for status in [400, 401] {
        fake.fail("GET", [status, status].map(Fault::Status));
        messages.push(ocm.list().await.unwrap_err().to_string());
        fake.state().faults.clear();
    }
    assert!(!messages.concat().contains("dummy"), "{messages:#?}");
}

#[tokio::test]
async fn only_what_is_safe_is_retried_and_only_twice() {
    let (fake, ocm) = start(true).await;
    fake.fail("GET", [500, 429].map(Fault::Status));
    ocm.list().await.unwrap();
    fake.fail("GET", [502, 502, 502, 502].map(Fault::Status));
    assert!(matches!(ocm.list().await, Err(Unavailable(why)) if why.contains("502")));
    assert_eq!(std::mem::take(&mut fake.state().faults).len(), 1);

    fake.fail("POST", [Fault::Status(500)]);
    assert!(matches!(ocm.create(&job()).await, Err(Unavailable(_))));
    assert_eq!(fake.state().count("POST"), 1);
    fake.fail("POST", [429, 429, 429].map(Fault::Status));
    assert!(matches!(ocm.create(&job()).await, Err(Unavailable(_))));
    fake.fail("POST", [429, 503].map(Fault::Status));
    ocm.create(&job()).await.unwrap();

    fake.fail("DELETE", [Fault::Status(500)]);
    assert!(ocm.delete(&stored(job())).await.is_err());
    assert_eq!(listed(&ocm, "ocm").await, [stored(job())]);
}

#[tokio::test]
async fn a_creation_whose_answer_is_lost_is_not_doubled() {
    let (fake, patient) = start(true).await;
    let hasty = Settings {
        timeout: Duration::from_secs(1),
        ..settings(&fake)
    };
    let hasty = eventually("a connection", || async {
        connect(EXTERNAL_ID, hasty.clone()).await.ok()
    })
    .await;
    fake.fail("POST", [Fault::Hang]);
    let outcome = eventually("the creation to arrive", || async {
        let outcome = hasty.create(&job()).await;
        fake.state().pools.contains_key("ocm").then_some(outcome)
    });
    assert!(matches!(outcome.await, Err(Unavailable(_))));
    patient.create(&job()).await.unwrap();
    assert_eq!(listed(&patient, "ocm").await, [stored(job())]);

    // The lost attempt can also land between the next one's look and its request.
    fake.fail(
        "POST",
        [Fault::Meanwhile(|state| {
            let late = json!({"id": "late", "labels": {claim::POOL: "late"}});
            state.pools.insert("late".to_owned(), late);
        })],
    );
    patient
        .create(&pool("late", "m5.xlarge", 1, "w1"))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_deleted_pool_is_listed_until_ocm_and_its_nodes_have_let_go() {
    let (fake, ocm) = start(false).await;
    let spec = pool("slow-ocm", "m5.xlarge", 1, "w1");
    ocm.create(&spec).await.unwrap();
    let mut node = Node::default();
    node.metadata.name = Some("slow-ocm".to_owned());
    node.metadata.labels = Some(spec.labels.clone());
    let node = cluster().await.create(&node).await.unwrap();

    fake.state().slow_deletion = true;
    ocm.delete(&stored(spec.clone())).await.unwrap();
    assert!(listed(&ocm, "slow-ocm").await[0].deleting);
    assert!(matches!(ocm.create(&spec).await, Err(Unavailable(_))));

    fake.state().pools.remove("slow-ocm");
    let [left] = &listed(&ocm, "slow-ocm").await[..] else {
        panic!("the Node was forgotten")
    };
    assert_eq!(
        (left.deleting, left.spec.replicas, &left.spec.labels),
        (true, 1, &spec.labels)
    );
    cluster().await.delete(&node).await.unwrap();
    assert_eq!(listed(&ocm, "slow-ocm").await, []);
}

#[tokio::test]
async fn text_stays_text_in_searches_and_paths() {
    let (fake, ocm) = start(true).await;
    let odd = "it's & not=this' or name = 'x";
    let unknown = connect(odd, settings(&fake)).await.err();
    assert!(
        matches!(unknown, Some(Refused(why)) if why.contains("no cluster with the external ID"))
    );
    fake.state().external_id = odd.to_owned();
    assert!(connect(odd, settings(&fake)).await.is_ok());

    let named = |name| stored(pool(name, "m5.xlarge", 1, "w1"));
    for name in ["", ".", "..", ".\t."] {
        assert!(ocm.delete(&named(name)).await.is_err(), "{name:?}");
    }
    assert_eq!(fake.state().count("DELETE"), 0);
    ocm.delete(&named("../workers?x#")).await.unwrap();
    let state = fake.state();
    assert!(
        state
            .calls
            .last()
            .unwrap()
            .1
            .ends_with("/node_pools/..%2Fworkers%3Fx%23")
    );
    assert_eq!(state.pools.len(), 1);
}

#[tokio::test]
async fn an_unusable_reply_is_never_taken_for_an_empty_list() {
    let (fake, ocm) = start(true).await;
    for (body, words) in [
        (json!({}), "not the JSON"),
        (
            json!({"total": 1, "items": [{"replicas": "two"}]}),
            "not the JSON",
        ),
        (json!({"total": 5, "items": []}), "kept changing"),
        (json!("x".repeat(4 << 20)), "over 4 MiB"),
    ] {
        fake.fail("GET", [(); 3].map(|()| Fault::Body(body.clone())));
        let error = ocm.list().await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        fake.state().faults.clear();
    }
}

#[tokio::test]
async fn the_fake_notices_what_the_description_does_not_allow() {
    if hostel_testkit::upstream().is_none() {
        return;
    }
    let (fake, ocm) = start(true).await;
    let huge = ocm.create(&pool("ocm", "m5.xlarge", u32::MAX, "w1")).await;
    assert_eq!(huge, Ok(()));
    let machine_pool = json!({"id": "a", "instance_type": "m5.xlarge"});
    fake.state().pools = [("a".to_owned(), machine_pool)].into();
    ocm.list().await.unwrap();
    let violations = std::mem::take(&mut fake.state().violations);
    assert!(violations[0].contains("request.replicas is 4294967295"));
    assert!(violations[1].contains("reply.items.instance_type is not described"));
}
