//! Nodes that cannot join, and what their pool and `hostel status` say about it.

use std::{fs, path::PathBuf};

use hostel_api::names::bootstrap_group;
use hostel_testkit::eventually;
use serde_json::json;

use super::Site;
use crate::harness::walk;

/// Installs an admission policy that refuses the writes to `resource` for which `refused` holds,
/// and waits until it is in force.
async fn refuse(site: &Site<'_>, name: &str, resource: &str, refused: &str) {
    let rule = |resource| json!({"apiGroups": ["*"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": [resource]});
    let is_probe = format!("object.metadata.?name.orValue('') == 'probe-{name}'");
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule(resource), rule("serviceaccounts")]},
        "validations": [{
            "expression": format!("request.resource.resource == 'serviceaccounts' ? !({is_probe}) : !({refused})"),
            "message": format!("{name} is not welcome"),
        }],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    for (kind, spec) in [("Policy", policy), ("PolicyBinding", binding)] {
        let object = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("ValidatingAdmission{kind}"),
            "metadata": {"name": name}, "spec": spec,
        });
        site.guest.apply(object).await;
    }
    let probe = format!("create serviceaccount probe-{name} --dry-run=server");
    eventually("the policy to be in force", || async {
        let refusal = site.guest.kubectl(&probe).await.stderr;
        refusal.contains("is not welcome").then_some(())
    })
    .await;
}

/// Waits until the pool quotes the policy that [`refuse`] named after it, and removes the policy.
async fn admit(site: &Site<'_>, pool: &str) {
    site.shows(pool, &format!("{pool} is not welcome")).await;
    let delete = format!("delete validatingadmissionpolicybinding {pool}");
    site.guest.kubectl(&delete).await.ok();
}

pub async fn a_policy_refuses_the_node(site: &Site<'_>) {
    let of_pool = "object.metadata.name.startsWith('barred')";
    refuse(site, "barred", "nodes", of_pool).await;
    site.pool("barred", "Replace", json!({})).await;
    admit(site, "barred").await;
    site.node_of("barred").await;
}

pub async fn a_policy_refuses_the_approval(site: &Site<'_>) {
    let of_pool = format!("'{}' in object.spec.groups", bootstrap_group("unsigned"));
    refuse(
        site,
        "unsigned",
        "certificatesigningrequests/approval",
        &of_pool,
    )
    .await;
    site.pool("unsigned", "Replace", json!({})).await;
    admit(site, "unsigned").await;
    site.node_of("unsigned").await;
}

/// Only a node knows which CPUs it has.
pub async fn a_real_kubelet_fails_and_is_then_refused(site: &Site<'_>) {
    let config = site
        .kubelet_config("cpus", json!({"reservedSystemCPUs": "1000"}))
        .await;
    let spec = json!({"platform": {"type": "Local"}, "config": config});
    site.pool("cpus", "Replace", spec).await;
    site.shows("cpus", "is not a subset of online-cpus").await;

    refuse(
        site,
        "cpus",
        "nodes",
        "object.metadata.name.startsWith('cpus')",
    )
    .await;
    site.edit("cpus", json!({"config": null})).await;
    admit(site, "cpus").await;
    site.node_of("cpus").await;
}

/// The pool has its one available node throughout, which must not be taken for all being well.
pub async fn a_rollouts_new_host_fails(site: &Site<'_>) {
    site.pool("stuck", "Replace", json!({})).await;
    let old = site.node_of("stuck").await;
    let is_new = format!("object.metadata.name != '{old}'");
    refuse(site, "stuck", "nodes", &is_new).await;
    let config = site.kubelet_config("dense", json!({"maxPods": 50})).await;
    site.edit("stuck", json!({"config": config})).await;
    let disks = site.host.home.path().join("simulated");
    let disk = eventually("the new host", || async {
        let is_new = |disk: &PathBuf| {
            disk.extension().is_some_and(|it| it == "json")
                && fs::read_to_string(disk).is_ok_and(|text| !text.contains(&old))
        };
        let has_hosts = "get machines -n clusters-demo -o jsonpath={..providerID}";
        let hosts = site.management.kubectl(has_hosts).await.ok();
        (hosts.matches("simulated://").count() == 2)
            .then(|| walk(&disks, 1).into_iter().find(is_new))?
    });
    let disk = disk.await;
    site.host.hostel("down").await.ok();
    fs::remove_file(disk).unwrap();
    site.host.up("--empty").await;

    let ready = r#"get nodepool stuck -o jsonpath={.status.conditions[?(@.type=="Ready")]}"#;
    eventually("the pool to name its stuck Machine", || async {
        let ready = site.management.kubectl(ready).await.stdout;
        (ready.contains("MachineStuck") && ready.contains("is gone")).then_some(())
    })
    .await;
    let status = site.host.hostel("status").await.ok();
    assert!(!status.contains("pool stuck  Ready"), "{status}");
    assert!(site.node(&old).await.is_some());
}
