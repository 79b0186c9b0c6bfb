//! What a fleet costs. Arguments name the parts to run; docs/internals/performance.md has the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../tests/e2e/dashboard/browser.rs"]
mod browser;
#[path = "../../tests/e2e/misbehaving/clusters.rs"]
mod clusters;
mod dashboard;
mod empty;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../tests/e2e/misbehaving/fake.rs"]
mod fake;
#[allow(
    dead_code,
    unused_imports,
    reason = "the end-to-end tests use the rest"
)]
#[path = "../../tests/e2e/harness/mod.rs"]
mod harness;
mod ignition;
mod latency;
mod load;
mod misbehaving;
mod plan;
mod planes;
mod pools;
#[path = "../process/mod.rs"]
mod process;
mod replay;
#[path = "../report/mod.rs"]
mod report;
mod server;
mod sleep;
mod unrelated;

const PARTS: [&str; 11] = [
    "pools",
    "large",
    "together",
    "unrelated",
    "misbehaving",
    "planes",
    "shrink",
    "ignition",
    "plan",
    "sleep",
    "dashboard",
];

fn main() {
    // `cargo bench` adds `--bench`.
    let words = std::env::args().skip(1).filter(|it| !it.starts_with('-'));
    let mut parts: Vec<String> = words.collect();
    if parts.is_empty() {
        parts = PARTS.map(str::to_owned).into();
    }
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build().unwrap()
    };
    for part in parts {
        println!("\n== {part}");
        match part.as_str() {
            "pools" => runtime().block_on(pools::thousand()),
            "large" => runtime().block_on(pools::ten_thousand()),
            "together" => runtime().block_on(pools::together()),
            "unrelated" => unrelated::run(),
            "misbehaving" => misbehaving::run(),
            "planes" => planes::run(),
            "shrink" => planes::shrink(),
            "ignition" => ignition::run(),
            "plan" => plan::run(),
            "sleep" => sleep::run(),
            "dashboard" => runtime().block_on(dashboard::run()),
            _ => panic!("there is no part {part}; choose from {PARTS:?}"),
        }
    }
}
