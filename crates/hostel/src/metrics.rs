//! Serves the operator's metrics and health over HTTP.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use hyper::{
    Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinHandle};

/// One more closes the oldest. Made to wait for idle ones, a probe would fail and restart the operator.
const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);

static READY: AtomicBool = AtomicBool::new(true);

/// Sets what `/readyz` answers.
pub fn set_ready(ready: bool) {
    READY.store(ready, Ordering::Relaxed);
}

pub async fn serve(listener: TcpListener) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, which a retry at once would not mend.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(stream), service_fn(answer));
            let _ = tokio::time::timeout(CONNECTION_LIMIT, connection).await;
        }));
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let mut response = Response::new(String::new());
    match request.uri().path() {
        "/metrics" => {
            let kind = header::HeaderValue::from_static(
                "application/openmetrics-text; version=1.0.0; charset=utf-8",
            );
            response.headers_mut().insert(header::CONTENT_TYPE, kind);
            *response.body_mut() = hostel_reconcile::metrics::encode();
        }
        "/readyz" if !READY.load(Ordering::Relaxed) => {
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        }
        "/healthz" | "/readyz" => {}
        _ => *response.status_mut() = StatusCode::NOT_FOUND,
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };

    use super::*;

    async fn ask(mut stream: TcpStream, request: &str) -> String {
        let mut answer = String::new();
        let _ = stream.write_all(request.as_bytes()).await;
        let _ = stream.read_to_string(&mut answer).await;
        answer
    }

    #[tokio::test]
    async fn idle_connections_keep_no_probe_waiting_and_long_requests_are_refused() {
        const PROBE: &str = "GET /healthz HTTP/1.1\r\n\r\n";
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener));
        let connect = async || TcpStream::connect(address).await.unwrap();
        let mut idle = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            idle.push(connect().await);
        }
        assert!(ask(connect().await, PROBE).await.contains(" 200 "));
        // The second would be gone too if the probe had waited for their time to run out.
        assert!(ask(idle.remove(1), PROBE).await.contains(" 200 "));
        assert_eq!(ask(idle.remove(0), PROBE).await, "");

        let endless = format!("{:x<MAX_HEAD_BYTES$}", "GET /healthz HTTP/1.1\r\nPadding: ");
        assert!(ask(connect().await, &endless).await.contains(" 431 "));
    }
}
