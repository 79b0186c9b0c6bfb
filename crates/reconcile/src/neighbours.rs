//! The projects whose APIs hostel shares, where they are installed in the management cluster.

use futures::future::try_join_all;
use hostel_api::{hosted_cluster::HostedCluster, keys};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::{CustomResourceExt, ResourceExt};

use crate::{Connection, Result};

/// Annotation with the release of hostel that wrote a definition.
const RELEASE: &str = "hostel.dev/release";
const THIS_RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Each is known by a kind that hostel never defines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Neighbours {
    pub hypershift: bool,
    pub cluster_api: bool,
    pub aws_provider: bool,
}

impl Neighbours {
    /// The definition that shows that Cluster API is installed.
    pub const CLUSTER_API_MARK: &str = "clusters.cluster.x-k8s.io";

    pub async fn find(connection: &Connection) -> Result<Self> {
        let get = |name| connection.get::<Crd>("", name);
        let (clusters, planes, cluster_api, aws_provider) = tokio::try_join!(
            get(HostedCluster::crd_name()),
            get("hostedcontrolplanes.hypershift.openshift.io"),
            get(Self::CLUSTER_API_MARK),
            get("awsclusters.infrastructure.cluster.x-k8s.io"),
        )?;
        Ok(Self {
            hypershift: planes.is_some() || clusters.is_some_and(|crd| !written_by_hostel(&crd)),
            cluster_api: cluster_api.is_some(),
            aws_provider: aws_provider.is_some(),
        })
    }

    /// Whether `live` is hostel's to change or delete. A neighbour that came later has written over
    /// hostel's definitions, and has left hostel's marks on them.
    pub fn leave_to_hostel(self, live: &Crd) -> bool {
        written_by_hostel(live) && !self.own(&live.spec.group)
    }

    fn own(self, group: &str) -> bool {
        match group {
            "hypershift.openshift.io" => self.hypershift,
            "cluster.x-k8s.io" => self.cluster_api || self.hypershift,
            "infrastructure.cluster.x-k8s.io" => self.aws_provider || self.hypershift,
            _ => false,
        }
    }

    /// Those of `wanted` that are neither another project's nor a later release's, marked as hostel's.
    pub async fn definitions_to_write(
        self,
        connection: &Connection,
        mut wanted: Vec<Crd>,
    ) -> Result<Vec<Crd>> {
        wanted.retain(|crd| !self.own(&crd.spec.group));
        let names: Vec<_> = wanted.iter().map(ResourceExt::name_any).collect();
        let live = try_join_all(names.iter().map(|name| connection.get::<Crd>("", name))).await?;
        let writable = |live: &Crd| written_by_hostel(live) && !is_from_later_release(live);
        let pairs = wanted.into_iter().zip(live);
        Ok(pairs
            .filter(|(_, live)| live.as_ref().is_none_or(writable))
            .map(|(crd, _)| Self::marked(crd))
            .collect())
    }

    /// `crd`, recognisable as this release's however it reaches the cluster.
    pub fn marked(mut crd: Crd) -> Crd {
        crd.annotations_mut()
            .insert(RELEASE.to_owned(), THIS_RELEASE.to_owned());
        crd
    }
}

fn written_by_hostel(crd: &Crd) -> bool {
    [RELEASE, keys::APPLIED]
        .iter()
        .any(|mark| crd.annotations().contains_key(*mark))
}

fn is_from_later_release(crd: &Crd) -> bool {
    let numbers = |release: &str| -> Vec<u64> {
        let parts = release.split(['.', '-']).take(3);
        parts.map_while(|part| part.parse().ok()).collect()
    };
    let release = crd.annotations().get(RELEASE);
    release.is_some_and(|release| numbers(release) > numbers(THIS_RELEASE))
}
