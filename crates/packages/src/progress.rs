//! Tells the user about slow work: bars on a terminal, else a line for each step.

use std::io::Write;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// By default steps go to the log.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress(Option<MultiProgress>);

impl Progress {
    pub fn on_stderr() -> Self {
        Self(Some(MultiProgress::new()))
    }

    /// The bar goes away when dropped.
    pub fn step(&self, what: String, bytes: Option<u64>) -> ProgressBar {
        let Some(bars) = &self.0 else {
            tracing::info!("{what}");
            return ProgressBar::hidden();
        };
        if bars.is_hidden() {
            let _ = writeln!(std::io::stderr(), "{what}");
            return ProgressBar::hidden();
        }
        let (bar, template) = match bytes {
            Some(bytes) => (
                ProgressBar::new(bytes),
                "{msg:40} {bar:20} {bytes}/{total_bytes}",
            ),
            None => (ProgressBar::new_spinner(), "{msg:40} {spinner}"),
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style());
        let bar = bars.add(
            bar.with_style(style)
                .with_message(what)
                .with_finish(ProgressFinish::AndClear),
        );
        bar.enable_steady_tick(Duration::from_millis(120));
        bar
    }
}
