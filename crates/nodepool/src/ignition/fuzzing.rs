//! What the fuzz targets need of private parsers.

use http::HeaderMap;

use super::protocol;
use crate::PoolRef;

pub fn bearer(path: &str, headers: &HeaderMap) -> Option<Vec<u8>> {
    protocol::bearer(path, headers).ok()
}

pub fn claim(headers: &HeaderMap) -> Option<(PoolRef, &str)> {
    protocol::claim(headers)
}
