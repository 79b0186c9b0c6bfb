//! Takes a node off a machine whose agent has stopped.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use hostel_linux::{Attempt, Error, Result, netlink::Netlink, program};
use k8s_openapi::api::core::v1::Node;
use nix::{
    mount::{MntFlags, umount2},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::Command;

use super::{
    NFT,
    member::{self, Failure, Session},
    pod_network,
};

/// The last holds the note that the machine has joined, so that an interrupted removal can be repeated.
const STATE: [&str; 5] = [
    "/run/hostel",
    hostel_linux::log::DIRECTORY,
    "/var/lib/kubelet",
    "/etc/hostel",
    "/var/lib/hostel",
];
/// On the command line of the shims of hostel's containerd, and of no other's.
const SOCKET: &str = "/run/hostel/containerd/containerd.sock";
/// Takes back what a kubelet makes in the tables that iptables shares with the machine's owner.
const KUBELET_CHAINS: [&str; 8] = [
    "-D INPUT -j KUBE-FIREWALL",
    "-D OUTPUT -j KUBE-FIREWALL",
    "-F KUBE-FIREWALL",
    "-X KUBE-FIREWALL",
    "-X KUBE-KUBELET-CANARY",
    "-X KUBE-KUBELET-CANARY -t nat",
    "-X KUBE-KUBELET-CANARY -t mangle",
    "-X KUBE-IPTABLES-HINT -t mangle",
];

/// Whether the cluster still has this Node.
pub async fn is_registered(name: &str) -> std::result::Result<bool, Failure> {
    if !member::has_certificate() {
        return Ok(false);
    }
    Ok(Session::as_node()
        .await?
        .0
        .get::<Node>("", name)
        .await?
        .is_some())
}

/// Ends the pods, and removes their network and the node's own files.
pub async fn remove_node(has_own_bridge: bool) -> Result<()> {
    let namespaces = end_containers()?;
    remove_network(has_own_bridge).await?;
    for point in mounts(&namespaces)? {
        // One that went with another is no error, and any that stays is found below.
        let _ = umount2(&point, MntFlags::MNT_DETACH);
    }
    // Removing a directory with a volume still mounted in it would delete the volume's data.
    if let Some(point) = mounts(&namespaces)?.first() {
        return Err(io::Error::other("unmount it yourself, and try again")).on("unmount", point);
    }
    for directory in STATE {
        match fs::remove_dir_all(directory) {
            // It is a mount point of the machine's own, and now empty.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            removed => drop(Error::unless_missing(removed.on("remove", directory))?),
        }
    }
    Ok(())
}

/// A container ends with its first process, whose parent is its shim. Returns the inodes of their
/// network namespaces, by which they are told from another runtime's.
fn end_containers() -> Result<Vec<u64>> {
    let processes = fs::read_dir("/proc").on("list", "/proc")?.flatten();
    let processes =
        Vec::from_iter(processes.filter_map(|it| it.file_name().to_str()?.parse::<i32>().ok()));
    let read = |pid: i32, file: &str| {
        fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
    };
    let is_shim = |pid: &i32| {
        read(*pid, "comm").starts_with("containerd-shim") && read(*pid, "cmdline").contains(SOCKET)
    };
    let shims = Vec::from_iter(processes.iter().copied().filter(is_shim));
    let is_container = |pid: &&i32| {
        let status = read(**pid, "status");
        let parent = status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
        parent.is_some_and(|parent| shims.contains(&parent))
    };
    let mut namespaces = Vec::new();
    for pid in processes.iter().filter(is_container).chain(&shims) {
        namespaces.extend(fs::metadata(format!("/proc/{pid}/ns/net")).map(|it| it.ino()));
        let _ = kill(Pid::from_raw(*pid), Signal::SIGKILL);
    }
    Ok(namespaces)
}

async fn remove_network(has_own_bridge: bool) -> Result<()> {
    if Path::new(NFT).exists() {
        let mut nft = Command::new(NFT);
        nft.args(["-f", "-"]);
        let tables = [
            pod_network::TABLE,
            hostel_network_policy::TABLE,
            "kube-proxy",
        ]
        .map(program::drop_nft_table)
        .concat();
        let script = tables + "add table ip6 kube-proxy\ndelete table ip6 kube-proxy\n";
        program::run(nft, &script)
            .await
            .to("remove the node's nftables")?;
    }
    for iptables in ["iptables", "ip6tables"] {
        for edit in KUBELET_CHAINS {
            // It fails where the machine has no iptables, or the chain is gone already.
            let words = [iptables, "-w"].into_iter().chain(edit.split(' '));
            let _ = program::call(&Vec::from_iter(words)).await;
        }
    }
    let netlink = Netlink::open()?;
    for route in netlink.routes().await?.into_iter().filter(|it| it.is_ours) {
        netlink.delete_route(route.destination, route.hop).await?;
    }
    if has_own_bridge {
        // Pods that an earlier release started were on this bridge.
        netlink.delete_link("cni0").await?;
    }
    netlink.delete_link(pod_network::OVERLAY).await
}

/// The mount points inside the node's directories, and the pods' network namespaces, deepest first.
fn mounts(namespaces: &[u64]) -> Result<Vec<PathBuf>> {
    let table = fs::read_to_string("/proc/self/mountinfo").to("list the mounts")?;
    let points = table
        .lines()
        .filter_map(|line| Some(line.split(' ').nth(4)?.replace("\\040", " ")));
    // The table has no links in its paths, and /var may be one.
    let directories = Vec::from_iter(STATE.iter().flat_map(fs::canonicalize));
    let is_nodes = |point: &String| match point.starts_with("/run/netns/cni-") {
        true => fs::metadata(point).is_ok_and(|it| namespaces.contains(&it.ino())),
        false => {
            (Path::new(point).ancestors().skip(1)).any(|it| directories.iter().any(|own| own == it))
        }
    };
    let mut points = Vec::from_iter(points.filter(is_nodes).map(PathBuf::from));
    points.sort_by(|a, b| b.cmp(a));
    Ok(points)
}
