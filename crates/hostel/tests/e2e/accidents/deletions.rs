//! Deletions that are refused, and objects that are forced out.

mod forced;
mod questions;
mod refused;
mod tenants;

use hostel_testkit::eventually;

use crate::harness::{Cluster, Host};

const PLANE: &str = "clusters-demo";

/// The names of what `kubectl get` finds, without their kind.
async fn names(cluster: &Cluster, arguments: &str) -> Vec<String> {
    let found = cluster.kubectl(&format!("get {arguments} -o name")).await;
    let name = |line: &str| line.split_once('/').unwrap().1.to_owned();
    found.ok().lines().map(name).collect()
}

async fn gone(cluster: &Cluster, arguments: &str) {
    let arguments = &format!("{arguments} --ignore-not-found");
    eventually(&format!("{arguments} to go"), || async {
        names(cluster, arguments).await.is_empty().then_some(())
    })
    .await;
}

/// The files of the simulated hosts.
fn hosts(host: &Host) -> Vec<std::path::PathBuf> {
    let mut files = crate::harness::walk(&host.home.path().join("simulated"), 3);
    files.retain(|path| path.is_file());
    files.sort();
    files
}
