//! Leader election by Lease. A process stands in one election, and leads at most once.
//!
//! A candidate takes a Lease that it has seen unchanged for the Lease's duration, by its own clock.
//! The leader may write for two thirds of that time, counted from before its last renewal was sent.
//! So clocks need not agree, and the last third is left for writes that are on their way.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::api::ObjectMeta;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

pub use crate::fence::may_write;
use crate::{
    Connection, ObjectKey, Result,
    fence::{Deadline, allow_writes_until},
};

const POLL: Duration = Duration::from_secs(1);

pub struct Election {
    pub connection: Connection,
    pub lease: ObjectKey,
    /// Unique to this run of this process.
    pub identity: String,
    pub duration_seconds: u16,
}

/// How a candidate came to lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Won {
    /// Nobody held the Lease.
    Vacancy,
    /// Its holder fell silent, and may be frozen rather than dead.
    Takeover,
}

/// Why a leader has ceased to be one. It can write no more, and should exit.
#[derive(Debug, thiserror::Error)]
pub enum Deposed {
    #[error("{0} has taken the Lease")]
    Taken(String),
    #[error("the Lease was not renewed in time")]
    Expired,
}

fn holder(lease: &Lease) -> Option<&str> {
    let holder = lease.spec.as_ref()?.holder_identity.as_deref();
    holder.filter(|holder| !holder.is_empty())
}

/// The Lease as a candidate last saw it held.
struct Observation {
    version: Option<String>,
    expires: Instant,
}

impl Election {
    /// Returns once this process leads. Call [`Self::hold`] next.
    pub async fn win(&self) -> Won {
        let mut seen = None;
        let mut logged = None;
        loop {
            match timeout(self.duration() / 3, self.try_to_win(&mut seen)).await {
                Ok(Ok(true)) => return seen.map_or(Won::Vacancy, |_| Won::Takeover),
                Ok(Err(error)) if !error.is_conflict() && logged.as_ref() != Some(&error) => {
                    tracing::warn!("{error}");
                    logged = Some(error);
                }
                _ => {}
            }
            sleep(POLL).await;
        }
    }

    async fn try_to_win(&self, seen: &mut Option<Observation>) -> Result<bool> {
        let live = self.read().await?;
        match &live {
            Some(lease) if holder(lease).is_some_and(|holder| holder != self.identity) => {
                let version = lease.metadata.resource_version.clone();
                if seen.as_ref().is_none_or(|seen| seen.version != version) {
                    let seconds = lease.spec.as_ref().and_then(|it| it.lease_duration_seconds);
                    let duration = seconds.map_or(self.duration(), |seconds| {
                        Duration::from_secs(seconds.unsigned_abs().into())
                    });
                    let expires = Instant::now() + duration;
                    *seen = Some(Observation { version, expires });
                }
            }
            Some(lease) if holder(lease).is_none() => *seen = None,
            // The holder of a deleted Lease may not know yet, and our own claim can lose its reply.
            _ => {}
        }
        if seen
            .as_ref()
            .is_some_and(|seen| Instant::now() < seen.expires)
        {
            return Ok(false);
        }
        self.claim(live).await.map(|()| true)
    }

    /// Renews the Lease for as long as it can.
    pub async fn hold(&self) -> Deposed {
        let mut pause = self.duration() / 6;
        loop {
            sleep(pause).await;
            if !may_write() {
                return Deposed::Expired;
            }
            pause = match timeout(self.duration() / 3, self.renew()).await {
                Ok(Ok(None)) => self.duration() / 6,
                Ok(Ok(Some(deposed))) => {
                    allow_writes_until(Deadline::after(Duration::ZERO));
                    return deposed;
                }
                Ok(Err(error)) => {
                    tracing::warn!("{error}");
                    POLL
                }
                Err(_) => Duration::ZERO,
            };
        }
    }

    async fn renew(&self) -> Result<Option<Deposed>> {
        let live = self.read().await?;
        match live.as_ref().and_then(holder) {
            Some(other) if other != self.identity => Ok(Some(Deposed::Taken(other.to_owned()))),
            _ => self.claim(live).await.map(|()| None),
        }
    }

    /// Lets another candidate lead at once. Stop all work first.
    pub async fn resign(&self) -> Result<()> {
        let live = self.read().await?;
        if let Some(lease) = live.filter(|lease| holder(lease) == Some(&self.identity)) {
            let patch = json!({"spec": {"holderIdentity": null}});
            self.connection.patch_unchanged(&lease, patch).await?;
        }
        allow_writes_until(Deadline::after(Duration::ZERO));
        Ok(())
    }

    fn duration(&self) -> Duration {
        Duration::from_secs(self.duration_seconds.into())
    }

    async fn read(&self) -> Result<Option<Lease>> {
        self.connection
            .get(&self.lease.namespace, &self.lease.name)
            .await
    }

    /// Fails with a conflict unless the Lease still is `live`.
    async fn claim(&self, live: Option<Lease>) -> Result<()> {
        let deadline = Deadline::after(self.duration() * 2 / 3);
        let now = Some(MicroTime(Timestamp::now()));
        let before = live.as_ref().and_then(|lease| lease.spec.as_ref());
        let mut spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.duration_seconds.into()),
            renew_time: now.clone(),
            ..LeaseSpec::default()
        };
        if live.as_ref().and_then(holder) != Some(&self.identity) {
            let transitions = before.and_then(|spec| spec.lease_transitions);
            spec.lease_transitions = Some(transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time = now;
        }
        if let Some(lease) = live {
            let patch = json!({"spec": spec});
            self.connection.patch_unchanged(&lease, patch).await?;
        } else {
            let metadata = ObjectMeta {
                namespace: Some(self.lease.namespace.clone()),
                name: Some(self.lease.name.clone()),
                ..ObjectMeta::default()
            };
            let spec = Some(spec);
            self.connection.create(&Lease { metadata, spec }).await?;
        }
        allow_writes_until(deadline);
        Ok(())
    }
}
