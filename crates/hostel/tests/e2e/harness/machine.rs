//! A machine that a user brings: a sandbox that runs `hostel node join`.

use std::{fs, path::PathBuf};

use hostel_local::{
    sandbox::{Sandbox, Spec},
    supervisor::Supervisor,
};

use super::Host;

pub struct UsersMachine<'a> {
    host: &'a Host,
    invitation: PathBuf,
    pub sandbox: Sandbox,
    pub address: String,
}

impl<'a> UsersMachine<'a> {
    pub async fn new(host: &'a Host) -> Self {
        let handed_over = host.scratch().join("handed-over");
        fs::create_dir(&handed_over).unwrap();
        let invitation = handed_over.join("invitation.json");
        let cache = host.toolchain.cache();
        let sandbox = Sandbox::named(&host.home, "users-machine");
        let spec = Spec {
            hostname: "any-name".to_owned(),
            command: ["node", "join", invitation.to_str().unwrap()]
                .map(str::to_owned)
                .into(),
            environment: [
                ("HOSTEL_CACHE", cache.to_str().unwrap()),
                ("HOSTEL_KUBERNETES_MIRROR", "file:///nonexistent"),
            ]
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into(),
            read_only: vec![handed_over, cache.to_owned()],
            ..Spec::default()
        };
        let address = sandbox.create(spec).await.unwrap().to_string();
        Self {
            host,
            invitation,
            sandbox,
            address,
        }
    }

    pub async fn boot_with(&self, invitation: &str) {
        let Self { host, sandbox, .. } = self;
        let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
        supervisor.remove(&sandbox.unit_name()).await.unwrap();
        fs::write(&self.invitation, invitation).unwrap();
        let unit = sandbox.unit(&host.program(), &host.toolchain);
        supervisor.ensure(&unit).await.unwrap();
    }
}
