//! The question that a command asks at a terminal before it destroys or disturbs something.

use std::{
    fmt::Display,
    io::{IsTerminal, Write, stderr, stdin},
};

use anyhow::{Context as _, Result, ensure};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Confirmation {
    /// Do not ask first. Without a terminal nothing is asked
    #[arg(short, long)]
    yes: bool,
}

impl Confirmation {
    /// Fails unless the user agrees, gave `--yes`, or has no terminal to answer on.
    pub fn ask(self, question: impl Display) -> Result<()> {
        if self.yes || !stdin().is_terminal() {
            return Ok(());
        }
        // Standard error may go to a file, where the user would not see what is waited for.
        let prompt = format!("{question} [y/N] ");
        if nix::unistd::write(stdin(), prompt.as_bytes()).is_err() {
            stderr().write_all(prompt.as_bytes())?;
        }
        let mut answer = String::new();
        (stdin().read_line(&mut answer)).context("cannot read the answer")?;
        ensure!(
            matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
            "nothing was changed; answer `y`, or give --yes"
        );
        Ok(())
    }
}
