//! Telling that no user has made a request, from the API servers' own counts.

use std::{collections::HashMap, io, net::SocketAddr, time::Duration};

use hostel_reconcile::{Connection, ObjectKey, plane_of};
use k8s_openapi::api::{core::v1::Secret, flowcontrol::v1 as flow};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    time::{Instant, timeout},
};

use super::client::{dial, secure};
use crate::{Keys, Runtime, add_ons, objects};

const COUNTER: &str = "apiserver_flowcontrol_dispatched_requests_total{flow_schema=\"";
const OWN_SCHEMA: &str = "hostel-components";
/// The FlowSchemas of the control plane's own requests. The operator's are exempt.
const SYSTEM_SCHEMAS: [&str; 9] = [
    OWN_SCHEMA,
    "endpoint-controller",
    "exempt",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-system-service-accounts",
    "probes",
    "system-leader-election",
    "workload-leader-election",
];
/// An API server takes a tenth of a second to write its metrics, so it is asked only this often within the limit.
const LOOKS: u32 = 4;
const MAX_METRICS: u64 = 32 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(10);

struct Timer {
    /// By copy of the API server. `None` if one did not say.
    counts: Option<Vec<(SocketAddr, u64)>>,
    unchanged_since: Instant,
    looked: Instant,
}

/// A restart of the operator begins them anew, which only keeps a cluster awake for longer.
#[derive(Default)]
pub(crate) struct IdleTimers(Mutex<HashMap<ObjectKey, Timer>>);

impl IdleTimers {
    pub fn forget(&self, cluster: &ObjectKey) {
        self.0.lock().remove(cluster);
    }

    /// Whether a look just now shows no request for `limit`.
    pub async fn has_run_out(
        &self,
        cluster: &ObjectKey,
        limit: Duration,
        runtime: &dyn Runtime,
        guest: &Connection,
        keys: &Secret,
    ) -> bool {
        if self
            .0
            .lock()
            .get(cluster)
            .is_some_and(|it| it.looked.elapsed() < limit / LOOKS)
        {
            return false;
        }
        let count_all = async {
            guest.ensure(&own_schema()).await.ok()?;
            let (keys, mut counts) = (objects::stored_keys(keys)?, Vec::new());
            for address in runtime.api_servers(&plane_of(cluster)) {
                counts.push((address, count(runtime, address, &keys).await.ok()?));
            }
            Some(counts).filter(|it| !it.is_empty())
        };
        let (counts, now) = (
            timeout(TIME_LIMIT, count_all).await.ok().flatten(),
            Instant::now(),
        );
        let mut timers = self.0.lock();
        let before = timers
            .get(cluster)
            .filter(|it| counts.is_some() && it.counts == counts);
        let unchanged_since = before.map_or(now, |it| it.unchanged_since);
        timers.insert(
            cluster.clone(),
            Timer {
                counts,
                unchanged_since,
                looked: now,
            },
        );
        now - unchanged_since >= limit
    }
}

/// Without it, the tunnel's watch of Nodes would count as a user's.
fn own_schema() -> flow::FlowSchema {
    let all = || vec!["*".to_owned()];
    let rule = flow::PolicyRulesWithSubjects {
        subjects: vec![flow::Subject {
            kind: "User".to_owned(),
            user: Some(flow::UserSubject {
                name: hostel_tunnel::SERVER.to_owned(),
            }),
            ..Default::default()
        }],
        resource_rules: Some(vec![flow::ResourcePolicyRule {
            api_groups: all(),
            resources: all(),
            verbs: all(),
            cluster_scope: Some(true),
            namespaces: None,
        }]),
        non_resource_rules: None,
    };
    flow::FlowSchema {
        metadata: add_ons::metadata(None, OWN_SCHEMA),
        spec: Some(flow::FlowSchemaSpec {
            matching_precedence: Some(850),
            priority_level_configuration: flow::PriorityLevelConfigurationReference {
                name: "workload-high".to_owned(),
            },
            rules: Some(vec![rule]),
            distinguisher_method: None,
        }),
        status: None,
    }
}

async fn count(runtime: &dyn Runtime, address: SocketAddr, keys: &Keys) -> io::Result<u64> {
    let mut stream = secure(
        dial(runtime, address).await?,
        keys,
        Some(&keys.credential("operator")),
    )
    .await?;
    // Under HTTP/1.0 the answer comes in one piece, and ends with the connection.
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut lines = BufReader::new(stream.take(MAX_METRICS)).lines();
    let mut total = None;
    while let Some(line) = lines.next_line().await? {
        if let Some((schema, rest)) = line.strip_prefix(COUNTER).and_then(|it| it.split_once('"')) {
            let value = rest
                .rsplit(' ')
                .next()
                .and_then(|it| it.parse::<f64>().ok());
            let of_users = value
                .filter(|_| !SYSTEM_SCHEMAS.contains(&schema))
                .unwrap_or_default();
            total = Some(total.unwrap_or(0_u64).saturating_add(of_users as u64));
        }
    }
    total.ok_or_else(|| io::Error::other("it counts no requests"))
}
