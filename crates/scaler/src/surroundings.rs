//! The watches behind a [`Context`]. Each starts when the first pod or node needs it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use hostel_api::{numa::NodeResourceTopology, reported::pod_has_ended};
use hostel_reconcile::{Cache, Connection, Object, ObjectKey};
use k8s_openapi::api::{
    core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::{CSINode, StorageClass},
};
use kube::ResourceExt;

use crate::{
    optional_kind::{OptionalKind, Wake, waking},
    packing::Context,
};

pub(crate) struct Surroundings {
    connection: Connection,
    wake: Wake,
    namespaces: OnceLock<Cache<Namespace>>,
    claims: OnceLock<Cache<PersistentVolumeClaim>>,
    volumes: OnceLock<Cache<PersistentVolume>>,
    classes: OnceLock<Cache<StorageClass>>,
    drivers: OnceLock<Cache<CSINode>>,
    reports: OnceLock<OptionalKind<NodeResourceTopology>>,
}

impl Surroundings {
    pub fn new(connection: Connection, wake: Wake) -> Self {
        Self {
            connection,
            wake,
            namespaces: OnceLock::new(),
            claims: OnceLock::new(),
            volumes: OnceLock::new(),
            classes: OnceLock::new(),
            drivers: OnceLock::new(),
            reports: OnceLock::new(),
        }
    }

    /// For these pods and templates, and for nodes of which some may have strict NUMA zones. `None`
    /// while a watch that they need does not work.
    pub fn context<'a>(
        &self,
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        has_zones: bool,
    ) -> Option<Context> {
        let mut context = Context::default();
        let (mut needs_namespaces, mut needs_storage) = (false, false);
        for (pod, spec) in pods
            .filter(|it| !pod_has_ended(it))
            .filter_map(|it| Some((it, it.spec.as_ref()?)))
        {
            needs_namespaces |= Context::needs_namespaces(spec);
            needs_storage |= Context::needs_storage(spec);
            let claims = spec
                .volumes
                .iter()
                .flatten()
                .filter_map(|it| it.persistent_volume_claim.as_ref());
            let key = |name| ObjectKey::new(pod.namespace().unwrap_or_default(), name);
            (context.claims_in_use).extend(
                claims
                    .filter(|_| spec.node_name.is_some())
                    .map(|it| key(&it.claim_name)),
            );
        }
        if needs_namespaces {
            context.namespaces = self.all(&self.namespaces)?;
        }
        if needs_storage {
            let (claims, volumes) = (self.all(&self.claims), self.all(&self.volumes));
            let (classes, drivers) = (self.all(&self.classes), self.all(&self.drivers));
            context.claims = claims?
                .into_iter()
                .map(|it| (ObjectKey::of(&*it), it))
                .collect();
            (context.volumes, context.classes, context.drivers) =
                (by_name(volumes?), by_name(classes?), by_name(drivers?));
        }
        if has_zones {
            let reports = self
                .reports
                .get_or_init(|| OptionalKind::new(&self.connection, &self.wake));
            context.reports = by_name(reports.all()?);
        }
        Some(context)
    }

    fn all<K: Object>(&self, cache: &OnceLock<Cache<K>>) -> Option<Vec<Arc<K>>> {
        let cache = cache.get_or_init(|| waking(self.connection.cache(), &self.wake));
        cache.is_live().then(|| cache.all())
    }
}

fn by_name<K: Object>(objects: Vec<Arc<K>>) -> HashMap<String, Arc<K>> {
    objects.into_iter().map(|it| (it.name_any(), it)).collect()
}
