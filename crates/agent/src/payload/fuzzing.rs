//! What the fuzz targets need of private parsers.

use std::path::Path;

use hostel_machine_config::Account;

use super::root::Root;

/// The id of the user `name` on the machine whose files are under `root`.
pub fn user_id(root: &Path, name: &str) -> Option<u32> {
    let account = Account::Name(name.to_owned());
    Some(Root::open(root).ok()?.owner(Some(&account), None).ok()?.uid)
}
