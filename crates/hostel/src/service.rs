//! The life of a command that runs controllers: signals, metrics and leadership.

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context as _, Error, Result, anyhow};
use hostel_api::name_syntax;
use hostel_reconcile::{
    Connection, ObjectKey,
    leader::{Election, Won},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use crate::metrics;

const RESIGN_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ServiceArgs {
    /// Serve /metrics, /healthz and /readyz on this address; port 0 picks a free one
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// Run the controllers only while holding this Lease, so that replicas can stand by
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = object_key)]
    lease: Option<ObjectKey>,
    /// How long the others wait for a leader that has fallen silent
    #[arg(long, value_name = "SECONDS", default_value_t = 30, requires = "lease")]
    #[arg(value_parser = clap::value_parser!(u16).range(6..=3600))]
    lease_seconds: u16,
}

pub fn object_key(text: &str) -> Result<ObjectKey> {
    let key = ObjectKey::parse(text).filter(|key| {
        name_syntax::is_subdomain(&key.namespace) && name_syntax::is_subdomain(&key.name)
    });
    key.context("write NAMESPACE/NAME")
}

pub struct Service {
    election: Option<Arc<Election>>,
    won: Option<Won>,
    /// None of them is meant to end. One that does says why.
    tasks: JoinSet<Error>,
}

impl ServiceArgs {
    /// Runs what `start` spawns until a signal comes or one task ends, and then hands the Lease
    /// over. What `start` returns is kept until its tasks have stopped.
    pub async fn run<Kept>(
        self,
        cluster: &Connection,
        start: impl AsyncFnOnce(&mut Service) -> Result<Kept>,
    ) -> Result<ExitCode> {
        let mut terminate = signal(SignalKind::terminate())?;
        let host = nix::unistd::gethostname()?;
        let election = self.lease.map(|lease| Election {
            connection: cluster.clone(),
            lease,
            // A container that restarts keeps its host name and its process ID.
            identity: format!(
                "{}_{:x}",
                host.display(),
                jiff::Timestamp::now().as_nanosecond()
            ),
            duration_seconds: self.lease_seconds,
        });
        let mut service = Service {
            election: election.map(Arc::new),
            won: None,
            tasks: JoinSet::new(),
        };
        metrics::set_ready(false);
        if let Some(address) = self.metrics_address {
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot serve metrics on {address}"))?;
            tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
            service.spawn(metrics::serve(listener));
        }

        let mut kept = None;
        let work = async {
            kept = Some(start(&mut service).await?);
            // Better restarted whole than left running with a part missing.
            Err(service.failure().await)
        };
        let outcome = tokio::select! {
            _ = terminate.recv() => Ok(ExitCode::SUCCESS),
            _ = tokio::signal::ctrl_c() => Ok(ExitCode::SUCCESS),
            failure = work => failure,
        };
        let _ = tokio::time::timeout(RESIGN_LIMIT, async {
            service.tasks.shutdown().await;
            drop(kept);
            if let Some(election) = &service.election
                && hostel_reconcile::leader::may_write()
                && let Err(error) = election.resign().await
            {
                tracing::warn!("the Lease is left to expire: {error}");
            }
        })
        .await;
        outcome
    }
}

impl Service {
    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async {
            task.await;
            anyhow!("a controller stopped")
        });
    }

    /// Reports this replica ready, and returns once it leads: at once, if it has no Lease to win.
    pub async fn lead(&mut self) -> Result<()> {
        let leading =
            hostel_reconcile::metrics::gauge("hostel_leader", "Whether this replica leads");
        metrics::set_ready(true);
        if let Some(election) = self.election.clone() {
            tracing::info!(
                "standing by for Lease {} as {}",
                election.lease,
                election.identity
            );
            self.won = Some(self.unless_failed(election.win()).await?);
            tracing::info!("leading");
            self.tasks.spawn(async move {
                let why = election.hold().await;
                anyhow!("no longer the leader of Lease {}: {why}", election.lease)
            });
        }
        leading.set(1);
        Ok(())
    }

    /// Whether this replica took the Lease from a leader that may still be there, frozen.
    pub fn took_over(&self) -> bool {
        self.won == Some(Won::Takeover)
    }

    /// Waits for `wanted`, but not beyond the end of a task, such as the one that holds the Lease.
    pub async fn unless_failed<T>(&mut self, wanted: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            outcome = wanted => Ok(outcome),
            failure = self.failure() => Err(failure),
        }
    }

    async fn failure(&mut self) -> Error {
        match self.tasks.join_next().await {
            Some(Ok(error)) => error,
            Some(Err(crash)) => Error::from(crash).context("a controller crashed"),
            None => std::future::pending().await,
        }
    }
}
