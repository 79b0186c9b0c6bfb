//! The payload: everything that a machine fetches when it boots.

use std::collections::BTreeMap;

use hostel_api::names::digest;
use hostel_api::node_spec::{NODE_SPEC_PATH, NodeSpec, REGISTRATION_PATH, Registration};
use serde::de::DeserializeOwned;

use crate::{
    config::NodeConfig,
    error::{Error, Result},
    fields::{canonical_json, typed},
    ignition::{self, Budget, FirstBoot},
    inventory::{INVENTORY_PATH, Inventory},
    limits::MAX_PAYLOAD_BYTES,
    mirrors,
    paths::{self, PULL_SECRET_PATH, TRUST_DIR},
    software::{Download, Downloads, Software},
    system::{Entry, System, is_default},
    units, user_data,
};

/// What goes into a payload without being part of the pool's configuration.
#[derive(Clone)]
pub struct ClusterFacts {
    /// Its kernel arguments, kubelet and runtime settings and environment are filled in.
    pub node: NodeSpec,
    /// A `.dockerconfigjson`.
    pub pull_secret: Option<Vec<u8>>,
    /// PEM certificates.
    pub trust_bundle: Option<Vec<u8>>,
}

/// A rendered configuration. Cloning it does not copy the files' contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Payload {
    system: System,
    downloads: Downloads,
}

pub fn render(config: &NodeConfig, facts: &ClusterFacts) -> Result<Payload> {
    let mut node = facts.node.clone();
    node.kernel_arguments = config.system.kernel_arguments.clone();
    node.real_time_kernel = config.real_time_kernel;
    let first_boot = &config.system.first_boot;
    node.first_boot = (!is_default(first_boot)).then(|| digest(&canonical_json(first_boot), 16));
    node.kubelet = config.kubelet.clone();
    node.container_runtime.log_level = config.runtime_log_level.clone();
    node.environment = config.proxy.environment(&node);

    let mut system = config.system.clone();
    let mut add = |path: &str, contents: &[u8], mode| {
        system
            .entries
            .insert(path.to_owned(), Entry::file(contents, mode));
    };
    for (host, registry) in &config.registries {
        add(
            &mirrors::hosts_path(host),
            registry.hosts_file()?.as_bytes(),
            0o644,
        );
    }
    if let Some(credentials) = &facts.pull_secret {
        add(PULL_SECRET_PATH, credentials, 0o600);
    }
    if let Some(certificates) = &facts.trust_bundle {
        add(&format!("{TRUST_DIR}/additional.crt"), certificates, 0o644);
        // Go programs trust these directories on top of the system's bundle file.
        node.environment
            .insert("SSL_CERT_DIR".into(), format!("{TRUST_DIR}:/etc/ssl/certs"));
    }
    // Private, since a proxy's URL may hold a password.
    add(NODE_SPEC_PATH, &canonical_json(&node), 0o600);
    Ok(Payload {
        system,
        downloads: Downloads::default(),
    })
}

impl Payload {
    /// This payload with what one machine needs to join.
    pub fn with_registration(&self, registration: &Registration) -> Self {
        let mut payload = self.clone();
        let file = Entry::file(canonical_json(registration), 0o600);
        payload
            .system
            .entries
            .insert(REGISTRATION_PATH.to_owned(), file);
        payload
    }

    /// This payload with programs, which the Ignition server at `endpoint` gives for `token`.
    pub fn with_software(mut self, software: &Software, endpoint: &str, token: &str) -> Self {
        software.add_to(&mut self.system);
        self.downloads = Downloads {
            files: software.downloads.clone(),
            endpoint: endpoint.to_owned(),
            authorization: user_data::authorization(token).into_bytes().into(),
        };
        self.with_inventory()
    }

    pub fn inventory(&self) -> Inventory {
        Inventory::of(&self.system, &self.entries())
    }

    /// This payload with its own [`inventory`](Self::inventory) as a file.
    pub fn with_inventory(mut self) -> Self {
        // Private, since it holds password hashes.
        let file = Entry::file(canonical_json(&self.inventory()), 0o600);
        self.system.entries.insert(INVENTORY_PATH.to_owned(), file);
        self
    }

    /// The files that are not among the [`entries`](Self::entries), because they must be fetched.
    pub fn downloads(&self) -> &[Download] {
        &self.downloads.files
    }

    /// An Ignition 3.3 configuration.
    pub fn to_json(&self) -> Vec<u8> {
        let mut config = ignition::write(&self.system);
        if let Some(files) = config
            .storage
            .as_mut()
            .and_then(|storage| storage.files.as_mut())
        {
            files.extend(self.downloads.to_files());
        }
        ignition::to_json(&config, &self.system.first_boot)
    }

    /// Reads what [`to_json`](Self::to_json) wrote, and refuses what it could not apply in full.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        if json.len() > MAX_PAYLOAD_BYTES {
            return Err(Error::at(
                "payload",
                format!("exceeds {} MiB", MAX_PAYLOAD_BYTES >> 20),
            ));
        }
        let mut value =
            serde_json::from_slice(json).map_err(|error| Error::at("payload", error))?;
        let downloads = Downloads::take_from(&mut value)?;
        let read = ignition::read(value, "payload", &mut Budget::new(MAX_PAYLOAD_BYTES))?;
        let unknown = read
            .unused
            .iter()
            .find(|field| !FirstBoot::has_field(field));
        if let Some(field) = unknown.or(read.appends.keys().next()) {
            return Err(Error::at(
                field,
                "this release of hostel cannot apply it; upgrade hostel",
            ));
        }
        let payload = Self {
            system: read.system,
            downloads,
        };
        paths::check_nesting(&payload.entries())?;
        Ok(payload)
    }

    /// All that is written to disk, units included, by absolute path. Parents sort first.
    pub fn entries(&self) -> BTreeMap<String, Entry> {
        let mut entries = units::entries(&self.system.units);
        entries.extend(self.system.entries.clone());
        entries
    }

    /// [`entries`](Self::entries), less the paths that [`NodeConfig::not_applied_locally`] names.
    pub fn local_entries(&self) -> BTreeMap<String, Entry> {
        let mut entries = self.entries();
        entries.retain(|path, _| !paths::is_the_hosts(path));
        entries
    }

    pub fn file(&self, path: &str) -> Option<&[u8]> {
        self.system.entries.get(path)?.contents()
    }

    pub fn node_spec(&self) -> Result<NodeSpec> {
        self.json_file(NODE_SPEC_PATH)
    }

    pub fn registration(&self) -> Result<Registration> {
        self.json_file(REGISTRATION_PATH)
    }

    fn json_file<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let bytes = self
            .file(path)
            .ok_or_else(|| Error::at(path, "is not in the payload"))?;
        typed(
            serde_json::from_slice(bytes).map_err(|error| Error::at(path, error))?,
            path,
        )
    }
}
