//! Resource types, CRDs and validated values.
