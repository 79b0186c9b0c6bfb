//! What hostel installs in every hosted cluster: its CRDs, the roles that nodes need, and DNS.

mod dns;

use futures::future::{BoxFuture, FutureExt, try_join_all};
use hostel_api::keys::{MANAGED_BY, SYSTEM_NAMESPACE, TUNING_NAMESPACE};
use hostel_reconcile::{Connection, Object, Result};
use k8s_openapi::api::{
    core::v1 as core,
    rbac::v1::{ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject},
};
use kube::api::ObjectMeta;

use crate::{CONTROLLER, Settings, api_server, keys::KUBELET_CLIENT};

/// Requests that run at once each take a TLS connection, which the client then keeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rollout {
    AllAtOnce,
    OneByOne,
}

pub(crate) async fn install(
    guest: &Connection,
    settings: &Settings,
    dns_image: &str,
    rollout: Rollout,
) -> Result<()> {
    let bindings = [
        binding(
            "hostel:node-bootstrap",
            "system:node-bootstrapper",
            "Group",
            "system:bootstrappers",
        ),
        // kube-proxy and the agent's route table run under the kubelet's identity.
        binding(
            "hostel:node-proxy",
            "system:node-proxier",
            "Group",
            "system:nodes",
        ),
        binding(
            "hostel:kubelet-api",
            "system:kubelet-api-admin",
            "User",
            KUBELET_CLIENT,
        ),
        binding(
            "hostel:coredns",
            "hostel:coredns",
            "User",
            "system:serviceaccount:kube-system:coredns",
        ),
    ];
    let namespaces = [SYSTEM_NAMESPACE, TUNING_NAMESPACE].map(|name| core::Namespace {
        metadata: metadata(None, name),
        ..Default::default()
    });
    let crds = hostel_api::crds::hosted().into_iter();
    let crds = crds.map(|crd| api_server::install_crds(guest, vec![crd]).boxed());
    let mut steps: Vec<_> = crds.collect();
    steps.extend(bindings.map(|binding| ensure(guest, binding)));
    let [system, tuning] = namespaces;
    steps.push(ensure(guest, tuning));
    steps.push(Box::pin(async move {
        guest.ensure(&system).await?;
        let (role, binding) = problem_reporting();
        guest.ensure(&role).await?;
        guest.ensure(&binding).await.map(drop)
    }));
    steps.extend(dns::steps(guest, settings, dns_image));
    if rollout == Rollout::AllAtOnce {
        return try_join_all(steps).await.map(drop);
    }
    let mut outcome = Ok(());
    for step in steps {
        outcome = outcome.and(step.await);
    }
    outcome
}

fn ensure<K: Object>(guest: &Connection, object: K) -> BoxFuture<'_, Result<()>> {
    Box::pin(async move { guest.ensure(&object).await.map(drop) })
}

pub(crate) fn metadata(namespace: Option<&str>, name: &str) -> ObjectMeta {
    ObjectMeta {
        namespace: namespace.map(str::to_owned),
        name: Some(name.to_owned()),
        labels: Some([(MANAGED_BY.to_owned(), CONTROLLER.to_owned())].into()),
        ..ObjectMeta::default()
    }
}

fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|item| (*item).to_owned()).collect()
}

fn binding(name: &str, role: &str, kind: &str, subject: &str) -> ClusterRoleBinding {
    let api_group = "rbac.authorization.k8s.io".to_owned();
    ClusterRoleBinding {
        metadata: metadata(None, name),
        subjects: Some(vec![Subject {
            api_group: Some(api_group.clone()),
            kind: kind.to_owned(),
            name: subject.to_owned(),
            namespace: None,
        }]),
        role_ref: RoleRef {
            api_group,
            kind: "ClusterRole".to_owned(),
            name: role.to_owned(),
        },
    }
}

/// Lets a machine that has only its bootstrap token say why it cannot join.
fn problem_reporting() -> (Role, RoleBinding) {
    const NAME: &str = "hostel:node-problems";
    let role = Role {
        metadata: metadata(Some(SYSTEM_NAMESPACE), NAME),
        rules: Some(vec![PolicyRule {
            api_groups: Some(strings(&[""])),
            resources: Some(strings(&["events"])),
            verbs: strings(&["create", "patch"]),
            ..PolicyRule::default()
        }]),
    };
    let ClusterRoleBinding {
        subjects, role_ref, ..
    } = binding(NAME, NAME, "Group", "system:bootstrappers");
    let binding = RoleBinding {
        metadata: role.metadata.clone(),
        subjects,
        role_ref: RoleRef {
            kind: "Role".to_owned(),
            ..role_ref
        },
    };
    (role, binding)
}
