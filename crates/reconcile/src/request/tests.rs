use std::{convert::Infallible, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::client::Body;
use tokio::{sync::Mutex, time::Instant};

use super::*;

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
    let backlog = join_all((0..500).map(|_| connection.get::<ConfigMap>("ns", "a")));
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
