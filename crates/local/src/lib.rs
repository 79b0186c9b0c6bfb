//! Control planes and nodes on this machine.
pub mod home;
pub mod simulated;
