//! Putting the operator on a cluster that hostel does not host.

use hostel_api::numa;
use hostel_reconcile::{Connection, Object};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, ServiceAccount},
    rbac::v1::{ClusterRole, PolicyRule, Role, RoleBinding},
};
use kube::ResourceExt;
use serde_json::{Value, json, to_value};

use crate::{
    Error,
    objects::{RBAC, Site, TOPOLOGIES, TOPOLOGY_GROUP, confined, rule},
    operator::access,
    scheduler,
};

/// Of the operator's Deployment, account and roles.
pub const NAME: &str = "hostel-numa-operator";
const API_GROUP: &str = "nodetopology.openshift.io";
const METRICS_PORT: u16 = 8080;
const APPLY: &str = "get create patch";

/// Creates the definitions and the namespace, if they are missing. What exists may be another's, and stays as it is.
pub async fn prepare(cluster: &Connection, namespace: &str) -> Result<(), Error> {
    for crd in numa::crds() {
        create_missing(cluster, &crd).await?;
    }
    create_missing(cluster, &own_namespace(namespace)?).await
}

async fn create_missing<K: Object>(cluster: &Connection, object: &K) -> Result<(), Error> {
    if cluster.get::<K>("", &object.name_any()).await?.is_none() {
        cluster.create(object).await?;
    }
    Ok(())
}

/// All that runs `image` with `args` in `namespace`, in the order to apply it.
pub fn manifests(namespace: &str, image: &str, args: &[String]) -> Result<Vec<Value>, Error> {
    let site = Site {
        namespace,
        owner: None,
    };
    let labels = json!({"app.kubernetes.io/name": NAME});
    let service = [
        format!("--lease={namespace}/{NAME}"),
        format!("--metrics-address=0.0.0.0:{METRICS_PORT}"),
    ];
    let deployment = json!({"spec": {
        "replicas": 1,

        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": {
            "serviceAccountName": NAME,
            "securityContext": {"runAsNonRoot": true},
            "containers": [{
                "name": "operator",
                "image": image,
                "args": ([args, &service].concat()),
                "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
                "readinessProbe": {"httpGet": {"path": "/readyz", "port": METRICS_PORT}},
                "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
                "securityContext": confined(),
            }],
        }},
    }});
    let mut objects = numa::crds()
        .iter()
        .map(to_value)
        .collect::<Result<Vec<_>, _>>()?;
    objects.extend([
        to_value(own_namespace(namespace)?)?,
        to_value(site.namespaced::<ServiceAccount>(NAME, json!({}))?)?,
        to_value(
            site.cluster_wide::<ClusterRole>(NAME, json!({"rules": cluster_rules(namespace)}))?,
        )?,
        to_value(site.cluster_binding(NAME, NAME, NAME)?)?,
        to_value(site.namespaced::<Role>(NAME, json!({"rules": namespace_rules()}))?)?,
        to_value(site.namespaced::<RoleBinding>(NAME, site.binding("Role", NAME, NAME))?)?,
        to_value(site.namespaced::<Deployment>(NAME, deployment)?)?,
    ]);
    Ok(objects)
}

fn own_namespace(namespace: &str) -> serde_json::Result<Namespace> {
    let mut object: Namespace = Site {
        namespace,
        owner: None,
    }
    .cluster_wide(namespace, json!({}))?;
    // No lower level admits the exporter's host paths.
    object.labels_mut().insert(
        "pod-security.kubernetes.io/enforce".to_owned(),
        "privileged".to_owned(),
    );
    Ok(object)
}

/// These include the rules that it hands on, since nobody may grant what they lack.
fn cluster_rules(namespace: &str) -> Vec<PolicyRule> {
    let definitions = Vec::from_iter(numa::crds().iter().map(ResourceExt::name_any)).join(" ");
    let bindings = scheduler::BINDINGS.map(|(binding, _)| binding).join(" ");
    let bound = scheduler::BINDINGS.map(|(_, role)| role).join(" ");
    let own = vec![
        rule(
            API_GROUP,
            "numaresourcesoperators numaresourcesschedulers",
            "list watch",
            "",
        ),
        rule(
            API_GROUP,
            "numaresourcesoperators/status numaresourcesschedulers/status",
            "patch",
            "",
        ),
        rule(TOPOLOGY_GROUP, TOPOLOGIES, "delete", ""),
        rule("", "nodes configmaps", "list watch", ""),
        rule("", "namespaces", "get", namespace),
        rule(
            "apiextensions.k8s.io",
            "customresourcedefinitions",
            "get",
            &definitions,
        ),
        rule("config.openshift.io", "infrastructures", "get", "cluster"),
        rule(
            "machineconfiguration.openshift.io",
            "machineconfigpools kubeletconfigs",
            "list watch",
            "",
        ),
        rule(
            "admissionregistration.k8s.io",
            "validatingadmissionpolicies validatingadmissionpolicybindings",
            APPLY,
            access::NAME,
        ),
        rule(
            RBAC,
            "clusterroles clusterrolebindings",
            APPLY,
            &format!("{} {bindings}", access::NAME),
        ),
        rule(RBAC, "clusterroles", "bind", &bound),
        rule(RBAC, "rolebindings", APPLY, scheduler::CLIENTS_BINDING.0),
        rule(RBAC, "roles", "bind", scheduler::CLIENTS_BINDING.1),
    ];
    [own, access::cluster_rules(), scheduler::cluster_rules()].concat()
}

fn namespace_rules() -> Vec<PolicyRule> {
    let own = vec![
        rule("", "configmaps", "get create patch delete", ""),
        rule("", "serviceaccounts", APPLY, ""),
        rule("coordination.k8s.io", "leases", "get patch", NAME),
        rule(
            "apps",
            "daemonsets deployments",
            "get list watch create patch delete",
            "",
        ),
        rule(
            RBAC,
            "roles rolebindings",
            APPLY,
            &format!("{} {}", access::NAME, scheduler::NAME),
        ),
    ];
    [own, access::namespace_rules(), scheduler::namespace_rules()].concat()
}
