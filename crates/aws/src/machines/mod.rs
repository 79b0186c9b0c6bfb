//! EC2 instances for Machines, and what a cluster needs on AWS before it can have any.
//!
//! Every call to EC2 is made under a role of the cluster that it is for. The operator's own
//! credentials serve only to publish the documents that let STS trust that cluster's tokens.

mod accounts;
mod cluster;
mod identity;
mod instances;
mod issuer;
mod launch;
mod leftovers;
mod pools;
mod provider;
mod retag;
mod security_group;
mod templates;

use std::sync::Arc;

use tokio::sync::Notify;

pub use accounts::Accounts;
pub use provider::Ec2;

use crate::error::{Class, Error};

/// Keeps the issuer's documents, the default security group and the pools' look-ups of every
/// cluster on AWS, until dropped.
pub async fn run(accounts: Accounts) {
    // A management cluster without such clusters pays for no watch, and needs none of the kinds.
    let found = Arc::new(Notify::new());
    let on_cluster = Arc::clone(&found);
    accounts.clusters().on_touch(move |cluster| {
        if accounts::options(cluster).is_some() {
            on_cluster.notify_one();
        }
    });
    found.notified().await;
    tokio::join!(
        cluster::run(&accounts),
        pools::run(&accounts),
        templates::run(accounts.management())
    );
}

impl From<hostel_reconcile::Error> for Error {
    fn from(error: hostel_reconcile::Error) -> Self {
        Self::new(Class::Unavailable, error.to_string())
    }
}
