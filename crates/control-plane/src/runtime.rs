//! The boundary between what a control plane consists of and where it runs.

use std::{collections::BTreeMap, fmt, net::SocketAddr, path::PathBuf};

use async_trait::async_trait;
use hostel_api::version::KubeVersion;
use ipnet::Ipv4Net;

/// The programs of a control plane, in the order in which they depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
}

impl Role {
    pub const ALL: [Self; 4] = [
        Self::Etcd,
        Self::ApiServer,
        Self::ControllerManager,
        Self::Scheduler,
    ];

    /// The others exit or back off if they start before the API server is ready.
    pub fn serves_api(self) -> bool {
        self <= Self::ApiServer
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        })
    }
}

/// One program with its arguments and the files that it may read. No `Debug`: the files hold keys.
#[derive(Clone)]
pub struct Component {
    pub role: Role,
    pub version: KubeVersion,
    pub args: Vec<String>,
    /// By name within [`Site::files_of`].
    pub files: BTreeMap<String, String>,
}

/// Where a runtime puts one control plane. It stays the same for the plane's life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub api_server: SocketAddr,
    pub etcd: SocketAddr,
    pub etcd_peer: SocketAddr,
    /// As the components see it.
    pub directory: PathBuf,
}

impl Site {
    pub fn files_of(&self, role: Role) -> PathBuf {
        self.directory.join(role.to_string())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComponentState {
    Running,
    /// With the reason, in words that change only when the reason does.
    Down(String),
}

/// Says what failed and what the user can do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct RuntimeError(pub String);

/// Runs components, restarts them when they end, and keeps doing so while the operator is away.
/// `plane` is the control plane namespace. Every call can be repeated.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// Refuses a version that it cannot run.
    fn supports(&self, version: KubeVersion) -> Result<(), RuntimeError>;

    /// A range that pod and service networks must stay clear of.
    fn own_network(&self) -> Option<Ipv4Net>;

    /// The CoreDNS image that nodes of its clusters can run.
    fn dns_image(&self) -> String;

    async fn site(&self, plane: &str) -> Result<Site, RuntimeError>;

    /// Starts the component, or restarts it if it differs from the one that runs.
    async fn run(&self, plane: &str, component: &Component)
    -> Result<ComponentState, RuntimeError>;

    /// Stops all components and deletes their data.
    async fn remove(&self, plane: &str) -> Result<(), RuntimeError>;
}
