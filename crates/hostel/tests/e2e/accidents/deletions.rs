//! Deletions that are refused, and objects that are forced out.

mod questions;
