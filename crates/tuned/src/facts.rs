//! What a profile may ask about its node.

use std::collections::BTreeSet;
use std::fmt;

use hostel_api::node_pool::Arch;

use crate::builtin;

/// A question about a node. Each variant says what form its answer takes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    /// A CPU list.
    OnlineCpus,
    /// A CPU list.
    PresentCpus,
    /// A line for each online CPU: its socket's number, a space, its own number.
    Sockets,
    /// The names of the uncore frequency devices, such as `package_00_die_00`, one a line.
    Uncores,
    /// The text of `/proc/cpuinfo`.
    CpuInfo,
    /// The output of `lscpu`.
    Lscpu,
    /// What `uname -m` prints. It is asked only to spare asking for all of `lscpu`.
    Architecture,
    /// System, host name, release, version and machine, with spaces between.
    Uname,
    /// Any text in a virtual machine, and absent on bare metal.
    Hypervisor,
    /// The name of the CPU's performance monitoring unit.
    PmuName,
    /// The cloud that the node runs in, such as `aws`.
    Provider,
    /// The standard output of a command; absent if it fails.
    Command(Vec<String>),
    /// The text of a file.
    File(String),
    /// The text of a profile that is installed on the node.
    Profile(String),
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnlineCpus => f.write_str("online CPUs"),
            Self::PresentCpus => f.write_str("present CPUs"),
            Self::Sockets => f.write_str("CPU sockets"),
            Self::Uncores => f.write_str("uncore devices"),
            Self::CpuInfo => f.write_str("/proc/cpuinfo"),
            Self::Lscpu => f.write_str("lscpu"),
            Self::Architecture => f.write_str("architecture"),
            Self::Uname => f.write_str("uname"),
            Self::Hypervisor => f.write_str("virtual machine or bare metal"),
            Self::PmuName => f.write_str("CPU generation"),
            Self::Provider => f.write_str("cloud provider"),
            Self::Command(words) => write!(f, "command {}", words.join(" ").escape_debug()),
            Self::File(path) => write!(f, "file {}", path.escape_debug()),
            Self::Profile(name) => write!(f, "stock profile {name}"),
        }
    }
}

/// The facts that a result is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs(pub BTreeSet<Fact>);

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, more: &Self) {
        self.0.extend(more.0.iter().cloned());
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.0.iter().map(Fact::to_string).collect();
        f.write_str(&names.join(", "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Text(String),
    /// The node is known not to have it.
    Absent,
    /// Only the node itself could say.
    Unknown,
}

impl From<Option<String>> for Answer {
    fn from(text: Option<String>) -> Self {
        text.map_or(Self::Absent, Self::Text)
    }
}

/// A node, or what is known of one.
pub trait Node {
    fn ask(&self, fact: &Fact) -> Answer;
}

impl<F: Fn(&Fact) -> Answer> Node for F {
    fn ask(&self, fact: &Fact) -> Answer {
        self(fact)
    }
}

/// What is known of a node that does not exist yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub cpus: Option<u32>,
    pub arch: Option<Arch>,
    pub is_virtual: Option<bool>,
    pub provider: Option<String>,
}

impl Node for Hardware {
    fn ask(&self, fact: &Fact) -> Answer {
        match (fact, self.cpus, self.is_virtual) {
            (Fact::OnlineCpus | Fact::PresentCpus, Some(cpus @ 1..), _) => {
                Answer::Text(format!("0-{}", cpus - 1))
            }
            (Fact::Hypervisor, _, Some(is_virtual)) => is_virtual.then(String::new).into(),
            (Fact::Architecture, ..) => match self.arch {
                Some(Arch::Amd64) => Answer::Text("x86_64".to_owned()),
                Some(Arch::Arm64) => Answer::Text("aarch64".to_owned()),
                Some(other) => Answer::Text(other.as_str().to_owned()),
                None => Answer::Unknown,
            },
            (Fact::Provider, ..) => self.provider.clone().into(),
            // Any other name is a mistake, and better reported now than by a node.
            (Fact::Profile(name), ..) if !builtin::ships_with_tuned(name) => Answer::Absent,
            _ => Answer::Unknown,
        }
    }
}
