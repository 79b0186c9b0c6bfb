//! NUMA topology for every pool: the operator and its exporter.
