//! What callers cannot make the tunnel hold or wait for.

use http::StatusCode;
use tokio::net::TcpStream;

use super::*;

const MOMENT: Duration = Duration::from_millis(200);

#[tokio::test]
async fn idle_strangers_make_room_for_those_who_have_a_certificate() {
    let cluster = Cluster::new();
    let adjust = |server: &mut Server| (server.limits.strangers, server.limits.greeting) = (4, DAY);
    let (_server, tunnel) = cluster.start(adjust).await;
    let mut idle = Vec::new();
    for _ in 0..5 {
        idle.push(TcpStream::connect(tunnel).await.unwrap());
    }
    assert_eq!(rest(idle.remove(0)).await, "");
    cluster.add_node("127.0.0.2", tunnel).await;
}

#[tokio::test]
async fn a_caller_that_says_nothing_is_dropped() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster
        .start(|server| server.limits.greeting = MOMENT)
        .await;
    rest(TcpStream::connect(tunnel).await.unwrap()).await;
    let tls = cluster.user(CLIENT);
    rest(eventually("a handshake", || async { tls.dial(tunnel).await.ok() }).await).await;
}

#[tokio::test]
async fn a_request_that_is_too_large_or_no_connect_is_refused() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|_| {}).await;
    let start = format!("CONNECT {tunnel} HTTP/1.1\r\nPadding: ");
    let endless = format!("{start:x<width$}", width = wire::MAX_HEAD_BYTES as usize);
    for (request, status) in [
        (endless.as_str(), "431"),
        ("GET / HTTP/1.1\r\n\r\n", "400"),
        ("CONNECT 127.0.0.2 HTTP/1.1\r\n\r\n", "400"),
    ] {
        let mut connection = cluster.user(CLIENT).dial(tunnel).await.unwrap();
        connection.write_all(request.as_bytes()).await.unwrap();
        let answer = rest(connection).await;
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn streams_are_counted_and_given_back() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|server| server.limits.streams = 2).await;
    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;
    let first = cluster.eventually_open(tunnel, target).await;
    let mut second = cluster.eventually_open(tunnel, target).await;
    assert!(cluster.open(tunnel, target).await.is_err());
    drop(first);
    cluster.eventually_open(tunnel, target).await;
    assert_echoes(&mut second).await;
}

#[tokio::test]
async fn a_node_has_one_connection_and_nodes_are_counted() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|server| server.limits.nodes = 1).await;
    let join = async |name| {
        agent::join(
            &tunnel.to_string(),
            &cluster.node(name),
            [127, 0, 0, 2].into(),
        )
        .await
    };
    let earlier = join("a").await.unwrap();
    let later = join("a").await.unwrap();
    rest(earlier).await;
    assert!(join("b").await.is_err());
    drop(later);
    eventually("room for another node", || async { join("b").await.ok() }).await;
}

#[tokio::test]
async fn a_silent_node_gets_a_time_limit_and_is_dropped_when_its_certificate_expires() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|server| server.limits.opening = MOMENT).await;
    let (_echo, target) = echo("127.0.0.2").await;
    let join = async |life| {
        let tls = cluster.trusting(cluster.issue("system:node:a", "system:nodes", life));
        agent::join(&tunnel.to_string(), &tls, target.ip())
            .await
            .ok()
    };
    let _silent = join(DAY).await.unwrap();
    eventually("a time-out", || async {
        let refusal = cluster.open(tunnel, target).await.unwrap_err();
        (refusal.status == StatusCode::GATEWAY_TIMEOUT).then_some(())
    })
    .await;

    let expiring = eventually("a node to join", || join(Duration::from_secs(2))).await;
    // Sooner than an unanswered ping could do it.
    let closed = tokio::time::timeout(wire::PING_TIMEOUT, rest(expiring)).await;
    assert!(closed.is_ok());
}

#[tokio::test]
async fn a_reader_that_stalls_holds_up_its_writer_and_nobody_else() {
    const FAR_MORE_THAN_ALL_BUFFERS: usize = 256 << 20;
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|_| {}).await;
    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;
    let mut stalled = cluster.open(tunnel, target).await.unwrap();
    let (block, mut written) = (vec![0; 64 << 10], 0);
    while let Ok(count) = tokio::time::timeout(MOMENT * 5, stalled.write(&block)).await {
        written += count.unwrap();
        assert!(written < FAR_MORE_THAN_ALL_BUFFERS);
    }
    assert_echoes(&mut cluster.open(tunnel, target).await.unwrap()).await;
}
