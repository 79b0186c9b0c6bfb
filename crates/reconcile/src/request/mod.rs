//! Single requests, each with a time limit. Their replies go straight into the caches.

mod concurrency;
#[cfg(test)]
mod tests;
mod unanswered;

use std::time::Duration;

use kube::{
    Resource,
    api::{
        ApiResource, DeleteParams, GetParams, ListParams, ObjectList, Patch, PatchParams,
        PostParams, Preconditions,
    },
    core::{Request, request},
};
use serde_json::{Value, json};

pub(crate) use self::{concurrency::ConcurrencyLimit, unanswered::Unanswered};
use crate::{Connection, Error, Filter, Object, ObjectKey, Result, describe, metrics, object::Raw};

const TIME_LIMIT: Duration = Duration::from_secs(20);

/// What a request is about.
pub(crate) struct Target {
    verb: &'static str,
    resource: ApiResource,
    key: ObjectKey,
}

impl Target {
    pub fn new<K: Object>(verb: &'static str, key: ObjectKey) -> Self {
        Self::of_kind(verb, ApiResource::erase::<K>(&()), key)
    }

    pub fn of_kind(verb: &'static str, resource: ApiResource, key: ObjectKey) -> Self {
        Self {
            verb,
            resource,
            key,
        }
    }

    fn request(&self) -> Request {
        let namespace = Some(self.key.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        Request::new(Raw::url_path(&self.resource, namespace))
    }

    pub fn error(&self, code: Option<u16>, message: impl ToString) -> Error {
        let Self {
            verb,
            resource,
            key,
        } = self;
        Error {
            verb,
            kind: resource.kind.clone(),
            key: key.clone(),
            code,
            message: message.to_string(),
        }
    }

    pub fn encode(&self, object: &impl serde::Serialize) -> Result<Value> {
        serde_json::to_value(object).map_err(|error| self.error(None, error))
    }

    pub fn decode<K: Object>(&self, raw: &Raw) -> Result<K> {
        raw.decode().map_err(|problem| self.error(None, problem))
    }

    /// Names come from users' specs, and must not change the path that they go into.
    fn is_addressable(&self) -> bool {
        let plain = |c: char| c.is_ascii_graphic() && !"/%?#\"<>\\^`{|}".contains(c);
        [&self.key.namespace, &self.key.name]
            .iter()
            .all(|part| part.chars().all(plain) && !matches!(part.as_str(), "." | ".."))
    }
}

type Built = std::result::Result<http::Request<Vec<u8>>, request::Error>;

impl Connection {
    pub(crate) async fn permit(&self, line: &str) -> Option<impl Sized + use<'_>> {
        Some(self.concurrency.as_ref()?.take(line).await)
    }

    async fn send(&self, target: &Target, request: Built) -> Result<String> {
        if !target.is_addressable() {
            return Err(target.error(Some(404), "no object can have that name"));
        }
        let request = request.map_err(|error| target.error(None, error))?;
        let _permit = match target.resource.kind.as_str() {
            // Lease requests skip the limiter: a late renewal would look like a dead leader.
            "Lease" => None,
            "Event" => self.permit(concurrency::EVENTS).await,
            _ => self.permit(&target.key.namespace).await,
        };
        metrics::count_request(target.verb, &target.resource.kind);
        match tokio::time::timeout(TIME_LIMIT, self.client().request_text(request)).await {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(kube::Error::Api(status))) => {
                Err(target.error(Some(status.code), status.message))
            }
            Ok(Err(error)) => {
                let mut cause: &dyn std::error::Error = &error;
                while let Some(deeper) = cause.source() {
                    cause = deeper;
                }
                Err(target.error(
                    None,
                    format!("the API server cannot be reached: {}", describe(cause)),
                ))
            }
            Err(_) => {
                Err(target.error(None, format!("no answer within {} s", TIME_LIMIT.as_secs())))
            }
        }
    }

    async fn fetch(&self, target: &Target, request: Built) -> Result<Raw> {
        let read = |text: String| Raw::read(&text).map_err(|error| target.error(None, error));
        let reply = self.send(target, request).await.and_then(read);
        reply.inspect_err(|error| self.note_failure(target, error))
    }

    async fn write(&self, target: &Target, request: Built) -> Result<Raw> {
        let raw = self.fetch(target, request).await?;
        self.sinks(&target.resource)
            .iter()
            .for_each(|sink| sink.written(&raw));
        Ok(raw)
    }

    /// Asks the server, not a cache.
    pub async fn get<K: Object>(&self, namespace: &str, name: &str) -> Result<Option<K>> {
        let target = Target::new::<K>("get", ObjectKey::new(namespace, name));
        let found = self.get_raw(&target).await?;
        found.map(|raw| target.decode(&raw)).transpose()
    }

    pub(crate) async fn get_raw(&self, target: &Target) -> Result<Option<Raw>> {
        if target.key.name.is_empty() {
            return Ok(None);
        }
        let request = target
            .request()
            .get(&target.key.name, &GetParams::default());
        match self.fetch(target, request).await {
            Err(error) if error.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// Asks the server, not a cache. Malformed objects are left out.
    pub async fn list<K: Object>(&self, filter: Filter) -> Result<Vec<K>> {
        let key = ObjectKey::new(filter.namespace.clone().unwrap_or_default(), "");
        let found = self
            .list_raw(&Target::new::<K>("list", key), filter)
            .await?;
        Ok(found.iter().filter_map(|raw| raw.decode().ok()).collect())
    }

    pub(crate) async fn list_raw(&self, target: &Target, filter: Filter) -> Result<Vec<Raw>> {
        let params = ListParams {
            label_selector: filter.labels,
            field_selector: filter.fields,
            ..ListParams::default()
        };
        let text = self.send(target, target.request().list(&params)).await?;
        let list: ObjectList<Raw> =
            serde_json::from_str(&text).map_err(|error| target.error(None, error))?;
        Ok(list.items)
    }

    pub async fn create<K: Object>(&self, object: &K) -> Result<K> {
        let target = Target::new::<K>("create", ObjectKey::of(object));
        let raw = self.create_json(&target, target.encode(object)?).await?;
        target.decode(&raw)
    }

    /// The object as admission would leave it. Nothing is stored.
    pub async fn dry_run<K: Object>(&self, object: &K) -> Result<K> {
        let target = Target::new::<K>("create", ObjectKey::of(object));
        let params = PostParams {
            field_manager: Some(self.manager.to_owned()),
            dry_run: true,
        };
        let request = target
            .request()
            .create(&params, target.encode(object)?.to_string().into_bytes());
        let text = self.send(&target, request).await?;
        serde_json::from_str(&text).map_err(|error| target.error(None, error))
    }

    pub(crate) async fn create_json(&self, target: &Target, object: Value) -> Result<Raw> {
        let params = PostParams {
            field_manager: Some(self.manager.to_owned()),
            dry_run: false,
        };
        self.write(
            target,
            target
                .request()
                .create(&params, object.to_string().into_bytes()),
        )
        .await
    }

    pub(crate) async fn apply_json(&self, target: &Target, object: Value) -> Result<Raw> {
        let params = PatchParams::apply(self.manager).force();
        self.write(
            target,
            target
                .request()
                .patch(&target.key.name, &params, &Patch::Apply(object)),
        )
        .await
    }

    pub(crate) async fn merge(
        &self,
        target: &Target,
        subresource: Option<&str>,
        patch: Value,
    ) -> Result<Raw> {
        let params = PatchParams {
            field_manager: Some(self.manager.to_owned()),
            ..PatchParams::default()
        };
        let (name, patch) = (&target.key.name, Patch::Merge(patch));
        let request = match subresource {
            Some(subresource) => {
                target
                    .request()
                    .patch_subresource(subresource, name, &params, &patch)
            }
            None => target.request().patch(name, &params, &patch),
        };
        self.write(target, request).await
    }

    /// A JSON merge patch, whatever has happened to the object since it was read.
    pub async fn patch<K: Object>(&self, object: &K, patch: Value) -> Result<K> {
        let target = Target::new::<K>("patch", ObjectKey::of(object));
        target.decode(&self.merge(&target, None, patch).await?)
    }

    /// A JSON merge patch that fails with a conflict if the object changed since it was read.
    pub async fn patch_unchanged<K: Object>(&self, object: &K, patch: Value) -> Result<K> {
        self.patch(object, guarded(object, patch)).await
    }

    /// A JSON merge patch of a subresource that takes the whole object, such as `status` or `approval`.
    pub async fn patch_subresource<K: Object>(
        &self,
        object: &K,
        subresource: &str,
        patch: Value,
    ) -> Result<K> {
        let target = Target::new::<K>("patch", ObjectKey::of(object));
        target.decode(&self.merge(&target, Some(subresource), patch).await?)
    }

    /// Deletes exactly this object, not a later one of the same name. One that is gone is no error.
    pub async fn delete<K: Object>(&self, object: &K) -> Result<()> {
        if object.meta().deletion_timestamp.is_some() {
            return Ok(());
        }
        self.delete_target(
            Target::new::<K>("delete", ObjectKey::of(object)),
            object.meta().uid.clone(),
        )
        .await
    }

    pub(crate) async fn delete_target(&self, target: Target, uid: Option<String>) -> Result<()> {
        let preconditions = Preconditions {
            uid: uid.clone(),
            resource_version: None,
        };
        let params = DeleteParams::background().preconditions(preconditions);
        let lingering = match self
            .fetch(&target, target.request().delete(&target.key.name, &params))
            .await
        {
            Ok(raw) => Some(raw).filter(|raw| raw.metadata.deletion_timestamp.is_some()),
            Err(error) if error.is_not_found() || (error.is_conflict() && uid.is_some()) => None,
            Err(error) => return Err(error),
        };
        for sink in self.sinks(&target.resource) {
            match (&lingering, &uid) {
                (Some(raw), _) => sink.written(raw),
                (None, Some(uid)) => sink.deleted(&target.key, uid),
                (None, None) => {}
            }
        }
        Ok(())
    }
}

/// Makes `patch` conditional on the version of `object`.
pub(crate) fn guarded(object: &impl Resource, mut patch: Value) -> Value {
    if let Some(Value::Object(metadata)) = patch
        .as_object_mut()
        .map(|patch| patch.entry("metadata").or_insert(json!({})))
    {
        metadata.insert(
            "resourceVersion".to_owned(),
            json!(object.meta().resource_version),
        );
    }
    patch
}
