//! Drains, and nodes that cannot update or join.
