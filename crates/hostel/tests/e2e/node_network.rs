//! What nodes can reach and see, and what their network does to the host.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    process::Command,
    sync::mpsc,
};

use hostel_local::{home::Home, network::Network};
use hostel_testkit::eventually;
use nix::sched::{CloneFlags, unshare};

use crate::harness::{Cluster, Host};

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
const HOST_ADDRESS: &str = "198.51.100.1";
const OUTSIDE: &str = "198.51.100.2:8080";

#[test]
fn nodes_reach_out_as_the_host_unless_isolated_and_keep_off_its_files() {
    Host::with_root(async |host| {
        fs::write(FORWARDING, "0").unwrap();
        start_outside_server();
        host.hostel("up --nodes 1").await.ok();
        let guest = host.guest("demo").await;
        let node = guest.ready_nodes(1).await.remove(0);
        guest.start_pod("probe", &node, "exec sleep 3600").await;
        let ask_outside = format!("timeout 10 wget -qO- http://{OUTSIDE}");
        assert_eq!(guest.exec("probe", &ask_outside).await.ok(), HOST_ADDRESS);
        the_node_has_a_root_of_its_own(host, &guest).await;

        host.hostel("down").await.ok();
        assert_eq!(
            (forwarding(), nft_tables(host).await),
            (false, String::new())
        );

        host.up("--nodes 1").await;
        eventually("the pod to be back, with no way out", || async {
            guest
                .exec("probe", &ask_outside)
                .await
                .stderr
                .contains("unreachable")
                .then_some(())
        })
        .await;
        assert_eq!(
            (forwarding(), nft_tables(host).await),
            (false, String::new())
        );
        assert_eq!(
            guest.exec("probe", "cat /host/etc/hostel-test").await.ok(),
            "kept\n"
        );

        host.kill(&format!("node.clusters-demo.{node}")).await;
        let management = host.management().await;
        eventually("the Machine to say that its node died", || async {
            management
                .kubectl("get machines -n clusters-demo -o yaml")
                .await
                .stdout
                .contains("the node died")
                .then_some(())
        })
        .await;
    });
}

#[test]
fn homes_share_a_host_and_the_last_one_restores_it() {
    Host::with_root(async |host| {
        fs::write(FORWARDING, "0").unwrap();
        let homes = ["one", "two"].map(|name| Home::at(host.scratch().join(name)).unwrap());
        let ensure = async |home: &Home| {
            home.create().unwrap();
            Network::ensure(home, false, &host.toolchain).await
        };
        let (one, two) = (
            ensure(&homes[0]).await.unwrap(),
            ensure(&homes[1]).await.unwrap(),
        );
        assert_ne!(one.subnet(), two.subnet());
        assert_eq!(ensure(&homes[0]).await.unwrap(), one);
        TcpListener::bind((one.gateway(), 0)).unwrap();

        Network::stop(&homes[0]).await.unwrap();
        assert_eq!(
            (forwarding(), nft_tables(host).await),
            (true, format!("table ip hostel{}\n", homes[1].id()))
        );
        Network::stop(&homes[1]).await.unwrap();
        assert_eq!(
            (forwarding(), nft_tables(host).await),
            (false, String::new())
        );

        fs::write(FORWARDING, "1").unwrap();
        assert_eq!(ensure(&homes[1]).await.unwrap(), two);
        Network::stop(&homes[1]).await.unwrap();
        assert!(forwarding(), "hostel did not turn it on this time");

        ip(&format!("route add {} dev lo", one.subnet()));
        let refusal = ensure(&homes[0]).await.unwrap_err().to_string();
        assert!(
            refusal.contains(&one.subnet().to_string()) && refusal.contains("down --purge"),
            "{refusal}"
        );
    });
}

async fn the_node_has_a_root_of_its_own(host: &Host, guest: &Cluster) {
    for directory in ["/etc", "/opt", "/usr/local"] {
        guest
            .exec(
                "probe",
                &format!("echo kept > /host{directory}/hostel-test"),
            )
            .await
            .ok();
        assert!(!fs::exists(format!("{directory}/hostel-test")).unwrap());
    }
    guest
        .exec(
            "probe",
            &format!(
                "test ! -e /host{} -a ! -e /host/etc/shadow",
                host.home.path().display()
            ),
        )
        .await
        .ok();

    let mounts = guest.exec("probe", "cat /proc/self/mounts").await.ok();
    let is_read_only = |path: &str| {
        let options = mounts.lines().rev().find_map(|line| {
            line.split_once(&format!(" /host{path} "))?
                .1
                .split(' ')
                .nth(1)
        });
        options
            .unwrap_or_else(|| panic!("{path} is not in {mounts}"))
            .starts_with("ro")
    };
    assert!(
        ["/usr", "/sys", "/proc/sys"].into_iter().all(is_read_only)
            && !is_read_only("/proc/sys/net"),
        "{mounts}"
    );

    let boot_id = "/proc/sys/kernel/random/boot_id";
    assert_ne!(
        guest
            .exec("probe", &format!("cat /host{boot_id}"))
            .await
            .ok(),
        fs::read_to_string(boot_id).unwrap()
    );
}

/// Stands for the internet: another network namespace, with no route to the nodes, and a web
/// server that answers with its client's address.
fn start_outside_server() {
    let inside = nix::unistd::gettid();
    let (listening, started) = mpsc::channel();
    std::thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        ip(&format!(
            "link add eth0 type veth peer name uplink netns {inside}"
        ));
        ip("address add 198.51.100.2/24 dev eth0");
        ip("link set eth0 up");
        let listener = TcpListener::bind(OUTSIDE).unwrap();
        listening.send(()).unwrap();
        while let Ok((mut stream, client)) = listener.accept() {
            if stream.read(&mut [0; 4096]).is_ok() {
                write!(stream, "HTTP/1.0 200 OK\r\n\r\n{}", client.ip()).ok();
            }
        }
    });
    started.recv().unwrap();
    ip(&format!("address add {HOST_ADDRESS}/24 dev uplink"));
    ip("link set uplink up");
}

fn ip(arguments: &str) {
    assert!(
        Command::new("ip")
            .args(arguments.split(' '))
            .status()
            .unwrap()
            .success(),
        "ip {arguments}"
    );
}

fn forwarding() -> bool {
    fs::read_to_string(FORWARDING).unwrap().trim() == "1"
}

async fn nft_tables(host: &Host) -> String {
    let output = host
        .toolchain
        .network_programs()
        .await
        .unwrap()
        .nft_command()
        .args(["list", "tables"])
        .output()
        .unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}
