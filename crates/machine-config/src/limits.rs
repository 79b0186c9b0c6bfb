//! Bounds on what a configuration may hold.

/// Bytes of YAML in one ConfigMap; the API server allows no more.
pub const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Documents over all of a pool's ConfigMaps.
pub const MAX_DOCUMENTS: usize = 256;
/// Bytes of memory that a pool's documents may take once their aliases are expanded.
pub const MAX_WEIGHT: usize = 64 << 20;
/// Bytes of files and units after decoding and decompression, over all documents.
pub const MAX_CONTENT_BYTES: usize = 8 << 20;
/// Files, directories and links.
pub const MAX_ENTRIES: usize = 2048;
/// Bytes of kernel arguments; the whole command line holds 2048 on x86-64 and arm64.
pub const MAX_KERNEL_ARGUMENT_BYTES: usize = 1536;
/// Bytes of a rendered payload: the contents above in base64, with room for the cluster's files.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 20;
