//! The keys and restore marks of a release's control planes.

use hostel_testkit::released::{management, now, opens_whole, path, text};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;

use crate::fixtures::{settings, site};
use crate::objects::{KEYS_SECRET, stored_keys};
use crate::store;

fn secret() -> Secret {
    let is_it = |it: &Secret| it.name_any() == KEYS_SECRET;
    management::<Secret>().into_iter().find(is_it).unwrap()
}

/// Another authority or key would lock out every node, and every stored Secret.
#[test]
fn authorities_and_keys_are_kept_and_still_issue_certificates() {
    let stored = stored_keys(&secret()).unwrap();
    assert_eq!(stored.entries.len() + 1, secret().data.unwrap().len());
    let completed = stored.complete(&settings(), &site(), now()).unwrap();
    let kept = |name| !stored.text(name).is_empty() && completed.text(name) == stored.text(name);
    let lasting = "cluster-ca.crt cluster-ca.key etcd-ca.crt etcd-ca.key front-proxy-ca.crt \
        front-proxy-ca.key service-account.key secretbox.key";
    assert_eq!(lasting.split(' ').find(|name| !kept(*name)), None);
    assert!(!kept("kube-apiserver.crt"), "its address has changed");
    assert_eq!(completed.are_of_same_cluster(&stored), Some(true));
    assert_eq!(
        completed.encryption_providers()[0]["secretbox"]["keys"][0]["name"],
        "hostel"
    );
    let authorities = completed.client_authorities("");
    let issued_the_admin = |it| hostel_trust::is_issued_by(&stored.text("admin.crt"), it);
    assert!(hostel_trust::certificates_in(&authorities).any(issued_the_admin));
}

#[test]
fn later_keys_are_refused() {
    let mut later = secret();
    (later.data.as_mut().unwrap()).insert("format".into(), ByteString("1000".into()));
    assert!(stored_keys(&later).is_none());
}

/// Data that is not known as seeded is wiped.
#[test]
fn restored_data_is_known_as_such() {
    let keys = stored_keys(&opens_whole(&text("transcribed/restored-keys.json"))).unwrap();
    let restore = keys.restore();
    assert!(restore.loading && restore.api_address.is_some() && restore.unfinished.is_some());
    let (data, first) = (path("transcribed/etcd"), restore.first_revision.unwrap());
    assert!(store::is_seeded(&data, first));
    assert!(!store::is_seeded(&data, first + 1));
}
