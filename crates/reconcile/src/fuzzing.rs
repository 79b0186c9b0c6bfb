//! What the fuzz targets need of private parsers.

use kube::api::ObjectMeta;

use crate::Filter;

pub fn selects(filter: &Filter, meta: &ObjectMeta) -> Option<bool> {
    filter.selects(meta)
}
