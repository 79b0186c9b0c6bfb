//! Node tuning, controller and node side.
