//! What a planner asks for, and the one executor that carries it out.

mod object;
mod server;
#[cfg(test)]
mod tests;
mod write;

use std::{any::TypeId, collections::HashMap};

use jiff::Timestamp;

pub use self::{
    object::AnyObject,
    server::Server,
    write::{Change, Lookup, Update, Write, Writes, named},
};
use crate::{Error, Next, ObjectKey, Result};

type FailureStatus = Box<dyn FnOnce(&Error) -> Option<Write> + Send + Sync>;

/// What to do about one object, in the order of the fields, and why.
#[derive(Default)]
pub struct Plan<Reasons = ()> {
    /// Nothing else is tried unless these have worked. A finalizer belongs here: nothing may exist before it does.
    pub first: Writes,
    /// Each needs the one before it to have worked.
    pub ordered: Writes,
    /// Each is tried, whatever came of the others.
    pub independent: Writes,
    /// Written only if all else has worked, since it would otherwise claim what did not happen.
    pub status: Option<Write>,
    /// Gives the status to write instead, when a write is refused.
    pub on_failure: Option<FailureStatus>,
    /// When to plan again although nothing has changed.
    pub due: Option<Timestamp>,
    /// What the planner decided, for tools to print.
    pub reasons: Reasons,
}

impl Plan {
    /// One write, whose echo in the cache brings the next reconcile.
    pub fn only(write: Option<Write>) -> Self {
        let mut plan = Self::default();
        plan.first.push(write);
        plan
    }
}

impl<Reasons> Plan<Reasons> {
    /// Everything that is written if nothing fails.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        let lists = [&self.first, &self.ordered, &self.independent];
        lists
            .into_iter()
            .flat_map(|list| &list.0)
            .chain(&self.status)
    }

    /// Makes one attempt, and returns the first failure.
    pub async fn apply<S: Server>(self, management: &S) -> Result<Next> {
        self.apply_across(management, None).await
    }

    /// [`Self::apply`], for a plan that also has writes [in a hosted cluster](Write::in_hosted_cluster).
    pub async fn apply_across<S: Server>(self, management: &S, hosted: Option<&S>) -> Result<Next> {
        let mut executor = Executor {
            management,
            hosted,
            versions: HashMap::new(),
        };
        match executor.in_order(self.first).await {
            // The object has gone, and its watch is about to say so.
            Err(error) if error.is_not_found() && error.verb == "patch" => return Ok(Next::Idle),
            outcome => outcome?,
        }
        let mut outcome = executor.in_order(self.ordered).await;
        for write in self.independent.0 {
            outcome = outcome.and(executor.send(write).await);
        }
        let status = match &outcome {
            Ok(()) => self.status,
            // Something moved between reading and writing, and the retry will see it.
            Err(error)
                if error.verb != "create" && (error.is_conflict() || error.is_not_found()) =>
            {
                None
            }
            Err(error) => self.on_failure.and_then(|status| status(error)),
        };
        if let Some(status) = status {
            match executor.send(status).await {
                Err(error) if error.is_not_found() => return Ok(Next::Idle),
                written => outcome = outcome.and(written),
            }
        }
        outcome.map(|()| Next::at(self.due))
    }
}

impl Write {
    /// Applies a plan of this one write. Returns the resource version that a conditional update leads to.
    pub async fn send<S: Server>(self, server: &S) -> Result<Option<String>> {
        let mut executor = Executor {
            management: server,
            hosted: None,
            versions: HashMap::new(),
        };
        executor.send(self).await?;
        Ok(executor.versions.into_values().next().flatten())
    }
}

struct Executor<'a, S> {
    management: &'a S,
    hosted: Option<&'a S>,
    /// The resource versions that this plan's conditional updates have led to. A later update of
    /// the same object must not conflict with them.
    versions: HashMap<(TypeId, ObjectKey), Option<String>>,
}

impl<S: Server> Executor<'_, S> {
    async fn in_order(&mut self, writes: Writes) -> Result<()> {
        for write in writes.0 {
            self.send(write).await?;
        }
        Ok(())
    }

    async fn send(&mut self, write: Write) -> Result<()> {
        tracing::debug!("{write}");
        let server = match (write.is_hosted, self.hosted) {
            (false, _) => self.management,
            (true, Some(hosted)) => hosted,
            (true, None) => {
                return Err(failure(
                    &write,
                    None,
                    "the hosted cluster cannot be reached",
                ));
            }
        };
        match &write.change {
            Change::Create(object) => server.create_object(object).await?,
            Change::Apply(object) => server.apply_object(object).await?,
            Change::Delete(object) => server.delete_object(object).await?,
            Change::Update(update) if update.is_conditional => {
                let read = || update.live.meta().resource_version.clone();
                let version = (self.versions.entry(update.live.identity())).or_insert_with(read);
                *version = server.update_object(update, version.as_deref()).await?;
            }
            Change::Update(update) => drop(server.update_object(update, None).await?),
            Change::Confirm(lookup, holds) => {
                if !holds(&server.look_up(lookup).await?) {
                    return Err(failure(&write, Some(409), "the cache is behind the server"));
                }
            }
        }
        for event in write.events {
            tracing::info!("{event}");
            self.management.record(event);
        }
        Ok(())
    }
}

/// For a request that fails without an error from a server.
fn failure(write: &Write, code: Option<u16>, message: &str) -> Error {
    let (kind, key) = match &write.change {
        Change::Confirm(lookup, _) => (lookup.resource.kind.clone(), lookup.key.clone()),
        Change::Create(object)
        | Change::Apply(object)
        | Change::Delete(object)
        | Change::Update(Update { live: object, .. }) => {
            (object.resource().kind, ObjectKey::from_meta(object.meta()))
        }
    };
    Error {
        verb: "act on",
        kind,
        key,
        code,
        message: message.to_owned(),
    }
}
