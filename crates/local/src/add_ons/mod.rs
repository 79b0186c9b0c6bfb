//! Storage and load balancers for the clusters whose nodes run on this machine.

mod addresses;
mod balancers;
mod storage;

use std::path::PathBuf;

use hostel_api::hosted_cluster::{HostedCluster, controls::AddOn};
use hostel_linux::{Attempt, Error};
use hostel_reconcile::{Connection, Guest, Guests};

pub(crate) use self::addresses::Addresses;
use crate::{NodeError, home::Home};

/// Runs until dropped.
pub async fn serve(home: Home, management: Connection, guests: Guests) {
    let clusters = management.cache::<HostedCluster>();
    let serve = |guest: Guest| {
        let (home, clusters) = (home.clone(), clusters.clone());
        async move {
            let mut changes = clusters.changes_of(&guest.key);
            let wanted = || {
                let cluster = clusters
                    .find(&guest.key)
                    .filter(|it| it.metadata.deletion_timestamp.is_none());
                let local =
                    cluster.filter(|it| it.spec.platform.type_.describe().needs_local_runtime)?;
                Some([AddOn::Storage, AddOn::LoadBalancer].map(|it| local.has_local(it)))
            };
            loop {
                let before = wanted();
                let run = async {
                    if let Some([storage, balancers]) = before {
                        tokio::join!(
                            storage::run(&home, &guest, storage),
                            balancers::run(&home, &guest, balancers)
                        );
                    }
                    std::future::pending::<()>().await;
                };
                let changed = async {
                    while wanted() == before {
                        changes.next().await;
                    }
                };
                tokio::select! {
                    () = run => {}
                    () = changed => {}
                }
            }
        }
    };
    guests.for_each_intact(serve).await;
}

/// The directory that the cluster's nodes see as [`hostel_linux::boot::VOLUMES`].
pub(crate) fn volumes(home: &Home, plane: &str) -> PathBuf {
    home.path().join("volumes").join(plane)
}

/// For a cluster that is being deleted.
pub(crate) async fn remove(home: &Home, plane: &str) -> Result<(), NodeError> {
    Addresses::edit(home, |all| all.0.retain(|_, it| it.plane != plane)).await?;
    let directory = volumes(home, plane);
    Error::unless_missing(
        tokio::fs::remove_dir_all(&directory)
            .await
            .on("remove", &directory),
    )?;
    Ok(())
}
