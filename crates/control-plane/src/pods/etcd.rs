//! etcd's members. Each has a StatefulSet and a claim of its own, so that hostel decides when one
//! restarts, and a member that lost its data cannot start before the others expect it empty.

use hostel_reconcile::{Connection, Filter};
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        apps::v1::{StatefulSet, StatefulSetSpec},
        core::v1 as core,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;

use super::{
    COMPONENT, INSTANCE, PodOptions, PodRuntime, Result,
    etcd_version::{self, EtcdVersion},
    health, labelled,
    publish::DIRECTORY,
    workloads::{FILES_SUFFIX, REVISION, metadata_of, mount, selector, template},
};
use crate::{
    Component, ComponentState, Membership, Plane, Role, StoredData, objects,
    store::{self, RESTORE_DATA},
};

/// Annotation on a member's StatefulSet and pod, which tells one restore's members from the next's.
const SEED: &str = "hostel.dev/etcd-seed";
const FORMED: &str = "etcd-formed-";
const STATE: &str = "initial-cluster-state";

fn seed_text(membership: &Membership) -> String {
    membership.seed.unwrap_or_default().to_string()
}

/// The ConfigMap that exists once all members have run together. With it, etcd joins the others
/// or fails, and never starts a new cluster.
fn formed_name(membership: &Membership) -> String {
    format!("{FORMED}{}", seed_text(membership))
}

pub(super) fn add_storage(pod: &mut core::PodSpec, membership: &Membership, options: &PodOptions) {
    pod.volumes.get_or_insert_default().push(core::Volume {
        name: "data".to_owned(),
        persistent_volume_claim: Some(core::PersistentVolumeClaimVolumeSource {
            claim_name: membership.member.name.clone(),
            read_only: None,
        }),
        ..Default::default()
    });
    let path = format!("{DIRECTORY}/data");
    let Some(etcd) = pod.containers.first_mut() else {
        return;
    };
    (etcd.volume_mounts.get_or_insert_default()).push(mount("data", path.clone()));
    // Read at each start, so that the change from new to existing restarts no member.
    let state = core::EnvVar {
        name: "ETCD_INITIAL_CLUSTER_STATE".to_owned(),
        value: None,
        value_from: Some(core::EnvVarSource {
            config_map_key_ref: Some(core::ConfigMapKeySelector {
                name: formed_name(membership),
                key: STATE.to_owned(),
                optional: Some(true),
            }),
            ..Default::default()
        }),
    };
    etcd.env.get_or_insert_default().push(state.clone());
    let seeder = membership.seed.map(|seed| core::Container {
        name: "seed".to_owned(),
        image: Some(options.hostel_image.clone()),
        image_pull_policy: etcd.image_pull_policy.clone(),
        args: Some(vec![
            "restore".to_owned(),
            format!("--seed-etcd={seed}"),
            path.clone(),
        ]),
        env: Some(vec![state]),
        volume_mounts: Some(vec![mount("data", path)]),
        resources: etcd.resources.clone(),
        security_context: etcd.security_context.clone(),
        ..Default::default()
    });
    pod.init_containers = seeder.map(|container| vec![container]);
}

fn stateful_set(
    plane: &Plane,
    component: &Component,
    membership: &Membership,
    options: &PodOptions,
) -> StatefulSet {
    let name = &membership.member.name;
    let mut metadata = metadata_of(plane, Role::Etcd, name);
    let mut template = template(plane, component, options);
    for metadata in [&mut metadata, template.metadata.get_or_insert_default()] {
        (metadata.annotations.get_or_insert_default())
            .insert(SEED.to_owned(), seed_text(membership));
    }
    StatefulSet {
        metadata,
        spec: Some(StatefulSetSpec {
            replicas: Some(1),
            service_name: Some(name.clone()),
            selector: selector(INSTANCE, name),
            template,
            // Under the default, a pod that never became ready is never replaced by a corrected one.
            pod_management_policy: Some("Parallel".to_owned()),
            revision_history_limit: Some(1),
            ..Default::default()
        }),
        status: None,
    }
}

fn seeder_image(set: &StatefulSet) -> Option<String> {
    let pod = set.spec.as_ref()?.template.spec.as_ref()?;
    pod.init_containers.as_ref()?.first()?.image.clone()
}

/// A quarter of the volume, which also holds the log and a copy while it is defragmented. `None`
/// leaves etcd's default: a lower quota could stop a cluster whose data is larger already.
fn quota(claim: &core::PersistentVolumeClaim) -> Option<u64> {
    const DEFAULT: u64 = 2 << 30;
    /// The most that etcd suggests.
    const LARGEST: u64 = 8 << 30;
    let asked = claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref();
    let given = claim.status.as_ref().and_then(|it| it.capacity.as_ref());
    let bytes = [asked, given].into_iter().filter_map(|it| {
        let size: hostel_api::quantity::Quantity = it?.get("storage")?.0.parse().ok()?;
        Some(size.units())
    });
    Some((bytes.min()? / 4).min(LARGEST)).filter(|quota| *quota > DEFAULT)
}

fn claim(plane: &Plane, name: &str, version: EtcdVersion) -> Option<core::PersistentVolumeClaim> {
    let volume = plane.volume.clone()?;
    let mut metadata = metadata_of(plane, Role::Etcd, name);
    (metadata.annotations.get_or_insert_default())
        .insert(etcd_version::RECORD.to_owned(), version.tag().to_owned());
    Some(core::PersistentVolumeClaim {
        metadata,
        spec: Some(core::PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".to_owned()]),
            storage_class_name: volume.class,
            resources: Some(core::VolumeResourceRequirements {
                requests: Some([("storage".to_owned(), Quantity(volume.size))].into()),
                limits: None,
            }),
            ..Default::default()
        }),
        status: None,
    })
}

/// What etcd's claims in the namespace `plane` hold, as far as that can be told without mounting them.
pub async fn data_in_claims(
    management: &Connection,
    plane: &str,
) -> hostel_reconcile::Result<Option<StoredData>> {
    // By name, since a claim that lost its labels would still be mounted.
    let claims = management.list::<core::PersistentVolumeClaim>(Filter::namespace(plane));
    let is_etcds = |claim: &core::PersistentVolumeClaim| {
        claim.name_any().starts_with("etcd-") && claim.metadata.deletion_timestamp.is_none()
    };
    if !claims.await?.iter().any(is_etcds) {
        return Ok(None);
    }
    let markers = Filter::labels(format!("{COMPONENT}={}", Role::Etcd)).in_namespace(plane);
    let markers = management.list::<core::ConfigMap>(markers).await?;
    let seed = |marker: &core::ConfigMap| marker.name_any().strip_prefix(FORMED)?.parse().ok();
    let files = format!("etcd-0{FILES_SUFFIX}");
    let files = management.get::<core::Secret>(plane, &files).await?;
    Ok(Some(StoredData {
        first_revision: markers.iter().filter_map(seed).max().filter(|it| *it > 0),
        etcd_ca: files.and_then(|files| objects::texts(&files).remove("etcd-ca.crt")),
    }))
}

impl PodRuntime {
    pub(super) async fn run_member(
        &self,
        plane: &Plane,
        component: &Component,
        membership: &Membership,
    ) -> Result<ComponentState> {
        if self.has_members_from_before(plane, membership) {
            // They would elect a leader that knows nothing of the restore.
            self.delete_all(self.members.in_namespace(&plane.name))
                .await?;
            let stuck = health::stuck(&self.pods_of(plane, &component.name()), Timestamp::now());
            return Ok(stuck.map_or(ComponentState::Starting, ComponentState::Down));
        }
        let name = &membership.member.name;
        let formed = formed_name(membership);
        let mark_formed = || {
            let marker = core::ConfigMap {
                metadata: metadata_of(plane, Role::Etcd, &formed),
                data: Some([(STATE.to_owned(), "existing".to_owned())].into()),
                ..Default::default()
            };
            self.apply(&self.config_maps, marker)
        };
        if !plane.may_start_empty {
            mark_formed().await?;
        }
        let is_formed = self.config_maps.get(&plane.name, &formed).is_some();
        let version = self.etcd_version(plane, membership).await?;
        if let Some(problem) = self
            .provide_volume(plane, membership, is_formed, version)
            .await?
        {
            return Ok(ComponentState::DataLost(problem));
        }
        let others = membership.others.iter();
        let others: Vec<_> = others
            .map(|it| self.member_state(plane, &it.name))
            .collect();
        let others_run = others.iter().all(|it| *it == ComponentState::Running);
        // One that is down may need the change to come up, or only seem so while another restarts.
        let needs_repair = matches!(
            self.member_state(plane, name),
            ComponentState::Down(_) | ComponentState::DataLost(_)
        ) && !(is_formed && others.contains(&ComponentState::Starting));
        // Members restart one at a time, and never at the cost of the quorum.
        let live = self.members.get(&plane.name, name);
        let running = live.as_ref().and_then(|it| {
            it.spec
                .as_ref()?
                .template
                .metadata
                .as_ref()?
                .annotations
                .as_ref()?
                .get(REVISION)
                .cloned()
        });
        let may_restart = others_run || live.is_none() || needs_repair;
        if may_restart {
            let mut options = self.options.clone();
            // A new release of hostel is no reason to restart a member that was seeded long ago.
            if let Some(image) = live
                .filter(|_| !needs_repair)
                .and_then(|it| seeder_image(&it))
            {
                options.hostel_image = image;
            }
            let next = self.next_etcd_version(plane, component, membership, version);
            let version = next.await?.unwrap_or(version);
            let claim = self.claim_of(plane, name).await?;
            if let Some(claim) = &claim {
                self.record_etcd_version(claim, version).await?;
            }
            let mut desired = stateful_set(plane, component, membership, &options);
            let mut pod = desired
                .spec
                .as_mut()
                .and_then(|it| it.template.spec.as_mut());
            if let Some(etcd) = pod.as_mut().and_then(|it| it.containers.first_mut()) {
                etcd.image = Some(version.image(plane, &options));
                let quota = claim.as_deref().and_then(quota);
                (etcd.args.get_or_insert_default())
                    .extend(quota.map(|bytes| format!("--quota-backend-bytes={bytes}")));
            }
            self.add_member_addresses(plane, pod);
            self.apply(&self.members, desired).await?;
        }
        let state = self.member_state(plane, name);
        if !is_formed && others_run && state == ComponentState::Running {
            mark_formed().await?;
        }
        // Reported as running, it would let a rotation go on to keys that it does not have yet.
        let waits = !may_restart && running != Some(component.files.revision());
        let others_start = others.contains(&ComponentState::Starting);
        Ok(
            if waits
                && others_start
                && state == ComponentState::Running
                && membership.keys.is_rotating()
            {
                ComponentState::Starting
            } else {
                state
            },
        )
    }

    fn has_members_from_before(&self, plane: &Plane, membership: &Membership) -> bool {
        let members = self.members.in_namespace(&plane.name);
        let pods = labelled(&self.pods, &plane.name, COMPONENT, &Role::Etcd.to_string());
        let seed = seed_text(membership);
        (members.iter().map(|member| member.annotations()))
            .chain(pods.iter().map(|pod| pod.annotations()))
            .any(|annotations| annotations.get(SEED).is_some_and(|it| *it != seed))
    }

    pub(super) fn member_state(&self, plane: &Plane, name: &str) -> ComponentState {
        let claim = self.claims.get(&plane.name, name);
        let exists = |class: &str| self.storage_classes.get("", class).is_some();
        if let Some(problem) = claim.and_then(|claim| health::of_claim(&claim, exists)) {
            return ComponentState::Down(problem);
        }
        match self.members.get(&plane.name, name) {
            Some(set) => health::of_member(&set, &self.pods_of(plane, name), Timestamp::now()),
            None => ComponentState::Starting,
        }
    }

    /// Returns why the member cannot have one.
    async fn provide_volume(
        &self,
        plane: &Plane,
        membership: &Membership,
        is_formed: bool,
        version: EtcdVersion,
    ) -> Result<Option<String>> {
        let Membership {
            member,
            others,
            keys,
            ..
        } = membership;
        let name = &member.name;
        let (Some(claim), None) = (
            claim(plane, name, version),
            self.claim_of(plane, name).await?,
        ) else {
            return Ok(None);
        };
        if is_formed {
            if others.is_empty() {
                return Ok(Some(format!(
                    "member {name} has lost its volume, and with it the cluster's data; {RESTORE_DATA}"
                )));
            }
            let others: Vec<_> = others.iter().map(|it| it.client.to_string()).collect();
            let peer = format!("https://{}", member.peer);
            if let Err(error) = store::replace_member(&others, keys, &peer).await {
                return Ok(Some(format!(
                    "member {name} has lost its volume, and the others have not taken it in again ({error}); if they have no quorum, {RESTORE_DATA}"
                )));
            }
            tracing::info!(
                "HostedCluster {}: {name} lost its volume and joins anew",
                plane.cluster
            );
        }
        self.management.create(&claim).await?;
        Ok(None)
    }
}

#[cfg(test)]
mod released {
    use super::*;

    /// Under other names, a formed cluster would be taken for a new one, or its members for stale ones.
    #[test]
    fn the_marks_of_a_formed_cluster_keep_their_names() {
        let site = crate::fixtures::site();
        let mut membership = Membership {
            member: site.members[0].clone(),
            others: Vec::new(),
            seed: None,
            keys: Default::default(),
        };
        assert_eq!(formed_name(&membership), "etcd-formed-0");
        membership.seed = Some(4711);
        assert_eq!(formed_name(&membership), "etcd-formed-4711");
        assert_eq!(
            [SEED, STATE],
            ["hostel.dev/etcd-seed", "initial-cluster-state"]
        );
    }
}
