//! A Machine's infrastructure object, whatever its kind.

use hostel_api::capi::{CLUSTER_NAME_LABEL, Machine, condition};
use hostel_api::conditions::{Condition, Conditions};
use hostel_reconcile::{Connection, Refusal, merge_patch};
use jiff::Timestamp;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::{Problem, user_provided};
use crate::objects::child_of;
use crate::provider::{Instance, InstanceState};
use hostel_api::capi::CLONED_FROM_ANNOTATION;

pub struct Infrastructure<'a> {
    machine: &'a Machine,
    name: &'a str,
    resource: &'a ApiResource,
    management: &'a Connection,
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self::new("InternalError", refusal)
    }
}

impl<'a> Infrastructure<'a> {
    pub fn of(machine: &'a Machine, resource: &'a ApiResource, management: &'a Connection) -> Self {
        Self {
            machine,
            name: &machine.spec.infrastructure_ref.name,
            resource,
            management,
        }
    }

    fn api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        let namespace = self.machine.namespace().unwrap_or_default();
        Api::namespaced_with(self.management.client().clone(), &namespace, resource)
    }

    async fn send<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
        let namespace = self.machine.namespace().unwrap_or_default();
        self.management.in_turn(&namespace, request).await
    }

    async fn get(
        &self,
        resource: &ApiResource,
        name: &str,
    ) -> Result<Option<DynamicObject>, Problem> {
        // The name comes from a spec and goes into a URL.
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(plain) {
            return Ok(None);
        }
        Ok(self.send(self.api(resource).get_opt(name)).await?)
    }

    pub async fn find(&self) -> Result<Option<DynamicObject>, Problem> {
        self.get(self.resource, self.name).await
    }

    /// The Machine comes first and its object is copied here, so a crash between the two leaks nothing.
    /// One that was deleted is copied again, from `successor` if its own template is gone; the
    /// Machine's provider ID keeps it on the host that it had.
    pub async fn get_or_create(&self, successor: Option<&str>) -> Result<DynamicObject, Problem> {
        if let Some(object) = self.find().await? {
            return Ok(object);
        }
        let mut spec = match user_provided::spec_of(self.machine) {
            Some(spec) => json!(spec),
            None => self.template_spec(successor).await?,
        };
        if let (Some(spec), Some(id)) = (spec.as_object_mut(), &self.machine.spec.provider_id) {
            spec.insert("providerID".to_owned(), json!(id));
        }
        let mut object = DynamicObject::new(self.name, self.resource).data(json!({"spec": spec}));
        object.metadata = child_of(self.machine, self.name.to_owned());
        object.labels_mut().insert(
            CLUSTER_NAME_LABEL.to_owned(),
            self.machine.spec.cluster_name.clone(),
        );
        let api = self.api(self.resource);
        Ok(self
            .send(api.create(&PostParams::default(), &object))
            .await?)
    }

    async fn template_spec(&self, successor: Option<&str>) -> Result<Value, Problem> {
        let missing = |kind: &str, name: &str| {
            Problem::new("DoesNotExist", format!("{kind} {name} does not exist"))
        };
        let template = self.machine.annotations().get(CLONED_FROM_ANNOTATION);
        let template = template.ok_or_else(|| missing(&self.resource.kind, self.name))?;
        let kind = format!("{}Template", self.resource.kind);
        let templates = ApiResource::from_gvk(&GroupVersionKind::gvk(
            &self.resource.group,
            &self.resource.version,
            &kind,
        ));
        let mut found = self.get(&templates, template).await?;
        if let (None, Some(successor)) = (&found, successor) {
            found = self.get(&templates, successor).await?;
        }
        let template = found.ok_or_else(|| missing(&kind, template))?;
        let spec = template.data.pointer("/spec/template/spec");
        Ok(spec.cloned().unwrap_or(json!({})))
    }

    /// Writes the fields that Cluster API's contract asks of a provider.
    pub async fn record(&self, object: &DynamicObject, instance: &Instance) -> Result<(), Problem> {
        let (api, params) = (self.api(self.resource), PatchParams::default());
        if object.data.pointer("/spec/providerID").is_none() {
            let patch = json!({"spec": {"providerID": instance.provider_id}});
            self.send(api.patch(self.name, &params, &Patch::Merge(patch)))
                .await?;
        }
        if instance.state != InstanceState::Running {
            return Ok(());
        }
        let stored = |field: &str| object.data.pointer(&format!("/status/{field}"));
        let old =
            json!({"addresses": stored("addresses"), "initialization": stored("initialization")});
        let new =
            json!({"addresses": instance.all_addresses(), "initialization": {"provisioned": true}});
        if let Some(status) = merge_patch(&old, &new) {
            let patch = Patch::Merge(json!({"status": status}));
            self.send(api.patch_status(self.name, &params, &patch))
                .await?;
        }
        Ok(())
    }

    /// Sets the condition `Ready`, which Cluster API shows on the Machine.
    pub async fn report(
        &self,
        object: &DynamicObject,
        (ready, reason, message): (bool, &str, &str),
    ) -> Result<(), Problem> {
        let stored = object.data.pointer("/status/conditions").cloned();
        let old: Vec<Condition> = stored
            .and_then(|stored| serde_json::from_value(stored).ok())
            .unwrap_or_default();
        let mut new = Conditions::new(&old, None, Timestamp::now());
        new.set(condition::READY, ready, reason, message);
        let new = new.into_vec();
        if new != old {
            let patch = Patch::Merge(json!({"status": {"conditions": new}}));
            let api = self.api(self.resource);
            self.send(api.patch_status(self.name, &PatchParams::default(), &patch))
                .await?;
        }
        Ok(())
    }

    pub async fn delete(&self) -> Result<(), Problem> {
        if self.find().await?.is_none() {
            return Ok(());
        }
        let api = self.api(self.resource);
        match self
            .send(api.delete(self.name, &DeleteParams::background()))
            .await
        {
            Err(Refusal { code: 404, .. }) => Ok(()),
            other => Ok(other.map(drop)?),
        }
    }
}
