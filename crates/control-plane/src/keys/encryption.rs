//! The keys that encrypt Secrets in etcd. Stored data names its key, so a key's name never changes.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::names;
use serde_json::{Value, json};

use super::{ENCRYPTION_KEY, Keys};
use crate::Settings;

/// Entries with these prefixes hold keys, and are the keys' IDs. [`ENCRYPTION_KEY`] holds the
/// current one of hostel's own.
const USERS: &str = "aescbc-";
const OWN: &str = "secretbox-";
/// The entry with the ID of [`ENCRYPTION_KEY`], unless that is the first.
const OWN_ID: &str = "secretbox.id";
const FIRST_ID: &str = "secretbox-hostel";
/// The entry with the ID of the key that encrypts, unless that is [`ENCRYPTION_KEY`].
const ACTIVE_ID: &str = "encryption.id";

fn user_key_id(key: &[u8]) -> String {
    format!("{USERS}{}", names::digest(key, 12))
}

fn new_key() -> String {
    STANDARD.encode(rand::random::<[u8; 32]>())
}

impl Keys {
    pub(super) fn complete_encryption(&mut self, settings: &Settings) {
        self.entries
            .entry(ENCRYPTION_KEY.to_owned())
            .or_insert_with(new_key);
        for key in &settings.encryption_keys {
            self.entries.insert(user_key_id(key), STANDARD.encode(key));
        }
    }

    fn own_id(&self) -> String {
        self.entries
            .get(OWN_ID)
            .map_or(FIRST_ID, |id| id)
            .to_owned()
    }

    pub(super) fn active_encryption_key(&self) -> String {
        self.entries
            .get(ACTIVE_ID)
            .cloned()
            .unwrap_or_else(|| self.own_id())
    }

    pub(super) fn wanted_encryption_key(&self, settings: &Settings) -> String {
        (settings.encryption_keys.first()).map_or_else(|| self.own_id(), |key| user_key_id(key))
    }

    /// Every key that may have encrypted something, in base64, by its ID.
    pub(super) fn encryption_keys(&self) -> BTreeMap<String, String> {
        let mut keys = self.entries.clone();
        keys.retain(|id, _| id.starts_with(USERS) || id.starts_with(OWN));
        keys.insert(self.own_id(), self.text(ENCRYPTION_KEY));
        keys
    }

    /// Returns its ID.
    pub(super) fn add_encryption_key(&mut self) -> String {
        let key = new_key();
        let id = format!("{OWN}{}", names::digest(key.as_bytes(), 12));
        self.entries.insert(id.clone(), key);
        id
    }

    /// The key that did so until now is kept for reading. Does nothing for a key that is lost.
    pub(super) fn encrypt_with(&mut self, id: &str) {
        let Some(key) = self.encryption_keys().remove(id) else {
            return;
        };
        if id.starts_with(USERS) {
            self.entries.insert(ACTIVE_ID.to_owned(), id.to_owned());
            return;
        }
        self.entries.remove(ACTIVE_ID);
        if id != self.own_id() {
            self.entries
                .insert(self.own_id(), self.text(ENCRYPTION_KEY));
            self.entries.remove(id);
            self.entries.insert(ENCRYPTION_KEY.to_owned(), key);
            self.entries.insert(OWN_ID.to_owned(), id.to_owned());
        }
    }

    /// Call it only once the active key has encrypted every Secret.
    pub(super) fn drop_idle_encryption_keys(&mut self) {
        let active = self.active_encryption_key();
        for id in self
            .encryption_keys()
            .into_keys()
            .filter(|id| *id != active)
        {
            self.entries.remove(&id);
        }
    }

    /// For an EncryptionConfiguration. The first encrypts, and the others only read.
    pub(crate) fn encryption_providers(&self) -> Vec<Value> {
        let (mut keys, active) = (
            Vec::from_iter(self.encryption_keys()),
            self.active_encryption_key(),
        );
        keys.sort_by_key(|(id, _)| *id != active);
        let provider = |(id, secret): (String, String)| match id.strip_prefix(OWN) {
            Some(name) => json!({"secretbox": {"keys": [{"name": name, "secret": secret}]}}),
            None => json!({"aescbc": {"keys": [{"name": id, "secret": secret}]}}),
        };
        keys.into_iter().map(provider).collect()
    }
}
