//! An installation as it is in a cluster.

use std::fmt;

use anyhow::{Context as _, Result, anyhow, bail};
use hostel_api::keys;
use hostel_reconcile::{Connection, Object, ObjectKey, Refusal, within_limit};
use k8s_openapi::api::{apps::v1::Deployment, rbac::v1::ClusterRoleBinding};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams},
};
use serde::Serialize;

use super::parts::{MANAGER, OPERATOR, Part};
use crate::DEFAULT_NAMESPACE;

pub struct Installation {
    pub cluster: Connection,
    pub namespace: String,
    pub deployment: Option<Deployment>,
    /// Takes lines of progress.
    pub(crate) say: fn(String),
}

#[derive(Serialize)]
pub struct Change {
    kind: String,
    name: String,
    action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Created,
    Updated,
    Deleted,
}

impl Change {
    pub fn new(kind: &str, object: &impl Resource, action: Action) -> Self {
        Self {
            kind: kind.to_owned(),
            name: ObjectKey::of(object).to_string(),
            action,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {}", self.action, self.kind, self.name)
    }
}

pub fn is_ours(object: &impl Resource) -> bool {
    object.labels().get(keys::MANAGED_BY).map(String::as_str) == Some(MANAGER)
}

impl Installation {
    /// The one installation of the chosen cluster, or where it would go.
    pub async fn find(cluster: Connection, asked: Option<String>, say: fn(String)) -> Result<Self> {
        let binding = cluster
            .get::<ClusterRoleBinding>("", OPERATOR)
            .await?
            .filter(is_ours);
        let annotations = binding.as_ref().map(ResourceExt::annotations);
        if let Some(release) = annotations.and_then(|it| it.get("meta.helm.sh/release-name")) {
            bail!(
                "hostel was installed by Helm, as release {release}; upgrade or uninstall it with Helm"
            );
        }
        let installed = binding.and_then(|binding| binding.subjects?.pop()?.namespace);
        if let Some((asked, installed)) = asked.as_ref().zip(installed.as_ref())
            && asked != installed
        {
            bail!(
                "hostel is installed in namespace {installed}, and a cluster takes only one; leave out --namespace"
            );
        }
        let namespace = installed.or(asked).unwrap_or(DEFAULT_NAMESPACE.to_owned());
        Ok(Self {
            deployment: cluster.get(&namespace, OPERATOR).await?,
            cluster,
            namespace,
            say,
        })
    }

    /// `None` also where the cluster lacks the kind.
    pub async fn get(&self, part: &Part) -> Result<Option<DynamicObject>> {
        let (api, name) = self.api(part);
        match within_limit(api.get(&name)).await {
            Err(Refusal { code: 404, .. }) => Ok(None),
            found => found.map(Some).with_context(|| cannot("read", part)),
        }
    }

    pub async fn apply(&self, part: &Part, live: Option<&DynamicObject>) -> Result<Option<Change>> {
        let (api, name) = self.api(part);
        let params = PatchParams::apply("hostel-install")
            .force()
            .validation_strict();
        let applied = within_limit(api.patch(&name, &params, &Patch::Apply(&part.object))).await;
        let applied = applied.with_context(|| cannot("apply", part))?;
        // A status that changes meanwhile moves the version, but not the generation.
        let mark = |object: &DynamicObject| match object.metadata.generation {
            Some(generation) => Some(generation.to_string()),
            None => object.resource_version(),
        };
        let action = match live {
            None => Action::Created,
            Some(live) if mark(live) != mark(&applied) => Action::Updated,
            Some(_) => return Ok(None),
        };
        Ok(Some(Change::new(&part.kind.kind, &applied, action)))
    }

    /// Deletes `part` if it is there and hostel made it.
    pub async fn delete(&self, part: &Part) -> Result<Option<Change>> {
        let Some(live) = self.get(part).await?.filter(is_ours) else {
            return Ok(None);
        };
        let (api, name) = self.api(part);
        match within_limit(api.delete(&name, &DeleteParams::background())).await {
            Ok(_) | Err(Refusal { code: 404, .. }) => {
                Ok(Some(Change::new(&part.kind.kind, &live, Action::Deleted)))
            }
            Err(refusal) => Err(anyhow!(refusal).context(cannot("delete", part))),
        }
    }

    /// Deletes an object that is no [`Part`], if it is there and `is_ours`.
    pub async fn delete_if<K: Object>(
        &self,
        namespace: &str,
        name: &str,
        is_ours: impl Fn(&K) -> bool,
    ) -> Result<Option<Change>> {
        let Some(object) = self
            .cluster
            .get::<K>(namespace, name)
            .await?
            .filter(is_ours)
        else {
            return Ok(None);
        };
        self.cluster.delete(&object).await?;
        Ok(Some(Change::new(&K::kind(&()), &object, Action::Deleted)))
    }

    fn api(&self, part: &Part) -> (Api<DynamicObject>, String) {
        let client = self.cluster.client().clone();
        let api = match part.object.namespace() {
            Some(namespace) => Api::namespaced_with(client, &namespace, &part.kind),
            None => Api::all_with(client, &part.kind),
        };
        (api, part.object.name_any())
    }
}

fn cannot(verb: &str, part: &Part) -> String {
    format!(
        "cannot {verb} {} {}",
        part.kind.kind,
        ObjectKey::of(&part.object)
    )
}
