//! Getting a machine's payload and writing it to disk: Ignition's job, where Ignition is absent.

mod apply;
mod check;
mod fetch;
#[doc(hidden)]
pub mod fuzzing;
mod ledger;
mod programs;
mod root;
#[cfg(test)]
pub(crate) mod tests;

pub use apply::apply;
pub(crate) use apply::{apply_off_thread, remove};
pub(crate) use check::check;
pub(crate) use fetch::Fetcher;
pub use fetch::{FetchError, fetch};
pub use hostel_machine_config::Payload;
pub use programs::remove_other_programs;
pub use root::ApplyError;
