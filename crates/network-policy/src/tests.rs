//! The planner against the API's own wording, and its scripts against the kernel.

use std::{
    io::Write,
    net::Ipv4Addr,
    process::{Command, Stdio},
    sync::Arc,
};

use ipnet::Ipv4Net;
use k8s_openapi::{
    api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;
use proptest::{
    collection::vec, option, prelude::*, sample::select, strategy::ValueTree,
    test_runner::TestRunner,
};
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    rules::{Direction, Port},
    select::matches,
};

const NAMESPACES: [&str; 3] = ["a", "b", "c"];
const PROTOCOLS: [(&str, Protocol); 3] = [
    ("TCP", Protocol::Tcp),
    ("UDP", Protocol::Udp),
    ("SCTP", Protocol::Sctp),
];

fn labels() -> impl Strategy<Value = Value> {
    proptest::collection::btree_map("[xy]", "[12]", 0..3).prop_map(|it| json!(it))
}

fn selector() -> impl Strategy<Value = Value> {
    let expression = ("[xy]", select(&["In", "NotIn", "Exists", "DoesNotExist"][..]), vec("[12]", 1..3))
        .prop_map(|(key, operator, values)| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]}));
    prop_oneof![
        labels().prop_map(|it| json!({"matchLabels": it})),
        expression,
        Just(json!({}))
    ]
}

fn clauses(peers_field: &'static str) -> impl Strategy<Value = Vec<Value>> {
    let range =
        || (0..12_u8, 29..=32_u8).prop_map(|(host, prefix)| format!("10.0.0.{host}/{prefix}"));
    let peer = prop_oneof![
        selector().prop_map(|it| json!({"podSelector": it})),
        (selector(), option::of(selector()))
            .prop_map(|(it, pods)| json!({"namespaceSelector": it, "podSelector": pods})),
        (
            select(&["0.0.0.0/0", "10.0.0.0/29", "::/0"][..]),
            vec(range(), 0..3)
        )
            .prop_map(|(cidr, except)| json!({"ipBlock": {"cidr": cidr, "except": except}})),
    ];
    let numbers = [
        json!({}),
        json!({"port": 80}),
        json!({"port": 81, "endPort": 82}),
        json!({"port": "web"}),
    ];
    let port = (select(numbers.to_vec()), 0..3_usize).prop_map(|(mut port, protocol)| {
        port["protocol"] = PROTOCOLS[protocol].0.into();
        port
    });
    vec(
        (vec(peer, 0..3), vec(port, 0..3))
            .prop_map(move |(peers, ports)| json!({peers_field: peers, "ports": ports})),
        0..3,
    )
}

fn cluster() -> impl Strategy<Value = Cluster> {
    let pod = (
        select(&NAMESPACES[..]),
        labels(),
        any::<bool>(),
        80..83_u16,
        0..2_usize,
        0..8_u8,
    );
    let types = select(vec![
        vec!["Ingress"],
        vec!["Egress"],
        vec!["Ingress", "Egress"],
    ]);
    let policy = (
        select(&NAMESPACES[..]),
        selector(),
        types,
        clauses("from"),
        clauses("to"),
    );
    (vec(labels(), 3), vec(pod, 2..8), vec(policy, 0..5)).prop_map(|(namespaces, pods, policies)| {
        let namespaces = std::iter::zip(NAMESPACES, namespaces).map(|(name, labels)| json!({"metadata": {"name": name, "labels": labels}}));
        let pods = pods.into_iter().enumerate().map(|(index, (namespace, labels, is_here, port, protocol, state))| json!({
            "metadata": {"namespace": namespace, "name": format!("p{index}"), "uid": format!("u{index}"), "labels": labels},
            "spec": {
                "nodeName": if is_here { "here" } else { "there" }, "hostNetwork": state == 0,
                "containers": [{"ports": [{"name": "web", "containerPort": port, "protocol": PROTOCOLS[protocol].0}]}],
            },
            "status": {"podIP": format!("10.0.0.{index}"), "phase": if state == 1 { "Succeeded" } else { "Running" }},
        }));
        let policies = policies.into_iter().enumerate().map(|(index, (namespace, pods, types, ingress, egress))| json!({
            "metadata": {"namespace": namespace, "name": format!("n{index}")},
            "spec": {"podSelector": pods, "policyTypes": types, "ingress": ingress, "egress": egress},
        }));
        Cluster {
            node: "here".to_owned(),
            namespaces: from_value(namespaces.collect()).unwrap(),
            pods: from_value(pods.collect()).unwrap(),
            policies: from_value(policies.collect()).unwrap(),
            attachments: Vec::new(),
        }
    })
}

#[derive(Clone, Copy, Debug)]
struct Packet {
    from: Ipv4Addr,
    to: Ipv4Addr,
    protocol: usize,
    port: u16,
}

impl Packet {
    /// The address whose policies count, and that of its peer.
    fn ends(self, direction: Direction) -> (Ipv4Addr, Ipv4Addr) {
        match direction {
            Direction::Ingress => (self.to, self.from),
            Direction::Egress => (self.from, self.to),
        }
    }
}

fn packets() -> impl Iterator<Item = Packet> {
    let address = |host: u32| Ipv4Addr::from_bits(0x0a00_0000 + host);
    (0..9 * 9 * 3 * 4).map(move |it: u32| Packet {
        from: address(it % 9),
        to: address(it / 9 % 9),
        protocol: (it / 81 % 3) as usize,
        port: 80 + (it / 243) as u16,
    })
}

/// What the API says, one packet at a time.
fn api_allows(cluster: &Cluster, direction: Direction, packet: Packet) -> bool {
    let pod_at = |address| {
        cluster
            .pods
            .iter()
            .find(|pod| pod.address() == Some(address))
    };
    let (own, other) = packet.ends(direction);
    let Some(pod) = pod_at(own) else { return true };
    let is_peer = |peer: &NetworkPolicyPeer| {
        let has = |range: &String| range.parse::<Ipv4Net>().is_ok_and(|it| it.contains(&other));
        if let Some(block) = &peer.ip_block {
            return has(&block.cidr) && !block.except.iter().flatten().any(has);
        }
        pod_at(other).is_some_and(|it| {
            let namespace = cluster
                .namespaces
                .iter()
                .find(|ns| ns.metadata.name == it.namespace())
                .unwrap();
            peer.pod_selector
                .as_ref()
                .is_none_or(|pods| matches(pods, it.labels()))
                && (peer.namespace_selector.as_ref())
                    .map_or(it.namespace() == pod.namespace(), |all| {
                        matches(all, namespace.labels())
                    })
        })
    };
    let (protocol_name, protocol) = PROTOCOLS[packet.protocol];
    let is_port = |port: &NetworkPolicyPort| {
        port.protocol.as_deref() == Some(protocol_name)
            && match &port.port {
                None => true,
                Some(IntOrString::Int(first)) => {
                    (*first..=port.end_port.unwrap_or(*first)).contains(&packet.port.into())
                }
                Some(IntOrString::String(name)) => pod_at(packet.to).is_some_and(|to| {
                    to.named_ports()
                        .any(|it| it == (name, protocol, packet.port))
                }),
            }
    };
    let allows = |peers: &Option<Vec<_>>, ports: &Option<Vec<_>>| {
        let (peers, ports) = (peers.as_ref().unwrap(), ports.as_ref().unwrap());
        (peers.is_empty() || peers.iter().any(is_peer))
            && (ports.is_empty() || ports.iter().any(is_port))
    };
    let specs = cluster
        .policies
        .iter()
        .filter(|it| it.namespace() == pod.namespace())
        .flat_map(|it| &it.spec);
    let specs = Vec::from_iter(specs.filter(|it| {
        it.policy_types
            .as_ref()
            .unwrap()
            .contains(&format!("{direction:?}"))
            && matches(it.pod_selector.as_ref().unwrap(), pod.labels())
    }));
    specs.is_empty()
        || specs.iter().any(|spec| match direction {
            Direction::Ingress => spec
                .ingress
                .iter()
                .flatten()
                .any(|it| allows(&it.from, &it.ports)),
            Direction::Egress => spec
                .egress
                .iter()
                .flatten()
                .any(|it| allows(&it.to, &it.ports)),
        })
}

fn rules_allow(rules: &Rules, direction: Direction, packet: Packet) -> bool {
    let (own, other) = packet.ends(direction);
    let is_peer = |name: &String| match rules.blocks.get(name) {
        Some(ranges) => ranges
            .iter()
            .any(|(first, last)| (*first..=*last).contains(&other)),
        None => rules.pod_sets[name].contains(&other),
    };
    let is_port = |port: &Port| match port {
        Port::Range(protocol, first, last) => {
            *protocol == PROTOCOLS[packet.protocol].1 && (*first..=*last).contains(&packet.port)
        }
        Port::Named(protocol, set) => {
            *protocol == PROTOCOLS[packet.protocol].1
                && rules.named_ports[set].contains(&(packet.to, packet.port))
        }
    };
    rules
        .isolated
        .get(&(direction, own))
        .is_none_or(|policies| {
            (policies
                .iter()
                .flat_map(|name| &rules.policies[name].allowed))
            .any(|it| {
                it.peers.as_ref().is_none_or(is_peer)
                    && it
                        .ports
                        .as_ref()
                        .is_none_or(|list| rules.port_lists[list].iter().any(is_port))
            })
        })
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(128))]

    #[test]
    fn two_nodes_together_allow_exactly_what_the_api_says(cluster in cluster()) {
        let nodes = ["here", "there"].map(|node| plan(&Cluster { node: node.to_owned(), ..cluster.clone() }));
        for packet in packets() {
            for direction in [Direction::Ingress, Direction::Egress] {
                let passes = nodes.iter().all(|rules| rules_allow(rules, direction, packet));
                prop_assert_eq!(passes, api_allows(&cluster, direction, packet), "{:?} {:?}", direction, packet);
            }
        }
    }
}

#[test]
fn an_address_belongs_to_the_pod_that_the_runtime_gave_it_to() {
    let pod = |name: &str, status: Value| {
        json!({
            "metadata": {"namespace": "a", "name": name, "uid": name, "labels": {"app": name}},
            "spec": {"nodeName": "here"}, "status": status,
        })
    };
    let attachment = |name: &str, host: u8| Attachment {
        container_id: name.to_owned(),
        namespace: "a".to_owned(),
        name: name.to_owned(),
        uid: name.to_owned(),
        address: Ipv4Addr::new(10, 0, 0, host),
        host_ports: Vec::new(),
    };
    let policy = json!({"metadata": {"namespace": "a", "name": "n"}, "spec": {
        "podSelector": {"matchLabels": {"app": "new"}}, "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "old"}}}]}],
    }});
    let rules = plan(&Cluster {
        node: "here".to_owned(),
        policies: vec![Arc::new(from_value(policy).unwrap())],
        pods: from_value(json!([
            pod("old", json!({"podIP": "10.0.0.1"})),
            pod("new", json!({}))
        ]))
        .unwrap(),
        namespaces: Vec::new(),
        attachments: vec![attachment("new", 1), attachment("unheard-of", 2)],
    });
    let isolated = Vec::from_iter(
        rules
            .isolated
            .iter()
            .map(|((direction, address), by)| (*direction, address.octets()[3], by.len())),
    );
    assert_eq!(
        isolated,
        [
            (Direction::Ingress, 1, 1),
            (Direction::Ingress, 2, 0),
            (Direction::Egress, 2, 0)
        ]
    );
    assert!(rules.pod_sets.values().all(|it| it.is_empty()));
}

/// The lines of the table that `scripts` leave in a new network namespace. A chain's place in
/// the listing depends on when it was made, so they are sorted.
fn in_the_kernel(
    nft: &std::path::Path,
    libraries: &std::ffi::OsStr,
    scripts: &[String],
) -> Vec<String> {
    let mut shell = Command::new("unshare")
        .args(["--net", "sh", "-e"])
        .env("LD_LIBRARY_PATH", libraries)
        .env("NFT", nft)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let steps = String::from_iter(
        scripts
            .iter()
            .map(|it| format!("\"$NFT\" -f - <<'END'\n{it}END\n")),
    );
    shell
        .stdin
        .take()
        .unwrap()
        .write_all((steps + "\"$NFT\" list ruleset").as_bytes())
        .unwrap();
    let output = shell.wait_with_output().unwrap();
    assert!(output.status.success(), "{scripts:#?}");
    let mut words = Vec::from_iter(
        String::from_utf8(output.stdout)
            .unwrap()
            .split(['\n', ',', '{', '}'])
            .map(|it| it.trim().to_owned()),
    );
    words.retain(|it| !it.is_empty());
    words.sort();
    words
}

#[tokio::test]
async fn the_kernel_takes_each_difference_and_ends_where_a_fresh_table_does() {
    if !hostel_testkit::require_root() {
        return;
    }
    let programs = hostel_packages::Toolchain::from_env()
        .unwrap()
        .network_programs()
        .await
        .unwrap();
    let libraries = std::env::join_paths(&programs.library_dirs).unwrap();
    let (mut runner, mut before, mut scripts) = (TestRunner::deterministic(), None, Vec::new());
    for _ in 0..30 {
        let table = Table::of(&plan(&cluster().new_tree(&mut runner).unwrap().current()));
        assert_eq!(table.script(Some(&table)), "");
        scripts.push(table.script(before.as_ref()));
        before = Some(table);
    }
    let fresh = [before.unwrap().script(None)];
    assert_eq!(
        in_the_kernel(&programs.nft, &libraries, &scripts),
        in_the_kernel(&programs.nft, &libraries, &fresh)
    );
}
