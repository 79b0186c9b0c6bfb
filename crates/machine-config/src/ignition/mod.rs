//! Between Ignition configurations and hostel's own description of a system.

mod contents;
mod first_boot;
mod read;
mod version_2;
mod write;

pub(crate) use contents::{Budget, decode, inline};
pub(crate) use first_boot::FirstBoot;
pub(crate) use read::{Read, is_unit_name, read};
pub(crate) use write::{to_json, write};
