//! The writes that a plan asks for, as data.

use std::{fmt, sync::Arc};

use hostel_api::{capi::PAUSED_ANNOTATION, deletion};
use kube::{
    Resource, ResourceExt,
    api::{ApiResource, ObjectMeta},
    core::object::HasStatus,
};

use super::AnyObject;
use crate::{Event, Filter, Object, ObjectKey, apply};

/// One request of a plan. The constructors return `None` where there is nothing to do.
pub struct Write {
    pub change: Change,
    /// It goes to the hosted cluster, not to the management cluster.
    pub(super) is_hosted: bool,
    /// They are recorded once the write has worked.
    pub(super) events: Vec<Event>,
}

pub enum Change {
    Create(AnyObject),
    /// A server-side apply.
    Apply(AnyObject),
    Update(Update),
    /// Of exactly this object, not of a later one of the same name.
    Delete(AnyObject),
    /// A read that stops the plan if a cache has misled the planner.
    Confirm(Lookup, Check),
}

type Check = Box<dyn Fn(&[ObjectMeta]) -> bool + Send + Sync>;

/// Only the fields that differ are sent, so it undoes nothing that another controller has set.
pub struct Update {
    pub live: AnyObject,
    pub wanted: AnyObject,
    pub is_status: bool,
    /// It fails with a conflict if the object has changed since it was read.
    pub(super) is_conditional: bool,
}

/// The objects that a confirmation reads from the server.
pub struct Lookup {
    pub resource: ApiResource,
    /// With an empty name, all of the namespace that have the `labels`.
    pub key: ObjectKey,
    pub labels: Option<String>,
}

impl Lookup {
    pub fn filter(&self) -> Filter {
        Filter {
            labels: self.labels.clone(),
            ..Filter::namespace(&self.key.namespace)
        }
    }
}

impl From<Change> for Write {
    fn from(change: Change) -> Self {
        Self {
            change,
            is_hosted: false,
            events: Vec::new(),
        }
    }
}

impl Write {
    pub fn create<K: Object>(object: K) -> Self {
        Change::Create(Arc::new(object).into()).into()
    }

    /// See [`Connection::apply`](crate::Connection::apply).
    pub fn apply<K: Object>(mut desired: K, live: Option<&K>) -> Option<Self> {
        if live.is_some_and(|live| apply::is_applied(&desired, live)) {
            return None;
        }
        apply::stamp(&mut desired);
        Some(Change::Apply(Arc::new(desired).into()).into())
    }

    /// Fails with a conflict if the object has changed since it was read.
    pub fn update<K: Object>(live: &Arc<K>, wanted: K) -> Self {
        Self::changing(live, wanted, false)
    }

    fn changing<K: Object>(live: &Arc<K>, wanted: K, is_status: bool) -> Self {
        let update = Update {
            live: live.clone().into(),
            wanted: Arc::new(wanted).into(),
            is_status,
            is_conditional: true,
        };
        Change::Update(update).into()
    }

    /// [`Self::update`], to what `edit` makes of the object.
    pub fn edit<K: Object + PartialEq>(live: &Arc<K>, edit: impl FnOnce(&mut K)) -> Option<Self> {
        let mut wanted = K::clone(live);
        edit(&mut wanted);
        (wanted != **live).then(|| Self::update(live, wanted))
    }

    /// What it takes for the object to exist with `edit` done to it. Editing the live object, not
    /// building a new one, leaves alone what others have put there.
    pub fn ensure<K: Object + PartialEq + Default>(
        live: Option<&Arc<K>>,
        new: impl FnOnce() -> ObjectMeta,
        edit: impl FnOnce(&mut K),
    ) -> Option<Self> {
        if let Some(live) = live {
            return Self::edit(live, edit);
        }
        let mut object = K::default();
        *object.meta_mut() = new();
        edit(&mut object);
        Some(Self::create(object))
    }

    pub fn status<K>(live: &Arc<K>, status: K::Status) -> Option<Self>
    where
        K: Object + HasStatus<Status: PartialEq>,
    {
        (live.status() != Some(&status)).then(|| {
            let mut wanted = K::clone(live);
            *wanted.status_mut() = Some(status);
            Self::changing(live, wanted, true)
        })
    }

    /// Adds the finalizer, or removes it.
    pub fn finalizer<K: Object>(live: &Arc<K>, finalizer: &str, is_wanted: bool) -> Option<Self> {
        (live.finalizers().iter().any(|it| it == finalizer) != is_wanted).then(|| {
            let mut wanted = K::clone(live);
            let finalizers = wanted.finalizers_mut();
            finalizers.retain(|it| it != finalizer);
            finalizers.extend(is_wanted.then(|| finalizer.to_owned()));
            Self::update(live, wanted)
        })
    }

    /// `None` if the object is already on its way out.
    pub fn delete(live: impl Into<AnyObject>) -> Option<Self> {
        let live = live.into();
        (live.meta().deletion_timestamp.is_none()).then(|| Change::Delete(live).into())
    }

    /// Lets an object past hostel's admission policies when it is deleted. It is also resumed,
    /// because Cluster API never takes its finalizer off a paused object.
    pub fn allow_deletion<K: Object + PartialEq>(live: &Arc<K>) -> Option<Self> {
        let allowed = Self::edit(live, |object| {
            let annotations = object.annotations_mut();
            annotations.insert(deletion::ALLOWED.to_owned(), "true".to_owned());
            annotations.remove(PAUSED_ANNOTATION);
        });
        allowed.map(Self::unconditional)
    }

    /// Goes on only if `holds` for what the server has under `key`.
    pub fn confirm<K: Object>(
        key: ObjectKey,
        holds: impl Fn(Option<&ObjectMeta>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let (resource, labels) = (ApiResource::erase::<K>(&()), None);
        let check = Box::new(move |found: &[ObjectMeta]| holds(found.first()));
        Change::Confirm(
            Lookup {
                resource,
                key,
                labels,
            },
            check,
        )
        .into()
    }

    /// Goes on only if `holds` for the server's objects of `namespace` that have the `labels`.
    pub fn confirm_all<K: Object>(
        namespace: &str,
        labels: String,
        holds: impl Fn(&[ObjectMeta]) -> bool + Send + Sync + 'static,
    ) -> Self {
        let lookup = Lookup {
            resource: ApiResource::erase::<K>(&()),
            key: ObjectKey::new(namespace, ""),
            labels: Some(labels),
        };
        Change::Confirm(lookup, Box::new(holds)).into()
    }

    /// For an update that is right whatever else has happened to the object since it was read.
    pub fn unconditional(mut self) -> Self {
        if let Change::Update(update) = &mut self.change {
            update.is_conditional = false;
        }
        self
    }

    pub fn in_hosted_cluster(mut self) -> Self {
        self.is_hosted = true;
        self
    }

    pub fn announcing(mut self, events: impl IntoIterator<Item = Event>) -> Self {
        self.events.extend(events);
        self
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.change {
            Change::Create(object) => write!(f, "create {object}"),
            Change::Apply(object) => write!(f, "apply {object}"),
            Change::Update(it) if it.is_status => write!(f, "update the status of {}", it.live),
            Change::Update(it) => write!(f, "update {}", it.live),
            Change::Delete(object) => write!(f, "delete {object}"),
            Change::Confirm(it, _) => write!(f, "confirm {} {}", it.resource.kind, it.key),
        }
    }
}

/// A list of writes that skips those with nothing to do.
#[derive(Default)]
pub struct Writes(pub Vec<Write>);

impl Writes {
    pub fn push(&mut self, write: impl Into<Option<Write>>) {
        self.0.extend(write.into());
    }

    pub fn delete<'a, T>(&mut self, objects: impl IntoIterator<Item = &'a T>)
    where
        T: Clone + Into<AnyObject> + 'a,
    {
        self.0
            .extend(objects.into_iter().cloned().filter_map(Write::delete));
    }

    /// Deletes an object that hostel's admission policies guard.
    pub fn delete_guarded<K: Object + PartialEq>(&mut self, object: &Arc<K>) {
        if object.meta().deletion_timestamp.is_none() {
            self.push(Write::allow_deletion(object));
            self.delete([object]);
        }
    }
}

pub fn named<'a, K: Resource>(objects: &'a [Arc<K>], name: &str) -> Option<&'a Arc<K>> {
    (objects.iter()).find(|object| object.meta().name.as_deref() == Some(name))
}
