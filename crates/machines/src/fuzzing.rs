//! What the fuzz targets need of private parsers.

pub use crate::csr::review::{CLIENT_SIGNER, Refusal, SERVING_SIGNER, review};
