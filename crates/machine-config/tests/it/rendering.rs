//! Payloads and user data.

use std::process::{Command, Stdio};

use hostel_api::node_spec::Registration;
use hostel_machine_config::{EntryKind, UserData};

use crate::*;

fn user_data() -> UserData {
    UserData {
        endpoint: "ignition.example:9090".into(),
        ca_pem: "CA".into(),
        token: "hunter2".into(),
        node_pool: "clusters/demo".into(),
        revision: "r1".into(),
        proxy: Proxy {
            https_proxy: Some("https://me:hunter2@proxy.example".into()),
            ..everything().proxy().clone()
        },
    }
}

#[test]
fn a_payload_holds_every_input() {
    let describe = |(path, entry): (String, hostel_machine_config::Entry)| match &entry.kind {
        EntryKind::File { contents, mode } => {
            format!(
                "{path} {mode:o}\n{}\n",
                String::from_utf8_lossy(contents.as_ref()).trim_end()
            )
        }
        EntryKind::Directory { mode } => {
            format!("{path}/ {mode:o} {:?} {:?}\n", entry.user, entry.group)
        }
        EntryKind::Link { target } => format!("{path} -> {target}\n"),
    };
    let entries: Vec<_> = payload(&everything())
        .entries()
        .into_iter()
        .map(describe)
        .collect();
    insta::assert_snapshot!(entries.join("\n"));
}

#[test]
fn a_payload_survives_the_wire_with_its_registration() {
    let registration = Registration {
        bootstrap_token: "abcdef.0123".into(),
        ..Registration::default()
    };
    let shared = payload(&everything());
    let sent = shared.with_registration(&registration);
    let received = Payload::from_json(&sent.to_json()).unwrap();
    assert_eq!(received, sent);
    assert_eq!(received.registration().unwrap(), registration);
    assert_eq!(
        received.node_spec().unwrap().kernel_arguments,
        everything().kernel_arguments()
    );
    assert!(shared.registration().is_err());
}

#[test]
fn a_payload_that_cannot_be_applied_in_full_is_refused() {
    let later =
        json!({"ignition": {"version": "3.3.0"}, "kernelArguments": {"shouldNotExist": ["quiet"]}});
    let error = Payload::from_json(later.to_string().as_bytes()).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("payload.kernelArguments.shouldNotExist"),
        "{error}"
    );
}

#[test]
fn user_data_is_read_back_and_keeps_its_token_out_of_debug() {
    let json = user_data().to_json();
    insta::assert_json_snapshot!(serde_json::from_slice::<Value>(&json).unwrap());
    assert_eq!(UserData::from_json(&json).unwrap(), user_data());
    assert!(!format!("{:?}", user_data()).contains("hunter2"));
    let plain = String::from_utf8(json)
        .unwrap()
        .replace("https://ignition", "http://ignition");
    assert!(UserData::from_json(plain.as_bytes()).is_err());
}

#[tokio::test]
async fn ignitions_own_validator_accepts_both_without_a_warning() {
    let Some(package) = hostel_testkit::debian_package("ignition").await else {
        return;
    };
    for json in [payload(&everything()).to_json(), user_data().to_json()] {
        let mut validator = Command::new(package.join("usr/bin/ignition-validate"));
        validator
            .arg("-")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = validator.spawn().unwrap();
        child.stdin.take().unwrap().write_all(&json).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success() && output.stdout.is_empty(),
            "{output:?}"
        );
    }
}
