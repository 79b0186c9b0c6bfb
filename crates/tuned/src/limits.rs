//! What one evaluation may cost. A profile that goes beyond any of these is refused.

/// Bytes in one profile or variables file.
pub const TEXT_BYTES: usize = 128 * 1024;
/// Profiles that include one another in a chain.
pub const INCLUDE_DEPTH: usize = 32;
/// Includes followed in all.
pub const INCLUDES: usize = 256;
/// Keys in all the profiles loaded.
pub const KEYS: usize = 4096;
/// Bytes that one value may grow to.
pub const VALUE_BYTES: usize = 64 * 1024;
/// Bytes that expansion may handle in all.
pub const WORK_BYTES: usize = 8 * 1024 * 1024;
/// Function calls in all.
pub const CALLS: usize = 1024;
/// Bytes in the commands that are left to the node and the path of a variables file, in all.
/// Every result that waits for one holds a copy of it.
pub const QUESTION_BYTES: usize = 16 * 1024;
/// Regular expressions in all.
pub const REGEXES: usize = 64;
/// Bytes in one regular expression.
pub const REGEX_BYTES: usize = 1024;
/// CPUs are numbered below this, as in the largest Linux configuration.
pub const CPUS: u32 = 8192;
