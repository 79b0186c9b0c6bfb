//! A provisioner whose volumes are directories of the host, which every node of the cluster sees.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use hostel_linux::{Attempt, boot};
use hostel_reconcile::{
    Cache, Connection, Controller, Filter, Guest, Next, ObjectKey, Severity, rbac,
};
use k8s_openapi::api::{
    core::v1::{self as core, PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::{Resource, ResourceExt};

use crate::home::Home;

const MANAGER: &str = "local";
const CLASS: &str = "hostel-local";
const PROVISIONER: &str = "hostel.dev/local";
const DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";
/// Kubernetes sets it on a claim that no volume fits.
const WANTED_FROM: &str = "volume.kubernetes.io/storage-provisioner";
const MADE_BY: &str = "pv.kubernetes.io/provisioned-by";
const RESYNC: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Disk(#[from] hostel_linux::Error),
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
}

struct Provisioner<'a> {
    api: &'a Connection,
    directory: PathBuf,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

/// Turning it off removes the class. Volumes stay, and go with their claims as before.
pub(super) async fn run(home: &Home, guest: &Guest, is_on: bool) {
    let api = &guest.connection;
    let directory = super::volumes(home, &guest.control_plane_namespace);
    let provisioner = Provisioner {
        api,
        directory,
        claims: api.cache(),
        volumes: api.cache(),
    };
    tokio::join!(
        Controller::new("storage-class")
            .starts_with("class")
            .run(|_| offer_class(api, is_on)),
        Controller::new("claims")
            .reconciles(&provisioner.claims)
            .run(|key| provisioner.provision(key)),
        Controller::new("volumes")
            .reconciles(&provisioner.volumes)
            .run(|key| provisioner.reclaim(key)),
    );
}

/// It is only ever created, so that the user can make another class the default.
async fn offer_class(api: &Connection, is_on: bool) -> Result<Next, Error> {
    let mut class = StorageClass {
        metadata: rbac::metadata(MANAGER, None, CLASS),
        provisioner: PROVISIONER.to_owned(),
        ..StorageClass::default()
    };
    if !is_on {
        api.withdraw(&class).await?;
        return Ok(Next::Idle);
    }
    let classes = api.list::<StorageClass>(Filter::default()).await?;
    if classes.iter().all(|it| it.name_any() != CLASS) {
        let has_default = classes
            .iter()
            .any(|it| it.annotations().get(DEFAULT).is_some_and(|it| it == "true"));
        class
            .annotations_mut()
            .insert(DEFAULT.to_owned(), (!has_default).to_string());
        api.create(&class).await?;
    }
    Ok(Next::After(RESYNC))
}

fn is_marked(object: &impl Resource, annotation: &str) -> bool {
    object
        .annotations()
        .get(annotation)
        .is_some_and(|it| it == PROVISIONER)
}

/// A name comes from the hosted cluster, and must not lead out of the cluster's directory.
fn is_own_name(name: &str) -> bool {
    name.starts_with("pvc-") && hostel_api::name_syntax::is_dns_label(name)
}

impl Provisioner<'_> {
    async fn provision(&self, key: ObjectKey) -> Result<Next, Error> {
        let Some(claim) = self
            .claims
            .find(&key)
            .filter(|it| is_marked(&**it, WANTED_FROM) && it.metadata.deletion_timestamp.is_none())
        else {
            return Ok(Next::Idle);
        };
        let name = format!("pvc-{}", claim.uid().unwrap_or_default());
        let Some(spec) = claim
            .spec
            .clone()
            .filter(|it| it.volume_name.is_none() && is_own_name(&name))
        else {
            return Ok(Next::Idle);
        };
        if spec.volume_mode.as_deref() == Some("Block")
            || spec.data_source_ref.is_some()
            || spec.selector.is_some()
        {
            let why = "hostel's local volumes are empty directories; remove volumeMode: Block, dataSource and selector";
            self.api
                .event(&*claim, Severity::Warning, "ProvisioningFailed", why);
            return Ok(Next::Idle);
        }
        let class = self
            .api
            .get::<StorageClass>("", spec.storage_class_name.as_deref().unwrap_or_default())
            .await?;
        let directory = self.directory.join(&name);
        // A pod that sets no fsGroup can run as any user.
        (fs::create_dir_all(&directory)
            .and_then(|()| fs::set_permissions(&directory, PermissionsExt::from_mode(0o777))))
        .on("make", &directory)?;
        let mut metadata = rbac::metadata(MANAGER, None, &name);
        metadata.annotations = Some([(MADE_BY.to_owned(), PROVISIONER.to_owned())].into());
        let spec = core::PersistentVolumeSpec {
            capacity: spec.resources.and_then(|it| it.requests),
            access_modes: spec.access_modes,
            storage_class_name: spec.storage_class_name,
            claim_ref: Some(claim.object_ref(&())),
            persistent_volume_reclaim_policy: class.and_then(|it| it.reclaim_policy),
            // Not a hostPath, which a node without the directory would keep on its own disk.
            local: Some(core::LocalVolumeSource {
                path: Path::new(boot::VOLUMES).join(&name).display().to_string(),
                fs_type: None,
            }),
            node_affinity: Some(any_node()),
            ..Default::default()
        };
        match self
            .api
            .create(&PersistentVolume {
                metadata,
                spec: Some(spec),
                status: None,
            })
            .await
        {
            Err(error) if !error.is_conflict() => Err(error.into()),
            _ => Ok(Next::Idle),
        }
    }

    /// Kubernetes marks a volume as released once it has made sure that its claim is gone.
    async fn reclaim(&self, key: ObjectKey) -> Result<Next, Error> {
        let is_due = |volume: &PersistentVolume| {
            let policy = volume
                .spec
                .as_ref()
                .and_then(|it| it.persistent_volume_reclaim_policy.as_deref());
            let phase = volume.status.as_ref().and_then(|it| it.phase.as_deref());
            is_marked(volume, MADE_BY) && (policy, phase) == (Some("Delete"), Some("Released"))
        };
        // The server is asked too, since the user may just have chosen to retain it.
        if is_own_name(&key.name)
            && self.volumes.find(&key).is_some_and(|it| is_due(&it))
            && let Some(volume) = self
                .api
                .get::<PersistentVolume>("", &key.name)
                .await?
                .filter(is_due)
        {
            let directory = self.directory.join(&key.name);
            hostel_linux::Error::unless_missing(
                tokio::fs::remove_dir_all(&directory)
                    .await
                    .on("remove", &directory),
            )?;
            self.api.delete(&volume).await?;
        }
        Ok(Next::Idle)
    }
}

/// The API demands an affinity of a local volume.
fn any_node() -> core::VolumeNodeAffinity {
    let requirement = core::NodeSelectorRequirement {
        key: "kubernetes.io/hostname".to_owned(),
        operator: "Exists".to_owned(),
        values: None,
    };
    let term = core::NodeSelectorTerm {
        match_expressions: Some(vec![requirement]),
        match_fields: None,
    };
    core::VolumeNodeAffinity {
        required: Some(core::NodeSelector {
            node_selector_terms: vec![term],
        }),
    }
}
