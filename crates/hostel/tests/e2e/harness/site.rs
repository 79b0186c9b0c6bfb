//! The demo cluster of a running home.

use super::{Cluster, Host};

pub struct Site<'a> {
    pub host: &'a Host,
    pub management: Cluster,
    pub guest: Cluster,
}

impl<'a> Site<'a> {
    pub async fn of(host: &'a Host) -> Self {
        Self {
            host,
            management: host.management().await,
            guest: host.guest("demo").await,
        }
    }
}
