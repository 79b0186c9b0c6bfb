//! NetworkPolicies and host ports, between pods on one node and on two.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use hostel_packages::BUSYBOX_IMAGE;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Hosted;
use crate::{harness::Cluster, tunnel::network::PodNetwork};

const HOST_PORT: u16 = 30_999;

fn reaches(from: &PodNetwork, to: SocketAddr) -> bool {
    from.enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(300)).is_ok())
}

fn policy(name: &str, app: &str, mut spec: Value) -> Value {
    spec["podSelector"] = json!({"matchLabels": {"app": app}});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

fn pod(name: &str, node: &str, script: &str, ports: Value) -> Value {
    let container = json!({"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script], "ports": ports});
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 0, "restartPolicy": "Never", "containers": [container]},
    })
}

pub async fn are_enforced(hosted: &Hosted<'_>, guest: &Cluster) {
    let nodes = guest.ready_nodes(2).await;
    let ports = json!([{"name": "web", "containerPort": 80, "hostPort": HOST_PORT}]);
    guest
        .apply(pod("server", &nodes[0], "exec httpd -f -p 80", ports))
        .await;
    guest
        .apply(pod("near", &nodes[0], "exec sleep 3600", json!([])))
        .await;
    guest
        .apply(pod("far", &nodes[1], "exec sleep 3600", json!([])))
        .await;
    let of = |pod| PodNetwork::of(guest, pod);
    let (server, near, far) = tokio::join!(of("server"), of("near"), of("far"));
    let status = eventually("the pod's addresses", || async {
        guest
            .api
            .get::<Pod>("default", "server")
            .await
            .ok()??
            .status
            .filter(|it| it.pod_ip.is_some())
    })
    .await;
    let at = |address: &Option<String>, port| {
        SocketAddr::new(address.as_ref().unwrap().parse().unwrap(), port)
    };
    let (web, other, host_port) = (
        at(&status.pod_ip, 80),
        at(&status.pod_ip, 81),
        at(&status.host_ip, HOST_PORT),
    );
    let _other = server.enter(|| TcpListener::bind(other).unwrap());
    let settles_at = async |expected: [bool; 4]| {
        let now = || {
            [
                reaches(&near, web),
                reaches(&far, web),
                reaches(&near, other),
                reaches(&far, other),
            ]
        };
        eventually(&format!("traffic to be {expected:?}"), || async {
            (now() == expected).then_some(())
        })
        .await;
    };

    settles_at([true; 4]).await;
    TcpStream::connect(host_port).unwrap();
    assert!(
        [&server, &near, &far]
            .iter()
            .all(|from| reaches(from, host_port))
    );

    guest
        .apply(policy(
            "closed",
            "server",
            json!({"policyTypes": ["Ingress"]}),
        ))
        .await;
    settles_at([false; 4]).await;
    let from_far = json!({"from": [{"podSelector": {"matchLabels": {"app": "far"}}}], "ports": [{"port": "web"}]});
    guest
        .apply(policy("from-far", "server", json!({"ingress": [from_far]})))
        .await;
    settles_at([false, true, false, false]).await;

    // Its very first packet already meets the policy.
    guest
        .apply(policy(
            "from-new",
            "server",
            json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "new"}}}]}]}),
        ))
        .await;
    guest
        .apply(policy(
            "new",
            "new",
            json!({"policyTypes": ["Egress"], "egress": [{"ports": [{"port": 81}]}]}),
        ))
        .await;
    let address = web.ip();
    let script = format!(
        "for port in 80 81; do timeout 1 nc {address} $port -e true && echo $port; done 2>/dev/null; echo end"
    );
    guest.apply(pod("new", &nodes[0], &script, json!([]))).await;
    let printed = eventually("the new pod to end", || async {
        Some(guest.kubectl("logs new").await.stdout).filter(|it| it.contains("end"))
    });
    assert_eq!(printed.await, "81\nend\n");

    // A stopped agent stands for one that has died, since a local node ends with its agent.
    let agent = agent_of(hosted, &nodes[0]).await;
    let signal = |signal| nix::sys::signal::kill(agent, signal).unwrap();
    signal(nix::sys::signal::SIGSTOP);
    let meanwhile = [reaches(&near, web), reaches(&far, web)];
    signal(nix::sys::signal::SIGCONT);
    assert_eq!(meanwhile, [false, true]);

    guest.kubectl("delete networkpolicies --all").await.ok();
    settles_at([true; 4]).await;
    guest
        .kubectl("delete pods server near far new --wait=false")
        .await
        .ok();
    assert!(
        hosted
            .hostel(&format!("logs {}", nodes[0]))
            .await
            .ok()
            .contains("connected to the tunnel")
    );
    let copy = guest
        .kubectl(&format!(
            "get --raw /api/v1/nodes/{}/proxy/logs/hostel/node.log",
            nodes[0]
        ))
        .await;
    assert!(copy.ok().contains("connected to the tunnel"));
}

/// The sandbox's child is init, whose first child is the agent.
async fn agent_of(hosted: &Hosted<'_>, node: &str) -> nix::unistd::Pid {
    let child = |pid: u32| {
        let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        children.split(' ').next().unwrap().parse::<u32>().unwrap()
    };
    let sandbox = hosted
        .host
        .pid(&format!("node.clusters-demo.{node}"))
        .await
        .unwrap();
    nix::unistd::Pid::from_raw(child(child(sandbox)).cast_signed())
}
