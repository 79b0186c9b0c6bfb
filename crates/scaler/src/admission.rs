//! Pod templates as admission will leave them. The API server is asked with a dry run, since
//! LimitRanges, RuntimeClasses and webhooks all change what a pod needs.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use hostel_reconcile::Connection;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Pod, PodTemplate, PodTemplateSpec},
};
use kube::api::ObjectMeta;
use parking_lot::Mutex;

/// The UID and generation of the object that holds a template.
type Version = (Option<String>, Option<i64>);

/// Nothing announces that admission has changed.
const REMEMBERED: Duration = Duration::from_mins(5);
const AT_ONCE: usize = 8;

pub(crate) struct Admission {
    connection: Connection,
    answers: Mutex<HashMap<Version, (Instant, Arc<Pod>)>>,
}

impl Admission {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            answers: Mutex::default(),
        }
    }

    /// In their order.
    pub async fn of_templates(&self, templates: Vec<Arc<PodTemplate>>) -> Vec<Arc<Pod>> {
        self.of_all(
            templates
                .iter()
                .map(|it| (&it.metadata, it.template.as_ref()))
                .collect(),
        )
        .await
    }

    /// The pods that these DaemonSets would make.
    pub async fn of_daemons(&self, sets: Vec<Arc<DaemonSet>>) -> Vec<Arc<Pod>> {
        let sets = sets
            .iter()
            .filter(|set| set.metadata.deletion_timestamp.is_none());
        self.of_all(
            sets.map(|set| (&set.metadata, set.spec.as_ref().map(|it| &it.template)))
                .collect(),
        )
        .await
    }

    async fn of_all(
        &self,
        templates: Vec<(&ObjectMeta, Option<&PodTemplateSpec>)>,
    ) -> Vec<Arc<Pod>> {
        self.answers
            .lock()
            .retain(|_, (at, _)| at.elapsed() < REMEMBERED);
        let answers = Vec::from_iter(
            templates
                .into_iter()
                .map(|(holder, template)| self.of(holder, template)),
        );
        stream::iter(answers).buffered(AT_ONCE).collect().await
    }

    /// A template that is refused is taken as it is written. A quota may be free again by then, and
    /// many templates become valid pods only in their controller.
    async fn of(&self, holder: &ObjectMeta, template: Option<&PodTemplateSpec>) -> Arc<Pod> {
        let key = (holder.uid.clone(), holder.generation);
        if let Some((_, pod)) = self.answers.lock().get(&key) {
            return pod.clone();
        }
        let PodTemplateSpec { metadata, spec } = template.cloned().unwrap_or_default();
        let ObjectMeta {
            labels,
            annotations,
            ..
        } = metadata.unwrap_or_default();
        let (namespace, generate_name) =
            (holder.namespace.clone(), Some("hostel-dry-run-".to_owned()));
        let asked = Pod {
            metadata: ObjectMeta {
                namespace,
                generate_name,
                labels,
                annotations,
                ..ObjectMeta::default()
            },
            spec,
            status: None,
        };
        let pod = match self.connection.dry_run(&asked).await {
            Ok(mut pod) => {
                pod.metadata.name = None;
                Arc::new(pod)
            }
            Err(error) => {
                tracing::debug!("a template is sized as it is written: {error}");
                Arc::new(asked)
            }
        };
        self.answers
            .lock()
            .insert(key, (Instant::now(), pod.clone()));
        pod
    }
}
