//! Which etcd a cluster runs. Each member's claim records the latest version that may have written
//! to it, so the record lasts as long as the data does.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1 as core};
use kube::ResourceExt;
use serde_json::json;

use super::{INSTANCE, PodOptions, PodRuntime, Result, metadata, workloads};
use crate::{Component, ComponentState, Membership, Plane, RuntimeError};

/// Annotation on a claim. One without it is from the first release, which ran the first of [`TAGS`].
pub(super) const RECORD: &str = "hostel.dev/etcd-version";
/// A cluster passes through each of these, so append and never remove. etcd's upgrade guide asks
/// for 3.5.32 or later before 3.6.
const TAGS: [&str; 3] = ["3.5.21-0", "3.5.32-0", "3.6.11-0"];
/// The pod that shows whether the next version's image can be had.
const TRIAL: &str = "etcd-next";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EtcdVersion(usize);

impl EtcdVersion {
    pub const LATEST: Self = Self(TAGS.len() - 1);

    pub fn tag(self) -> &'static str {
        TAGS[self.0]
    }

    pub fn image(self, plane: &Plane, options: &PodOptions) -> String {
        format!(
            "{}/etcd:{}",
            workloads::registry(plane, options),
            self.tag()
        )
    }

    fn tagged(tag: &str) -> Option<Self> {
        TAGS.iter().position(|it| *it == tag).map(Self)
    }

    fn of_member(set: &StatefulSet) -> Option<Self> {
        let pod = set.spec.as_ref()?.template.spec.as_ref()?;
        Self::tagged(pod.containers.first()?.image.as_ref()?.rsplit_once(':')?.1)
    }

    fn of_claim(claim: &core::PersistentVolumeClaim) -> Result<Self> {
        let tag = claim.annotations().get(RECORD).map_or(TAGS[0], |it| it);
        Self::tagged(tag).ok_or_else(|| {
            RuntimeError::Invalid(format!(
                "claim {} has {RECORD}={tag:?}, which this release does not know; upgrade hostel",
                claim.name_any()
            ))
        })
    }
}

fn names(membership: &Membership) -> impl Iterator<Item = &str> {
    (membership.others.iter().chain([&membership.member])).map(|it| it.name.as_str())
}

impl PodRuntime {
    pub(super) async fn claim_of(
        &self,
        plane: &Plane,
        member: &str,
    ) -> Result<Option<Arc<core::PersistentVolumeClaim>>> {
        Ok(match self.claims.get(&plane.name, member) {
            // A claim that only lost its label is not in the cache either.
            None => (self.management.get(&plane.name, member).await?).map(Arc::new),
            cached => cached,
        })
    }

    fn version_of_member(&self, plane: &Plane, member: &str) -> Option<EtcdVersion> {
        EtcdVersion::of_member(self.members.get(&plane.name, member)?.as_ref())
    }

    /// The latest version that any member has got. A new cluster has the latest of all.
    pub(super) async fn etcd_version(
        &self,
        plane: &Plane,
        membership: &Membership,
    ) -> Result<EtcdVersion> {
        let mut found = Vec::new();
        for name in names(membership) {
            let claim = self.claim_of(plane, name).await?;
            found.extend(claim.map(|it| EtcdVersion::of_claim(&it)).transpose()?);
            found.extend(self.version_of_member(plane, name));
        }
        Ok(found.into_iter().max().unwrap_or(EtcdVersion::LATEST))
    }

    /// The version after `current`, once all members run `current` and a pod has run the next.
    /// Without that trial, a mirror that lacks the image would take a lone member down.
    pub(super) async fn next_etcd_version(
        &self,
        plane: &Plane,
        component: &Component,
        membership: &Membership,
        current: EtcdVersion,
    ) -> Result<Option<EtcdVersion>> {
        let runs_current = |name: &str| {
            self.version_of_member(plane, name) == Some(current)
                && self.member_state(plane, name) == ComponentState::Running
        };
        let leads = names(membership).min() == Some(&membership.member.name);
        let is_settled = names(membership).all(runs_current) && !membership.keys.restore().loading;
        if current == EtcdVersion::LATEST || !leads || !is_settled {
            return Ok(None);
        }
        let next = EtcdVersion(current.0 + 1);
        let wanted = trial(plane, component, &self.options, next);
        let Some(pod) = self.pods.get(&plane.name, TRIAL) else {
            // The rest of the control plane must not wait for it.
            if let Err(error) = self.management.create(&wanted).await {
                tracing::warn!(
                    "HostedCluster {}: cannot try etcd {}: {error}",
                    plane.cluster,
                    next.tag()
                );
            }
            return Ok(None);
        };
        let image = |pod: &core::Pod| pod.spec.as_ref()?.containers.first()?.image.clone();
        let is_wanted = image(&pod) == image(&wanted);
        let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
        if !is_wanted || matches!(phase, Some("Succeeded" | "Failed")) {
            self.management.delete(pod.as_ref()).await?;
        }
        Ok((is_wanted && phase == Some("Succeeded")).then_some(next))
    }

    /// Call it before the member gets `version`.
    pub(super) async fn record_etcd_version(
        &self,
        claim: &core::PersistentVolumeClaim,
        version: EtcdVersion,
    ) -> Result<()> {
        if EtcdVersion::of_claim(claim)? < version {
            let patch = json!({"metadata": {"annotations": {RECORD: version.tag()}}});
            self.management.patch(claim, patch).await?;
        }
        Ok(())
    }
}

/// Placed and confined like a member, but without its labels, keys or data.
fn trial(
    plane: &Plane,
    component: &Component,
    options: &PodOptions,
    version: EtcdVersion,
) -> core::Pod {
    let mut pod = (workloads::template(plane, component, options).spec).unwrap_or_default();
    let member = pod.containers.pop().unwrap_or_default();
    let mut metadata = metadata(plane, TRIAL);
    let labels = metadata.labels.get_or_insert_default();
    for (key, value) in &plane.placement.labels {
        labels.entry(key.clone()).or_insert_with(|| value.clone());
    }
    labels.insert(INSTANCE.to_owned(), TRIAL.to_owned());
    let container = core::Container {
        image: Some(version.image(plane, options)),
        args: Some(vec!["--version".to_owned()]),
        env: None,
        volume_mounts: None,
        readiness_probe: None,
        ..member
    };
    core::Pod {
        metadata,
        spec: Some(core::PodSpec {
            containers: vec![container],
            restart_policy: Some("OnFailure".to_owned()),
            init_containers: None,
            volumes: None,
            topology_spread_constraints: None,
            ..pod
        }),
        status: None,
    }
}
