//! NUMA topology for every pool: the operator and its exporter.
//!
//! [`serve`] keeps an exporter on each pool that a cluster's NUMAResourcesOperator names, and the
//! scheduler that its NUMAResourcesScheduler asks for. Only the [`Platform`] knows what a pool is.

pub mod exporter;
pub mod install;
mod objects;
mod operator;
pub mod platform;
mod progress;
mod scheduler;
mod singleton;

use std::sync::Arc;

use async_trait::async_trait;
use hostel_api::keys::SYSTEM_NAMESPACE;
use hostel_reconcile::{Connection, Guests};

use crate::platform::{Fleet, Platform};

const MANAGER: &str = "hostel-numa";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error("cannot encode an object: {0}")]
    Encoding(#[from] serde_json::Error),
    #[error("cannot provide the exporter's image: {0}")]
    Image(String),
}

/// Where a cluster's exporters get hostel from. A `String` is the name of an image in a registry.
#[async_trait]
pub trait Image: Send + Sync {
    /// The image's name. It is asked for on every reconcile that has a pool to serve, and not before.
    async fn provide(&self) -> Result<String, Error>;

    /// `Never` for an image that is put on the nodes, so that no registry is asked for its name.
    fn pull_policy(&self) -> Option<&'static str> {
        None
    }
}

#[async_trait]
impl Image for String {
    async fn provide(&self) -> Result<String, Error> {
        Ok(self.clone())
    }
}

/// Serves one cluster until it is dropped. What it deploys goes into `namespace`.
pub async fn serve(
    cluster: Connection,
    platform: Box<dyn Platform>,
    namespace: String,
    image: Arc<dyn Image>,
) {
    let cluster = cluster.as_manager(MANAGER);
    tokio::join!(
        operator::serve(&cluster, &*platform, &namespace, &*image),
        scheduler::serve(&cluster, &namespace),
    );
}

/// Serves every hosted cluster until it is dropped. `image` is given a control plane's namespace.
pub async fn run(
    management: Connection,
    guests: Guests,
    image: impl Fn(&str) -> Arc<dyn Image> + Send + Sync,
) {
    let fleet = Fleet::new(&management);
    guests
        .for_each(|guest| {
            let platform = fleet.platform(&guest.key);
            let image = image(&guest.control_plane_namespace);
            serve(
                guest.connection,
                platform,
                SYSTEM_NAMESPACE.to_owned(),
                image,
            )
        })
        .await;
}
