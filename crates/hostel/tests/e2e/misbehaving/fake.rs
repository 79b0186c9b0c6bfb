//! An API server with one fault. It has Nodes, and nothing of any other kind.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use hostel_api::keys;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

/// Several times the workers of any queue that has a fixed few.
pub const HANGING_NODES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Lists and watches work, and no other request is answered.
    Hangs,
    /// The watch adds Nodes without end.
    Floods,
    /// The watch changes what a Node says without end.
    Flaps,
    EndlessList,
    EndlessEvent,
    /// A Node has a field of the wrong type, and all other lists are not JSON.
    Garbles,
}

#[derive(Default)]
pub struct Counts {
    /// Writes to Nodes that the client still waits for.
    pub hanging: AtomicUsize,
    /// What had been sent of an endless answer when the client first hung up.
    pub cut_off_at: AtomicUsize,
}

pub struct Fake {
    pub url: String,
    pub counts: Arc<Counts>,
    _task: JoinSet<()>,
}

impl Fake {
    pub async fn start(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (counts, mut task) = (Arc::<Counts>::default(), JoinSet::new());
        let shared = Arc::clone(&counts);
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(answer(BufReader::new(stream), fault, Arc::clone(&shared)));
            }
        });
        Self {
            url,
            counts,
            _task: task,
        }
    }
}

pub fn node_name(index: usize) -> String {
    format!("node-{index}")
}

fn node(index: usize, version: usize) -> Value {
    let name = node_name(index);
    let ready = json!({"type": "Ready", "status": "False", "message": format!("report {version}")});
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "uid": name, "resourceVersion": version.to_string()},
        "spec": {"providerID": name},
        "status": {"conditions": [ready]},
    })
}

/// Annotated as its Machine wants it, so that no reconcile waits for a write to it.
fn flapping(version: usize) -> Value {
    let mut node = node(0, version);
    node["metadata"]["annotations"] =
        json!({keys::NODE_MACHINE: node_name(0), keys::NODE_MACHINE_NAMESPACE: "clusters-flaps"});
    node
}

fn event(kind: &str, node: Value) -> String {
    // The type comes first, as from a real server.
    format!("{{\"type\": \"{kind}\", \"object\": {node}}}\n")
}

fn list(items: Vec<Value>) -> String {
    json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string()
}

type Stream = BufReader<TcpStream>;

async fn answer(mut stream: Stream, fault: Fault, counts: Arc<Counts>) -> io::Result<()> {
    let mut head = String::new();
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    let of_nodes = head.contains(" /api/v1/nodes");
    let is_watch = head.contains("watch=true");
    if !is_watch && !head.contains("limit=") {
        counts.hanging.fetch_add(of_nodes.into(), Relaxed);
        until_closed(stream).await;
        counts.hanging.fetch_sub(of_nodes.into(), Relaxed);
        return Ok(());
    }
    (stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")).await?;

    let spaces = |_| " ".repeat(64 << 10);
    let endless: Option<fn(usize) -> String> = match (fault, is_watch) {
        (Fault::Floods, true) => Some(|count| event("ADDED", node(count, count))),
        (Fault::Flaps, true) => Some(|count| event("MODIFIED", flapping(count))),
        (Fault::EndlessList, false) | (Fault::EndlessEvent, true) => Some(spaces),
        _ => None,
    };
    if let Some(piece) = endless.filter(|_| of_nodes) {
        let mut sent = 0;
        for piece in (2..).map(piece) {
            if stream.write_all(piece.as_bytes()).await.is_err() {
                break;
            }
            sent += piece.len();
        }
        let _ = (counts.cut_off_at).compare_exchange(0, sent, Relaxed, Relaxed);
        return Ok(());
    }
    if is_watch {
        until_closed(stream).await;
        return Ok(());
    }
    let body = match (fault, of_nodes) {
        (Fault::Hangs, true) => list((0..HANGING_NODES).map(|index| node(index, 1)).collect()),
        (Fault::Garbles, true) => {
            let mut garbled = node(0, 1);
            garbled["status"]["conditions"] = json!(7);
            list(vec![garbled, node(1, 1)])
        }
        (Fault::Garbles, false) => "{\"items\": [\u{0}".to_owned(),
        _ => list(Vec::new()),
    };
    stream.write_all(body.as_bytes()).await
}

async fn until_closed(mut stream: Stream) {
    let _ = tokio::io::copy_buf(&mut stream, &mut tokio::io::sink()).await;
}
