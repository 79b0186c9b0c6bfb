//! The TuneD profile language: includes, merging, variables, functions and kernel arguments.
//!
//! This crate reads no file and runs no command. Whatever a profile wants to know about its node
//! is asked of a [`Node`], which may not know. Evaluation goes on all the same, and each result
//! that depends on a missing [`Fact`] says so.

mod builtin;
mod cmdline;
mod cpus;
mod expand;
mod facts;
mod functions;
mod ini;
pub mod limits;
mod load;
mod problem;
mod render;

pub use builtin::is_built_in;
pub use cmdline::{KernelLine, split_arguments};
pub use cpus::{CpuList, CpuListError};
pub use facts::{Answer, Fact, Hardware, Needs, Node};
pub use functions::matches_wildcard;
pub use load::{Profiles, boot_inputs, check, command_lines};
pub use problem::{Location, Problem};
pub use render::{Rendered, Section, Setting, render};
