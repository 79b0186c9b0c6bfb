//! What the commands parse for themselves.

use std::cell::RefCell;

use hostel::fuzzing;
use hostel_control_plane::store::archive::Backup;
use hostel_scaler::backend::ocm::Credentials;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use serde_json::Value;

use crate::input::{json, text};

/// These end up in pods' arguments, URLs and names.
const PLAIN_FLAGS: [&str; 5] = [
    "hostel operator --image",
    "hostel install --namespace",
    "hostel numa operator --image",
    "hostel create kubeconfig --name",
    "hostel create nodepool local --cluster-name",
];

thread_local! {
    static FLAGS: RefCell<Vec<clap::Command>> = RefCell::new(fuzzing::flags());
}

/// The input is tried as the value of every flag.
pub fn flags(input: &[u8]) -> Option<()> {
    let value = text(input)?;
    let is_plain = !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_graphic());
    let mut checked = 0;
    FLAGS.with_borrow_mut(|flags| {
        for flag in flags {
            let is_accepted = flag.try_get_matches_from_mut(["", "--", value]).is_ok();
            let name = flag.get_bin_name().unwrap();
            if PLAIN_FLAGS.contains(&name) {
                assert!(is_plain || !is_accepted, "{name}");
                checked += 1;
            }
        }
    });
    assert_eq!(checked, PLAIN_FLAGS.len(), "a flag was renamed");
    Some(())
}

/// The data of both its ConfigMap and its Secret.
pub fn instascale(input: &[u8]) -> Option<()> {
    let map = ConfigMap {
        data: Some(json(input)?),
        ..Default::default()
    };
    let entries = map.data.clone()?.into_iter();
    let entries = entries.map(|(key, value)| (key, ByteString(value.into_bytes())));
    let secret = Secret {
        data: Some(entries.collect()),
        ..Default::default()
    };
    let sent = match fuzzing::instascale_credentials(&secret) {
        Some(Credentials::Token(token)) => vec![token],
        Some(Credentials::ServiceAccount { id, secret }) => vec![id, secret],
        None => vec![],
    };
    assert!((sent.iter()).all(|it| !it.is_empty() && !it.contains(char::is_control)));
    assert!(fuzzing::instascale_max_nodes(&map)? <= 10_000);
    Some(())
}

/// A backup's `manifest` and `objects`. A restore writes to the cluster's two namespaces only.
pub fn backup_objects(input: &[u8]) -> Option<()> {
    let mut members: serde_json::Map<String, Value> = json(input)?;
    let backup = Backup {
        manifest: serde_json::from_value(members.remove("manifest")?).ok()?,
        objects: serde_json::from_value(members.remove("objects")?).ok()?,
        records: 0,
        checksum: String::new(),
    };
    let users = &backup.manifest.namespace;
    let planes = hostel_api::names::control_plane_namespace(users, &backup.manifest.name);
    for object in hostel_backup::fuzzing::restored(&backup)? {
        let (metadata, data) = (object.metadata, object.data);
        assert!([users, &planes].contains(&&metadata.namespace.unwrap()));
        assert!(!metadata.name.unwrap().contains(['/', '?', '%']));
        assert!(metadata.uid.is_none() && metadata.finalizers.is_none());
        assert!(data.get("status").is_none());
    }
    Some(())
}
