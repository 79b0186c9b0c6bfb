//! What a change would do to node pools.
