//! The NodePool controller and the Ignition server.
