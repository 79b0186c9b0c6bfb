//! Runs the target that `HOSTEL_FUZZ_TARGET` names under libFuzzer. `scripts/fuzz` builds and starts it.
#![no_main]
#![allow(clippy::expect_used)]

use std::sync::LazyLock;

use hostel_fuzz::{TARGETS, Target, mutate};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("HOSTEL_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found.expect("HOSTEL_FUZZ_TARGET must name a target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mutated = mutate(&data[..size], seed.into(), &mut |bytes: &mut Vec<u8>| {
        let length = bytes.len();
        bytes.resize(max_size.max(length).max(1), 0);
        let room = bytes.len();
        let length = libfuzzer_sys::fuzzer_mutate(bytes, length, room);
        bytes.truncate(length);
    });
    let length = mutated.len().min(max_size);
    data[..length].copy_from_slice(&mutated[..length]);
    length
});
