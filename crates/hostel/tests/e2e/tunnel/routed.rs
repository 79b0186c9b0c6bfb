//! The pod network between nodes that reach each other only through a router.

use std::process::Command;

use hostel_local::network::Network;
use hostel_testkit::eventually;

use super::network::PodNetwork;
use crate::harness::{Cluster, Host};

/// The host becomes the router. It has no route to any pod. Pod `web` runs on the first node.
pub async fn pods_talk_across_a_router(host: &Host, guest: &Cluster, nodes: &[String]) {
    let local = Network::load(&host.home).unwrap().unwrap();
    let (subnet, router) = (local.subnet(), local.gateway());
    guest
        .start_pod("client", &nodes[1], "exec sleep 3600")
        .await;
    guest
        .kubectl("expose pod web --port 80 --target-port 8080")
        .await
        .ok();
    let mut insides = Vec::new();
    for node in nodes {
        insides.push(PodNetwork::of_node(guest, node).await);
    }
    let on_each = |script: &str| -> Vec<String> {
        insides
            .iter()
            .map(|inside| inside.enter(|| shell(script)))
            .collect()
    };
    let isolate_ports = |state: &str| {
        shell(&format!(
            "for port in $(bridge link | cut -d' ' -f2 | cut -d@ -f1); do bridge link set dev $port isolated {state}; done"
        ))
    };
    // Agents look at their routes every half minute, and whenever a Node changes.
    let settle = async |encapsulated: bool| {
        let touch = format!("annotate nodes --all --overwrite encapsulated={encapsulated}");
        guest.kubectl(&touch).await.ok();
        eventually("the routes to follow the network", || async {
            let entries =
                on_each("ip route; ip neighbour show nud permanent; bridge fdb | grep dst || true");
            let expected = if encapsulated { 3 } else { 0 };
            entries
                .iter()
                .all(|text| text.matches("hostel-vxlan").count() == expected)
                .then_some(())
        })
        .await;
    };
    assert!(!on_each("ip link").concat().contains("vxlan"));

    shell(
        "echo 1 > /proc/sys/net/ipv4/ip_forward; echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects",
    );
    isolate_ports("on");
    on_each(&format!(
        "ip route add {router} dev eth0; ip route replace {subnet} via {router}"
    ));
    settle(true).await;
    talk(guest).await;
    // As a node's agent does for a webhook on another node.
    let service = guest
        .kubectl("get service web -o jsonpath={.spec.clusterIP}")
        .await
        .ok();
    let service = format!("{service}:80").parse().unwrap();
    let time_limit = std::time::Duration::from_secs(30);
    insides[1].enter(|| std::net::TcpStream::connect_timeout(&service, time_limit).unwrap());

    isolate_ports("off");
    on_each(&format!("ip route replace {subnet} dev eth0 scope link"));
    settle(false).await;
    talk(guest).await;
}

/// Through DNS and a Service, in packets of full size; and directly, under the pod's own address.
async fn talk(guest: &Cluster) {
    eventually("the Service to answer a pod of the other node", || async {
        let fetched = guest
            .exec("client", "timeout 5 wget -qO- http://web/large | wc -l")
            .await;
        (fetched.stdout.trim() == "100000").then_some(())
    })
    .await;
    let address = async |pod: &str| {
        guest
            .kubectl(&format!("get pod {pod} -o jsonpath={{.status.podIP}}"))
            .await
            .ok()
    };
    let ask = format!(
        "timeout 30 wget -qO- http://{}:8080/cgi-bin/client",
        address("web").await
    );
    assert_eq!(
        guest.exec("client", &ask).await.ok().trim(),
        address("client").await
    );
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
