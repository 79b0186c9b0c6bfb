//! Keeping a program running, as an init system would.

use std::{
    convert::Infallible,
    io::{self, Write},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use hostel_api::backoff::Backoff;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{ChildStderr, Command},
    time::{Instant, timeout},
};

use super::{
    output,
    problems::{Problems, Source},
};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(15);
/// A longer line is taken in pieces.
const MAX_LINE: u64 = 16 << 10;
/// A program's children may hold its output open after it has ended.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// Restarts the command whenever it ends, ever more slowly. It dies with the future or the agent.
/// With `reported`, its failures become problems of the node.
pub(super) async fn keep_running(
    name: &str,
    command: &mut Command,
    reported: Option<(Source, &Problems)>,
) -> Infallible {
    command
        .stderr(Stdio::piped())
        .stdin(Stdio::null())
        .process_group(0)
        .kill_on_drop(true);
    hostel_linux::program::end_with_parent(command);
    let mut backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
    loop {
        let started = Instant::now();
        let mut last_error = None;
        let ended = run(command, |line| {
            if let Some((Source::Kubelet, problems)) = reported {
                output::follow_kubelet(line, problems);
            }
            last_error = output::error_in(line).or(last_error.take());
        });
        let problem = match (ended.await, last_error) {
            (Ok(_), Some(error)) => format!("{name} stops: {error}"),
            (Ok(status), None) => format!("{name} stops ({status})"),
            (Err(error), _) => format!("cannot run {name}: {error}"),
        };
        tracing::warn!("{problem}; it will be started again");
        if let Some((source, problems)) = reported {
            problems.note(source, problem);
        }
        backoff.reset_if_steady(started.elapsed());
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

async fn run(command: &mut Command, on_line: impl FnMut(&str)) -> io::Result<ExitStatus> {
    let mut child = command.spawn()?;
    let mut relay = std::pin::pin!(relay(child.stderr.take(), on_line));
    tokio::select! {
        () = &mut relay => child.wait().await,
        status = child.wait() => {
            timeout(LAST_OUTPUT, relay).await.ok();
            status
        }
    }
}

/// Copies a program's output to the agent's own, line by line.
async fn relay(output: Option<ChildStderr>, mut on_line: impl FnMut(&str)) {
    let Some(mut output) = output.map(BufReader::new) else {
        return;
    };
    let mut line = Vec::new();
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE)
        .read_until(b'\n', &mut line)
        .await
    {
        // A log that cannot be written, as on a full disk, must not stop the program.
        hostel_linux::log::Stderr.write_all(&line).ok();
        on_line(String::from_utf8_lossy(&line).trim_end());
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::unix::pipe};

    use super::*;

    #[tokio::test]
    async fn a_program_that_ends_is_started_again() {
        let (sender, mut receiver) = pipe::pipe().unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", "printf x; exit 1"])
            .stdout(sender.into_blocking_fd().unwrap());
        let mut starts = [0; 2];
        tokio::select! {
            never = keep_running("test", &mut command, None) => match never {},
            read = receiver.read_exact(&mut starts) => read.unwrap(),
        };
        assert_eq!(&starts, b"xx");
    }
}
