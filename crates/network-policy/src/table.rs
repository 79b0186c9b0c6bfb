//! [`Rules`] in nft's language, and the difference between two tables.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::names;

use crate::{
    HostPort,
    rules::{Allow, Direction, Policy, Port, Rules},
};

pub const TABLE: &str = "hostel-policy";

/// The pods' links, as the plug-in `ptp` names them.
const FROM_POD: &str = r#"iifname "veth*""#;
const ESTABLISHED: &str = "ct state established,related accept";
/// The pairs of a pod's address with itself, as when it calls its own Service or host port.
const TO_ITSELF: &str = "ip saddr . ip daddr @itself";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    sets: BTreeMap<String, Set>,
    chains: BTreeMap<String, Chain>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Set {
    /// `set` or `map`.
    kind: &'static str,
    declaration: &'static str,
    elements: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Chain {
    hook: Option<&'static str>,
    rules: Vec<String>,
}

impl Table {
    pub fn of(rules: &Rules) -> Self {
        let mut table = Self::default();
        table.add_hooks();
        table.add_isolation(rules);
        for (name, policy) in &rules.policies {
            table.chain(
                name,
                None,
                policy.allowed.iter().map(|it| allow(policy, it)),
            );
        }
        for (name, ports) in &rules.port_lists {
            table.chain(name, None, ports.iter().map(port));
        }
        for (name, members) in &rules.pod_sets {
            table.set(
                "set",
                name,
                "type ipv4_addr;",
                members.iter().map(ToString::to_string),
            );
        }
        for (name, ranges) in &rules.blocks {
            let ranges = ranges.iter().map(|(first, last)| {
                if first == last {
                    first.to_string()
                } else {
                    format!("{first}-{last}")
                }
            });
            table.set("set", name, "type ipv4_addr; flags interval;", ranges);
        }
        for (name, holders) in &rules.named_ports {
            let holders = holders
                .iter()
                .map(|(address, port)| format!("{address} . {port}"));
            table.set("set", name, "type ipv4_addr . inet_service;", holders);
        }
        let forward = |(pod, it): &(_, HostPort)| {
            let only = it
                .address
                .map(|address| format!("ip daddr {address} "))
                .unwrap_or_default();
            format!(
                "{only}{} dport {} dnat to {pod}:{}",
                it.protocol, it.host_port, it.container_port
            )
        };
        table.chain("host-ports", None, rules.host_ports.iter().map(forward));
        let pods =
            (rules.isolated.keys().map(|it| it.1)).chain(rules.host_ports.iter().map(|it| it.0));
        table.set(
            "set",
            "itself",
            "type ipv4_addr . ipv4_addr;",
            pods.map(|pod| format!("{pod} . {pod}")),
        );
        table
    }

    fn set(
        &mut self,
        kind: &'static str,
        name: &str,
        declaration: &'static str,
        elements: impl Iterator<Item = String>,
    ) {
        self.sets.insert(
            name.to_owned(),
            Set {
                kind,
                declaration,
                elements: elements.collect(),
            },
        );
    }

    fn chain(
        &mut self,
        name: &str,
        hook: Option<&'static str>,
        rules: impl IntoIterator<Item = impl Into<String>>,
    ) {
        let rules = rules.into_iter().map(Into::into).collect();
        self.chains.insert(name.to_owned(), Chain { hook, rules });
    }

    /// The filters come after kube-proxy's translation, so they see pods and not Services. What the
    /// node itself sends to its pods, as probes are, passes none of them.
    fn add_hooks(&mut self) {
        let mut hook =
            |name, hook, rules: &[&str]| self.chain(name, Some(hook), rules.iter().copied());
        hook(
            "guard",
            "type filter hook prerouting priority raw;",
            &[
                // A pod could otherwise pass for another, or reach the node's loopback services.
                &format!("{FROM_POD} fib saddr . iif oif missing drop"),
                &format!("{FROM_POD} ip daddr 127.0.0.0/8 drop"),
            ],
        );
        let itself = format!("{TO_ITSELF} accept");
        // A packet that one chain accepts still goes to the next, so both pods have their say.
        hook(
            "egress",
            "type filter hook forward priority 10;",
            &[ESTABLISHED, &itself, "ip saddr vmap @egress"],
        );
        hook(
            "ingress",
            "type filter hook forward priority 11;",
            &[ESTABLISHED, &itself, "ip daddr vmap @ingress"],
        );
        hook(
            "to-node",
            "type filter hook input priority 10;",
            &[ESTABLISHED, "ip saddr vmap @egress"],
        );
        let local = ["fib daddr type local jump host-ports"];
        hook("arriving", "type nat hook prerouting priority -90;", &local);
        hook("sent", "type nat hook output priority -90;", &local);
        hook(
            "returning",
            "type nat hook postrouting priority 110;",
            &[
                &format!("{TO_ITSELF} masquerade"),
                r#"ip saddr 127.0.0.0/8 oifname "veth*" masquerade"#,
            ],
        );
    }

    /// Pods with the same policies share a chain.
    fn add_isolation(&mut self, rules: &Rules) {
        for (direction, map) in [
            (Direction::Ingress, "ingress"),
            (Direction::Egress, "egress"),
        ] {
            let mut elements = Vec::new();
            for ((_, pod), policies) in rules.isolated.iter().filter(|it| it.0.0 == direction) {
                let name = format!(
                    "isolated-{}",
                    names::digest(policies.concat().as_bytes(), 24)
                );
                if !self.chains.contains_key(&name) {
                    let jumps = policies.iter().map(|policy| format!("jump {policy}"));
                    self.chain(&name, None, jumps.chain(["drop".to_owned()]));
                }
                elements.push(format!("{pod} : goto {name}"));
            }
            self.set(
                "map",
                map,
                "type ipv4_addr : verdict;",
                elements.into_iter(),
            );
        }
    }

    /// One transaction that turns `before` into this table; empty if they are equal. Without
    /// `before` it replaces whatever is there.
    pub fn script(&self, before: Option<&Self>) -> String {
        let (nothing, mut lines) = (Self::default(), Vec::new());
        if before.is_none() {
            lines.extend(["add", "delete", "add"].map(|verb| format!("{verb} table ip {TABLE}")));
        }
        let before = before.unwrap_or(&nothing);
        let mut line = |verb: &str, kind: &str, name: &str, rest: &str| {
            lines.push(format!("{verb} {kind} ip {TABLE} {name} {rest}"))
        };
        let gone_sets = || {
            before
                .sets
                .iter()
                .filter(|it| !self.sets.contains_key(it.0))
        };
        let gone_chains = || {
            before
                .chains
                .keys()
                .filter(|name| !self.chains.contains_key(*name))
        };
        let changed_chains = || {
            self.chains
                .iter()
                .filter(|(name, chain)| before.chains.get(*name) != Some(chain))
        };

        // What a rule or an element refers to is made before it, and removed after it.
        for (name, set) in self
            .sets
            .iter()
            .filter(|it| !before.sets.contains_key(it.0))
        {
            line("add", set.kind, name, &format!("{{ {} }}", set.declaration));
        }
        for (name, chain) in changed_chains() {
            match before.chains.contains_key(name) {
                true => line("flush", "chain", name, ""),
                false => line(
                    "add",
                    "chain",
                    name,
                    &chain
                        .hook
                        .map(|it| format!("{{ {it} }}"))
                        .unwrap_or_default(),
                ),
            }
        }
        for (name, chain) in changed_chains() {
            chain
                .rules
                .iter()
                .for_each(|rule| line("add", "rule", name, rule));
        }
        for (name, set) in &self.sets {
            let none = BTreeSet::new();
            let (old, new) = (
                before.sets.get(name).map_or(&none, |it| &it.elements),
                &set.elements,
            );
            for (verb, elements) in [
                ("delete", old.difference(new)),
                ("add", new.difference(old)),
            ] {
                let elements = Vec::from_iter(elements.map(String::as_str));
                if !elements.is_empty() {
                    line(
                        verb,
                        "element",
                        name,
                        &format!("{{ {} }}", elements.join(", ")),
                    );
                }
            }
        }
        for verb in ["flush", "delete"] {
            gone_chains().for_each(|name| line(verb, "chain", name, ""));
        }
        gone_sets().for_each(|(name, set)| line("delete", set.kind, name, ""));
        lines.into_iter().map(|line| line + "\n").collect()
    }
}

fn allow(policy: &Policy, allow: &Allow) -> String {
    let side = match policy.direction {
        Direction::Ingress => "saddr",
        Direction::Egress => "daddr",
    };
    let peers = allow
        .peers
        .as_ref()
        .map(|set| format!("ip {side} @{set} "))
        .unwrap_or_default();
    let verdict = allow
        .ports
        .as_ref()
        .map_or("accept".to_owned(), |ports| format!("jump {ports}"));
    // nft has no way to escape a quote, and takes 128 bytes.
    let plain = policy
        .origin
        .chars()
        .filter(|it| it.is_ascii_alphanumeric() || "-./".contains(*it));
    format!(
        "{peers}{verdict} comment \"{}\"",
        String::from_iter(plain.take(120))
    )
}

fn port(port: &Port) -> String {
    match port {
        Port::Range(protocol, first, last) if first == last => {
            format!("{protocol} dport {first} accept")
        }
        Port::Range(protocol, first, last) => format!("{protocol} dport {first}-{last} accept"),
        Port::Named(protocol, set) => format!("ip daddr . {protocol} dport @{set} accept"),
    }
}
