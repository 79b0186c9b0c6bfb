//! Approves kubelets' certificate requests in every hosted cluster.
//!
//! A request that matches no Machine stays pending and is never denied: its Machine may not know
//! its addresses yet, and an administrator may want to approve it by hand.

pub(crate) mod review;

use std::collections::HashMap;
use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_reconcile::{Cache, Connection, Guest, Next, ObjectKey, Queue, Result, Severity};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;

use self::review::{CLIENT_SIGNER, Refusal, SERVING_SIGNER, review};
use crate::world::{FEW_WORKERS, World};

/// The Machine of a request that comes early is at most a few writes behind.
const EXPLAIN_AFTER: std::time::Duration = std::time::Duration::from_secs(5);

struct Approver {
    guest: Connection,
    namespace: String,
    machines: Cache<Machine>,
    nodes: Cache<Node>,
    requests: Cache<CertificateSigningRequest>,
    /// When each pending request was first refused, until its event has been recorded.
    refused: Mutex<HashMap<ObjectKey, Option<tokio::time::Instant>>>,
}

pub async fn run(world: &World) {
    let queues = Arc::new(Mutex::new(HashMap::<
        String,
        (Queue, Cache<CertificateSigningRequest>),
    >::new()));
    let on_machine = Arc::clone(&queues);
    world.machines.on_change(move |old, new| {
        let Some(new) = new.filter(|new| old.map(Machine::addresses) != Some(new.addresses()))
        else {
            return;
        };
        let found = on_machine
            .lock()
            .get(&new.namespace().unwrap_or_default())
            .cloned();
        if let Some((queue, requests)) = found {
            let requests = requests.all();
            let pending = requests.iter().filter(|request| is_pending(request));
            pending.for_each(|request| queue.push(ObjectKey::of(&**request)));
        }
    });
    let serve = |guest: Guest| {
        let approver = Approver {
            namespace: guest.control_plane_namespace,
            machines: world.machines.clone(),
            nodes: guest.connection.cache(),
            requests: guest.connection.cache(),
            guest: guest.connection,
            refused: Mutex::default(),
        };
        let queue = Queue::new("csr");
        let on_request = queue.clone();
        (approver.requests).on_touch(move |request| on_request.offer(ObjectKey::of(request)));
        let mut queues = queues.lock();
        queues.retain(|namespace, _| world.guests.in_namespace(namespace).is_some());
        queues.insert(
            approver.namespace.clone(),
            (queue.clone(), approver.requests.clone()),
        );
        async move { queue.run(FEW_WORKERS, |key| approver.reconcile(key)).await }
    };
    world.guests.for_each(serve).await;
}

fn is_pending(request: &CertificateSigningRequest) -> bool {
    let conditions = request
        .status
        .as_ref()
        .and_then(|status| status.conditions.as_ref());
    [CLIENT_SIGNER, SERVING_SIGNER].contains(&request.spec.signer_name.as_str())
        && conditions.is_none_or(Vec::is_empty)
}

impl Approver {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        // A Node that the cache lacks would be free for any new machine to claim.
        let mut changes = self.nodes.changes();
        while !self.nodes.is_live() {
            changes.next().await;
        }
        let Some(request) = self
            .requests
            .find(&key)
            .filter(|request| is_pending(request))
        else {
            self.refused.lock().remove(&key);
            return Ok(Next::Idle);
        };
        let machines = self.machines.in_namespace(&self.namespace);
        let machines: Vec<_> = machines.iter().map(Arc::as_ref).collect();
        match review(&request.spec, &machines, |node| {
            self.nodes.get("", node).is_some()
        }) {
            Ok(machine) => {
                let approved = json!({
                    "type": "Approved",
                    "status": "True",
                    "reason": "MatchesMachine",
                    "message": format!("hostel matched the request to Machine {machine}"),
                });
                // The version keeps the approval from landing on another request of the same name.
                let patch = json!({
                    "metadata": {"resourceVersion": request.resource_version()},
                    "status": {"conditions": [approved]},
                });
                self.guest
                    .patch_subresource(&*request, "approval", patch)
                    .await?;
                Ok(Next::Idle)
            }
            Err(refusal) => Ok(self.explain(key, &request, &refusal)),
        }
    }

    /// Records one event on a request that has stayed refused.
    fn explain(
        &self,
        key: ObjectKey,
        request: &CertificateSigningRequest,
        refusal: &Refusal,
    ) -> Next {
        let mut refused = self.refused.lock();
        let since = refused
            .entry(key)
            .or_insert_with(|| Some(tokio::time::Instant::now()));
        if let Some(left) = since.and_then(|since| EXPLAIN_AFTER.checked_sub(since.elapsed())) {
            return Next::After(left);
        }
        if since.take().is_some() {
            self.guest.event(
                request,
                Severity::Warning,
                "NotApproved",
                refusal.to_string(),
            );
        }
        // A stale Node of that name may be removed, which wakes nothing here.
        if *refusal == Refusal::NotJoining {
            Next::After(EXPLAIN_AFTER)
        } else {
            Next::Idle
        }
    }
}
