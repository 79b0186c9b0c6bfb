//! Says what `up` waits for: a spinner on a terminal, plain lines elsewhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish};

use crate::output;

const SLOW: Duration = Duration::from_secs(20);

pub struct Progress {
    began: Instant,
    step_began: Instant,
    spinner: Option<ProgressBar>,
    awaited: String,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            step_began: Instant::now(),
            spinner: None,
            awaited: String::new(),
        }
    }

    /// What follows a colon in `awaited` is shown only once the step is slow.
    pub fn waiting(&mut self, awaited: &str) {
        let brief = awaited
            .split_once(": ")
            .filter(|_| self.step_began.elapsed() < SLOW);
        let awaited = brief.map_or(awaited, |(headline, _)| headline);
        if self.awaited == awaited {
            return;
        }
        awaited.clone_into(&mut self.awaited);
        let spinner = self.spinner.get_or_insert_with(|| {
            ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear)
        });
        let message = format!("Waiting for {awaited}");
        if spinner.is_hidden() {
            output::note(message);
        } else {
            spinner.enable_steady_tick(Duration::from_millis(120));
            spinner.set_message(message);
        }
    }

    pub fn done(&mut self, what: &str) {
        self.spinner = None;
        self.step_began = Instant::now();
        output::note(format_args!(
            "{what} ({:.1} s)",
            self.began.elapsed().as_secs_f64()
        ));
    }
}
