//! The result of a command that does the same for many clusters, and goes on past one that fails.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use hostel_reconcile::{ObjectKey, describe, one_line};
use serde::Serialize;

use crate::output::{self, OutputArgs};

#[derive(Serialize)]
pub struct Outcomes<T> {
    clusters: Vec<T>,
    /// By cluster.
    failures: BTreeMap<String, String>,
}

impl<T> Default for Outcomes<T> {
    fn default() -> Self {
        Self {
            clusters: Vec::new(),
            failures: BTreeMap::new(),
        }
    }
}

impl<T: Serialize + Display> Outcomes<T> {
    pub fn add(&mut self, cluster: &ObjectKey, outcome: Result<T>) {
        match outcome {
            Ok(done) => self.clusters.push(done),
            Err(error) => {
                let why = one_line(&describe(error.as_ref()));
                output::note(format_args!("error: cluster {cluster}: {why}"));
                self.failures.insert(cluster.to_string(), why);
            }
        }
    }

    pub fn finish(self, output: OutputArgs) -> Result<ExitCode> {
        output.print(&self)?;
        let failed = self.failures.len();
        ensure!(
            failed == 0,
            "{failed} of {} clusters failed; see above",
            failed + self.clusters.len()
        );
        Ok(ExitCode::SUCCESS)
    }
}

impl<T: Display> Display for Outcomes<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.clusters
            .iter()
            .try_for_each(|it| writeln!(f, "{}", it.to_string().trim_end()))
    }
}
