//! When a cluster's stored keys may be used, made or renewed.

use hostel_api::hosted_cluster::controls::Rotated;
use hostel_reconcile::{Guests, ObjectKey, Write, plane_of};
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{Observed, Stage, Stop, status};
use crate::{Keys, Plane, kubeconfig, objects, settings, store};

/// Entries beside the keys, from when the cluster has served. A HostedCluster that is applied anew
/// gets these IDs back: with others its pools would roll, and an unmanaged etcd would seem empty.
pub(super) const INFRA_ID: &str = "infra-id";
pub(super) const CLUSTER_ID: &str = "cluster-id";

/// Whether the cluster looks new, although an earlier one of its name may have left data.
pub fn may_have_left_data(observed: &Observed) -> bool {
    observed.keys.is_none() && !status::is_published(&observed.cluster)
}

/// Empty keys, for a new cluster, are given only where no data exists that they would lock out.
pub(super) fn stored(observed: &Observed) -> Result<Keys, Stop> {
    let key = ObjectKey::of(&*observed.cluster);
    let secret = format!("Secret {}/{}", plane_of(&key), objects::KEYS_SECRET);
    let stored = (observed.keys.as_deref()).map_or(Some(Keys::default()), objects::stored_keys);
    let stored = stored.ok_or_else(|| {
        Stop::Invalid(format!(
            "{secret} has a format that this release cannot read; upgrade hostel"
        ))
    })?;
    let missing = stored.missing();
    if missing.is_empty() {
        return Ok(stored);
    }
    if !may_have_left_data(observed) {
        let loss = match observed.keys {
            Some(_) => format!("has lost {}", missing.join(", ")),
            None => "is gone".to_owned(),
        };
        return Err(Stop::Invalid(format!(
            "{secret} {loss}, and new keys would lock out the nodes and the cluster's Secrets; \
             `hostel restore -f BACKUP` puts them back and keeps etcd's data"
        )));
    }
    match observed.left_data.clone().transpose()? {
        Some(false) => Ok(stored),
        _ => Err(Stop::Invalid(store::unknown_data(&key))),
    }
}

/// It fails if a restore has changed the Secret since it was read.
pub(super) fn store(observed: &Observed, keys: &Keys) -> Write {
    let new = objects::keys_secret(&observed.cluster, keys);
    match &observed.keys {
        Some(live) => Write::update(
            live,
            Secret {
                data: new.data,
                ..Secret::clone(live)
            },
        ),
        None => Write::create(new),
    }
}

/// The certificates that a paused or blocked cluster's components are to have.
pub struct Renewal {
    pub plane: Plane,
    pub keys: Keys,
    /// Made once the components have them.
    pub kubeconfig: Option<Write>,
}

/// Renews certificates and revokes kubeconfigs, without acting on the spec. `None` for a cluster that was never published,
/// which may be one that was refused another's namespace.
pub fn renewal(observed: &Observed, now: Timestamp) -> Result<Option<Stage<Renewal>>, Stop> {
    if !status::is_published(&observed.cluster) {
        return Ok(None);
    }
    let stored = stored(observed)?;
    // A leaked kubeconfig cannot wait for the end of a pause.
    let mut keys = stored.clone();
    keys.revoke_kubeconfigs(
        settings::rotation_request(&observed.cluster, Rotated::Kubeconfigs),
        now,
    )?;
    let keys = keys.renewed(observed.certificate_lifetime, now)?;
    if keys != stored {
        return Ok(Some(Stage::Write(store(observed, &keys))));
    }
    let published = [
        (&observed.operator_kubeconfig, "operator"),
        (&observed.kubeconfig, "admin"),
        (&observed.custom_kubeconfig, "admin"),
    ];
    let kubeconfig = published.into_iter().find_map(|(live, identity)| {
        let live = live.as_ref()?;
        Write::edit(live, |secret| {
            for (entry, old) in objects::texts(live) {
                let new = keys.renewed_kubeconfig(&old, identity);
                (secret.data.get_or_insert_default())
                    .extend(new.map(|new| (entry, ByteString(new.into()))));
            }
        })
    });
    let cluster = ObjectKey::of(&*observed.cluster);
    let plane = Plane {
        name: plane_of(&cluster),
        cluster,
        ..Plane::default()
    };
    Ok(Some(Stage::Done(Renewal {
        plane,
        keys,
        kubeconfig,
    })))
}

impl Observed {
    /// The published kubeconfig, with which the API server can be probed without the keys. The
    /// error is when it expired.
    pub fn published_kubeconfig(&self, now: Timestamp) -> Option<Result<String, Timestamp>> {
        let secret = self
            .operator_kubeconfig
            .as_ref()
            .or(self.kubeconfig.as_ref())?;
        let bytes = objects::entry(secret, Guests::INTERNAL_KUBECONFIG)
            .or_else(|| objects::entry(secret, "kubeconfig"))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        Some(
            kubeconfig::expiry(&text)
                .filter(|end| *end < now)
                .map_or(Ok(text), Err),
        )
    }
}
