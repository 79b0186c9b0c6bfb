//! Keeping a program running, as an init system would.

use std::{convert::Infallible, process::Stdio, time::Duration};

use nix::sys::{prctl::set_pdeathsig, signal::Signal};
use tokio::{process::Command, time::Instant};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(15);

/// Restarts the command whenever it ends, ever more slowly. It dies with the future or the agent.
pub(super) async fn keep_running(name: &str, mut command: Command) -> Infallible {
    command
        .stdin(Stdio::null())
        .process_group(0)
        .kill_on_drop(true);
    // SAFETY: between fork and exec the closure makes one system call and touches no shared memory.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?));
    }
    let mut delay = FIRST_DELAY;
    loop {
        let started = Instant::now();
        let outcome = command.spawn();
        match async { outcome?.wait().await }.await {
            Ok(status) => tracing::warn!("{name} ended ({status}) and will be started again"),
            Err(error) => tracing::warn!("cannot run {name}: {error}"),
        }
        if started.elapsed() > LONGEST_DELAY {
            delay = FIRST_DELAY;
        }
        tokio::time::sleep(delay).await;
        delay = LONGEST_DELAY.min(delay * 2);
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
            never = keep_running("test", command) => match never {},
            read = receiver.read_exact(&mut starts) => read.unwrap(),
        };
        assert_eq!(&starts, b"xx");
    }
}
