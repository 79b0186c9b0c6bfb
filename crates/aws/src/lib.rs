//! Network, IAM and EC2 machines on AWS.

pub mod machines;
