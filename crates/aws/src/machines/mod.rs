//! EC2 instances for Machines.
