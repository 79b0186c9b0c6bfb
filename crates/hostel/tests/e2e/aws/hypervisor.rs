//! The hardware behind the imitation of EC2: a sandbox or a virtual machine for each of its instances.

use std::{collections::BTreeSet, convert::Infallible, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_api::node_pool::LocalVm;
use hostel_linux::boot;
use hostel_local::{
    network::Network,
    sandbox::{Sandbox, Spec},
    supervisor::Supervisor,
};
use hostel_testkit::aws::{FakeAws, REGION, Resource};
use serde_json::json;

use super::metadata;
use crate::harness::Host;

#[derive(Clone, Copy, PartialEq)]
pub enum Hardware {
    Sandbox,
    /// A sandbox that reads its identity from a file, as the first release's agent must.
    SandboxWithoutMetadata,
    Vm,
    /// Instances never boot.
    None,
}

/// Boots the instances that are launched, and powers off those that are terminated.
pub async fn run(host: &Host, aws: &FakeAws, hardware: Hardware) -> Infallible {
    if hardware == Hardware::None {
        return std::future::pending().await;
    }
    let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
    if hardware == Hardware::Vm {
        let network = Network::load(&host.home).unwrap().unwrap();
        supervisor
            .ensure(&network.dhcp_unit(&host.toolchain).unwrap())
            .await
            .unwrap();
    }
    let (mut calls, mut booted, mut ended) = (aws.changed(), BTreeSet::new(), BTreeSet::new());
    loop {
        let instances: Vec<_> = aws.account().all("instance").cloned().collect();
        for instance in instances {
            let sandbox = Sandbox::named(&host.home, &instance.id);
            if booted.insert(instance.id.clone()) {
                // It stays pending until it has the address that it will really answer on.
                edit(aws, &instance.id, |it| it.later(json!({})));
                let address = prepare(host, &sandbox, &instance, hardware).await;
                edit(aws, &instance.id, |it| {
                    it.fields["privateIpAddress"] = json!(address);
                    it.fields["instanceState"] = json!({"code": 16, "name": "running"});
                });
                supervisor
                    .ensure(&sandbox.unit(&host.program(), &host.toolchain))
                    .await
                    .unwrap();
            } else if !instance.is_live() && ended.insert(instance.id.clone()) {
                supervisor.remove(&sandbox.unit_name()).await.unwrap();
            }
        }
        calls.changed().await.unwrap();
    }
}

pub fn edit(aws: &FakeAws, instance: &str, change: impl FnOnce(&mut Resource)) {
    change(
        aws.account()
            .all_mut("instance")
            .find(|it| it.id == instance)
            .unwrap(),
    );
}

pub fn user_data(instance: &Resource) -> Vec<u8> {
    BASE64_STANDARD
        .decode(instance.text("launch.UserData"))
        .unwrap()
}

/// The machine gets its user data, and none of the programs that the host has fetched.
async fn prepare(
    host: &Host,
    sandbox: &Sandbox,
    instance: &Resource,
    hardware: Hardware,
) -> String {
    if hardware == Hardware::Vm {
        let vm: LocalVm = serde_json::from_value(json!({"cpus": 1})).unwrap();
        let address = sandbox
            .create(Spec {
                vm: Some(vm),
                ..Spec::default()
            })
            .await
            .unwrap();
        fs::create_dir_all(sandbox.drive()).unwrap();
        fs::write(sandbox.drive().join(boot::USER_DATA), user_data(instance)).unwrap();
        return address.to_string();
    }
    let handed_over = host.scratch().join(&instance.id);
    fs::create_dir(&handed_over).unwrap();
    let [data, identity] =
        ["user-data", "identity.json"].map(|name| handed_over.join(name).display().to_string());
    let source = match hardware {
        Hardware::Sandbox => format!("--metadata-endpoint={}", metadata::endpoint(host)),
        _ => format!("--identity={identity}"),
    };
    let spec = Spec {
        hostname: "localhost".to_owned(),
        command: ["node", "ec2", "--user-data", &data, &source]
            .map(str::to_owned)
            .into(),
        environment: [("AWS_EC2_METADATA_DISABLED".to_owned(), "true".to_owned())].into(),
        read_only: vec![handed_over],
        ..Spec::default()
    };
    let address = sandbox.create(spec).await.unwrap().to_string();
    let document = json!({
        "instanceId": instance.id, "instanceType": instance.text("instanceType"), "privateIp": address,
        "region": REGION, "availabilityZone": instance.text("placement.availabilityZone"),
    });
    fs::write(identity, document.to_string()).unwrap();
    fs::write(data, user_data(instance)).unwrap();
    address
}
