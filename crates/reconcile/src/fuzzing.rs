//! What the fuzz targets need of private parsers.

use kube::api::ObjectMeta;

use crate::{Filter, untrusted::Meter};

pub fn selects(filter: &Filter, meta: &ObjectMeta) -> Option<bool> {
    filter.selects(meta)
}

/// What a reply or a watch of an untrusted server costs. `None` if it is past a limit.
pub fn cost<'a>(
    slices: impl Iterator<Item = &'a [u8]>,
    most_bytes: usize,
    is_watch: bool,
) -> Option<u32> {
    let mut meter = if is_watch { Meter::lines } else { Meter::whole }(most_bytes);
    slices.map(|slice| meter.count(slice).ok()).sum()
}
