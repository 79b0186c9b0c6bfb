//! Approves kubelets' certificate requests in every hosted cluster.
//!
//! A request that matches no Machine stays pending and is never denied: its Machine may not know
//! its addresses yet, and an administrator may want to approve it by hand.

mod members;
mod obstacles;
pub(crate) mod review;

use std::collections::HashMap;
use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_reconcile::{
    Cache, Connection, Controller, Guest, Next, ObjectKey, Queue, Result, Severity,
};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;

use self::members::Members;
pub use self::obstacles::Obstacles;
use self::review::{CLIENT_SIGNER, Refusal, SERVING_SIGNER, node_name, review};
use crate::machine::node::expected_name;
use crate::world::{FEW_WORKERS, World};

/// The Machine of a request that comes early is at most a few writes behind.
const EXPLAIN_AFTER: std::time::Duration = std::time::Duration::from_secs(5);

struct Approver {
    guest: Connection,
    namespace: String,
    machines: Cache<Machine>,
    nodes: Cache<Node>,
    requests: Cache<CertificateSigningRequest>,
    obstacles: Obstacles,
    members: Members,
    /// When each request was first found refused or unsigned, until that has been explained.
    waiting: Mutex<HashMap<ObjectKey, Option<tokio::time::Instant>>>,
}

pub async fn run(world: &World, obstacles: &Obstacles) {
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
            pending.for_each(|request| queue.push(ObjectKey::of(&**request), "Machine"));
        }
    });
    let serve = |guest: Guest| {
        let has_pod_network = world
            .clusters
            .find(&guest.key)
            .is_some_and(|it| it.spec.has_own_pod_network());
        let approver = Approver {
            members: Members::new(
                &guest.connection,
                &guest.control_plane_namespace,
                &world.machines,
                has_pod_network,
            ),
            namespace: guest.control_plane_namespace,
            machines: world.machines.clone(),
            nodes: guest.connection.cache(),
            requests: guest.connection.cache(),
            guest: guest.connection,
            obstacles: obstacles.clone(),
            waiting: Mutex::default(),
        };
        let queue = Queue::new("csr");
        let controller = Controller::on(queue.clone())
            .reconciles(&approver.requests)
            .workers(FEW_WORKERS);
        let mut queues = queues.lock();
        queues.retain(|namespace, _| world.guests.in_namespace(namespace).is_some());
        queues.insert(
            approver.namespace.clone(),
            (queue.clone(), approver.requests.clone()),
        );
        async move {
            let approver = &approver;
            tokio::join!(
                controller.run(|key| approver.reconcile(key)),
                approver.members.run()
            );
        }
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

fn lacks_certificate(request: &CertificateSigningRequest) -> bool {
    [CLIENT_SIGNER, SERVING_SIGNER].contains(&request.spec.signer_name.as_str())
        && (request.status.as_ref()).is_none_or(|status| status.certificate.is_none())
}

/// Why a request that is no longer pending has no certificate.
fn why_unsigned(request: &CertificateSigningRequest) -> String {
    let mut conditions = (request.status.iter()).flat_map(|it| it.conditions.iter().flatten());
    match conditions.find(|condition| ["Denied", "Failed"].contains(&condition.type_.as_str())) {
        Some(end) => {
            let why = end.message.as_deref().unwrap_or_default();
            format!("is {}: {why}", end.type_)
        }
        None => {
            "is approved, but the cluster's kube-controller-manager has not signed it".to_owned()
        }
    }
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
            .filter(|request| lacks_certificate(request))
        else {
            self.waiting.lock().remove(&key);
            self.obstacles.clear(&self.namespace, &key.name);
            return Ok(Next::Idle);
        };
        if !is_pending(&request) {
            if let Err(left) = self.has_waited(key) {
                return Ok(Next::After(left));
            }
            self.tell_machine(&request, &why_unsigned(&request));
            return Ok(Next::Idle);
        }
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
                let approval = async {
                    self.members
                        .admit(&node_name(&request.spec).unwrap_or_default())
                        .await?;
                    self.guest
                        .patch_subresource(&*request, "approval", patch)
                        .await
                };
                approval.await.inspect_err(|error| {
                    if !error.is_conflict() {
                        let state = format!("cannot be approved: {}", error.message);
                        self.tell_machine(&request, &state);
                    }
                })?;
                self.waiting.lock().remove(&key);
                Ok(Next::Idle)
            }
            Err(refusal) => Ok(self.explain(key, &request, &refusal)),
        }
    }

    /// Whether this is the first call after [`EXPLAIN_AFTER`]. The error is the time left until then.
    fn has_waited(&self, key: ObjectKey) -> Result<bool, std::time::Duration> {
        let mut waiting = self.waiting.lock();
        let since = waiting
            .entry(key)
            .or_insert_with(|| Some(tokio::time::Instant::now()));
        match since.and_then(|since| EXPLAIN_AFTER.checked_sub(since.elapsed())) {
            Some(left) => Err(left),
            None => Ok(since.take().is_some()),
        }
    }

    /// Only a client certificate keeps a Node from joining.
    fn tell_machine(&self, request: &CertificateSigningRequest, state: &str) {
        let node = node_name(&request.spec).filter(|_| request.spec.signer_name == CLIENT_SIGNER);
        let Some(node) = node else { return };
        for machine in self.machines.in_namespace(&self.namespace) {
            if machine.node_name().is_none() && expected_name(&machine) == Some(&node) {
                (self.obstacles).note(ObjectKey::of(&*machine), &request.name_any(), state);
            }
        }
    }

    /// Records one event on a request that has stayed refused.
    fn explain(
        &self,
        key: ObjectKey,
        request: &CertificateSigningRequest,
        refusal: &Refusal,
    ) -> Next {
        let is_news = match self.has_waited(key) {
            Ok(is_news) => is_news,
            Err(left) => return Next::After(left),
        };
        self.tell_machine(request, &format!("is not approved: {refusal}"));
        if is_news {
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
