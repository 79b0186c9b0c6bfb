use hostel_trust::is_issued_by;
use proptest::prelude::*;

use super::*;
use crate::fixtures::{now, settings, site};

fn complete(keys: &Keys, settings: &Settings) -> Keys {
    keys.complete(settings, &site(), now()).unwrap()
}

/// Carries out a whole rotation.
fn rotated(keys: &Keys, credential: Rotated) -> Keys {
    let mut settings = settings();
    settings
        .rotations
        .insert(credential, format!("{}", keys.rotation(credential).steps));
    let mut keys = complete(keys, &settings);
    while keys.rotation(credential).phase.is_some() {
        keys.advance(credential, now()).unwrap();
        keys = complete(&keys, &settings);
    }
    keys
}

/// Whether a component with `verifier` takes all that one with `user` shows or stores.
fn accepts(verifier: &Keys, user: &Keys) -> bool {
    let leaves = [
        ("operator", CLUSTER_CA),
        ("etcd", "etcd-ca"),
        ("front-proxy-client", "front-proxy-ca"),
    ];
    let is_trusted = |(leaf, authority): (&str, &str)| {
        certificates_in(&verifier.bundle(authority))
            .any(|it| is_issued_by(&user.credential(leaf).certificate, it))
    };
    leaves.into_iter().all(is_trusted)
        && verifier
            .signing_keys()
            .any(|key| *key == user.text(SERVICE_ACCOUNT_KEY))
        && verifier
            .encryption_providers()
            .contains(&user.encryption_providers()[0])
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(48))]

    /// While components restart, some have the keys from before a write and some those after.
    #[test]
    fn neighbouring_states_accept_each_other_and_every_rotation_ends(
        actions in prop::collection::vec((0..4_u8, 0..4_usize), 1..24),
    ) {
        let mut settings = settings();
        let mut keys = complete(&Keys::default(), &settings);
        let endings = (0..40).map(|step| (3, step % 4));
        for (number, (action, which)) in actions.into_iter().chain(endings).enumerate() {
            let (credential, mut next) = (Rotated::ALL[which], keys.clone());
            match (action, credential) {
                (0, _) => drop(settings.rotations.insert(credential, number.to_string())),
                (1, Rotated::SigningKey) => settings.signing_key = Some(pki::new_signing_key().unwrap()),
                (1, Rotated::EncryptionKey) => settings.encryption_keys = vec![vec![number as u8; 32]],
                _ => next.advance(credential, now()).unwrap(),
            }
            let next = complete(&next, &settings);
            prop_assert!(accepts(&keys, &next) && accepts(&next, &keys), "step {number}");
            prop_assert!(next.trust().generation >= keys.trust().generation);
            prop_assert!(next.missing().is_empty() && complete(&next, &settings) == next);
            keys = next;
        }
        prop_assert!(Rotated::ALL.iter().all(|it| keys.rotation(*it).phase.is_none()));
        prop_assert_eq!(keys.active_encryption_key(), keys.wanted_encryption_key(&settings));
        prop_assert!(settings.signing_key.is_none_or(|key| keys.signing_keys().eq([&key])));
    }
}

#[test]
fn the_old_credential_is_refused_afterwards() {
    let old = complete(&Keys::default(), &settings());
    for credential in [
        Rotated::Authorities,
        Rotated::SigningKey,
        Rotated::EncryptionKey,
    ] {
        let new = rotated(&old, credential);
        assert!(!accepts(&new, &old), "{credential}");
        assert_eq!(
            new.credential("admin").certificate,
            old.credential("admin").certificate
        );
    }
    let revoked = rotated(&old, Rotated::Kubeconfigs);
    assert!(accepts(&revoked, &old) && revoked.trust() == old.trust());
    assert!(!is_issued_by(
        &old.credential("admin").certificate,
        &revoked.bundle(KUBECONFIG_CA)
    ));
}

#[test]
fn a_new_cluster_has_nothing_to_rotate() {
    let mut settings = settings();
    settings
        .rotations
        .insert(Rotated::Authorities, "once".to_owned());
    let keys = complete(&Keys::default(), &settings);
    assert_eq!(keys.finished_rotations()["authorities"], "once");
    assert_eq!(keys.trust().generation, 0);
}

#[test]
fn a_backup_from_before_a_rotation_gives_only_the_key_of_its_secrets() {
    let backup = complete(&Keys::default(), &settings());
    let live = Rotated::ALL
        .into_iter()
        .fold(backup.clone(), |keys, it| rotated(&keys, it));
    assert_eq!(live.are_of_same_cluster(&backup), Some(true));

    let mut restored = live.clone();
    restored.put_back(&backup);
    assert!(
        restored
            .encryption_providers()
            .contains(&backup.encryption_providers()[0])
    );
    assert_eq!(
        restored.encryption_providers()[0],
        live.encryption_providers()[0]
    );
    restored.entries.remove("secretbox-hostel");
    assert!(restored == live);

    restored.entries.remove("secretbox.key");
    assert_eq!(
        restored.rotated_since(&backup),
        Some(Rotated::EncryptionKey)
    );
    assert_eq!(restored.rotated_since(&live), None);
}
