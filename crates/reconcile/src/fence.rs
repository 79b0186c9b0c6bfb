//! Keeps a process whose Lease has run out from writing, even before it has noticed.

use std::{
    task::{Context, Poll},
    time::{Duration, Instant, SystemTime},
};

use futures::future::{BoxFuture, poll_fn};
use parking_lot::Mutex;
use tower::{BoxError, Service};

/// The end of this process's right to write. `None` until it first leads.
static DEADLINE: Mutex<Option<Deadline>> = Mutex::new(None);

/// On both clocks: the monotonic one stands still while a machine is suspended, and the other can be set back.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Instant, SystemTime);

impl Deadline {
    pub fn after(duration: Duration) -> Self {
        Self(Instant::now() + duration, SystemTime::now() + duration)
    }

    fn has_passed(self) -> bool {
        Instant::now() >= self.0 || SystemTime::now() >= self.1
    }
}

/// False once this process has led and has not renewed its Lease in time. Connections ask by
/// themselves; ask before changing anything by other means.
pub fn may_write() -> bool {
    !DEADLINE.lock().is_some_and(Deadline::has_passed)
}

pub(crate) fn allow_writes_until(deadline: Deadline) {
    *DEADLINE.lock() = Some(deadline);
}

/// Lets reads through, and writes while [`may_write`].
pub(crate) struct Fenced<S>(pub S);

impl<S, Body> Service<http::Request<Body>> for Fenced<S>
where
    S: Service<http::Request<Body>, Error = BoxError>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let writes = !request.method().is_safe();
        let mut reply = Box::pin(self.0.call(request));
        // Asked at every step, since a request may wait long for its connection.
        Box::pin(poll_fn(move |context| {
            if writes && !may_write() {
                return Poll::Ready(Err("this process has lost its Lease".into()));
            }
            reply.as_mut().poll(context)
        }))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;
    use crate::Connection;

    /// The only test of this crate that writes, since the fence is the whole process's.
    #[tokio::test]
    async fn past_the_deadline_only_reads_reach_the_server() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let connection = Connection::from_config(kube::Config::new(url.parse().unwrap())).unwrap();
        let next_method = async || {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut line = String::new();
            stream.read_line(&mut line).await.unwrap();
            let reply = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}";
            stream.write_all(reply).await.unwrap();
            line.split(' ').next().unwrap().to_owned()
        };
        let object = ConfigMap::default();

        allow_writes_until(Deadline::after(Duration::from_secs(3600)));
        assert_eq!(
            tokio::join!(connection.create(&object), next_method()).1,
            "POST"
        );

        // As after a suspension, which only the wall clock shows.
        let running = Instant::now() + Duration::from_secs(3600);
        for passed in [
            Deadline::after(Duration::ZERO),
            Deadline(running, SystemTime::now()),
        ] {
            allow_writes_until(passed);
            let refusal = connection.create(&object).await.unwrap_err();
            assert!(refusal.message.contains("lost its Lease"), "{refusal}");
            let read = connection.get::<ConfigMap>("a", "b");
            assert_eq!(tokio::join!(read, next_method()).1, "GET");
        }
    }
}
