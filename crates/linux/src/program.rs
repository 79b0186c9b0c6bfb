//! Running a helper program to its end.

use std::{io, process::Stdio};

use nix::sys::{prctl::set_pdeathsig, signal::Signal};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::Attempt;

/// Gives `input` to the command and returns its output. A failure carries what it complained of.
pub async fn run(command: impl Into<Command>, input: &str) -> io::Result<String> {
    let mut child = command
        .into()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program that stops reading explains itself through its exit status.
            stdin.write_all(input.as_bytes()).await.ok();
        }
    };
    let ((), output) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!(
        "{} ({})",
        complaint.trim(),
        output.status
    )))
}

/// [`run`] without input, with an error that names the command. No word may be a secret.
pub async fn call(words: &[&str]) -> crate::Result<String> {
    let mut command = Command::new(words.first().unwrap_or(&""));
    command.args(words.iter().skip(1));
    run(command, "")
        .await
        .to(format_args!("run `{}`", words.join(" ")))
}

/// Has the kernel end the command's process with the thread that starts it, however that ends.
pub fn end_with_parent(command: &mut Command) {
    // SAFETY: between fork and exec the closure makes one system call and touches no shared memory.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?));
    }
}

/// An nftables script that removes the table, whether or not it exists. Followed by the table's
/// definition, it replaces the table in one transaction.
pub fn drop_nft_table(name: &str) -> String {
    format!("add table ip {name}\ndelete table ip {name}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[tokio::test]
    async fn output_is_returned_and_a_failure_says_why() {
        assert_eq!(run(shell("cat"), "hello").await.unwrap(), "hello");
        let error = run(shell("echo no >&2; exit 3"), "unread")
            .await
            .unwrap_err();
        assert_eq!(error.to_string(), "no (exit status: 3)");
    }
}
