//! The status as text.

use std::fmt::{self, Formatter};

use super::{Local, Status};
use crate::unknown::UnknownCluster;
use hostel_fleet::{ClusterView, MachineView, PoolView, Standing, State};
use hostel_reconcile::one_line;

/// A larger pool shows the machines that are not ready first, and counts the rest.
const MACHINES_SHOWN: usize = 20;

#[derive(Default)]
struct Branch {
    line: String,
    notes: Vec<String>,
    children: Vec<Branch>,
}

impl Branch {
    fn new(
        title: String,
        standing: &Standing,
        facts: impl IntoIterator<Item = Option<String>>,
    ) -> Self {
        let words: Vec<String> = [title, format!("{:?}", standing.state)]
            .into_iter()
            .chain(facts.into_iter().flatten())
            .collect();
        let warnings = standing
            .warnings
            .iter()
            .map(|warning| format!("warning: {warning}"));
        let notes = standing
            .waiting_for
            .iter()
            .cloned()
            .chain(warnings)
            .collect();
        Self {
            line: words.join("  "),
            notes,
            children: Vec::new(),
        }
    }

    /// `first` goes before the branch's own line, and `rest` before all that hangs from it.
    fn draw(&self, f: &mut Formatter<'_>, first: &str, rest: &str) -> fmt::Result {
        writeln!(f, "{first}{}", one_line(&self.line))?;
        let stem = if self.children.is_empty() { ' ' } else { '│' };
        for note in &self.notes {
            writeln!(f, "{rest}{stem} {}", one_line(note))?;
        }
        for (index, child) in self.children.iter().enumerate() {
            let (fork, stem) = if index + 1 == self.children.len() {
                ("└─ ", "   ")
            } else {
                ("├─ ", "│  ")
            };
            child.draw(f, &format!("{rest}{fork}"), &format!("{rest}{stem}"))?;
        }
        Ok(())
    }
}

fn cluster(view: &ClusterView) -> Branch {
    let facts = [
        view.version.clone(),
        Some(view.platform.to_string()),
        view.endpoint.clone(),
        view.backup
            .as_ref()
            .and_then(|it| Some(format!("backed up {}", it.last.as_ref()?.0))),
    ];
    let children = view
        .pools
        .iter()
        .map(|view| pool(&view.standing.name, view))
        .collect();
    Branch {
        children,
        ..Branch::new(
            format!("cluster {}", view.standing.key()),
            &view.standing,
            facts,
        )
    }
}

fn unknown(cluster: &UnknownCluster) -> Branch {
    let UnknownCluster {
        namespace,
        name,
        hosts,
        ..
    } = cluster;
    let host = |name| Branch {
        line: format!("host {name}"),
        ..Branch::default()
    };
    Branch {
        line: format!("cluster {namespace}/{name}  Unknown"),
        notes: vec![
            "its HostedCluster is gone; its control plane and data are kept, with the hosts that remain".to_owned(),
            format!(
                "take them over with `hostel restore -f BACKUP`, or remove them with `hostel destroy cluster -n {namespace} --name {name}`"
            ),
        ],
        children: hosts.iter().map(host).collect(),
    }
}

fn pool(name: &str, view: &PoolView) -> Branch {
    let size = match (&view.auto_scaling, view.replicas) {
        (Some(bounds), _) => format!(
            "{} nodes ({} to {})",
            view.ready_replicas, bounds.min, bounds.max
        ),
        (None, Some(wanted)) => format!("{}/{wanted} nodes", view.ready_replicas),
        (None, None) => format!("{} nodes", view.ready_replicas),
    };
    let mut machines: Vec<&MachineView> = view.machines.iter().collect();
    if machines.len() > MACHINES_SHOWN {
        machines.sort_by_key(|machine| machine.standing.state == State::Ready);
    }
    let hidden = machines.split_off(machines.len().min(MACHINES_SHOWN));
    let mut children: Vec<Branch> = machines.into_iter().map(machine).collect();
    if !hidden.is_empty() {
        let ready = hidden
            .iter()
            .filter(|machine| machine.standing.state == State::Ready)
            .count();
        let line = format!(
            "{} more, {ready} of them ready (-o json lists all)",
            hidden.len()
        );
        children.push(Branch {
            line,
            ..Branch::default()
        });
    }
    let facts = [
        view.version.clone(),
        Some(size),
        view.simulated.then(|| "simulated".to_owned()),
        (view.workload.as_ref()).map(|it| format!("for {} {}/{}", it.kind, it.namespace, it.name)),
        view.warm_since.map(|since| format!("warm since {since}")),
    ];
    Branch {
        children,
        ..Branch::new(format!("pool {name}"), &view.standing, facts)
    }
}

fn machine(view: &MachineView) -> Branch {
    let node = view
        .node
        .as_ref()
        .filter(|node| **node != view.standing.name)
        .map(|node| format!("node {node}"));
    Branch::new(
        format!("machine {}", view.standing.name),
        &view.standing,
        [view.version.clone(), view.address.clone(), node],
    )
}

fn processes(local: &Local) -> Branch {
    let width = local
        .processes
        .iter()
        .map(|process| process.name.len())
        .max()
        .unwrap_or_default();
    let children = local.processes.iter().map(|process| {
        let pid = process
            .pid
            .map_or_else(|| "down".to_owned(), |pid| format!("pid {pid}"));
        let restarts = if process.restarts == 0 {
            String::new()
        } else {
            format!("  restarts: {}", process.restarts)
        };
        let line = format!("{:width$}  {pid}{restarts}", process.name);
        Branch {
            line,
            notes: process.problem.iter().cloned().collect(),
            children: Vec::new(),
        }
    });
    let line = format!(
        "processes of {}  supervisor pid {}",
        local.home.display(),
        local.supervisor_pid
    );
    Branch {
        line,
        notes: Vec::new(),
        children: children.collect(),
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut trees: Vec<Branch> = self.overview.clusters.iter().map(cluster).collect();
        trees.extend(self.unknown_clusters.iter().map(unknown));
        if trees.is_empty() {
            trees.push(Branch {
                line: "There are no clusters; `hostel create cluster` makes one.".to_owned(),
                ..Branch::default()
            });
        }
        let strays = self.overview.pools_without_cluster.iter();
        trees.extend(strays.map(|view| {
            pool(
                &format!("{} (its cluster is missing)", view.standing.key()),
                view,
            )
        }));
        trees.extend(self.local.iter().map(processes));
        for (index, tree) in trees.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "\n" })?;
            tree.draw(f, "", "")?;
        }
        Ok(())
    }
}
