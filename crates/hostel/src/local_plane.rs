//! Telling whether the chosen management cluster is the one that runs from this machine's home.

use hostel_local::home::Home;
use hostel_local::supervisor::Supervisor;
use hostel_reconcile::Connection;
use k8s_openapi::api::core::v1::Namespace;

use crate::context::Context;

pub struct LocalPlane {
    pub home: Home,
    pub supervisor: Supervisor,
}

impl LocalPlane {
    /// The home's plane, if it is running.
    pub async fn running(context: &Context) -> Option<Self> {
        let home = context.home().ok()?;
        Some(Self {
            supervisor: Supervisor::connect(&home).await.ok()??,
            home,
        })
    }

    /// The home's plane, if that is where `management` leads, by whichever kubeconfig.
    pub async fn behind(context: &Context, management: &Connection) -> Option<Self> {
        let plane = Self::running(context).await?;
        let local =
            Connection::from_kubeconfig(&std::fs::read_to_string(plane.home.kubeconfig()).ok()?)
                .await
                .ok()?;
        let identity = async |cluster: &Connection| {
            cluster
                .get::<Namespace>("", "kube-system")
                .await
                .ok()??
                .metadata
                .uid
        };
        (identity(&local).await? == identity(management).await?).then_some(plane)
    }
}
