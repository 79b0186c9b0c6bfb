//! What `up` prints when all is running.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::Serialize;

#[derive(Serialize)]
pub struct Summary {
    pub home: PathBuf,
    pub kubeconfig: PathBuf,
    pub kubectl: PathBuf,
    pub cluster: Option<Cluster>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    pub namespace: &'static str,
    pub name: &'static str,
    pub kubeconfig: PathBuf,
    pub simulated: bool,
    pub nodes: Vec<ReadyNode>,
    pub pod: Option<PodRun>,
}

#[derive(Serialize)]
pub struct ReadyNode {
    pub name: String,
    pub version: String,
}

#[derive(Serialize)]
pub struct PodRun {
    pub node: String,
    /// A simulated pod has none.
    pub output: Option<String>,
}

const NODES_SHOWN: usize = 10;

/// A path as a shell would need it.
fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    if plain {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(cluster) = &self.cluster {
            writeln!(f, "\n{cluster}")?;
        }
        writeln!(f, "\nTo go on:")?;
        let bin = std::env::current_exe()
            .ok()
            .and_then(|program| Some(program.parent()?.to_owned()));
        let on_path: Vec<_> =
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let missing = [
            ("hostel", bin.as_deref()),
            ("kubectl", self.kubectl.parent()),
        ];
        for (_, directory) in missing.iter().filter(|(name, _)| {
            !on_path
                .iter()
                .any(|directory| directory.join(name).exists())
        }) {
            directory.iter().try_for_each(|directory| {
                writeln!(f, "  export PATH={}:\"$PATH\"", quoted(directory))
            })?;
        }
        writeln!(f, "  export KUBECONFIG={}", quoted(&self.kubeconfig))?;
        match &self.cluster {
            Some(cluster) => {
                writeln!(
                    f,
                    "  kubectl --kubeconfig {} get nodes",
                    quoted(&cluster.kubeconfig)
                )?;
                writeln!(
                    f,
                    "  kubectl -n {} scale nodepool {} --replicas 3",
                    cluster.namespace, cluster.name
                )?;
            }
            None => {
                writeln!(f, "  kubectl get hostedclusters -A")?;
                writeln!(
                    f,
                    "  hostel create cluster local --name example --node-pool-replicas 1"
                )?;
            }
        }
        write!(f, "  hostel status\n  hostel down\n  hostel dashboard")
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.simulated { "simulated" } else { "real" };
        let plural = if self.nodes.len() == 1 { "" } else { "s" };
        write!(
            f,
            "Cluster {} has {} {kind} node{plural}.",
            self.name,
            self.nodes.len()
        )?;
        for node in self.nodes.iter().take(NODES_SHOWN) {
            write!(f, "\n  {}  Ready  {}", node.name, node.version)?;
        }
        if self.nodes.len() > NODES_SHOWN {
            write!(f, "\n  and {} more", self.nodes.len() - NODES_SHOWN)?;
        }
        match &self.pod {
            Some(PodRun {
                node,
                output: Some(output),
            }) => write!(
                f,
                "\nA pod ran on {node} and printed:\n  {}",
                output.trim_end()
            ),
            Some(PodRun { node, output: None }) => {
                write!(
                    f,
                    "\nA pod ran on {node}, which is simulated, so it printed nothing."
                )
            }
            None => Ok(()),
        }
    }
}
