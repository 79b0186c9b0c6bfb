//! Which controllers and CRDs a management cluster can take, given what else is installed in it.

use anyhow::{Result, ensure};
use hostel_api::{capi::Machine, crds};
use hostel_reconcile::{Connection, Neighbours};
pub use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::{CustomResourceExt, Resource, ResourceExt};

use super::{Controller, Options};

pub fn wanted(options: &Options) -> Vec<Crd> {
    if !options.add_ons_only() {
        crds::management()
    } else if options.runs(Controller::Scaler) {
        vec![crds::capacity_policy()]
    } else {
        Vec::new()
    }
}

/// Refuses a choice of controllers that would fight a neighbour's, or could not work.
pub async fn survey(management: &Connection, options: &Options) -> Result<Neighbours> {
    let neighbours = Neighbours::find(management).await?;
    ensure!(
        !neighbours.hypershift || options.add_ons_only(),
        "HyperShift is installed in this cluster, and hostel's controllers would compete with its own; \
         choose add-ons alone, such as --controllers scaler,numa"
    );
    ensure!(
        neighbours.hypershift
            || !options.add_ons_only()
            || management
                .get::<Crd>("", &crds::hosted_cluster().name_any())
                .await?
                .is_some(),
        "add-ons serve HostedClusters, and this cluster has no such API; leave out --controllers, \
         or for a cluster that is not hosted run `hostel scaler` or `hostel numa operator` in it"
    );
    if neighbours.cluster_api {
        let machines = management.get::<Crd>("", Machine::crd_name()).await?;
        let needed = Machine::version(&());
        let mut versions = machines.iter().flat_map(|crd| &crd.spec.versions);
        ensure!(
            versions.any(|version| version.served && version.name == needed),
            "the Cluster API in this cluster does not serve Machines as {needed}; upgrade it to 1.11 or later"
        );
    }
    Ok(neighbours)
}

/// Returns the names of the CRDs that it left to others.
pub async fn install(
    management: &Connection,
    options: &Options,
    neighbours: Neighbours,
) -> Result<Vec<String>> {
    let wanted = wanted(options);
    let mut left: Vec<_> = wanted.iter().map(ResourceExt::name_any).collect();
    let ours = neighbours.definitions_to_write(management, wanted).await?;
    left.retain(|name| !ours.iter().any(|crd| crd.name_any() == *name));
    hostel_control_plane::install_crds(management, ours).await?;
    Ok(left)
}
