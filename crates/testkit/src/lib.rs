//! Real API servers for tests.
