//! What the executor needs of an API server, and how a real one gives it.

use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::{AnyObject, Lookup, Update};
use crate::{Connection, Event, ObjectKey, Result, merge_patch, request::Target};

/// [`Connection`] implements it, and so does the simulation's store.
#[expect(async_fn_in_trait, reason = "the simulation's futures are not Send")]
pub trait Server {
    async fn create_object(&self, object: &AnyObject) -> Result<()>;

    async fn apply_object(&self, object: &AnyObject) -> Result<()>;

    /// Fails with a conflict unless the object is at `version`, if one is given. It never reaches a
    /// later object of the same name. Returns the version that it leads to.
    async fn update_object(&self, update: &Update, version: Option<&str>)
    -> Result<Option<String>>;

    /// One that is gone is no error.
    async fn delete_object(&self, object: &AnyObject) -> Result<()>;

    /// Asks the server, not a cache.
    async fn look_up(&self, lookup: &Lookup) -> Result<Vec<ObjectMeta>>;

    fn record(&self, event: Event);
}

fn target(verb: &'static str, object: &AnyObject) -> Target {
    Target::of_kind(verb, object.resource(), ObjectKey::from_meta(object.meta()))
}

fn encode(target: &Target, object: &AnyObject) -> Result<Value> {
    object.to_json().map_err(|error| target.error(None, error))
}

impl Server for Connection {
    async fn create_object(&self, object: &AnyObject) -> Result<()> {
        let target = target("create", object);
        self.create_json(&target, encode(&target, object)?)
            .await
            .map(drop)
    }

    async fn apply_object(&self, object: &AnyObject) -> Result<()> {
        let target = target("apply", object);
        self.apply_json(&target, encode(&target, object)?)
            .await
            .map(drop)
    }

    async fn update_object(
        &self,
        update: &Update,
        version: Option<&str>,
    ) -> Result<Option<String>> {
        let target = target("patch", &update.live);
        let (live, wanted) = (
            encode(&target, &update.live)?,
            encode(&target, &update.wanted)?,
        );
        let Some(mut patch) = merge_patch(&live, &wanted) else {
            return Ok(version.map(str::to_owned));
        };
        match (version, &update.live.meta().uid) {
            (Some(version), _) => patch["metadata"]["resourceVersion"] = json!(version),
            (None, Some(uid)) => patch["metadata"]["uid"] = json!(uid),
            (None, None) => {}
        }
        let subresource = update.is_status.then_some("status");
        let written = self.merge(&target, subresource, patch).await?;
        Ok(written.metadata.resource_version)
    }

    async fn delete_object(&self, object: &AnyObject) -> Result<()> {
        self.delete_target(target("delete", object), object.meta().uid.clone())
            .await
    }

    async fn look_up(&self, lookup: &Lookup) -> Result<Vec<ObjectMeta>> {
        let target = |verb| Target::of_kind(verb, lookup.resource.clone(), lookup.key.clone());
        let found = match lookup.labels {
            Some(_) => self.list_raw(&target("list"), lookup.filter()).await?,
            None => Vec::from_iter(self.get_raw(&target("get")).await?),
        };
        Ok(found.into_iter().map(|raw| raw.metadata).collect())
    }

    fn record(&self, event: Event) {
        self.send_event(event);
    }
}
