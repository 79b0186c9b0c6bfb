//! The digest of a node's pods, by which a scheduler knows that a report has caught up with it.

use std::str::FromStr;

use xxhash_rust::xxh64::xxh64;

/// Which pods count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fingerprinting {
    Off,
    All,
    /// Those that hold CPUs of their own, or memory or devices of a NUMA node.
    Exclusive,
}

impl Fingerprinting {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Off => "none",
            Self::All => "all",
            Self::Exclusive => "with-exclusive-resources",
        }
    }
}

impl FromStr for Fingerprinting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let methods = [Self::Off, Self::All, Self::Exclusive];
        let known = || format!("choose one of {}", methods.map(Self::name).join(", "));
        methods
            .into_iter()
            .find(|it| it.name() == text)
            .ok_or_else(known)
    }
}

/// Of pods given as namespace and name, in any order.
pub fn fingerprint<'a>(pods: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let hash =
        |(namespace, name): (&str, &str)| xxh64(name.as_bytes(), xxh64(namespace.as_bytes(), 0));
    let mut hashes: Vec<u64> = pods.into_iter().map(hash).collect();
    hashes.sort_unstable();
    let bytes: Vec<u8> = hashes.into_iter().flat_map(u64::to_le_bytes).collect();
    format!("pfp0v001{:016x}", xxh64(&bytes, 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_those_that_schedulers_compute() {
        let pods = [
            ("ns3", "n2"),
            ("ns1", "n1"),
            ("ns1", "n2"),
            ("ns2", "n1"),
            ("ns3", "n1"),
        ];
        assert_eq!(fingerprint(pods), "pfp0v001b92008c14168b3a6");
        assert_eq!(fingerprint([]), "pfp0v001ef46db3751d8e999");
        assert_eq!(fingerprint([("default", "a")]), "pfp0v00173ac1f6debaedf3d");
    }
}
