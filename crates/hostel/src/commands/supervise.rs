//! `hostel supervise`, which other commands start.

use std::process::ExitCode;

use anyhow::Result;
use hostel_local::supervisor;
use tokio::signal::unix::{SignalKind, signal};

use crate::context::Context;

pub async fn run(context: &Context) -> Result<ExitCode> {
    let home = context.home()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let daemon = supervisor::serve(home.clone());
    // When the machine shuts down, the processes stop in order, as they do for `hostel down`.
    let stop_on_signal = async {
        terminate.recv().await;
        supervisor::stop(&home).await
    };
    tokio::select! {
        ended = daemon => ended?,
        stopped = stop_on_signal => stopped?,
    }
    Ok(ExitCode::SUCCESS)
}
