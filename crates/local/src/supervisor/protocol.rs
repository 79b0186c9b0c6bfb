//! One line of JSON each way for each connection, over a socket in the home that only its owner can reach.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::{Unit, UnitState};
use crate::home::Home;

pub(super) const VERSION: u32 = 1;
const MAX_MESSAGE_BYTES: u64 = 8 << 20;
const SOCKET: &str = "socket";

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub version: u32,
    pub request: Request,
}

/// `Ping` and `Shutdown` must never change: with them any release can stop any other's daemon.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Request {
    Ping,
    Ensure(Unit),
    State(String),
    List,
    Remove(String),
    Shutdown,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Reply {
    Done { pid: u32, units: Vec<UnitState> },
    ShuttingDown,
    Failed(String),
}

pub(super) fn socket_path(home: &Home) -> PathBuf {
    super::directory(home).join(SOCKET)
}

/// A socket address holds 107 bytes, so the directory is named by a descriptor, which must stay open meanwhile.
fn short_socket_path(home: &Home) -> io::Result<(File, String)> {
    let directory = File::open(super::directory(home))?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd());
    Ok((directory, path))
}

pub(super) fn listen(home: &Home) -> io::Result<UnixListener> {
    let (_directory, path) = short_socket_path(home)?;
    let _ = std::fs::remove_file(&path);
    UnixListener::bind(path)
}

pub(super) async fn connect(home: &Home) -> io::Result<UnixStream> {
    let (_directory, path) = short_socket_path(home)?;
    UnixStream::connect(path).await
}

pub(crate) async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_MESSAGE_BYTES))
        .read_until(b'\n', &mut line)
        .await?;
    Ok(serde_json::from_slice(&line)?)
}
