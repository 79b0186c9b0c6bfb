//! Reading the files that `--infra-json` and `--iam-json` name.

use hostel_aws::{Caller, Result, iam, infra};
use serde_json::{Value, json};

use crate::world::{ID, identity, network};

fn read<T>(reader: fn(&std::path::Path) -> Result<T>, text: &str) -> Result<T> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    reader(file.path())
}

fn with(mut value: Value, pointer: &str, new: Value) -> String {
    *value.pointer_mut(pointer).unwrap() = new;
    value.to_string()
}

#[test]
fn both_formats_of_the_network_are_read_however_they_were_saved() {
    let today = serde_json::to_string_pretty(&network(ID, "a").outline("us-east-1")).unwrap();
    insta::assert_snapshot!(today);
    let clean = read(infra::Description::read, &today).unwrap();
    assert_eq!(clean.zones[0].name, "us-east-1a");
    for saved in [
        format!("\u{feff}{}", today.replace('\n', "\r\n")),
        today.replace("vpcID", "VpcId"),
        format!("# ours\n{today}\n---\n"),
    ] {
        assert_eq!(read(infra::Description::read, &saved).unwrap(), clean);
    }
    let of_2021 = json!({
        "region": "us-east-1", "zone": "us-east-1a", "infraID": ID, "computeCIDR": "10.0.0.0/16", "vpcID": clean.vpc_id,
        "privateSubnetID": clean.zones[0].subnet_id, "publicSubnetID": "subnet-2", "securityGroupID": "sg-1",
    });
    let expected = infra::Description {
        security_group_id: Some("sg-1".into()),
        ..clean
    };
    assert_eq!(
        read(infra::Description::read, &of_2021.to_string()).unwrap(),
        expected
    );
}

#[test]
fn a_malformed_description_is_refused_by_field_and_never_quoted() {
    let good = json!(network(ID, "ab").outline("us-east-1"));
    for (text, words) in [
        (String::new(), "one JSON object"),
        (
            "{\"proxyPrivateSSHKey\": \"hunter2".to_owned(),
            "--infra-json",
        ),
        (with(good.clone(), "/vpcID", json!("")), "vpcID is missing"),
        (
            with(good.clone(), "/machineCIDR", json!("hunter2")),
            "machineCIDR must be an IPv4 range",
        ),
        (with(good.clone(), "/zones", json!([])), "zones must list"),
        (
            with(good.clone(), "/zones/1/name", json!("us-east-1a")),
            "different zones",
        ),
        (
            with(good.clone(), "/zones/1/subnetID", json!(7)),
            "zones[1].subnetID must be a string",
        ),
    ] {
        let error = read(infra::Description::read, &text)
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("--infra-json /")
                && error.contains(words)
                && !error.contains("hunter2"),
            "{error}"
        );
    }
    let made = identity(ID).outline(
        "us-east-1",
        &Caller {
            account: "123456789012".into(),
            partition: "aws".into(),
        },
    );
    assert_eq!(
        read(iam::Description::read, &json!(made).to_string()).unwrap(),
        made
    );
    for (pointer, value, words) in [
        (
            "/roles/nodePoolManagementARN",
            "",
            "roles.nodePoolManagementARN is missing",
        ),
        (
            "/issuerURL",
            "http://example.com",
            "issuerURL must be an https:// URL",
        ),
        ("/kmsKeyARN", "arn:aws:kms:key", "cannot encrypt"),
    ] {
        let error = read(
            iam::Description::read,
            &with(json!(made), pointer, json!(value)),
        )
        .unwrap_err()
        .to_string();
        assert!(error.contains(words), "{error}");
    }
}
