//! Slips in a pool's spec or configuration.
