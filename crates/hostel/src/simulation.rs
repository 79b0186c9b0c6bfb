//! Gives simulated machines the software of real ones.

use std::sync::Arc;

use async_trait::async_trait;
use hostel_agent::{
    payload::{self, Payload},
    update::{self, HostError, Installed},
};
use hostel_local::{
    home::Home,
    simulated::{Image, PaperMachine, SimulatedProvider, Software},
};
use hostel_machines::Provider;
use hostel_reconcile::{Connection, Shard};
use hostel_tuning::node as tuning;

pub fn provider(home: &Home, shard: &Shard) -> Arc<dyn Provider> {
    Arc::new(SimulatedProvider::new(home, Arc::new(Agent)).in_shard(shard.clone()))
}

struct Agent;

#[async_trait]
impl Software for Agent {
    async fn fetch(&self, user_data: &[u8]) -> Result<Image, String> {
        image(
            &payload::fetch(user_data)
                .await
                .map_err(|error| error.to_string())?,
        )
    }

    async fn run(&self, connection: Connection, machine: PaperMachine) {
        let name = machine.node_name.clone();
        let arch = serde_json::from_value(machine.shape.arch.into()).ok();
        let tuned = tuning::Host::paper(
            machine.shape.cpus,
            arch,
            machine.spec.kernel_arguments.clone(),
        );
        tokio::join!(
            tuning::run(connection.clone(), name.clone(), tuned),
            update::run(connection, name, PaperHost(machine)),
        );
    }
}

fn image(payload: &Payload) -> Result<Image, String> {
    let parts = payload.node_spec().and_then(|spec| {
        Ok(Image {
            spec,
            registration: payload.registration()?,
        })
    });
    parts.map_err(|error| error.to_string())
}

struct PaperHost(PaperMachine);

#[async_trait]
impl update::Host for PaperHost {
    fn revision(&self) -> String {
        self.0.spec.revision.clone()
    }

    async fn install(&self, payload: &Payload) -> Result<Installed, HostError> {
        self.0
            .install(image(payload).map_err(HostError)?)
            .await
            .map_err(|error| HostError(error.to_string()))?;
        Ok(Installed::NeedsReboot)
    }

    async fn reboot(&self) -> Result<(), HostError> {
        self.0.reboot();
        Ok(())
    }
}
