//! MachineConfig to Ignition.
