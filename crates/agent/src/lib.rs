//! What every node runs.
