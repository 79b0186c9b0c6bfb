//! What a reconcile can do. Each request first lets the rest of the world move, and may then fail.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use hostel_reconcile::{
    AnyObject, Error, Event, Lookup, ObjectKey, Plan, Result as Answer, Server, Update,
};
use jiff::Timestamp;
use kube::api::ObjectMeta;

use crate::kinds::{KINDS, Kind, Object};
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

    /// Gives a plan to the real executor. The store is both the management and the hosted cluster.
    pub async fn apply<Reasons>(&self, plan: Plan<Reasons>) -> Result {
        plan.apply_across(self, Some(self))
            .await
            .map(drop)
            .map_err(|_| Failure::NoAnswer)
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

    async fn write(
        &self,
        object: &Object,
        write: impl FnOnce(&mut Store) -> Result<Version>,
    ) -> Result<Version> {
        pause().await;
        let mut world = self.world();
        let (kind, name) = (KINDS[object.index()], object.name());
        if let Some(is_carried_out) = world.failure() {
            let fault = match is_carried_out && write(&mut world.store).is_ok() {
                true => "fault: reply lost",
                false => "fault: write fails",
            };
            world.note(fault, format_args!("{kind} {name}"));
            let entry = (
                object.meta().namespace.clone().unwrap_or_default(),
                object.index(),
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

impl Server for Api {
    async fn create_object(&self, object: &AnyObject) -> Answer<()> {
        let typed = Object::of(object);
        let written = self
            .write(&typed, |store| store.insert(typed.clone()))
            .await;
        written.map(drop).map_err(failed("create", object))
    }

    async fn apply_object(&self, object: &AnyObject) -> Answer<()> {
        let typed = Object::of(object);
        let written = self.write(&typed, |store| store.apply(typed.clone())).await;
        written.map(drop).map_err(failed("apply", object))
    }

    async fn update_object(
        &self,
        update: &Update,
        version: Option<&str>,
    ) -> Answer<Option<String>> {
        let typed = Object::of(&update.live);
        let written = self
            .write(&typed, |store| store.update(update, version))
            .await;
        let written = written.map_err(failed("patch", &update.live))?;
        Ok(written.object.meta().resource_version.clone())
    }

    async fn delete_object(&self, object: &AnyObject) -> Answer<()> {
        let typed = Object::of(object);
        match self.write(&typed, |store| store.remove(&typed)).await {
            Ok(version) if version.gone => {
                let mut world = self.world();
                let news = world.processes[self.process].view.deleted(&version);
                world.announce(self.process, news);
                Ok(())
            }
            Ok(_) | Err(Failure::NotFound) => Ok(()),
            Err(failure) => Err(failed("delete", object)(failure)),
        }
    }

    async fn look_up(&self, lookup: &Lookup) -> Answer<Vec<ObjectMeta>> {
        let (kind, key) = (&lookup.resource.kind, &lookup.key);
        let table = KINDS.iter().position(|it| **it == **kind).unwrap();
        let is_wanted = |meta: &&ObjectMeta| match &lookup.labels {
            None => meta.name.as_deref() == Some(&*key.name),
            Some(selector) => selector.split(',').all(|term| {
                let (label, value) = term.split_once('=').unwrap();
                meta.labels
                    .iter()
                    .any(|it| it.get(label).is_some_and(|it| it == value))
            }),
        };
        let found = self.read(|store| {
            let all = store.objects.0[table].values().map(|it| it.object.meta());
            all.filter(is_wanted).cloned().collect()
        });
        found
            .await
            .map_err(|failure| error("get", kind, key.clone(), failure))
    }

    fn record(&self, _: Event) {}
}

fn failed(verb: &'static str, object: &AnyObject) -> impl FnOnce(Failure) -> Error {
    move |failure| {
        error(
            verb,
            &object.resource().kind,
            ObjectKey::from_meta(object.meta()),
            failure,
        )
    }
}

pub fn error(verb: &'static str, kind: &str, key: ObjectKey, failure: Failure) -> Error {
    let code = match failure {
        Failure::Conflict => Some(409),
        Failure::NotFound => Some(404),
        Failure::NoAnswer => None,
    };
    Error {
        verb,
        kind: kind.to_owned(),
        key,
        code,
        message: format!("{failure:?}"),
    }
}

/// Ends this step of the reconcile.
async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_paused, true) {
            return Poll::Ready(());
        }
        // A set of futures polls again only those that were woken.
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
