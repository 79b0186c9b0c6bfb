//! Results go to standard output; progress and errors to standard error.

use std::{
    fmt::Display,
    io::{ErrorKind, Write},
};

pub use hostel_node::process::note;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(
        short = 'o',
        long = "output",
        value_enum,
        default_value_t,
        value_name = "FORMAT"
    )]
    pub format: Format,
}

impl OutputArgs {
    /// Prints `result` as JSON or as its text.
    pub fn print(self, result: &(impl Serialize + Display)) -> anyhow::Result<()> {
        match self.format {
            Format::Text => print(result),
            Format::Json => print_json(result),
        }
    }
}

/// Prints a line. A reader that has seen enough, like `head`, is no error.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    match writeln!(
        std::io::stdout().lock(),
        "{}",
        text.to_string().trim_end_matches('\n')
    ) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}
