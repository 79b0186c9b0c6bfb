//! The hardware behind the imitation of EC2: a sandbox for each of its instances.

use std::{collections::BTreeSet, convert::Infallible, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_local::{
    sandbox::{Sandbox, Spec},
    supervisor::Supervisor,
};
use hostel_testkit::aws::{FakeAws, REGION, Resource};
use serde_json::json;

use crate::harness::Host;

/// Boots the instances that are launched, and powers off those that are terminated.
pub async fn run(host: &Host, aws: &FakeAws) -> Infallible {
    let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
    let (mut calls, mut booted, mut ended) = (aws.changed(), BTreeSet::new(), BTreeSet::new());
    loop {
        let instances: Vec<_> = aws.account().all("instance").cloned().collect();
        for instance in instances {
            let sandbox = Sandbox::named(&host.home, &instance.id);
            if booted.insert(instance.id.clone()) {
                // It stays pending until it has the address that it will really answer on.
                edit(aws, &instance, |it| it.later(json!({})));
                let address = prepare(host, &sandbox, &instance).await;
                supervisor
                    .ensure(&sandbox.unit(&host.program(), &host.toolchain))
                    .await
                    .unwrap();
                edit(aws, &instance, |it| {
                    it.fields["privateIpAddress"] = json!(address);
                    it.fields["instanceState"] = json!({"code": 16, "name": "running"});
                });
            } else if !instance.is_live() && ended.insert(instance.id.clone()) {
                supervisor.remove(&sandbox.unit_name()).await.unwrap();
            }
        }
        calls.changed().await.unwrap();
    }
}

fn edit(aws: &FakeAws, instance: &Resource, change: impl FnOnce(&mut Resource)) {
    change(
        aws.account()
            .all_mut("instance")
            .find(|it| it.id == instance.id)
            .unwrap(),
    );
}

/// The sandbox sees two files, and none of the programs that the host has fetched.
async fn prepare(host: &Host, sandbox: &Sandbox, instance: &Resource) -> String {
    let handed_over = host.scratch().join(&instance.id);
    fs::create_dir(&handed_over).unwrap();
    let [user_data, identity] =
        ["user-data", "identity.json"].map(|name| handed_over.join(name).display().to_string());
    let spec = Spec {
        hostname: "localhost".to_owned(),
        command: [
            "node",
            "ec2",
            "--user-data",
            &user_data,
            "--identity",
            &identity,
        ]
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
    fs::write(
        user_data,
        BASE64_STANDARD
            .decode(instance.text("launch.UserData"))
            .unwrap(),
    )
    .unwrap();
    address
}
