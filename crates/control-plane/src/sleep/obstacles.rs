//! What in a hosted cluster would lose data, or keep it from waking, if its nodes were removed.

use hostel_api::keys::NODE_MACHINE;
use hostel_reconcile::{Connection, Filter, Object, ObjectKey, quote};
use k8s_openapi::api::{
    admissionregistration::v1::{
        MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhookConfiguration,
        WebhookClientConfig,
    },
    batch::v1::CronJob,
    core::v1::{Node, PersistentVolume},
    policy::v1::PodDisruptionBudget,
};
use kube::ResourceExt;

const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The local mode keeps these on the management machine.
const OUTLIVES_NODES: &str = "hostel.dev/local";
const WEBHOOK: &str =
    "fails closed and is served from the cluster's own nodes, so they could not come back";

/// A cluster that nobody has asked to sleep also stays awake for its CronJobs.
pub(crate) async fn obstacles(guest: &Connection, is_asked: bool) -> Vec<String> {
    let (volumes, nodes, budgets, validating, mutating, jobs) = tokio::join!(
        find(guest, is_on_a_node, "keeps its data on a node"),
        find(
            guest,
            |it: &Node| !it.annotations().contains_key(NODE_MACHINE),
            "is no Machine's, so hostel cannot bring it back"
        ),
        find(
            guest,
            keeps_pods,
            "would hold up the last drain; scale its workload to 0"
        ),
        find(
            guest,
            |it: &ValidatingWebhookConfiguration| it
                .webhooks
                .iter()
                .flatten()
                .any(|it| bars_nodes(&it.failure_policy, &it.client_config, &it.rules)),
            WEBHOOK
        ),
        find(
            guest,
            |it: &MutatingWebhookConfiguration| it.webhooks.iter().flatten().any(|it| bars_nodes(
                &it.failure_policy,
                &it.client_config,
                &it.rules
            )),
            WEBHOOK
        ),
        find(
            guest,
            |it: &CronJob| !is_asked && serde_json::json!(it.spec)["suspend"] != true,
            "would miss its runs"
        ),
    );
    [volumes, nodes, budgets, validating, mutating, jobs].concat()
}

async fn find<K: Object>(
    guest: &Connection,
    is_obstacle: impl Fn(&K) -> bool,
    why: &str,
) -> Vec<String> {
    match guest.list::<K>(Filter::default()).await {
        Ok(all) => {
            let name = |it: &K| {
                format!(
                    "{} {} {why}",
                    K::kind(&()),
                    quote(&ObjectKey::of(it).to_string())
                )
            };
            all.iter().filter(|it| is_obstacle(it)).map(name).collect()
        }
        Err(error) => vec![quote(&error.to_string())],
    }
}

fn is_on_a_node(volume: &PersistentVolume) -> bool {
    let Some(spec) = &volume.spec else {
        return false;
    };
    let terms = spec
        .node_affinity
        .iter()
        .flat_map(|it| &it.required)
        .flat_map(|it| &it.node_selector_terms);
    // Drivers of node-local storage pin a volume by a key of their own that ends so.
    let is_pinned = terms
        .flat_map(|it| it.match_expressions.iter().flatten())
        .any(|it| {
            ["hostname", "nodename", "/node"]
                .iter()
                .any(|end| it.key.ends_with(end))
        });
    (spec.local.is_some() || spec.host_path.is_some() || is_pinned)
        && volume
            .annotations()
            .get(PROVISIONED_BY)
            .is_none_or(|it| it != OUTLIVES_NODES)
}

fn keeps_pods(budget: &PodDisruptionBudget) -> bool {
    budget
        .status
        .as_ref()
        .is_some_and(|it| it.current_healthy > 0 && it.desired_healthy > 0)
}

/// Nodes and their pods need only Kubernetes' own kinds, so a webhook for custom ones does no harm.
fn bars_nodes(
    failure_policy: &Option<String>,
    client: &WebhookClientConfig,
    rules: &Option<Vec<RuleWithOperations>>,
) -> bool {
    let mut groups = rules
        .iter()
        .flatten()
        .flat_map(|it| it.api_groups.iter().flatten());
    failure_policy.as_deref() != Some("Ignore")
        && client.service.is_some()
        && groups.any(|group| !group.contains('.') || group.ends_with(".k8s.io"))
}
