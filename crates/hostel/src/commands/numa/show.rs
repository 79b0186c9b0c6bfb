//! `hostel numa show`.

use std::{collections::BTreeMap, fmt, process::ExitCode};

use anyhow::{Result, bail};
use hostel_api::numa::{NodeResourceTopology, Zone, ZoneResource};
use hostel_numa::exporter::{FINGERPRINT_ATTRIBUTE, POLICY_ATTRIBUTE, POOL_LABEL, SCOPE_ATTRIBUTE};
use hostel_reconcile::{Connection, Filter};

use kube::ResourceExt;
use serde::Serialize;

use crate::{
    commands::create::{dns_label, kubeconfig, manifests::DEFAULT_NAMESPACE},
    context::{Context, Intent},
    output::OutputArgs,
};

const BAR: u64 = 20;

/// Draw each node's NUMA zones with what is free in them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel numa show --cluster demo
  hostel numa show rack-1 --kubeconfig cluster.kubeconfig -o json")]
pub struct Args {
    /// The nodes [default: all that report]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// A hosted cluster of the management cluster [default: the cluster of the kubeconfig itself]
    #[arg(long, value_name = "NAME", value_parser = dns_label)]
    cluster: Option<String>,
    /// The hosted cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Shown {
    nodes: Vec<ShownNode>,
}

#[derive(Serialize)]
struct ShownNode {
    name: String,
    pool: Option<String>,
    policy: Option<String>,
    scope: Option<String>,
    fingerprint: Option<String>,
    zones: Vec<ShownZone>,
}

#[derive(Serialize)]
struct ShownZone {
    name: String,
    costs: BTreeMap<String, i64>,
    resources: Vec<Amounts>,
}

#[derive(Serialize)]
struct Amounts {
    name: String,
    capacity: u64,
    allocatable: u64,
    available: u64,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let (cluster, name) = match &args.cluster {
        None => context.connect().await?,
        Some(name) => {
            let management = context.management(Intent::Read).await?;
            let kubeconfig = kubeconfig::of(&management, &args.namespace, name).await?;
            (
                Connection::from_kubeconfig(&kubeconfig.to_string()).await?,
                format!("cluster {name}"),
            )
        }
    };
    let mut reports = match cluster
        .list::<NodeResourceTopology>(Filter::default())
        .await
    {
        Err(error) if error.is_not_found() => {
            bail!(
                "{name} has no NodeResourceTopology API; if it is a management cluster, choose one of its clusters with --cluster"
            )
        }
        listed => listed?,
    };
    if let Some(node) = args
        .nodes
        .iter()
        .find(|node| !reports.iter().any(|it| it.name_any() == **node))
    {
        bail!("no node {node} reports its topology; without a name, all that do are shown");
    }
    reports.retain(|it| args.nodes.is_empty() || args.nodes.contains(&it.name_any()));
    args.output.print(&Shown {
        nodes: reports.iter().map(node).collect(),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn node(report: &NodeResourceTopology) -> ShownNode {
    let attribute = |name: &str| {
        let mut attributes = report.spec.attributes.iter();
        attributes
            .find(|it| it.name == name)
            .map(|it| it.value.clone())
    };
    ShownNode {
        name: report.name_any(),
        pool: report.labels().get(POOL_LABEL).cloned(),
        policy: attribute(POLICY_ATTRIBUTE),
        scope: attribute(SCOPE_ATTRIBUTE),
        fingerprint: attribute(FINGERPRINT_ATTRIBUTE),
        zones: report.spec.zones.iter().map(zone).collect(),
    }
}

fn zone(zone: &Zone) -> ShownZone {
    let amounts = |it: &ZoneResource| {
        let [capacity, allocatable, available] = it.units();
        Amounts {
            name: it.name.clone(),
            capacity,
            allocatable,
            available,
        }
    };
    ShownZone {
        name: zone.name.clone(),
        costs: zone
            .costs
            .iter()
            .map(|it| (it.name.clone(), it.value))
            .collect(),
        resources: zone.resources.iter().map(amounts).collect(),
    }
}

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nodes.is_empty() {
            return f.write_str("No node reports its topology. A NUMAResourcesOperator names the pools that should.");
        }
        self.nodes.iter().try_for_each(|node| writeln!(f, "{node}"))
    }
}

/// What a cluster sends is escaped, since it could hold commands for the terminal.
impl fmt::Display for ShownNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name.escape_debug())?;
        for (what, value) in [
            ("pool", &self.pool),
            ("policy", &self.policy),
            ("scope", &self.scope),
        ] {
            if let Some(value) = value {
                write!(f, "  {what} {}", value.escape_debug())?;
            }
        }
        writeln!(f)?;
        let resources = self.zones.iter().flat_map(|zone| &zone.resources);
        let width = resources
            .map(|it| it.name.len().min(60))
            .max()
            .unwrap_or_default();
        for (zone, number) in self.zones.iter().zip(1..) {
            let (branch, stem) = if number == self.zones.len() {
                ("└─", "  ")
            } else {
                ("├─", "│ ")
            };
            writeln!(f, "{branch} {}", zone.name.escape_debug())?;
            for amounts in &zone.resources {
                writeln!(
                    f,
                    "{stem}   {:width$}  {amounts}",
                    amounts.name.escape_debug().to_string()
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Amounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.allocatable == 0 {
            return write!(f, "none for pods to have to themselves");
        }
        // Rounded up, so that a bar that is all free means it.
        let used = u128::from(self.allocatable.saturating_sub(self.available)) * u128::from(BAR);
        let used = used.div_ceil(self.allocatable.into()) as usize;
        let (taken, free) = ("█".repeat(used), "░".repeat(BAR as usize - used));
        let is_bytes = ZoneResource::is_in_bytes(&self.name);
        let [available, allocatable] = [self.available, self.allocatable].map(|amount| {
            if is_bytes {
                indicatif::BinaryBytes(amount).to_string()
            } else {
                amount.to_string()
            }
        });
        write!(f, "{taken}{free}  {available} of {allocatable} free")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn zones_are_drawn_from_any_exporters_quantities() {
        let report = json!({
            "metadata": {"name": "rack-1", "labels": {POOL_LABEL: "fast"}},
            "attributes": [{"name": POLICY_ATTRIBUTE, "value": "restricted\u{1b}[2J"}],
            "zones": [
                {"name": "node-0", "type": "Node", "resources": [
                    {"name": "cpu", "capacity": 8, "allocatable": "4", "available": "3"},
                    {"name": "memory", "capacity": "9G", "allocatable": "8Gi", "available": "2147483648"},
                ]},
                {"name": "node-2", "type": "Node", "resources": [{"name": "cpu", "capacity": 0, "allocatable": 0, "available": 0}]},
            ],
        });
        let expected = "\
rack-1  pool fast  policy restricted\\u{1b}[2J
├─ node-0
│    cpu     █████░░░░░░░░░░░░░░░  3 of 4 free
│    memory  ███████████████░░░░░  2.00 GiB of 8.00 GiB free
└─ node-2
     cpu     none for pods to have to themselves
";
        assert_eq!(
            node(&serde_json::from_value(report).unwrap()).to_string(),
            expected
        );
    }
}
