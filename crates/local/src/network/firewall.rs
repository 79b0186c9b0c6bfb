//! The packet filter rules that a home's network needs on the host.

use hostel_linux::{Attempt, program};
use hostel_packages::NetworkPrograms;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::Network;
use crate::node_error::NodeError;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Firewall {
    /// Present when nodes have a way out. Remembered so that stopping never needs a download.
    nat: Option<NetworkPrograms>,
    /// The iptables chains that drop by default, as Docker and ufw make them do. A packet must pass
    /// every table, so no rule in a table of our own could let it through.
    closed_chains: Vec<Chain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Chain {
    Input,
    Forward,
}

impl Firewall {
    pub async fn plan(nat: Option<NetworkPrograms>) -> Self {
        // A machine without iptables has no such chains.
        let rules = iptables("-S").await.unwrap_or_default();
        let closed_chains = [
            ("-P INPUT DROP", Chain::Input),
            ("-P FORWARD DROP", Chain::Forward),
        ]
        .into_iter()
        .filter_map(|(policy, chain)| rules.lines().any(|line| line == policy).then_some(chain))
        .collect();
        Self { nat, closed_chains }
    }

    pub async fn install(&self, network: &Network) -> Result<(), NodeError> {
        if let Some(programs) = &self.nat {
            program::run(nft(programs), &nat_table(network))
                .await
                .to("set up address translation for the nodes")?;
        }
        for rule in self.exceptions(network) {
            if iptables(&format!("-C {rule}")).await.is_err() {
                iptables(&format!("-I {rule}"))
                    .await
                    .to("let the nodes through the firewall")?;
            }
        }
        Ok(())
    }

    pub async fn remove(&self, network: &Network) -> Result<(), NodeError> {
        for rule in self.exceptions(network) {
            if iptables(&format!("-C {rule}")).await.is_ok() {
                iptables(&format!("-D {rule}"))
                    .await
                    .to(format_args!("delete the iptables rule `{rule}`"))?;
            }
        }
        if let Some(programs) = &self.nat {
            let table = &network.bridge;
            // With the download cache deleted, an error here would block `down` for good.
            if !programs.nft.exists() {
                tracing::warn!(
                    "{} is gone, so the nftables table ip {table} may stay until this machine restarts",
                    programs.nft.display()
                );
                return Ok(());
            }
            program::run(nft(programs), &program::drop_nft_table(table))
                .await
                .to(format_args!("delete the nftables table {table}"))?;
        }
        Ok(())
    }

    fn exceptions(&self, network: &Network) -> Vec<String> {
        let (bridge, gateway) = (&network.bridge, network.gateway());
        let rules = |chain: &Chain| match chain {
            Chain::Input => vec![format!("INPUT -i {bridge} -d {gateway} -j ACCEPT")],
            Chain::Forward if network.isolated => {
                vec![format!("FORWARD -i {bridge} -o {bridge} -j ACCEPT")]
            }
            Chain::Forward => vec![
                format!("FORWARD -i {bridge} -j ACCEPT"),
                format!("FORWARD -o {bridge} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"),
            ],
        };
        self.closed_chains.iter().flat_map(rules).collect()
    }
}

fn nft(programs: &NetworkPrograms) -> std::process::Command {
    let mut command = programs.nft_command();
    command.args(["-f", "-"]);
    command
}

async fn iptables(arguments: &str) -> std::io::Result<String> {
    let mut command = Command::new("iptables");
    command.arg("-w").args(arguments.split(' '));
    program::run(command, "").await
}

/// With br_netfilter loaded these hooks also see what the bridge switches from node to node. Pod
/// traffic is left untracked, since two clusters may use the same pod addresses.
fn nat_table(network: &Network) -> String {
    let Network { bridge, subnet, .. } = network;
    program::drop_nft_table(bridge)
        + &format!(
            r#"table ip {bridge} {{
    chain untracked {{
        type filter hook prerouting priority raw
        iifname "{bridge}" ip saddr != {subnet} notrack
    }}
    chain guard {{
        type filter hook forward priority filter
        iifname "{bridge}" oifname != "{bridge}" ip saddr != {subnet} drop
        oifname "{bridge}" iifname != "{bridge}" ct state established,related accept
        oifname "{bridge}" iifname != "{bridge}" drop
    }}
    chain outbound {{
        type nat hook postrouting priority srcnat
        ip saddr {subnet} ip daddr != {subnet} oifname != "{bridge}" masquerade
    }}
}}
"#
        )
}
