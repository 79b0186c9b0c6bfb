//! A pod that tries a component's settings. No Service or workload selects it.

use hostel_api::names;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{COMPONENT, INSTANCE, PodRuntime, Result, metadata, publish::PUBLISHED, workloads};
use crate::{Component, Plane, Role, Verdict, refusal_in};

/// Annotation with a digest of all that the pod was made from.
const TRIED: &str = "hostel.dev/tried";

fn name_of(role: Role) -> String {
    format!("{role}-trial")
}

fn secret_of(role: Role) -> String {
    format!("{role}-trial-keys")
}

impl PodRuntime {
    pub(super) async fn run_trial(&self, plane: &Plane, component: &Component) -> Result<Verdict> {
        let (role, name) = (component.role, name_of(component.role));
        let mut template = workloads::template(plane, component, &self.options);
        self.add_member_addresses(plane, template.spec.as_mut());
        let volumes = template
            .spec
            .iter_mut()
            .flat_map(|it| it.volumes.iter_mut().flatten());
        for volume in volumes {
            let own = volume
                .projected
                .as_mut()
                .and_then(|it| it.sources.as_mut()?.first_mut()?.secret.as_mut());
            own.into_iter()
                .for_each(|secret| secret.name = secret_of(role));
        }
        let digest = names::digest(
            serde_json::json!([template.spec, component.files.0])
                .to_string()
                .as_bytes(),
            16,
        );
        if let Some(pod) = self.pods.get(&plane.name, &name) {
            if pod.annotations().get(TRIED) == Some(&digest)
                && pod.metadata.deletion_timestamp.is_none()
            {
                return Ok(verdict(&pod));
            }
            self.management.delete(pod.as_ref()).await?;
            return Ok(Verdict::Pending);
        }
        let mut files = workloads::files(plane, &name, &component.files);
        files.metadata.name = Some(secret_of(role));
        self.apply(&self.secrets, files).await?;
        let mut pod = Pod {
            metadata: metadata(plane, &name),
            spec: template.spec,
            status: None,
        };
        pod.metadata.labels = template.metadata.and_then(|it| it.labels);
        pod.labels_mut()
            .retain(|key, _| ![COMPONENT, PUBLISHED].contains(&key.as_str()));
        pod.labels_mut().insert(INSTANCE.to_owned(), name);
        pod.annotations_mut().insert(TRIED.to_owned(), digest);
        if let Some(spec) = &mut pod.spec {
            spec.topology_spread_constraints = None;
            spec.termination_grace_period_seconds = Some(1);
        }
        self.management.create(&pod).await?;
        Ok(Verdict::Pending)
    }

    pub(super) async fn end_trial(&self, plane: &Plane, role: Role) -> Result<()> {
        self.delete_all(Vec::from_iter(self.pods.get(&plane.name, &name_of(role))))
            .await?;
        self.delete_all(Vec::from_iter(
            self.secrets.get(&plane.name, &secret_of(role)),
        ))
        .await
    }
}

/// Its kubelet starts a refusing one again, so a refusal that was the fault of something else ends.
fn verdict(pod: &Pod) -> Verdict {
    let Some(container) =
        (pod.status.as_ref()).and_then(|it| it.container_statuses.as_ref()?.first())
    else {
        return Verdict::Pending;
    };
    let ended = [&container.state, &container.last_state]
        .into_iter()
        .find_map(|it| it.as_ref()?.terminated.as_ref());
    match ended {
        _ if container.ready => Verdict::Accepted,
        Some(ended) => refusal_in(ended.message.as_deref().unwrap_or_default()),
        None => Verdict::Pending,
    }
}
