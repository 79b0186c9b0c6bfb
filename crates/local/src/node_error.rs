use std::path::PathBuf;

use ipnet::Ipv4Net;

use crate::{home, supervisor};

/// What can go wrong with local nodes and their network.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    System(#[from] hostel_linux::Error),
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(transparent)]
    Supervisor(#[from] supervisor::Error),
    #[error(transparent)]
    Packages(#[from] hostel_packages::Error),
    #[error(
        "this machine has routes that cover all of {0:?}, so no subnet is free for nodes; use `hostel up --simulated`"
    )]
    NoFreeSubnet([Ipv4Net; 3]),
    #[error(
        "this home's nodes use the subnet {subnet}, but this machine now reaches {by} another way; \
         stop the VPN, container network or other hostel home that does so, or start afresh with `hostel down --purge`"
    )]
    SubnetTaken { subnet: Ipv4Net, by: Ipv4Net },
    #[error("every address of {0} has a node or a load balancer")]
    SubnetFull(Ipv4Net),
    #[error(
        "this home has no network for real nodes; run `hostel up` as root, \
         or set spec.platform.local.simulated on the NodePool"
    )]
    NoNetwork,
    #[error("nothing supervises this home's nodes; run `hostel up`")]
    NotUp,
    #[error("the node of an earlier Machine named {0} is still being removed")]
    NameInUse(String),
    #[error("the Machine has no user data to boot from")]
    NoUserData,
    #[error("HOSTEL_VM_ACCELERATOR must be kvm or tcg")]
    UnknownAccelerator,
    #[error("there is no node at {}", .0.display())]
    NoSuchNode(PathBuf),
    #[error("{} is not an image archive: {reason}; make one with `docker save` or `podman save`", path.display())]
    NotAnImage { path: PathBuf, reason: String },
    #[error("{} unpacks to more than {ratio} times its size; if it is an image all the same, gunzip it first", path.display())]
    ImageSwells { path: PathBuf, ratio: u64 },
    #[error("node {node} did not import the image: {reason}")]
    ImportFailed { node: String, reason: String },
    #[error("some things could not be removed: {}", .0.join("; "))]
    LeftBehind(Vec<String>),
}
