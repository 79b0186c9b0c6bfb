//! Taking keys back from a backup, which may be from before a rotation.

use hostel_api::{hosted_cluster::controls::Rotated, names};

use super::{CLUSTER_CA, IRREPLACEABLE, KUBECONFIG_CA, Keys, rotation::ROTATIONS};

/// The rotation that replaces an entry. `None` for one that holds no key.
fn replaced_by(entry: &str) -> Option<Rotated> {
    let has = |parts: &[&str]| parts.iter().any(|part| entry.contains(part));
    if has(&["service-account"]) {
        Some(Rotated::SigningKey)
    } else if has(&["secretbox", "aescbc", "encryption"]) {
        Some(Rotated::EncryptionKey)
    } else if has(&[KUBECONFIG_CA, "admin."]) {
        Some(Rotated::Kubeconfigs)
    } else {
        has(&[".crt", ".key", ".cross"]).then_some(Rotated::Authorities)
    }
}

impl Keys {
    /// What stays the same when every key has been replaced.
    pub(super) fn origin(&self) -> Option<String> {
        let first = Some(self.credential(CLUSTER_CA).certificate).filter(|it| !it.is_empty());
        (self.rotations().origin).or_else(|| Some(names::digest(first?.as_bytes(), 32)))
    }

    /// `None` if they have no irreplaceable entry in common.
    pub fn are_of_same_cluster(&self, other: &Self) -> Option<bool> {
        let pairs = IRREPLACEABLE.map(|name| (self.text(name), other.text(name)));
        let mut shared = pairs
            .into_iter()
            .filter(|(a, b)| !a.is_empty() && !b.is_empty());
        (self.origin().zip(other.origin()).or_else(|| shared.next())).map(|(a, b)| a == b)
    }

    fn has_moved_on(&self, credential: Rotated, backup: &Self) -> bool {
        let steps = |keys: &Self| keys.rotation(credential).steps;
        !self.text(ROTATIONS).is_empty() && steps(self) != steps(backup)
    }

    /// A credential of which a key is [missing](Self::missing), and of which `backup` has other keys.
    pub fn rotated_since(&self, backup: &Self) -> Option<Rotated> {
        let mut lost = self.missing().into_iter().filter_map(replaced_by);
        lost.find(|credential| self.has_moved_on(*credential, backup))
    }

    /// Fills the gaps from `backup`, but brings back no retired credential. Lost certificates come
    /// back too, since new ones would restart the components.
    pub(crate) fn put_back(&mut self, backup: &Self) {
        let before = self.clone();
        let lacks = |name: &str| backup.entries.contains_key(name) && before.text(name).is_empty();
        for (name, text) in &backup.entries {
            let stem = name
                .rsplit_once('.')
                .map_or(name.as_str(), |(stem, _)| stem);
            let is_torn = ["crt", "key"]
                .iter()
                .any(|half| lacks(&format!("{stem}.{half}")));
            let is_current =
                replaced_by(name).map_or(name == ROTATIONS, |it| !before.has_moved_on(it, backup));
            if is_current && (lacks(name) || is_torn) {
                self.entries.insert(name.clone(), text.clone());
            }
        }
        // The backup's Secrets can be read with no others.
        let held = self.encryption_keys();
        let earlier = backup.encryption_keys().into_iter();
        self.entries
            .extend(earlier.filter(|(id, _)| !held.contains_key(id)));
    }
}
