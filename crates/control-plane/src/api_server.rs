//! Talking to an API server that may only just be starting.

use std::time::Duration;

use futures::future::try_join_all;
use hostel_reconcile::{Connection, Error, ObjectKey, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use tokio::time::{Instant, sleep, timeout};

const POLL: Duration = Duration::from_millis(25);
const PROBE_LIMIT: Duration = Duration::from_secs(10);
const ESTABLISH_LIMIT: Duration = Duration::from_secs(30);

/// Asks at least once, and again until `time_limit` is used up.
pub async fn becomes_ready(connection: &Connection, time_limit: Duration) -> bool {
    let deadline = Instant::now() + time_limit;
    loop {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static("/readyz");
        // `send`, because the other calls log every answer that is not a success.
        let answer = timeout(PROBE_LIMIT, async {
            let response = connection
                .client()
                .send(request.map(Into::into))
                .await
                .ok()?;
            let ready = response.status().is_success();
            // Reading to the end lets the next probe reuse the connection.
            response.into_body().collect_bytes().await.ok()?;
            Some(ready)
        });
        if answer.await == Ok(Some(true)) {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
        sleep(POLL).await;
    }
}

/// Returns once objects of these kinds can be made.
pub async fn install_crds(
    connection: &Connection,
    crds: Vec<CustomResourceDefinition>,
) -> Result<()> {
    try_join_all(crds.iter().map(|crd| install_crd(connection, crd))).await?;
    Ok(())
}

async fn install_crd(connection: &Connection, crd: &CustomResourceDefinition) -> Result<()> {
    let established = |crd: CustomResourceDefinition| {
        let conditions = crd
            .status
            .and_then(|status| status.conditions)
            .unwrap_or_default();
        conditions
            .iter()
            .any(|condition| condition.type_ == "Established" && condition.status == "True")
    };
    let began = Instant::now();
    let mut live = Some(connection.ensure(crd).await?);
    while !live.is_some_and(established) {
        if began.elapsed() >= ESTABLISH_LIMIT {
            return Err(Error {
                verb: "install",
                kind: "CustomResourceDefinition".to_owned(),
                key: ObjectKey::of(crd),
                code: None,
                message: "the API server did not establish it".to_owned(),
            });
        }
        // Ever more slowly: a cluster can keep a definition from being established for good.
        sleep(POLL.max(began.elapsed() / 10)).await;
        live = connection.get("", &crd.name_any()).await?;
    }
    Ok(())
}
