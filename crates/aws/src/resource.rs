//! The kinds of resource that belong to a cluster, and what is reported about them.

use std::fmt;

use futures::future::LocalBoxFuture;
use serde::Serialize;

use crate::error::Result;

/// Boxed at the borders of modules, which keeps the SDK's large futures from nesting.
pub type Task<'a, T> = LocalBoxFuture<'a, Result<T>>;

/// Is told of each step as a line of text.
pub type Progress<'a> = &'a dyn Fn(&str);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Kind {
    Instance,
    ClassicLoadBalancer,
    LoadBalancer,
    VpcEndpoint,
    NatGateway,
    HostedZone,
    TargetGroup,
    Volume,
    NetworkInterface,
    ElasticIp,
    InternetGateway,
    SecurityGroup,
    RouteTable,
    Subnet,
    Vpc,
    DhcpOptions,
    IssuerDocument,
    InstanceProfile,
    Role,
    OidcProvider,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Instance => "instance",
            Self::ClassicLoadBalancer => "classic load balancer",
            Self::LoadBalancer => "load balancer",
            Self::VpcEndpoint => "VPC endpoint",
            Self::NatGateway => "NAT gateway",
            Self::HostedZone => "hosted zone",
            Self::TargetGroup => "target group",
            Self::Volume => "volume",
            Self::NetworkInterface => "network interface",
            Self::ElasticIp => "Elastic IP",
            Self::InternetGateway => "internet gateway",
            Self::SecurityGroup => "security group",
            Self::RouteTable => "route table",
            Self::Subnet => "subnet",
            Self::Vpc => "VPC",
            Self::DhcpOptions => "DHCP options",
            Self::IssuerDocument => "issuer document",
            Self::InstanceProfile => "instance profile",
            Self::Role => "role",
            Self::OidcProvider => "OIDC provider",
        })
    }
}

/// One resource in a report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Entry {
    pub kind: Kind,
    /// Absent if it is yet to be made, or if the kind could not be listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Why it is still there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        match (&self.name, &self.id) {
            (Some(name), Some(id)) if name != id => write!(f, " {} ({id})", name.escape_debug())?,
            (_, Some(one)) | (Some(one), _) => write!(f, " {}", one.escape_debug())?,
            (None, None) => {}
        }
        self.reason
            .iter()
            .try_for_each(|reason| write!(f, ": {reason}"))
    }
}

/// What a `create` would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Preview {
    pub create: Vec<Entry>,
    pub existing: Vec<Entry>,
}

impl Preview {
    pub(crate) fn of(wanted: impl IntoIterator<Item = (Kind, String)>, found: &[Found]) -> Self {
        let mut preview = Self::default();
        for (kind, name) in wanted {
            match found
                .iter()
                .find(|found| found.kind == kind && found.name == name && found.is_usable())
            {
                Some(found) => preview.existing.push(found.entry()),
                None => preview.create.push(Entry {
                    kind,
                    id: None,
                    name: Some(name),
                    reason: None,
                }),
            }
        }
        preview
    }

    pub fn extend(&mut self, other: Self) {
        self.create.extend(other.create);
        self.existing.extend(other.existing);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Coming,
    Ready,
    Going,
    /// Deleted or failed, for this reason, but still listed.
    Ended(String),
}

/// A resource that is the cluster's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Found {
    pub kind: Kind,
    pub id: String,
    /// Empty if it has none.
    pub name: String,
    pub state: State,
    /// What it is tied to: a gateway's VPCs, a route table's associations, an endpoint's route tables, a profile's roles.
    pub links: Vec<String>,
    /// The addresses of a VPC or a subnet.
    pub cidr: Option<String>,
}

impl Found {
    pub fn new(kind: Kind, id: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            kind,
            id: id.into(),
            name: name.into(),
            state: State::Ready,
            links: Vec::new(),
            cidr: None,
        }
    }

    pub fn is_usable(&self) -> bool {
        matches!(self.state, State::Coming | State::Ready)
    }

    pub fn entry(&self) -> Entry {
        let name = Some(self.name.clone()).filter(|name| !name.is_empty());
        Entry {
            kind: self.kind,
            id: Some(self.id.clone()),
            name,
            reason: None,
        }
    }
}
