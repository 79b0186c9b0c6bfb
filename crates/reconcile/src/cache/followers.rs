//! Loops that wait for one namespace's changes, and that no other's may wake.

use std::collections::HashMap;

use tokio::sync::watch;

use super::Changes;

#[derive(Default)]
pub(super) struct Followers(HashMap<String, watch::Sender<()>>);

impl Followers {
    pub fn follow(&mut self, namespace: &str) -> Changes {
        self.0.retain(|_, sender| !sender.is_closed());
        Changes(self.0.entry(namespace.to_owned()).or_default().subscribe())
    }

    pub fn wake(&self, namespace: &str) {
        if let Some(sender) = self.0.get(namespace) {
            sender.send_replace(());
        }
    }

    pub fn wake_all(&self) {
        self.0.values().for_each(|sender| sender.send_replace(()));
    }
}
