//! What the fuzz targets need of private parsers.

use std::collections::HashMap;

use hostel_control_plane::store::archive::Backup;
use kube::api::DynamicObject;

use crate::{
    contents::Contents,
    restore::objects::{make_runnable, renewed},
};

/// What a restore would create, if every object kept its UID.
pub fn restored(backup: &Backup) -> Option<Vec<DynamicObject>> {
    let contents = Contents::of(backup).ok()?;
    let uids = (contents.others.iter()).filter_map(|it| it.object.metadata.uid.clone());
    let uids = HashMap::from_iter(uids.map(|uid| (uid.clone(), uid)));
    let mut cluster = renewed(&contents.cluster, &uids)?;
    let stored = contents.cluster.parse().ok()?;
    make_runnable(&mut cluster, &stored, &mut Vec::new());
    let others = contents.others.iter().filter_map(|it| renewed(it, &uids));
    Some(others.chain([cluster]).collect())
}
