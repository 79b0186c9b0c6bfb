//! Commands that build or test hostel. A test cannot run them, but what they name must exist.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{
    pages::{Block, checkout},
    words,
};
use crate::harness::walk;

fn is_program(word: &str) -> bool {
    word == "cargo" || word.starts_with("scripts/") || word.starts_with(".ci/")
}

pub fn is_all_of(block: &Block) -> bool {
    let lines = block.lines();
    let mut commands = lines.iter().flat_map(|line| words::commands(line));
    block.is_shell() && commands.all(|words| is_program(&words[0]))
}

/// Passes over other programs.
pub fn check(command: &[String]) -> Result<(), String> {
    let words: Vec<_> = command.iter().map(String::as_str).collect();
    let own = words.split(|word| *word == "--").next().unwrap();
    let exists = match own {
        ["cargo", "fuzz", "run", rest @ ..] => rest.iter().any(|word| {
            let target = format!("fuzz/fuzz_targets/{word}.rs");
            checkout().join(target).exists()
        }),
        ["cargo", "bench" | "run" | "test", rest @ ..] | ["scripts/test", rest @ ..] => {
            return check_targets(rest);
        }
        [script, ..] if is_program(script) && *script != "cargo" => {
            let found = checkout().join(script).metadata();
            found.is_ok_and(|file| file.permissions().mode() & 0o111 != 0)
        }
        _ => true,
    };
    (exists.then_some(())).ok_or_else(|| "there is no such script or fuzz target".to_owned())
}

fn check_targets(mut arguments: &[&str]) -> Result<(), String> {
    // What is left of the workspace, as the arguments narrow it down.
    let mut places = walk(&checkout().join("crates"), 1);
    loop {
        let (name, rest) = match arguments {
            [] => return Ok(()),
            ["-p" | "--package", name, rest @ ..] => {
                places.retain(|it| it.ends_with(name.trim_start_matches("hostel-")));
                (name, rest)
            }
            [flag @ ("--bench" | "--test" | "--example"), name, rest @ ..] => {
                let plural = if *flag == "--bench" { "es" } else { "s" };
                let target = format!("{}{plural}/{name}", &flag[2..]);
                let forms = |it: &PathBuf| [it.join(&target), it.join(format!("{target}.rs"))];
                places = places.iter().flat_map(forms).collect();
                places.retain(|place| place.exists());
                (name, rest)
            }
            ["--features" | "--profile" | "--bin", name, rest @ ..] => (name, rest),
            [flag, rest @ ..] if flag.starts_with('-') => (flag, rest),
            [filter, rest @ ..] => {
                places.retain(|place| filter.split("::").all(|part| defines(place, part)));
                (filter, rest)
            }
        };
        if places.is_empty() {
            return Err(format!("there is no package, target or test {name}"));
        }
        arguments = rest;
    }
}

/// Whether a module or function at or below `place` has `part` in its name.
pub fn defines(place: &Path, part: &str) -> bool {
    let files = walk(place, usize::MAX)
        .into_iter()
        .chain([place.to_owned()]);
    files
        .filter_map(|it| fs::read_to_string(it).ok())
        .any(|text| {
            let words: Vec<_> = text.split_whitespace().collect();
            (words.windows(2))
                .any(|pair| ["fn", "mod"].contains(&pair[0]) && pair[1].contains(part))
        })
}
