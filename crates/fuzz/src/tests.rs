use std::{fs, panic::catch_unwind, path::Path};

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{TARGETS, Target, mutate};

const SEEDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds");
/// Of each seed. `HOSTEL_FUZZ_MUTATIONS` asks for more.
const MUTATIONS: u64 = 30;

fn change_bytes(bytes: &mut Vec<u8>, rng: &mut SmallRng) {
    let start = rng.random_range(0..=bytes.len());
    let end = bytes.len().min(start + rng.random_range(0..4));
    let other = match rng.random_range(0..4) {
        0 => vec![rng.random()],
        1 => vec![rng.random_range(b' '..=b'~')],
        2 => bytes[start..end].repeat(8),
        _ => Vec::new(),
    };
    bytes.splice(start..end, other);
}

/// What went wrong.
fn try_target(name: &str, target: Target, mutations: u64) -> Result<(), String> {
    let attempt = |input: &[u8]| {
        catch_unwind(|| target(input)).map_err(|_| format!("{name}: {}", input.escape_ascii()))
    };
    let mut accepted = false;
    for entry in fs::read_dir(Path::new(SEEDS).join(name)).unwrap() {
        let seed = fs::read(entry.unwrap().path()).unwrap();
        accepted |= attempt(&seed)?.is_some();
        let rng = &mut SmallRng::seed_from_u64(1);
        for round in 0..mutations {
            attempt(&mutate(&seed, round, &mut |bytes| change_bytes(bytes, rng)))?;
        }
    }
    match accepted {
        true => Ok(()),
        false => Err(format!("{name}: no seed gets past the parser")),
    }
}

#[test]
fn every_target_holds_for_its_seeds_and_their_mutations() {
    let asked = std::env::var("HOSTEL_FUZZ_MUTATIONS");
    let mutations = asked.map_or(MUTATIONS, |count| count.parse().unwrap());
    let failures: Vec<_> = (TARGETS.iter())
        .filter_map(|(name, target)| try_target(name, *target, mutations).err())
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// `scripts/fuzz` takes the names of the targets from these folders.
#[test]
fn every_folder_of_seeds_has_a_target() {
    for entry in fs::read_dir(SEEDS).unwrap() {
        let folder = entry.unwrap().file_name();
        let is_target = TARGETS.iter().any(|(name, _)| folder == *name);
        assert!(is_target || folder == "aws", "{folder:?}");
    }
}
