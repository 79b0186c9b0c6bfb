//! Real API servers for tests, and the other things that several crates' tests need.

// Here a panic is how a test fails.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

pub mod aws;
mod clients;
mod follow;
mod objects;
mod pki;
mod processes;
pub mod proxy;
pub mod released;
mod server;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use clients::Writes;
pub use follow::follow;
use hostel_packages::Toolchain;
pub use pki::signing_request;
use proptest::test_runner::{Config, RngSeed};
pub use server::{ApiServer, Options};

/// Generous, because it is only ever waited out by a test that fails.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Asks `probe` until it has an answer, and fails the test if it never does.
pub async fn eventually<T, F: Future<Output = Option<T>>>(
    what: &str,
    probe: impl FnMut() -> F,
) -> T {
    within(TIME_LIMIT, what, probe).await
}

/// [`eventually`], for what takes longer.
pub async fn within<T, F: Future<Output = Option<T>>>(
    limit: Duration,
    what: &str,
    mut probe: impl FnMut() -> F,
) -> T {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(10);
    loop {
        if let Some(answer) = probe().await {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for: {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(limit / 2000);
    }
}

/// Says that the calling test is about to return without testing. With `CI=true` that is a failure.
pub fn skip(reason: impl std::fmt::Display) {
    assert!(
        !std::env::var("CI").is_ok_and(|ci| ci == "true"),
        "a test would be skipped: {reason}"
    );
    report_skip(reason);
}

fn report_skip(reason: impl std::fmt::Display) {
    let thread = std::thread::current();
    let message = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // Written past the harness, which hides what a passing test prints.
    let _ = std::io::stderr().write_all(message.as_bytes());
}

/// Other projects' files for conformance tests: `HOSTEL_TEST_UPSTREAM`, else `../shared/upstream`.
/// A public clone has neither, so the test is skipped even with `CI=true`. A folder that is named must exist.
pub fn upstream() -> Option<PathBuf> {
    if let Some(named) = std::env::var_os("HOSTEL_TEST_UPSTREAM") {
        return Some(
            Path::new(&named)
                .canonicalize()
                .expect("HOSTEL_TEST_UPSTREAM names no folder"),
        );
    }
    let found = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../../shared/upstream")
        .canonicalize()
        .ok();
    if found.is_none() {
        report_skip(
            "the upstream projects' files are not here; HOSTEL_TEST_UPSTREAM names their directory",
        );
    }
    found
}

/// Skips unless the test runs as root.
pub fn require_root() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("it needs root");
    }
    is_root
}

/// The root directory of a privately unpacked Debian package. Skips if it cannot be had.
pub async fn debian_package(name: &str) -> Option<PathBuf> {
    toolchain().debian_package(name).await.map_err(skip).ok()
}

/// The same cases on every run, and no files left behind.
pub fn proptest_config(cases: u32) -> Config {
    Config {
        cases,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..Config::default()
    }
}

fn toolchain() -> Toolchain {
    Toolchain::from_env()
        .unwrap_or_else(|error| panic!("{error}"))
        .with_progress(true)
}
