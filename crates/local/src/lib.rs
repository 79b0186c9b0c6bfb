//! Control planes and nodes on this machine.
