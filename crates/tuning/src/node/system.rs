//! What tuning does to a machine, real or simulated. Paths are absolute, as the machine sees them.

use std::io;

use hostel_tuned::{Node, matches_wildcard};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Own,
    /// Another machine's, with a network namespace for this one.
    Shared,
    Simulated,
}

pub(super) trait System: Node + Send + Sync {
    fn kernel(&self) -> Kernel;

    fn read(&self, path: &str) -> io::Result<String>;

    /// Writes to one of the kernel's files, which must exist.
    fn set(&self, path: &str, value: &str) -> io::Result<()>;

    /// Replaces an ordinary file at once, or removes it.
    fn store(&self, path: &str, text: Option<&str>) -> io::Result<()>;

    /// The names in a directory, sorted.
    fn list(&self, directory: &str) -> Vec<String>;

    /// Standard output. The error is `NotFound` if there is no such program.
    fn run(&self, command: &[&str]) -> io::Result<String>;

    /// The paths that `pattern` stands for. One without wildcards stands for itself.
    fn find(&self, pattern: &str) -> Vec<String> {
        const MOST: usize = 16_384;
        let mut paths = vec![String::new()];
        let mut searched = false;
        for part in pattern.split('/').filter(|part| !part.is_empty()) {
            searched |= part.contains(['*', '?', '[']);
            let within = |directory: String| {
                let names = if searched {
                    self.list(&directory)
                } else {
                    vec![part.to_owned()]
                };
                names
                    .into_iter()
                    .filter(|name| matches_wildcard(part, name))
                    .map(move |name| format!("{directory}/{name}"))
            };
            paths = paths.into_iter().flat_map(within).take(MOST).collect();
        }
        paths
    }
}
