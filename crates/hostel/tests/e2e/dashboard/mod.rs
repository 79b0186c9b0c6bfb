//! The dashboard, over HTTP and in a browser.

mod browser;

use hostel_testkit::{ApiServer, eventually};
use k8s_openapi::api::core::v1::{Node, Secret};
use serde_json::json;

use self::browser::{Browser, Dashboard, client};
use crate::{
    harness::{Host, Site, program_under_test},
    workload::patch,
};

const ENTER: &str = "\u{e007}";
const HOSTILE: &str =
    "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script>";

#[tokio::test]
async fn it_answers_only_its_own_address_with_the_token_and_says_what_a_user_lacks() {
    let (server, directory) = (ApiServer::shared().await, tempfile::tempdir().unwrap());
    let kubeconfig = directory.path().join("kubeconfig");
    std::fs::write(&kubeconfig, server.kubeconfig_as("visitor", &[])).unwrap();
    let mut command = tokio::process::Command::new(program_under_test());
    command
        .env("KUBECONFIG", kubeconfig)
        .env("HOSTEL_HOME", directory.path().join("home"));
    let (dashboard, client) = (Dashboard::start(command).await, client());
    let (url, origin) = (dashboard.url("/"), &dashboard.origin);
    assert!(origin.starts_with("http://127.0.0.1:"));
    for (request, code) in [
        (client.get(&url), 200),
        (client.get(&url).header("origin", origin), 200),
        (client.get(origin), 401),
        (client.get(format!("{origin}/assets/other")), 401),
        (client.post(format!("{origin}/plan?token=guessed")), 401),
        (client.get(&url).header("host", "rebound.example"), 403),
        (
            client
                .post(dashboard.url("/plan"))
                .header("origin", "http://127.0.0.1:1"),
            403,
        ),
        (client.delete(&url), 405),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), code, "{}", response.url());
        assert!(
            response.headers()["content-security-policy"]
                .to_str()
                .unwrap()
                .starts_with("default-src 'none'")
        );
    }
    eventually("the refusal to be explained", || async {
        let page = client.get(&url).send().await.ok()?.text().await.ok()?;
        (page.contains("forbidden") && page.contains("hostel dashboard -n NAMESPACE")).then_some(())
    })
    .await;
}

fn request(name: &str, pods: u32) -> serde_json::Value {
    let container =
        json!({"name": "train", "image": "any", "resources": {"limits": {"nvidia.com/gpu": 4}}});
    json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": {"spec": {"containers": [container]}}},
        {
            "apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name},
            "spec": {"provisioningClassName": "atomic.hostel.dev", "podSets": [{"podTemplateRef": {"name": name}, "count": pods}]},
        },
    ]})
}

async fn a_stuck_rollout_is_explained_and_followed_to_its_end(
    site: &Site<'_>,
    dashboard: &Dashboard,
    browser: &Browser,
) {
    site.guest
        .kubectl("create deployment web --image any")
        .await
        .ok();
    site.guest
        .kubectl("rollout status deployment/web --timeout 2m")
        .await
        .ok();
    site.guest
        .kubectl("create poddisruptionbudget web-budget --selector app=web --min-available 1")
        .await
        .ok();
    let mut pool = crate::simulated::pool("demo", 4, "Replace");
    pool["spec"]["config"] = json!([{"name": "motd"}]);
    let file = json!({"path": "/etc/motd", "contents": {"source": "data:,hunter2"}});
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "motd"},
        "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}}},
    });
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "motd"}, "data": {"config": config.to_string()}});
    let change = json!({"apiVersion": "v1", "kind": "List", "items": [map, pool]});

    browser.open(&dashboard.url("/plan")).await;
    browser.type_into("textarea", &change.to_string()).await;
    browser.type_into("#plan button", ENTER).await;
    assert!(
        browser
            .shows("4 in 4 waves")
            .await
            .contains("file /etc/motd added")
    );
    browser.check_looks("plan").await;

    browser.open(&dashboard.url("/")).await;
    browser.shows("demo").await;
    browser
        .type_into("a[href^='/clusters/clusters/demo']", ENTER)
        .await;
    browser.shows("kube-apiserver").await;
    browser
        .type_into("a[href^='/pools/clusters/demo']", ENTER)
        .await;
    browser
        .shows("4 of 4 machines are ready on the target revision")
        .await;
    site.management.apply(change).await;
    let page = browser.shows("web-budget").await;
    assert!(
        page.contains("file /etc/motd added")
            && page.contains("outdated")
            && !page.contains("hunter2"),
        "{page}"
    );
    browser.check_looks("pool").await;
    site.guest
        .kubectl("delete poddisruptionbudget web-budget")
        .await
        .ok();
    browser
        .shows("4 of 4 machines are ready on the target revision")
        .await;
}

async fn a_node_shows_its_zones_and_its_words_as_text(
    site: &Site<'_>,
    dashboard: &Dashboard,
    browser: &Browser,
) {
    site.management
        .apply(include_str!("../../../../../examples/tuning-sysctl.yaml"))
        .await;
    let mut pool = crate::simulated::pool("tuned", 1, "Replace");
    pool["spec"]["platform"]["local"]["instanceType"] = json!("g4dn.12xlarge");
    pool["spec"]["tuningConfig"] = json!([{"name": "sysctl"}]);
    site.management.apply(pool).await;
    site.management.settled_pool("tuned", 1).await;
    let name = site
        .guest
        .ready_nodes(5)
        .await
        .into_iter()
        .find(|it| it.starts_with("tuned"))
        .unwrap();
    let amounts = |name, capacity, allocatable, available| json!({"name": name, "capacity": capacity, "allocatable": allocatable, "available": available});
    let zone = |name, cpus, gpus| {
        let resources = [
            amounts("cpu", "24", "22", cpus),
            amounts("memory", "96Gi", "94Gi", "60Gi"),
            amounts("hugepages-1Gi", "8Gi", "8Gi", "2Gi"),
            amounts("nvidia.com/gpu", "2", "2", gpus),
        ];
        json!({"name": name, "type": "Node", "resources": resources})
    };
    let zones = [zone("node-0", "6", "0"), zone("node-1", "18", "1")];
    site.guest.apply(json!({"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology", "metadata": {"name": name}, "zones": zones})).await;
    browser.open(&dashboard.url("/pools/clusters/tuned")).await;
    browser.type_into(".tiles a", ENTER).await;
    assert!(
        browser
            .shows("6 free, 16 taken, 2 reserved")
            .await
            .contains("Applied")
    );
    assert_eq!(
        browser
            .run("return document.querySelectorAll('.zone:first-child .cells .taken').length")
            .await,
        16 + 2
    );
    browser.check_looks("node").await;

    let node = site
        .guest
        .api
        .get::<Node>("", &name)
        .await
        .unwrap()
        .unwrap();
    let mut conditions = json!(node.status.as_ref().unwrap().conditions);
    conditions
        .as_array_mut()
        .unwrap()
        .push(json!({"type": "Hostile", "status": "True", "message": HOSTILE}));
    site.guest
        .api
        .patch_subresource(
            &node,
            "status",
            json!({"status": {"conditions": conditions}}),
        )
        .await
        .unwrap();
    browser.shows(HOSTILE).await;
    assert_eq!(browser.run("return [document.querySelectorAll('main img, main script').length, document.title == 'taken']").await, json!([0, false]));
}

async fn capacity_shows_who_holds_and_who_waits(
    site: &Site<'_>,
    dashboard: &Dashboard,
    browser: &Browser,
) {
    browser.open(&dashboard.url("/capacity")).await;
    browser.shows("No cluster has a CapacityPolicy").await;
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    site.guest
        .apply(json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": "provisioningrequests.autoscaling.x-k8s.io"},
            "spec": {
                "group": "autoscaling.x-k8s.io", "scope": "Namespaced", "names": {"kind": "ProvisioningRequest", "plural": "provisioningrequests"},
                "versions": [{"name": "v1", "served": true, "storage": true, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": open}}],
            },
        }))
        .await;
    site.guest
        .kubectl("wait --for condition=Established crd/provisioningrequests.autoscaling.x-k8s.io")
        .await
        .ok();
    let spec = json!({"clusterName": "demo", "template": "demo", "instanceTypes": ["g4dn.12xlarge"], "maxNodes": 4});
    site.management.apply(json!({"apiVersion": "hostel.dev/v1alpha1", "kind": "CapacityPolicy", "metadata": {"name": "gpus"}, "spec": spec})).await;
    site.guest.apply(request("pretraining", 3)).await;
    assert!(browser.shows("Provisioned").await.contains("3\t12"));
    site.guest.apply(request("fine-tuning", 2)).await;
    assert!(
        browser
            .shows("fine-tuning")
            .await
            .contains("leaves room for 1")
    );
    browser.check_looks("capacity").await;
}

#[test]
#[ignore = "in the slow suite"]
fn an_operator_finds_their_way_in_a_browser() {
    Host::alone_with_root(async |host| {
        host.up("--simulated --nodes 4").await;
        let site = Site::of(host).await;
        let (mut dashboard, browser) =
            tokio::join!(Dashboard::start(host.command("")), Browser::start());
        a_stuck_rollout_is_explained_and_followed_to_its_end(&site, &dashboard, &browser).await;
        a_node_shows_its_zones_and_its_words_as_text(&site, &dashboard, &browser).await;
        capacity_shows_who_holds_and_who_waits(&site, &dashboard, &browser).await;

        for name in ["team-a", "team-b"] {
            host.hostel(&format!(
                "create cluster local --name {name} --node-pool-replicas=-1"
            ))
            .await
            .ok();
        }
        host.hostel("sleep --name team-a").await.ok();
        patch(
            &site.management,
            "hostedcluster team-b",
            json!({"spec": {"release": {"image": "1.31.0"}}}),
        )
        .await;
        browser
            .open(&dashboard.url("/clusters/clusters/team-a"))
            .await;
        browser.shows("Nothing runs while it sleeps").await;
        browser
            .open(&dashboard.url("/clusters/clusters/team-a/nodes/any"))
            .await;
        browser.shows("looking does not wake it").await;
        browser
            .open(&dashboard.url("/clusters/clusters/demo/logs/kube-scheduler"))
            .await;
        browser.check_looks("log").await;
        browser
            .open(&dashboard.url("/clusters/clusters/demo"))
            .await;
        browser.shows("cluster-ca").await;
        browser.check_looks("cluster").await;
        let keys = site
            .management
            .api
            .get::<Secret>("clusters-demo", "control-plane-keys")
            .await
            .unwrap()
            .unwrap();
        let key =
            String::from_utf8(keys.data.unwrap().remove("cluster-ca.key").unwrap().0).unwrap();
        assert!(
            !browser
                .run("return document.body.innerHTML")
                .await
                .to_string()
                .contains(key.lines().nth(1).unwrap())
        );

        browser.open(&dashboard.url("/")).await;
        browser.shows("cannot go back").await;
        let rows = "return [...document.querySelectorAll('tbody tr')].map(it => it.querySelector('a').innerText + it.cells[1].innerText.slice(1))";
        assert_eq!(
            browser.run(rows).await,
            json!(["team-b Blocked", "demo Ready", "team-a Asleep"])
        );
        browser.check_looks("fleet").await;
        browser.type_into("input[name=q]", "tuned").await;
        eventually("the search", || async {
            (browser.run(rows).await == json!(["demo Ready"])).then_some(())
        })
        .await;
        assert!(
            browser
                .run("return location.search")
                .await
                .as_str()
                .unwrap()
                .ends_with("&q=tuned")
        );
        dashboard.process.kill().await.unwrap();
        browser.shows("The connection is lost").await;
    });
}
