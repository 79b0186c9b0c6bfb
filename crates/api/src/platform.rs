//! The one place that turns a platform into a description of its machines and kinds.
//!
//! Other crates read the description. The few that build a platform's own objects match on
//! [`PlatformType`] or [`Hardware`] without a wildcard, so a new platform does not compile until they know it.

use crate::aws_machine::{DEFAULT_AMI, NEWEST_AMI};
use kube::api::ApiResource;

pub use crate::common::PlatformType;
use crate::{
    aws_machine::{AWSMachine, AWSMachineTemplate},
    capacity_policy::OfferedZone,
    common::AwsResourceRef,
    infra::{LocalMachine, LocalMachineTemplate, UserMachine},
    keys,
    node_pool::{LocalVm, NodePool, NodePoolPlatform},
};

/// What a simulated pool has if it names no type.
pub const DEFAULT_SIMULATED_TYPE: &str = "m5.xlarge";

/// What all machines of a platform have in common.
#[derive(Clone, Copy)]
pub struct Platform {
    /// The kind of its Machines' infrastructure objects.
    pub machine_kind: fn() -> ApiResource,
    /// The kind that those are copied from. `None` where users bring the machines.
    pub template_kind: Option<fn() -> ApiResource>,
    /// The cloud, as TuneD's `provider-` profiles name it.
    pub cloud: Option<&'static str>,
    /// Its hosts run on the operator's own machine, so its control planes are processes there.
    pub needs_local_runtime: bool,
}

impl Platform {
    pub fn makes_machines(self) -> bool {
        self.template_kind.is_some()
    }
}

impl PlatformType {
    pub fn describe(self) -> Platform {
        match self {
            Self::Local => Platform {
                machine_kind: || ApiResource::erase::<LocalMachine>(&()),
                template_kind: Some(|| ApiResource::erase::<LocalMachineTemplate>(&())),
                cloud: None,
                needs_local_runtime: true,
            },
            Self::Aws => Platform {
                machine_kind: || ApiResource::erase::<AWSMachine>(&()),
                template_kind: Some(|| ApiResource::erase::<AWSMachineTemplate>(&())),
                cloud: Some("aws"),
                needs_local_runtime: false,
            },
            Self::None => Platform {
                machine_kind: || ApiResource::erase::<UserMachine>(&()),
                template_kind: None,
                cloud: None,
                needs_local_runtime: false,
            },
        }
    }

    /// Every platform. A chain of matches gives them, since a list would compile with one left out.
    pub fn all() -> impl Iterator<Item = Self> {
        std::iter::successors(Some(Self::Local), |platform| match platform {
            Self::Local => Some(Self::Aws),
            Self::Aws => Some(Self::None),
            Self::None => None,
        })
    }
}

/// What one pool's nodes run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardware<'a> {
    /// The operator's machine, whose kernel they share.
    ManagementHost,
    /// Nothing: they only report the capacity of an instance type.
    Simulated { instance_type: &'a str },
    VirtualMachine {
        instance_type: &'a str,
        disk_gib: Option<u64>,
    },
    /// A virtual machine on the operator's machine.
    LocalVm(&'a LocalVm),
    /// Machines that users bring.
    Unknown,
}

impl<'a> Hardware<'a> {
    /// The type that decides what the nodes have.
    pub fn instance_type(self) -> Option<&'a str> {
        match self {
            Self::Simulated { instance_type } | Self::VirtualMachine { instance_type, .. } => {
                Some(instance_type)
            }
            Self::ManagementHost | Self::LocalVm(_) | Self::Unknown => None,
        }
    }

    /// Where the nodes get the kubelet and the other programs.
    pub fn programs(self) -> ProgramSource {
        match self {
            Self::ManagementHost => ProgramSource::OperatorCache,
            Self::VirtualMachine { .. } | Self::LocalVm(_) => ProgramSource::IgnitionServer,
            Self::Unknown => ProgramSource::OwnDownload,
            Self::Simulated { .. } => ProgramSource::NotNeeded,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramSource {
    /// The operator's cache is mounted into them.
    OperatorCache,
    /// They download the operator's own copies.
    IgnitionServer,
    /// The agent fetches them, before it drains.
    OwnDownload,
    NotNeeded,
}

impl ProgramSource {
    /// Whether a version that the operator cannot fetch is one that nodes cannot have.
    pub fn is_the_operator(self) -> bool {
        match self {
            Self::OperatorCache | Self::IgnitionServer => true,
            Self::OwnDownload | Self::NotNeeded => false,
        }
    }
}

/// What the operating system of a pool's nodes can do with their configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeSystem {
    /// Ignition runs at the first boot, and so can make partitions and file systems.
    pub runs_ignition: bool,
    /// The agent can boot another kernel, if the machine has it.
    pub chooses_kernel: bool,
    /// A file there would stop the boot.
    pub has_read_only_usr: bool,
}

/// What nodes of another architecture than the operator's run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ForeignPrograms {
    /// As `kubernetes.io/arch` writes it.
    pub arch: &'static str,
    pub folder: std::path::PathBuf,
}

impl NodePool {
    /// The folder with the programs for this pool's nodes, if they cannot run the operator's own.
    /// Refuses a pool for which there is none.
    pub fn foreign_programs(&self) -> Result<Option<ForeignPrograms>, String> {
        let (arch, own) = (self.spec.arch.as_str(), crate::node_model::own_arch());
        if arch == own || self.hardware().programs() != ProgramSource::IgnitionServer {
            return Ok(None);
        }
        if matches!(self.hardware(), Hardware::LocalVm(_)) {
            return Err(format!(
                "spec.arch is {arch}, but a local virtual machine is {own}"
            ));
        }
        let name = format!("hostel-{arch}");
        let beside = std::env::current_exe().map(|this| this.with_file_name(&name));
        match beside.ok().filter(|it| it.is_dir()) {
            Some(folder) => Ok(Some(ForeignPrograms { arch, folder })),
            None => Err(format!(
                "spec.arch is {arch}, but the operator is {own} and has no folder {name} beside it; see docs/reference/aws-machines.md"
            )),
        }
    }

    pub fn node_system(&self) -> NodeSystem {
        let has_own_image = (self.spec.platform.aws.as_ref()).is_some_and(|it| it.ami.is_some());
        let (runs_ignition, chooses_kernel, has_read_only_usr) = match self.hardware() {
            Hardware::ManagementHost | Hardware::Simulated { .. } => (false, false, false),
            // The default image is Flatcar.
            Hardware::VirtualMachine { .. } => (true, has_own_image, !has_own_image),
            Hardware::LocalVm(_) => (true, true, false),
            Hardware::Unknown => (false, true, false),
        };
        NodeSystem {
            runs_ignition,
            chooses_kernel,
            has_read_only_usr,
        }
    }

    fn given(&self, annotation: &str) -> Option<&str> {
        let value = self.metadata.annotations.as_ref()?.get(annotation)?;
        Some(value.as_str()).filter(|it| !it.is_empty())
    }

    /// The value of the last refresh that was asked for. Removing the annotation asks for nothing.
    pub fn refresh(&self) -> Option<&str> {
        self.given(keys::REFRESH).or(self.given(keys::REFRESHED))
    }

    /// The image of a pool on AWS that names none. Only a new refresh moves it on.
    pub fn default_ami(&self) -> Option<&str> {
        let is_new = self.refresh() != self.given(keys::REFRESHED);
        (self.given(NEWEST_AMI).filter(|_| is_new)).or(self.given(DEFAULT_AMI))
    }

    /// The image that a refresh would bring.
    pub fn newer_ami(&self) -> Option<&str> {
        let own = self.spec.platform.aws.as_ref()?.ami.as_deref();
        (self.given(NEWEST_AMI))
            .filter(|newest| own.is_none_or(str::is_empty) && self.default_ami() != Some(newest))
    }

    /// What, beside its own text, makes the pool's tuning be worked out anew when it changes.
    pub fn tuning_basis(&self) -> Option<String> {
        let hardware = match self.hardware() {
            Hardware::LocalVm(vm) => Some(format!("{} CPUs in {} sockets", vm.cpus, vm.numa_nodes)),
            _ => self.named_instance_type().map(str::to_owned),
        };
        match self.refresh() {
            Some(refresh) => Some(format!("{}\n{refresh}", hardware.unwrap_or_default())),
            None => hardware,
        }
    }

    pub fn platform(&self) -> Platform {
        self.spec.platform.type_.describe()
    }

    pub fn hardware(&self) -> Hardware<'_> {
        self.spec.platform.read().1
    }

    /// The instance type as the spec has it, whether or not it decides anything.
    pub fn named_instance_type(&self) -> Option<&str> {
        self.spec.platform.read().0
    }
}

impl NodePoolPlatform {
    fn read(&self) -> (Option<&str>, Hardware<'_>) {
        match self.type_ {
            PlatformType::Local => {
                let local = self.local.as_ref();
                let named = local.and_then(|it| it.instance_type.as_deref());
                let instance_type = named.unwrap_or(DEFAULT_SIMULATED_TYPE);
                match local.map(|it| (it.simulated, &it.vm)) {
                    Some((true, _)) => (named, Hardware::Simulated { instance_type }),
                    Some((_, Some(vm))) => (named, Hardware::LocalVm(vm)),
                    _ => (named, Hardware::ManagementHost),
                }
            }
            PlatformType::Aws => {
                let named = self.aws.as_ref().map(|it| it.instance_type.as_str());
                let volume = self.aws.as_ref().and_then(|it| it.root_volume.as_ref());
                let hardware = Hardware::VirtualMachine {
                    instance_type: named.unwrap_or_default(),
                    disk_gib: volume.and_then(|it| it.size.try_into().ok()),
                };
                (named, hardware)
            }
            PlatformType::None => (None, Hardware::Unknown),
        }
    }

    /// Makes these the options of machines in `zone`. The error says why they cannot be.
    pub fn set_zone(&mut self, zone: &OfferedZone) -> Result<(), String> {
        match self.type_ {
            PlatformType::Aws => {
                let id = Some(
                    zone.subnet
                        .clone()
                        .ok_or(format!("zone {} has no subnet", zone.name))?,
                );
                self.aws.get_or_insert_default().subnet = AwsResourceRef {
                    id,
                    filters: Vec::new(),
                };
            }
            PlatformType::Local | PlatformType::None => {}
        }
        Ok(())
    }

    /// Makes these the options of machines of another instance type. The error says why they cannot be.
    pub fn set_instance_type(&mut self, name: &str, changes_arch: bool) -> Result<(), String> {
        match self.type_ {
            PlatformType::Local => match self.local.as_mut().filter(|it| it.simulated) {
                Some(_) if crate::shapes::lookup(name).is_none() => {
                    return Err(format!(
                        "only built-in instance types can be simulated, and {name} is not one"
                    ));
                }
                Some(local) => local.instance_type = Some(name.to_owned()),
                None => {}
            },
            PlatformType::Aws => {
                let aws = self.aws.get_or_insert_default();
                if aws.ami.is_some() && changes_arch {
                    return Err(format!(
                        "the template's AMI is not for the architecture of {name}"
                    ));
                }
                name.clone_into(&mut aws.instance_type);
            }
            PlatformType::None => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;

    use super::*;

    #[test]
    fn every_platform_of_the_schema_is_listed_and_its_kinds_are_installed() {
        let schema = schemars::schema_for!(PlatformType);
        assert_eq!(
            schema.as_value()["enum"].as_array().unwrap().len(),
            PlatformType::all().count()
        );
        let installed = Vec::from_iter(crate::crds::management().iter().map(ResourceExt::name_any));
        for platform in PlatformType::all().map(PlatformType::describe) {
            for kind in platform
                .template_kind
                .into_iter()
                .chain([platform.machine_kind])
            {
                assert!(installed.contains(&format!("{}.{}", kind().plural, kind().group)));
            }
        }
    }
}
