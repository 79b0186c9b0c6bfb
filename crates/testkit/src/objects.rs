//! Putting objects into a test server.

use std::sync::atomic::{AtomicU32, Ordering};

use futures::future::join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::discovery::{Scope, pinned_kind};
use kube::{Api, ResourceExt};
use serde_json::Value;

use crate::{ApiServer, eventually};

const FIELD_MANAGER: &str = "testkit";

impl ApiServer {
    /// Creates a namespace that no other test uses.
    pub async fn namespace(&self, prefix: &str) -> String {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let name = format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        self.apply_yaml(
            "",
            &format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}"),
        )
        .await;
        name
    }

    /// Returns when their objects can be listed.
    pub async fn install_crds(&self, crds: Vec<CustomResourceDefinition>) {
        let client = self.client();
        let install = async |crd: CustomResourceDefinition| {
            let name = crd.name_any();
            let params = PatchParams::apply(FIELD_MANAGER).force();
            let applied = Api::<CustomResourceDefinition>::all(client.clone())
                .patch(&name, &params, &Patch::Apply(&crd))
                .await;
            applied.unwrap_or_else(|error| panic!("the CRD {name} was refused: {error}"));
            let version = crd
                .spec
                .versions
                .iter()
                .find(|version| version.served)
                .expect("a served version");
            let kind = GroupVersionKind::gvk(&crd.spec.group, &version.name, &crd.spec.names.kind);
            eventually(&format!("{name} to be served"), || async {
                let (resource, _) = pinned_kind(&client, &kind).await.ok()?;
                Api::<DynamicObject>::all_with(client.clone(), &resource)
                    .list(&ListParams::default())
                    .await
                    .ok()
            })
            .await;
        };
        join_all(crds.into_iter().map(install)).await;
    }

    /// Applies every document, its status too. `namespace` is for those that name none.
    pub async fn apply_yaml(&self, namespace: &str, yaml: &str) {
        self.try_apply_yaml(namespace, yaml)
            .await
            .unwrap_or_else(|error| panic!("{error}\nwhile applying:\n{yaml}"));
    }

    pub async fn try_apply_yaml(&self, namespace: &str, yaml: &str) -> Result<(), kube::Error> {
        let client = self.client();
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let documents: Vec<Value> =
            serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error}"));
        for document in documents.into_iter().filter(|document| !document.is_null()) {
            let object: DynamicObject =
                serde_json::from_value(document).expect("a Kubernetes object");
            let kind =
                GroupVersionKind::try_from(object.types.as_ref().expect("apiVersion and kind"))
                    .unwrap();
            let (resource, capabilities) = pinned_kind(&client, &kind).await?;
            let api: Api<DynamicObject> = match capabilities.scope {
                Scope::Cluster => Api::all_with(client.clone(), &resource),
                Scope::Namespaced => Api::namespaced_with(
                    client.clone(),
                    object.metadata.namespace.as_deref().unwrap_or(namespace),
                    &resource,
                ),
            };
            api.patch(&object.name_any(), &params, &Patch::Apply(&object))
                .await?;
            let has_status = capabilities
                .subresources
                .iter()
                .any(|(subresource, _)| subresource.plural == "status");
            if has_status && object.data.get("status").is_some() {
                api.patch_status(&object.name_any(), &params, &Patch::Apply(&object))
                    .await?;
            }
        }
        Ok(())
    }
}
