//! One simulated machine's life: fetch, join, run, and boot again when told to.

use std::{future::pending, sync::Arc, time::Duration};

use hostel_api::backoff::Backoff;
use hostel_api::{node_spec::NodeSpec, shapes::Shape};
use hostel_reconcile::{ConnectError, Connection, Filter, node_problem};
use jiff::Timestamp;
use tokio::sync::Notify;

use super::{Image, Software, disk::Disk, identity, node, pods, shape};
use crate::home;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// Keeps a signer that issues very short certificates from causing a busy loop.
const SHORTEST_SESSION: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{0}")]
    Fatal(String),
    #[error(transparent)]
    Disk(#[from] home::Error),
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
    #[error("cannot make a client: {0}")]
    Connect(#[from] ConnectError),
    #[error("cannot make a key: {0}")]
    Key(#[from] rcgen::Error),
    #[error("{0} cannot be read")]
    Unreadable(&'static str),
    #[error(transparent)]
    Certificate(#[from] hostel_trust::RequestError),
}

/// A connection whose watches end with it, whoever still holds a clone.
pub(super) struct Session(pub Connection);

impl Drop for Session {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// One boot of a simulated machine, as its software sees it.
#[derive(Clone)]
pub struct PaperMachine {
    pub node_name: String,
    pub shape: Shape,
    /// What this boot runs.
    pub spec: NodeSpec,
    disk: Disk,
    reboot: Arc<Notify>,
}

impl PaperMachine {
    /// Makes `image` what the next boot runs.
    pub async fn install(&self, image: Image) -> Result<(), home::Error> {
        self.disk.update(|stored| stored.image = Some(image)).await
    }

    /// Returns at once; the software is dropped soon after.
    pub fn reboot(&self) {
        self.reboot.notify_one();
    }
}

/// Returns only when the machine can never work, with the reason.
pub(super) async fn run(disk: Disk, software: Arc<dyn Software>) -> String {
    let (mut backoff, mut logged) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), String::new());
    let mut reported = None;
    loop {
        match boot(&disk, &*software, &mut reported).await {
            Ok(()) => backoff.reset(),
            Err(Error::Fatal(reason)) => return reason,
            Err(error) => {
                // The first failures are mostly an API server or a bootstrap token that is a moment late.
                if backoff.is_at_limit() && logged != error.to_string() {
                    logged = error.to_string();
                    tracing::warn!("simulated machine {}: {logged}", disk.read().id);
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    }
}

/// Returns for a reboot, or to renew the certificate. `reported` is the refusal that the cluster has been told of.
async fn boot(
    disk: &Disk,
    software: &dyn Software,
    reported: &mut Option<String>,
) -> Result<(), Error> {
    let stored = disk.read();
    let shape = shape(&stored.instance_type).map_err(Error::Fatal)?;
    let image = match &stored.image {
        Some(image) => image.clone(),
        None => {
            let image = software
                .fetch(stored.user_data.as_bytes())
                .await
                .map_err(Error::Fatal)?;
            let kept = image.clone();
            disk.update(|stored| (stored.image, stored.user_data) = (Some(kept), String::new()))
                .await?;
            image
        }
    };
    let (session, renewal) = identity::sign_in(disk, &image).await?;
    let (connection, name) = (&session.0, &stored.id.name);
    if let Err(error) = node::register(connection, node::describe(&stored, shape, &image)).await {
        // Without an answer from the API server there is nobody to tell.
        if error.code.is_some() && reported.as_ref() != Some(&error.message) {
            let problem = format!("the cluster refuses the Node: {}", error.message);
            node_problem::report(connection, name, &problem).await?;
            *reported = Some(error.message.clone());
        }
        return Err(error.into());
    }
    if reported.take().is_some() {
        node_problem::withdraw(connection, name).await?;
    }

    let own = connection.cache_where(Filter::name(name));
    let model = node::model(&stored, shape, &image);
    let reboot = Arc::new(Notify::new());
    let machine = PaperMachine {
        node_name: name.clone(),
        shape,
        spec: image.spec,
        disk: disk.clone(),
        reboot: Arc::clone(&reboot),
    };
    let software = async {
        software.run(connection.clone(), machine).await;
        pending::<()>().await;
    };
    let until_renewal: Duration = Timestamp::now()
        .duration_until(renewal)
        .try_into()
        .unwrap_or_default();
    tokio::select! {
        () = node::keep_alive(connection, &own, name) => {}
        () = pods::run(connection, &own, name, model) => {}
        () = software => {}
        followed = identity::follow_trust(disk, connection, &own) => followed?,
        () = reboot.notified() => {}
        () = tokio::time::sleep(until_renewal.max(SHORTEST_SESSION)) => {}
    }
    Ok(())
}
