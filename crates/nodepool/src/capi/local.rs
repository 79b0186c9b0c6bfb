//! Platform Local: real or simulated nodes on the management machine.

use hostel_api::capi::ObjectRef;
use hostel_api::infra::LocalMachineTemplate;
use hostel_api::node_model::Declared;
use hostel_api::node_pool::{Arch, LocalPlatform, LocalVm, NodePool};
use hostel_api::shapes;
use hostel_reconcile::{Write, Writes};
use serde_json::{Value, json};

use super::Scope;
use super::platform::{Platform, template_ref};
use crate::checks::Finding;
use crate::condition::VALID_PLATFORM_CONFIG;
use crate::config::Config;

pub(super) struct Local<'a> {
    pool: &'a NodePool,
    options: LocalPlatform,
}

impl<'a> Local<'a> {
    pub fn new(pool: &'a NodePool) -> Self {
        Self {
            pool,
            options: pool.spec.platform.local.clone().unwrap_or_default(),
        }
    }

    /// A real node has the host's hardware, whatever the pool says.
    fn simulated_type(&self) -> Option<&str> {
        self.pool
            .named_instance_type()
            .filter(|_| self.options.simulated)
    }

    fn reference(&self) -> ObjectRef {
        let identity = [
            ("simulated", json!(self.options.simulated)),
            ("instanceType", json!(self.simulated_type())),
            ("vm", json!(self.options.vm.as_ref().map(vm_identity))),
        ];
        template_ref::<LocalMachineTemplate>(self.pool, &identity)
    }
}

fn vm_identity(vm: &LocalVm) -> Value {
    let LocalVm {
        cpus,
        memory: _,
        numa_nodes,
        disk: _,
        image,
    } = vm;
    json!([cpus, vm.memory_mib(), numa_nodes, vm.disk_mib(), image])
}

impl Platform for Local<'_> {
    fn findings(&self) -> Vec<Finding> {
        let known = match self.simulated_type() {
            Some(name) if shapes::lookup(name).is_none() => {
                let known: Vec<String> = shapes::all().map(|(name, _)| name).collect();
                Err(format!(
                    "spec.platform.local.instanceType: {name:?} cannot be simulated; use one of {}",
                    known.join(", ")
                ))
            }
            _ => (self.options.vm.as_ref().map_or(Ok(()), LocalVm::check))
                .map_err(|problem| format!("spec.platform.local.vm.{problem}")),
        };
        vec![Finding::validated(VALID_PLATFORM_CONFIG, &known)]
    }

    fn unsupported(&self, config: Option<&Config>) -> Vec<String> {
        let mut fields = Vec::new();
        if self.pool.named_instance_type() != self.simulated_type() {
            fields.push("spec.platform.local.instanceType (only simulated nodes have one)".into());
        }
        if self.pool.spec.arch != Arch::default() && !self.options.simulated {
            fields.push("spec.arch (a local node has its host's)".into());
        }
        let in_namespaces = config.filter(|_| self.options.vm.is_none());
        let skipped = in_namespaces
            .iter()
            .flat_map(|config| &config.not_applied_locally);
        fields.extend(skipped.map(|what| format!("on local nodes, {what}")));
        fields
    }

    fn template(&self) -> Option<ObjectRef> {
        Some(self.reference())
    }

    fn write_template(&self, scope: Scope, writes: &mut Writes) {
        let name = self.reference().name;
        let live = scope.owned.template::<LocalMachineTemplate>(&name);
        let new = || scope.owner.child(scope.namespace, &name);
        writes.push(Write::ensure(live.as_ref(), new, |template| {
            let spec = &mut template.spec.template.spec;
            spec.simulated = self.options.simulated;
            // It is no part of the name, so it reaches new nodes and replaces none.
            spec.hardware = Some(Declared::on(self.pool))
                .filter(|it| spec.simulated && *it != Declared::default());
            // The name is the same for every spelling, so the first one stays.
            spec.vm = spec.vm.take().or(self.options.vm.clone());
            spec.instance_type = self.simulated_type().map(str::to_owned);
        }));
    }
}
