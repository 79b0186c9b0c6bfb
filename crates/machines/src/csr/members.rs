//! Which nodes belong to a cluster. A node's certificate cannot be revoked, so what it must lose
//! with its Machine is given by name, in RBAC, and not to the group of all nodes.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use hostel_api::capi::Machine;
use hostel_reconcile::{Cache, Connection, Result, rbac};
use k8s_openapi::api::{admissionregistration::v1 as admission, core::v1::Node};
use kube::{ResourceExt, api::ObjectMeta};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use crate::{machine::node::expected_name, objects::is_deleting};

const MANAGER: &str = "machines";
/// The role, its binding and the admission policy by which a node may create its Node.
const REGISTRATION: &str = "hostel:node-registration";
/// The role and binding by which a node reads what NetworkPolicies are enforced from.
const POLICY_READER: &str = "hostel:network-policy";
/// Objects that were edited or deleted are put back after this.
const RESYNC: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
/// Each write lists every node, so a large cluster's changes are gathered for longer.
const PAUSE_PER_NODE: Duration = Duration::from_millis(2);

#[derive(Default, PartialEq)]
struct Names {
    of_machines: BTreeSet<String>,
    /// With the Nodes that an administrator has admitted, or whose Machine is lost.
    all: BTreeSet<String>,
}

pub(super) struct Members {
    guest: Connection,
    namespace: String,
    machines: Cache<Machine>,
    nodes: Cache<Node>,
    has_pod_network: bool,
    written: Mutex<Option<(Names, Instant)>>,
}

impl Members {
    pub fn new(
        guest: &Connection,
        namespace: &str,
        machines: &Cache<Machine>,
        has_pod_network: bool,
    ) -> Self {
        Self {
            guest: guest.clone(),
            namespace: namespace.to_owned(),
            machines: machines.clone(),
            nodes: guest.cache(),
            has_pod_network,
            written: Mutex::default(),
        }
    }

    /// Returns once the Machine's node may register, so that its kubelet's first attempt succeeds.
    pub async fn admit(&self, node: &str) -> Result<()> {
        let written = self.written.lock().await;
        let is_admitted =
            (written.as_ref()).is_some_and(|(names, _)| names.of_machines.contains(node));
        drop(written);
        if is_admitted {
            Ok(())
        } else {
            self.sync().await.map(drop)
        }
    }

    pub async fn run(&self) -> Infallible {
        let (mut machines, mut nodes) = (
            self.machines.changes_in(&self.namespace),
            self.nodes.changes(),
        );
        self.nodes.ready().await;
        loop {
            match self.sync().await {
                Ok(count) => sleep(PAUSE_PER_NODE * count).await,
                Err(error) => {
                    tracing::debug!("{}: {error}", self.namespace);
                    sleep(RETRY).await;
                    continue;
                }
            }
            let changed = async {
                tokio::select! {
                    () = machines.next() => {}
                    () = nodes.next() => {}
                }
            };
            timeout(RESYNC, changed).await.ok();
        }
    }

    fn names(&self) -> Names {
        let machines = self.machines.in_namespace(&self.namespace);
        let staying = machines
            .iter()
            .map(Arc::as_ref)
            .filter(|it| !is_deleting(*it));
        let of_machines = BTreeSet::from_iter(staying.filter_map(expected_name).map(str::to_owned));
        let mut all = of_machines.clone();
        all.extend(self.nodes.all().iter().map(|node| node.name_any()));
        Names { of_machines, all }
    }

    /// Returns the number of nodes.
    async fn sync(&self) -> Result<u32> {
        let mut written = self.written.lock().await;
        let names = self.names();
        let count = names.all.len().try_into().unwrap_or(u32::MAX);
        let checked = written
            .as_ref()
            .map(|it| it.1)
            .filter(|at| at.elapsed() < RESYNC);
        if checked.is_some() && written.as_ref().is_some_and(|it| it.0 == names) {
            return Ok(count);
        }
        self.bind(REGISTRATION, &names.of_machines).await?;
        if self.has_pod_network {
            self.bind(POLICY_READER, &names.all).await?;
        }
        if checked.is_none() {
            self.install().await?;
        }
        *written = Some((names, checked.unwrap_or_else(Instant::now)));
        Ok(count)
    }

    async fn bind(&self, role: &str, nodes: &BTreeSet<String>) -> Result<()> {
        let users = nodes
            .iter()
            .map(|name| rbac::user(&format!("system:node:{name}")));
        let binding = rbac::cluster_binding(metadata(role), role, users.collect());
        self.guest.ensure(&binding).await.map(drop)
    }

    async fn install(&self) -> Result<()> {
        let reading = vec![
            rbac::rule("", "namespaces pods", "list watch"),
            rbac::rule("networking.k8s.io", "networkpolicies", "list watch"),
        ];
        let registering = vec![rbac::rule("hostel.dev", "nodes", "register")];
        for (name, rules) in [(POLICY_READER, reading), (REGISTRATION, registering)] {
            self.guest
                .ensure(&rbac::cluster_role(metadata(name), rules))
                .await?;
        }
        let (policy, binding) = registration_policy();
        self.guest.ensure(&policy).await?;
        self.guest.ensure(&binding).await.map(drop)
    }
}

fn metadata(name: &str) -> ObjectMeta {
    rbac::metadata(MANAGER, None, name)
}

/// The Node authorizer lets any node create its Node, and RBAC cannot take a right away.
fn registration_policy() -> (
    admission::ValidatingAdmissionPolicy,
    admission::ValidatingAdmissionPolicyBinding,
) {
    let name = REGISTRATION.replace(':', "-");
    let one = |text: &str| Some(vec![text.to_owned()]);
    let rule = admission::NamedRuleWithOperations {
        api_groups: one(""),
        api_versions: one("v1"),
        operations: one("CREATE"),
        resources: one("nodes"),
        ..Default::default()
    };
    let validation = admission::Validation {
        expression: "!('system:nodes' in request.userInfo.groups) || \
            authorizer.group('hostel.dev').resource('nodes').check('register').allowed()"
            .to_owned(),
        message: Some("no Machine has this node's name".to_owned()),
        reason: Some("Forbidden".to_owned()),
        message_expression: None,
    };
    let policy = admission::ValidatingAdmissionPolicy {
        metadata: metadata(&name),
        spec: Some(admission::ValidatingAdmissionPolicySpec {
            match_constraints: Some(admission::MatchResources {
                resource_rules: Some(vec![rule]),
                ..Default::default()
            }),
            validations: Some(vec![validation]),
            ..Default::default()
        }),
        status: None,
    };
    let binding = admission::ValidatingAdmissionPolicyBinding {
        metadata: metadata(&name),
        spec: Some(admission::ValidatingAdmissionPolicyBindingSpec {
            policy_name: Some(name),
            validation_actions: one("Deny"),
            ..Default::default()
        }),
    };
    (policy, binding)
}
