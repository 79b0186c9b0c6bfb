//! What a pass can do. Each request first lets the rest of the world move, and may then fail.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::kinds::{KINDS, Kind, name_of};
use crate::store::{Failure, Result, Store, Tables, Version};
use crate::world::World;

pub struct Api {
    pub world: Rc<RefCell<World>>,
    pub process: usize,
}

impl Api {
    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn now(&self) -> Timestamp {
        self.world().store.now
    }

    pub fn cached<T>(&self, read: impl FnOnce(&Tables) -> T) -> T {
        read(&self.world.borrow().processes[self.process].view.objects)
    }

    /// From the cache, if it can be read.
    pub fn find<K: Kind>(&self, name: &str) -> Option<Arc<K>> {
        self.cached(|objects| {
            let version = objects.0[K::INDEX].get(name).filter(|it| !it.malformed)?;
            K::within(&version.object).cloned()
        })
    }

    /// From the server.
    pub async fn get<K: Kind>(&self, name: &str) -> Result<Option<Arc<K>>> {
        self.read(|store| store.objects.get(name)).await
    }

    /// As [`hostel_reconcile::Connection::catch_up`].
    pub async fn catch_up(&self, namespace: &str) -> Result {
        let unanswered = self.world().processes[self.process].unanswered.clone();
        for entry in unanswered.iter().filter(|entry| entry.0 == namespace) {
            let (_, kind, name) = entry;
            let stored = self
                .read(|store| store.objects.0[*kind].get(name).cloned())
                .await?;
            let mut world = self.world();
            let process = &mut world.processes[self.process];
            process.unanswered.remove(entry);
            let news = stored.and_then(|version| process.view.written(&version));
            world.announce(self.process, news);
        }
        Ok(())
    }

    pub async fn create<K: Kind>(&self, object: &K) -> Result<Arc<K>> {
        let version = self
            .write(object, |store| store.create(object.clone()))
            .await?;
        Ok(typed(&version))
    }

    /// Fails if the object has changed since it was read.
    pub async fn replace<K: Kind>(&self, object: &K) -> Result<Arc<K>> {
        let version = self
            .write(object, |store| store.replace(object.clone()))
            .await?;
        Ok(typed(&version))
    }

    /// [`Self::replace`], unless `edit` changes nothing. Returns the object as it now is.
    pub async fn update<K: Kind + PartialEq>(
        &self,
        object: &Arc<K>,
        edit: impl FnOnce(&mut K),
    ) -> Result<Arc<K>> {
        let mut wanted = K::clone(object);
        edit(&mut wanted);
        if wanted == **object {
            return Ok(object.clone());
        }
        self.replace(&wanted).await
    }

    /// Whatever has happened to the object since it was read.
    pub async fn patch<K: Kind>(&self, live: &K, wanted: &K) -> Result {
        self.write(live, |store| store.patch(live, wanted))
            .await
            .map(drop)
    }

    pub async fn delete<K: Kind>(&self, object: &K) -> Result {
        if object.meta().deletion_timestamp.is_some() {
            return Ok(());
        }
        match self.write(object, |store| store.delete(object)).await {
            Ok(version) if version.gone => {
                let mut world = self.world();
                let news = world.processes[self.process].view.deleted(&version);
                world.announce(self.process, news);
                Ok(())
            }
            Ok(_) | Err(Failure::NotFound) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// A call to the provider about one Machine.
    pub async fn call<T>(&self, machine: &str, call: impl FnOnce(&mut World) -> T) -> Result<T> {
        pause().await;
        let mut world = self.world();
        match world.failure() {
            None => return Ok(call(&mut world)),
            Some(false) => world.note("fault: provider refuses", machine),
            Some(true) => {
                call(&mut world);
                world.note("fault: provider's reply lost", machine);
            }
        }
        Err(Failure::NoAnswer)
    }

    pub async fn read<T>(&self, read: impl FnOnce(&Store) -> T) -> Result<T> {
        pause().await;
        let mut world = self.world();
        if world.failure().is_some() {
            world.count("fault: read fails");
            return Err(Failure::NoAnswer);
        }
        Ok(read(&world.store))
    }

    async fn write<K: Kind>(
        &self,
        object: &K,
        write: impl FnOnce(&mut Store) -> Result<Version>,
    ) -> Result<Version> {
        pause().await;
        let mut world = self.world();
        let (kind, name) = (KINDS[K::INDEX], name_of(object.meta()));
        if let Some(is_carried_out) = world.failure() {
            let fault = match is_carried_out && write(&mut world.store).is_ok() {
                true => "fault: reply lost",
                false => "fault: write fails",
            };
            world.note(fault, format_args!("{kind} {name}"));
            let entry = (
                object.namespace().unwrap_or_default(),
                K::INDEX,
                name.to_owned(),
            );
            world.processes[self.process].unanswered.insert(entry);
            return Err(Failure::NoAnswer);
        }
        let outcome = write(&mut world.store);
        match &outcome {
            Ok(version) => {
                let news = world.processes[self.process].view.written(version);
                world.announce(self.process, news);
            }
            Err(Failure::Conflict) => world.note("fault: conflict", format_args!("{kind} {name}")),
            Err(_) => {}
        }
        outcome
    }
}

fn typed<K: Kind>(version: &Version) -> Arc<K> {
    K::within(&version.object).unwrap().clone()
}

/// Ends this step of the pass.
async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| match std::mem::replace(&mut has_paused, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}
