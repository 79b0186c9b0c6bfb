//! Who may use the tunnel, and where their connections go.

use std::net::IpAddr;

use http::StatusCode;

use super::*;
use crate::KeyFiles;

#[tokio::test]
async fn a_stream_carries_bulk_both_ways_and_its_end() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|_| {}).await;
    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;
    let sent: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
    let (mut from, mut to) = tokio::io::split(cluster.open(tunnel, target).await.unwrap());
    let mut received = Vec::new();
    let send = async {
        to.write_all(&sent).await?;
        to.shutdown().await
    };
    tokio::try_join!(send, from.read_to_end(&mut received)).unwrap();
    assert!(received == sent, "{} bytes came back", received.len());
}

#[tokio::test]
async fn each_node_gets_its_own_traffic_through_every_replica() {
    let cluster = Cluster::new();
    let mut listeners = Vec::new();
    for _ in 0..4 {
        listeners.push(listen("127.0.0.1").await);
    }
    let all: Vec<_> = listeners.iter().map(|(_, address)| *address).collect();
    // The last replica takes connections and never answers.
    let _hung = listeners.pop();
    let start = |(listener, _)| {
        let mut server = cluster.server();
        server.peers = all.iter().map(ToString::to_string).collect();
        spawn(server.serve(listener))
    };
    let _servers: Vec<_> = listeners.into_iter().map(start).collect();
    let add = async |index: usize| {
        cluster
            .add_node(&format!("127.0.0.{}", index + 2), all[index % 2])
            .await
    };
    let nodes = futures::future::join_all((0..8).map(add)).await;
    let reach = async |replica: SocketAddr, target| {
        assert_echoes(&mut cluster.open(replica, target).await.unwrap()).await;
    };
    let pairs = nodes
        .iter()
        .flat_map(|(_, target)| all[..3].iter().map(|replica| reach(*replica, *target)));
    futures::future::join_all(pairs).await;
}

#[tokio::test]
async fn a_service_is_reached_past_a_silent_node_and_from_a_replica_without_nodes() {
    let cluster = Cluster::new();
    let services =
        |server: &mut Server| server.cluster_networks = vec!["127.0.0.2/32".parse().unwrap()];
    let (_server, tunnel) = cluster.start(services).await;
    let (_node, service) = cluster.add_node("127.0.0.2", tunnel).await;
    // It even claims the Service's address, and is the newer.
    let (silent, address) = (cluster.node("silent"), tunnel.to_string());
    let _silent = agent::join(&address, &silent, service.ip()).await.unwrap();
    let (_other, empty) = cluster
        .start(|server| {
            services(server);
            server.peers = vec![address];
        })
        .await;
    for replica in [tunnel, empty].repeat(3) {
        assert_echoes(&mut cluster.open(replica, service).await.unwrap()).await;
    }
}

#[tokio::test]
async fn only_this_clusters_nodes_serve_and_only_its_api_server_asks() {
    let (cluster, foreign) = (Cluster::new(), Cluster::new());
    let (_server, tunnel) = cluster.start(|_| {}).await;
    let (_echo, target) = echo("127.0.0.2").await;
    let join = async |tls: Tls| {
        agent::join(&tunnel.to_string(), &tls, target.ip())
            .await
            .map(drop)
    };

    let foreign_node = foreign.issue("system:node:a", "system:nodes", DAY);
    let refusal = join(cluster.trusting(foreign_node)).await.unwrap_err();
    assert!(refusal.is_unavailable(), "{refusal}");
    // Nor does a node serve another cluster's tunnel.
    let refusal = join(foreign.node("a")).await.unwrap_err().to_string();
    assert!(refusal.contains("invalid peer certificate"), "{refusal}");
    for name in ["system:node:without-group", "system:admin", CLIENT] {
        join(cluster.user(name)).await.unwrap_err();
    }
    assert_eq!(
        cluster.open(tunnel, target).await.err(),
        Some(Refusal::no_node())
    );

    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;
    let foreign_api_server = cluster.trusting(foreign.issue(CLIENT, "none", DAY));
    for tls in [foreign_api_server, cluster.user("system:admin")] {
        assert!(open_as(&tls, tunnel, target).await.is_err());
    }
    let by_node = open_as(&cluster.node("b"), tunnel, target).await;
    assert_eq!(by_node.unwrap_err().status, StatusCode::FORBIDDEN);
}

#[tokio::test]
async fn the_api_server_is_told_why_a_node_cannot_connect() {
    let cluster = Cluster::new();
    let (_server, tunnel) = cluster.start(|_| {}).await;
    let _node = cluster.add_node("127.0.0.2", tunnel).await;
    // Bound, so that it is nobody else's, but not listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let (_echo, on_loopback) = echo("127.0.0.1").await;
    for (target, reason) in [
        (closed.local_addr().unwrap(), "Connection refused"),
        (on_loopback, "the tunnel does not lead to such addresses"),
    ] {
        let mut connection = cluster.user(CLIENT).dial(tunnel).await.unwrap();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n");
        connection.write_all(request.as_bytes()).await.unwrap();
        let answer = rest(connection).await;
        let expected =
            format!("HTTP/1.1 502 the node at 127.0.0.2 cannot reach {target}: {reason}");
        assert!(answer.starts_with(&expected), "{answer}");
    }
}

#[test]
fn what_only_the_node_may_reach_is_not_dialled() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let may_dial = |target| agent::may_dial(ip(target), ip("192.0.2.2"));
    assert!(
        ["192.0.2.2", "192.0.2.3", "10.132.0.7"]
            .into_iter()
            .all(may_dial)
    );
    let barred = [
        "127.0.0.1",
        "0.0.0.0",
        "169.254.7.7",
        "224.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    ];
    assert!(!barred.into_iter().any(may_dial));
}

#[test]
fn a_nodes_reason_stays_one_short_line() {
    let reason = format!("no\r\nX-Header: \u{1b}{}", "é-".repeat(500));
    let shown = Refusal::unavailable(reason).to_string();
    assert!(
        shown.starts_with("noX-Header: --") && shown.len() == 200,
        "{shown}"
    );
}

#[tokio::test]
async fn a_request_waits_for_nodes_to_come_back_after_a_restart() {
    let cluster = Cluster::new();
    let (listener, tunnel) = listen("127.0.0.1").await;
    let listener = listener.into_std().unwrap();
    let start = || {
        let mut server = cluster.server();
        (server.limits.wait_for_node, server.limits.opening) = (DAY, Duration::from_secs(60));
        spawn(server.serve(TcpListener::from_std(listener.try_clone().unwrap()).unwrap()))
    };
    let first = start();
    let (_node, target) = cluster.add_node("127.0.0.2", tunnel).await;
    let stream = cluster.open(tunnel, target).await.unwrap();
    drop(first);
    assert_eq!(rest(stream).await, "");
    let _second = start();
    assert_echoes(&mut cluster.open(tunnel, target).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn new_key_files_are_taken_up_but_not_half_written_ones() {
    let (cluster, directory) = (Cluster::new(), tempfile::tempdir().unwrap());
    let [authority, certificate, key] =
        ["ca", "crt", "key"].map(|name| directory.path().join(name));
    let files = KeyFiles {
        authority,
        certificate,
        key,
    };
    let missing = files.load().err().unwrap().to_string();
    assert_eq!(
        missing,
        format!("cannot read {}", files.authority.display())
    );

    let [old, new] = [(); 2].map(|()| cluster.issue(SERVER, "none", DAY));
    std::fs::write(&files.authority, cluster.0.pem()).unwrap();
    std::fs::write(&files.certificate, &old[0]).unwrap();
    std::fs::write(&files.key, &old[1]).unwrap();
    let (sender, mut current) = watch::channel(files.load().unwrap());
    let mut is_taken_up = async || {
        tokio::time::timeout(Duration::from_secs(60), files.follow(&sender))
            .await
            .ok();
        current.borrow_and_update().has_changed()
    };
    std::fs::write(&files.certificate, &new[0]).unwrap();
    assert!(!is_taken_up().await);
    std::fs::write(&files.key, &new[1]).unwrap();
    assert!(is_taken_up().await);
}
