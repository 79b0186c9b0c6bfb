//! Where a cluster's state is stored, and how its Secrets are encrypted there.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    common::{LocalRef, Opaque},
    schema::rules,
};

/// The cluster's etcd.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "has(self.managed) == (self.managementType == 'Managed') && has(self.unmanaged) == (self.managementType == 'Unmanaged')",
    "give managed for managementType Managed, or unmanaged for Unmanaged, and not the other",
))]
pub struct Etcd {
    /// Managed if hostel runs etcd, Unmanaged if you do.
    #[schemars(transform = rules().immutable())]
    pub management_type: EtcdManagementType,
    /// The etcd that hostel runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed: Option<ManagedEtcd>,
    /// The etcd that you run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unmanaged: Option<UnmanagedEtcd>,
}

/// Who runs etcd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EtcdManagementType {
    #[default]
    Managed,
    Unmanaged,
}

/// An etcd that hostel runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ManagedEtcd {
    /// Where its data lives.
    pub storage: EtcdStorage,
}

/// Where etcd's data lives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "has(oldSelf.restoreSnapshotURL) == has(self.restoreSnapshotURL)",
    "restoreSnapshotURL cannot be added or removed after creation",
))]
pub struct EtcdStorage {
    /// The kind of storage.
    #[serde(rename = "type")]
    #[schemars(transform = rules().one_of(&["PersistentVolume"]))]
    pub type_: String,
    /// The volume of each member.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume: Option<EtcdVolume>,
    /// The https or s3 URL of a snapshot to start from.
    #[serde(
        rename = "restoreSnapshotURL",
        default,
        skip_serializing_if = "Vec::is_empty"
    )]
    #[schemars(transform = rules()
        .max_items(1)
        .immutable()
        .each(rules().max_length(1024).pattern("^(s3|https)://"))
    )]
    pub restore_snapshot_url: Vec<String>,
}

/// A persistent volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdVolume {
    /// The size, such as 8Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules()
        .default_to("8Gi")
        .between(0, i32::MAX.into())
        .pattern("^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[Ee][-+]?[0-9]+)?$")
        .immutable()
    )]
    pub size: Option<IntOrString>,
    /// The storage class. Without it, the management cluster's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255).immutable())]
    pub storage_class_name: Option<String>,
}

/// An etcd that the user runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UnmanagedEtcd {
    /// Its https URL.
    #[schemars(transform = rules().max_length(255).pattern("^https://"))]
    pub endpoint: String,
    /// How to authenticate to it.
    pub tls: EtcdTls,
}

/// Credentials for etcd.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdTls {
    /// A Secret with the keys etcd-client-ca.crt, etcd-client.crt and etcd-client.key.
    pub client_secret: LocalRef,
}

/// Encryption of Secrets at rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretEncryption {
    /// Where the key comes from.
    #[serde(rename = "type")]
    pub type_: SecretEncryptionType,
    /// Keys kept in Secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aescbc: Option<AesCbc>,
    /// A key management service. Not supported: it blocks the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kms: Option<Opaque>,
}

/// Where an encryption key comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SecretEncryptionType {
    #[default]
    Aescbc,
    Kms,
}

/// AES-CBC keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AesCbc {
    /// A Secret whose key "key" encrypts and decrypts.
    pub active_key: LocalRef,
    /// A Secret whose key "key" only decrypts, while keys are being changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_key: Option<LocalRef>,
}
