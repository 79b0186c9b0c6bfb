use std::{convert::Infallible, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{Api, client::Body};
use tokio::{sync::Mutex, time::Instant};

use super::{concurrency::MAX_UNDER_WAY, *};

const SERVICE_TIME: Duration = Duration::from_millis(100);

/// A server that answers one request at a time.
fn busy_server() -> Connection {
    let core = Arc::new(Mutex::new(()));
    let service = tower::service_fn(move |_: http::Request<Body>| {
        let core = Arc::clone(&core);
        async move {
            let _core = core.lock().await;
            tokio::time::sleep(SERVICE_TIME).await;
            let body = Body::from(br#"{"metadata": {"name": "a"}}"#.to_vec());
            Ok::<_, Infallible>(http::Response::new(body))
        }
    });
    Connection::new(kube::Client::new(service, "ns"))
}

#[tokio::test(start_paused = true)]
async fn a_backlog_beyond_the_time_limit_fails_no_request_and_holds_up_no_lease() {
    let (connection, began) = (busy_server(), Instant::now());
    let namespaces = Vec::from_iter((0..500).map(|index| format!("ns{index}")));
    let backlog = join_all((namespaces.iter()).map(|it| connection.get::<ConfigMap>(it, "a")));
    let lease = async {
        tokio::time::sleep(SERVICE_TIME).await;
        connection.get::<Lease>("ns", "a").await.unwrap();
        began.elapsed()
    };
    let (replies, lease_took) = tokio::join!(backlog, lease);
    assert!(began.elapsed() > 2 * TIME_LIMIT);
    assert!(replies.iter().all(|reply| matches!(reply, Ok(Some(_)))));
    assert!(lease_took < 2 * SERVICE_TIME * MAX_UNDER_WAY as u32);
}

#[tokio::test(start_paused = true)]
async fn one_namespaces_backlog_holds_up_no_other() {
    let (connection, began) = (busy_server(), Instant::now());
    let api = Api::<ConfigMap>::namespaced(connection.client().clone(), "busy");
    let typed = join_all((0..250).map(|_| connection.get::<ConfigMap>("busy", "a")));
    let by_client = join_all((0..250).map(|_| connection.in_turn("busy", api.get("a"))));
    let other = async {
        tokio::time::sleep(SERVICE_TIME).await;
        connection.get::<ConfigMap>("other", "a").await.unwrap();
        began.elapsed()
    };
    let (typed, by_client, other_took) = tokio::join!(typed, by_client, other);
    assert!(typed.iter().all(Result::is_ok) && by_client.iter().all(|reply| reply.is_ok()));
    assert!(other_took < SERVICE_TIME * MAX_UNDER_WAY as u32);
}
