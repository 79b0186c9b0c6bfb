//! What a machine boots from: MachineConfigs and their kin, Ignition, and the Secrets in between.

use std::path::{Component, Path};

use hostel_machine_config::{
    ClusterFacts, ClusterSettings, Invitation, NodeConfig, Payload, Source, UserData, merge, render,
};
use hostel_nodepool::tokens::Token;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::{Value, json};

use crate::input::{gzip, has_fraction, json, text};

pub fn source(text: &str) -> Source {
    Source {
        text: text.to_owned(),
        ..Source::default()
    }
}

/// What the operator accepts can be stored, and the agent can read its payload.
pub fn machine_config(input: &[u8]) -> Option<()> {
    let sources = [source(text(input)?)];
    let config = merge(&sources, &ClusterSettings::default()).ok()?.config;
    let stored = config.encode();
    if !has_fraction(&json(&stored).unwrap()) {
        assert_eq!(NodeConfig::decode(&stored).as_ref(), Ok(&config));
    }
    let node = json!({
        "version": 1, "pool": "a/b", "revision": "r", "kubernetesVersion": "1.34.3",
        "apiServer": "https://192.0.2.1", "clusterCa": "", "clusterDns": "192.0.2.10",
        "clusterDomain": "local", "podCidr": "", "serviceCidr": "", "managePodNetwork": true,
    });
    let facts = ClusterFacts {
        node: serde_json::from_value(node).unwrap(),
        pull_secret: None,
        trust_bundle: None,
    };
    let payload = render(&config, &facts).unwrap();
    check_payload(&payload);
    assert_eq!(
        payload.node_spec().unwrap().kernel_arguments,
        config.kernel_arguments()
    );
    Some(())
}

pub fn payload(input: &[u8]) -> Option<()> {
    Payload::from_json(input).ok().as_ref().map(check_payload)
}

fn check_payload(payload: &Payload) {
    let again = Payload::from_json(&payload.to_json()).unwrap();
    assert_eq!(again.entries(), payload.entries());
    assert_eq!(again.downloads(), payload.downloads());
    for path in payload.entries().keys() {
        let climbs = Path::new(path)
            .components()
            .any(|it| it == Component::ParentDir);
        assert!(path.starts_with('/') && !climbs, "{path}");
    }
}

pub fn user_data(input: &[u8]) -> Option<()> {
    let user_data = UserData::from_json(input).ok()?;
    assert_eq!(UserData::from_json(&user_data.to_json()), Ok(user_data));
    Some(())
}

pub fn invitation(input: &[u8]) -> Option<()> {
    let invitation = Invitation::read(input).ok()?;
    let written = serde_json::to_vec(&invitation).unwrap();
    assert!(
        Invitation::read(&written[..])
            .unwrap()
            .is_for_same_machine(&invitation)
    );
    Some(())
}

/// A Secret with `stringData`, and beside its fields the `config` that is to be packed into it.
pub fn token_secret(input: &[u8]) -> Option<()> {
    let config = json::<Value>(input)?["config"].clone();
    let mut secret: Secret = json(input)?;
    let store = |secret: &mut Secret, key: &str, bytes| {
        let data = secret.data.get_or_insert_default();
        data.insert(key.to_owned(), ByteString(bytes));
    };
    store(&mut secret, "config", gzip(config.to_string().as_bytes()));
    for (key, text) in secret.string_data.take()? {
        store(&mut secret, &key, text.into_bytes());
    }
    let _ = hostel_scaler::fuzzing::stored_settings(&secret);
    let revision = Token::from_secret(&secret).ok()?.revision_inputs().ok()?;
    let packed = revision.pack();
    assert!(has_fraction(&config) || packed.unpack().unwrap() == revision);
    // The scaler has a reader of its own.
    store(&mut secret, "config", packed.config.to_vec());
    let settings = hostel_scaler::fuzzing::stored_settings(&secret).unwrap();
    assert_eq!(
        settings.kernel_arguments,
        revision.config.kernel_arguments()
    );
    Some(())
}

/// The identity can be stored and read again, and names its instance.
pub fn ec2_identity(input: &[u8]) -> Option<()> {
    let identity = json::<hostel_agent::ec2::Document>(input)?.into_identity(false);
    assert!(identity.provider_id.ends_with(&identity.node_name));
    let stored = serde_json::to_vec(&identity).unwrap();
    assert_eq!(json(&stored), Some(identity));
    Some(())
}
