//! The HostedCluster controller.
