//! Derived names. They are stored in clusters, so none of these functions may change its results.

use sha2::{Digest, Sha256};

/// The namespace that holds a HostedCluster's control plane and machines.
pub fn control_plane_namespace(namespace: &str, cluster: &str) -> String {
    shorten(namespace, &cluster.replace('.', "-"), 63)
}

/// The group that a pool's machines are in while they ask for their first certificate.
pub fn bootstrap_group(pool: &str) -> String {
    // Hashed because the API server allows only `[a-z0-9:-]` here.
    format!(
        "system:bootstrappers:hostel:{}",
        digest(pool.as_bytes(), 16)
    )
}

/// 32-bit FNV-1a as eight hex digits, which upstream uses in names.
pub fn fnv32(text: &str) -> String {
    let hash = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    format!("{hash:08x}")
}

/// The first `digits` hex digits of the SHA-256 of `bytes`.
pub fn digest(bytes: &[u8], digits: usize) -> String {
    let mut text = hex::encode(Sha256::digest(bytes));
    text.truncate(digits);
    text
}

/// `base-suffix`, with a hash in place of what does not fit in `max` characters.
pub fn shorten(base: &str, suffix: &str, max: usize) -> String {
    let whole = format!("{base}-{suffix}");
    if whole.len() <= max {
        return whole;
    }
    // A dot before the dash would make the result an invalid name.
    let head = |length: usize| {
        let head: String = base.chars().take(length).collect();
        head.trim_end_matches('.').to_owned()
    };
    match max.checked_sub(suffix.len() + 10) {
        Some(room @ 1..) => format!("{}-{}-{suffix}", head(room), fnv32(base)),
        _ => format!("{}-{}", head(max.saturating_sub(9)), fnv32(&whole)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_pinned() {
        assert_eq!(fnv32(""), "811c9dc5");
        assert_eq!(fnv32("abc"), "1a47e90b");
        assert_eq!(
            bootstrap_group("abc"),
            "system:bootstrappers:hostel:ba7816bf8f01cfea"
        );
    }

    #[test]
    fn shortened_names_fit_whatever_room_the_suffix_leaves() {
        let base = "a.".repeat(30) + "a";
        let mut seen = std::collections::BTreeSet::new();
        for length in 1..70 {
            let name = shorten(&base, &"s".repeat(length), 43);
            assert!(
                name.len() <= 43 && name.starts_with('a') && !name.contains(".-"),
                "{name}"
            );
            assert!(seen.insert(name));
        }
        assert_eq!(shorten("a", "b", 43), "a-b");
    }
}
