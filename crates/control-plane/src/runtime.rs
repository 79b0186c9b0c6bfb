//! The boundary between what a control plane consists of and where it runs.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use async_trait::async_trait;
use hostel_api::version::KubeVersion;
use ipnet::Ipv4Net;
use tokio::net::TcpListener;

use crate::{Files, Keys, Plane, keys::ETCD_CA};

/// A loopback address on which no component listens, so that a trial can use their ports.
const TRIAL_ADDRESS: [u8; 4] = [127, 0, 0, 2];

/// The programs of a control plane, in the order in which they depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Etcd,
    ApiServer,
    Tunnel,
    ControllerManager,
    Scheduler,
    CloudControllerManager,
}

impl Role {
    pub const ALL: [Self; 6] = [
        Self::Etcd,
        Self::ApiServer,
        Self::Tunnel,
        Self::ControllerManager,
        Self::Scheduler,
        Self::CloudControllerManager,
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
            Self::Tunnel => "tunnel",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::CloudControllerManager => "cloud-controller-manager",
        })
    }
}

/// One program with its arguments and the files that it may read. No `Debug`: the files hold keys.
#[derive(Clone)]
pub struct Component {
    pub role: Role,
    pub version: KubeVersion,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// By name within [`Site::files_of`].
    pub files: Files,
    /// A Secret of the plane's namespace, written by another controller, whose entries join the files.
    pub(crate) secret: Option<&'static str>,
    /// Set for etcd, which has one component for each member.
    pub membership: Option<Membership>,
}

impl Component {
    /// Unique within its plane.
    pub(crate) fn name(&self) -> String {
        let member = self.membership.as_ref().map(|it| it.member.name.clone());
        member.unwrap_or_else(|| self.role.to_string())
    }
}

/// One etcd member's place among the others.
#[derive(Clone)]
pub struct Membership {
    pub(crate) member: Member,
    pub(crate) others: Vec<Member>,
    /// After a restore, the revision that the member's data must begin at.
    pub seed: Option<i64>,
    /// For asking the others to take it in again.
    pub(crate) keys: Keys,
}

/// A DNS name or an IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub(crate) fn new(host: &str, port: u16) -> Self {
        // Spelled as a certificate gives it back.
        let host = (host.parse::<IpAddr>()).map_or_else(|_| host.to_owned(), |ip| ip.to_string());
        Self { host, port }
    }
}

impl Address {
    pub(crate) fn of_url(url: &str) -> Option<Self> {
        let url: http::Uri = url.parse().ok()?;
        let usual = if url.scheme_str() == Some("http") {
            80
        } else {
            443
        };
        Some(Self::new(
            url.host()?.trim_matches(['[', ']']),
            url.port_u16().unwrap_or(usual),
        ))
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::new(&address.ip().to_string(), address.port())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// A port that nodes connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub listen: SocketAddr,
    /// For the plane's other components and the operator.
    pub internal: Address,
    /// For nodes and users.
    pub published: Address,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub client: Address,
    pub peer: Address,
}

/// Where a runtime puts one control plane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub api_server: Endpoint,
    pub tunnel: Endpoint,
    /// A name for all copies of the tunnel, where there can be several.
    pub tunnel_peers: Option<Address>,
    /// Where each member listens for clients.
    pub etcd: SocketAddr,
    pub etcd_peer: SocketAddr,
    pub members: Vec<Member>,
    /// As the components see it.
    pub directory: PathBuf,
    /// See [`Runtime::is_orchestrated`].
    pub orchestrated: bool,
    /// How the endpoints are published, in words for the user.
    pub description: String,
}

impl Site {
    /// One copy of each component, reached where it listens.
    pub fn on_one_machine(
        [api_server, tunnel, etcd, etcd_peer]: [SocketAddr; 4],
        directory: PathBuf,
    ) -> Self {
        let direct = |listen: SocketAddr| Endpoint {
            listen,
            internal: listen.into(),
            published: listen.into(),
        };
        Self {
            api_server: direct(api_server),
            tunnel: direct(tunnel),
            tunnel_peers: None,
            etcd,
            etcd_peer,
            members: vec![Member {
                name: "etcd-0".to_owned(),
                client: etcd.into(),
                peer: etcd_peer.into(),
            }],
            directory,
            orchestrated: false,
            description: "served on ports of the management machine".to_owned(),
        }
    }

    pub fn files_of(&self, role: Role) -> PathBuf {
        self.directory.join(role.to_string())
    }

    /// Where an API server that is a process writes its audit log. Older parts lie beside it.
    pub fn audit_log(directory: &std::path::Path) -> PathBuf {
        directory.join("audit/audit.log")
    }

    /// Where a second copy of `role` runs beside the real one, with files of its own. An etcd there
    /// is alone and empty.
    pub fn for_trial(&self, role: Role) -> Self {
        let mut site = self.clone();
        let aside = |address: SocketAddr| SocketAddr::from((TRIAL_ADDRESS, address.port()));
        if !self.orchestrated {
            site.directory.push("trial");
            site.api_server.listen = aside(self.api_server.listen);
        }
        if role == Role::Etcd {
            (site.etcd, site.etcd_peer) = (aside(self.etcd), aside(self.etcd_peer));
            site.members = vec![Member {
                name: "trial".to_owned(),
                client: site.etcd.into(),
                peer: site.etcd_peer.into(),
            }];
        }
        site
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.directory.join("data")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComponentState {
    /// Every copy runs as described.
    Running,
    /// On its way there, with nothing amiss.
    Starting,
    /// At least one copy is. With the reason, in words that change only when the reason does.
    Down(String),
    /// An etcd member whose data is gone, and which therefore does not start. With the remedy.
    DataLost(String),
}

/// What a component made of its settings, in a copy that served nobody.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pending,
    Accepted,
    /// With its own words.
    Refused(String),
}

/// Finds the reason among the last `output` of a program that would not start.
pub fn refusal_in(output: &str) -> Verdict {
    let reason = |line: &str| {
        let markers = [
            "Error: ",
            " err=",
            "\"error\":",
            "fatal error: ",
            "flag provided but ",
            "invalid value ",
            "invalid boolean ",
        ];
        let (marker, at) = markers.iter().find_map(|it| Some((it, line.find(it)?)))?;
        let start = if marker.ends_with([':', '=']) || marker.ends_with(": ") {
            at + marker.len()
        } else {
            at
        };
        Some(
            line[start..]
                .replace("\\\"", "'")
                .replace("\\n", " ")
                .trim_matches(['"', '}'])
                .to_owned(),
        )
    };
    // klog indents a value of several lines below `err=<`.
    let output = output.replace("=<\n\t", "=").replace("\n\t", " ");
    let mut lines = output.lines().rev().filter(|line| !line.trim().is_empty());
    let found = lines
        .clone()
        .find_map(reason)
        .or_else(|| lines.next().map(str::to_owned));
    Verdict::Refused(hostel_reconcile::quote(
        found.as_deref().unwrap_or("it ended without a word"),
    ))
}

/// The images of a cluster's add-ons.
#[derive(Clone, Debug)]
pub struct AddOnImages {
    pub dns: String,
    pub metrics_server: String,
    /// Where the other official images come from.
    pub registry: String,
    /// Whether the cluster's nodes are expected to reach a registry.
    pub can_be_pulled: bool,
}

impl AddOnImages {
    /// From the Kubernetes project's registry, or a `mirror` of it.
    pub fn official(mirror: Option<&str>) -> Self {
        let registry = mirror.unwrap_or(crate::pods::OFFICIAL_REGISTRY);
        Self {
            dns: format!("{registry}/coredns/coredns:v1.14.2"),
            metrics_server: format!("{registry}/metrics-server/metrics-server:v0.8.1"),
            registry: registry.to_owned(),
            can_be_pulled: true,
        }
    }
}

/// etcd data that a runtime has for a plane, whether or not a HostedCluster is there for it.
#[derive(Clone, Debug, Default)]
pub struct StoredData {
    /// Where its revisions began, if it came from a restore.
    pub first_revision: Option<i64>,
    /// The authority that etcd last trusted, if its files are still there.
    pub etcd_ca: Option<String>,
}

impl StoredData {
    pub fn may_belong_to(&self, keys: &Keys) -> bool {
        (self.etcd_ca.as_ref()).is_none_or(|it| it.contains(&keys.credential(ETCD_CA).certificate))
    }
}

/// Says what is amiss and what the user can do.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error("{0}")]
    Failed(String),
    /// For something that normally comes by itself.
    #[error("{0}")]
    Waiting(String),
    /// The cluster asks for what cannot be done here.
    #[error("{0}")]
    Invalid(String),
}

impl From<hostel_reconcile::Error> for RuntimeError {
    fn from(error: hostel_reconcile::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Runs components, restarts them when they end, and keeps doing so while the operator is away.
/// Every call can be repeated.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// Refuses a version that it cannot run.
    async fn supports(&self, version: KubeVersion) -> Result<(), RuntimeError>;

    /// Whether components run as [`Plane`] asks, behind Services, probed, and with copies side by
    /// side. Otherwise each runs once.
    fn is_orchestrated(&self) -> bool;

    /// A range that pod and service networks must stay clear of.
    fn own_network(&self) -> Option<Ipv4Net>;

    fn add_on_images(&self, plane: &Plane) -> AddOnImages;

    async fn site(&self, plane: &Plane) -> Result<Site, RuntimeError>;

    /// Starts the component, or restarts it if it differs from the one that runs.
    async fn run(
        &self,
        plane: &Plane,
        component: &Component,
    ) -> Result<ComponentState, RuntimeError>;

    /// Starts `component`, which is described for a trial, beside the one that runs.
    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict, RuntimeError>;

    /// Gives the components the certificates of `keys`, and changes nothing else about them.
    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<(), RuntimeError>;

    async fn stored_data(&self, plane: &str) -> Result<Option<StoredData>, RuntimeError>;

    /// Stops every copy and keeps its data. Returns whether they have all ended.
    async fn stop(&self, plane: &str, role: Role) -> Result<bool, RuntimeError>;

    /// A socket for the connections to the plane's API server, for while that does not run.
    async fn listen_in_place(&self, plane: &Plane) -> Result<TcpListener, RuntimeError>;

    /// Leads those connections to that socket's `port` too, or with `None` no longer.
    async fn divert(&self, plane: &Plane, port: Option<u16>) -> Result<(), RuntimeError>;

    /// Where each copy of the API server listens, ready or not.
    fn api_servers(&self, plane: &str) -> Vec<SocketAddr>;

    /// Stops all components and deletes their data.
    async fn remove(&self, plane: &str) -> Result<(), RuntimeError>;
}
