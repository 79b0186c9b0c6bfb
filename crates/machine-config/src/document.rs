//! The YAML documents of a ConfigMap, each read into the fragment that it contributes.

use std::collections::BTreeMap;

use hostel_api::manifest;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result},
    fields::{Fields, check_metadata, unknown_field},
    ignition::{self, Budget},
    kernel::split_arguments,
    kubelet,
    limits::MAX_SOURCE_BYTES,
    mirrors::{self, Registries},
    paths,
    system::{Contents, System},
};

/// The `config` key of one ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// The ConfigMap's name. It appears in messages and has no effect on the result.
    pub name: String,
    pub text: String,
    /// Written by a controller rather than by the user.
    pub generated: bool,
}

/// The kinds of document, in the order in which they are merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    MachineConfig,
    ContainerRuntimeConfig,
    KubeletConfig,
    ImageContentSourcePolicy,
    ImageDigestMirrorSet,
}

const KINDS: [(Kind, &str, &str); 5] = [
    (Kind::MachineConfig, "MachineConfig", MACHINE_CONFIG_API),
    (
        Kind::ContainerRuntimeConfig,
        "ContainerRuntimeConfig",
        MACHINE_CONFIG_API,
    ),
    (Kind::KubeletConfig, "KubeletConfig", MACHINE_CONFIG_API),
    (
        Kind::ImageContentSourcePolicy,
        "ImageContentSourcePolicy",
        "operator.openshift.io/v1alpha1",
    ),
    (
        Kind::ImageDigestMirrorSet,
        "ImageDigestMirrorSet",
        "config.openshift.io/v1",
    ),
];
const MACHINE_CONFIG_API: &str = "machineconfiguration.openshift.io/v1";

pub(crate) const NO_FIPS: &str =
    "hostel cannot run nodes in FIPS mode, and will not run them without it unasked; remove this";

pub(crate) const KERNEL_TYPE: &str = "spec.kernelType";

const TO_REMOVE: &str = "put the configuration back, or, to remove it from the nodes, take the \
    ConfigMap out of the pool's spec.config";

/// What one document asks for.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct Fragment {
    pub system: System,
    pub appends: BTreeMap<String, Contents>,
    pub kubelet: Map<String, Value>,
    pub runtime_log_level: Option<String>,
    pub registries: Registries,
    pub real_time_kernel: bool,
}

/// A document whose kind and name are known.
pub(crate) struct Document {
    pub kind: Kind,
    pub name: String,
    /// How messages refer to it.
    pub label: String,
    /// The bytes of memory that it takes.
    pub weight: usize,
    fields: Fields,
}

impl Source {
    pub fn kinds(&self) -> Result<Vec<Kind>> {
        Ok(self
            .documents()?
            .iter()
            .map(|document| document.kind)
            .collect())
    }

    pub(crate) fn documents(&self) -> Result<Vec<Document>> {
        let origin = if self.generated {
            "generated ConfigMap"
        } else {
            "ConfigMap"
        };
        let origin = format!("{origin} {}", self.name);
        if self.text.len() > MAX_SOURCE_BYTES {
            return Err(Error::at(origin, "is larger than 1 MiB"));
        }
        // Kubernetes reads `mode: 0644` as octal. A snippet could show a file's contents.
        let options = serde_saphyr::options! {
            budget: manifest::yaml_budget(self.text.len()),
            legacy_octal_numbers: true, strict_booleans: true, with_snippet: false
        };
        let values: Vec<Value> = serde_saphyr::from_multiple_with_options(&self.text, options)
            .map_err(|error| Error::at(&origin, format!("is not valid YAML: {error}")))?;
        let values = values.into_iter().filter(|value| !value.is_null());
        let identify = |(value, number)| {
            let place = format!("{origin}, document {number}");
            match value {
                Value::Object(map) => Document::new(map, &origin).map_err(|e| e.within(&place)),
                _ => Err(Error::at(
                    place,
                    "must be an object with an apiVersion and a kind",
                )),
            }
        };
        let documents: Vec<_> = values.zip(1..).map(identify).collect::<Result<_>>()?;
        if documents.is_empty() {
            return Err(Error::at(origin, format!("holds no document; {TO_REMOVE}")));
        }
        Ok(documents)
    }
}

impl Document {
    fn new(map: Map<String, Value>, origin: &str) -> Result<Self> {
        let weight = map.iter().map(|(key, it)| key.len() + manifest::weight(it));
        let weight = weight.sum();
        let mut fields = Fields::new("", map);
        let given: String = fields.take("kind")?;
        let Some((kind, _, api_version)) = KINDS.iter().find(|(_, name, _)| *name == given) else {
            let known = KINDS.map(|(_, name, _)| name).join(", ");
            return Err(Error::at(
                "kind",
                format!("{given:?} is not one of {known}"),
            ));
        };
        if fields.take::<String>("apiVersion")? != *api_version {
            return Err(Error::at(
                "apiVersion",
                format!("must be {api_version} for a {given}"),
            ));
        }
        let metadata = fields.take("metadata")?;
        check_metadata(&metadata)?;
        let name: String = Fields::new("metadata", metadata).take("name")?;
        fields.take::<Value>("status")?;
        // Cut short, because it is repeated for every field that is not acted on.
        let label = format!("{origin}, {given} {name:.253}");
        let label = label.trim_end().to_owned();
        Ok(Self {
            kind: *kind,
            name,
            label,
            weight,
            fields,
        })
    }

    /// What the document asks for, and the fields of it that hostel does not act on.
    pub fn read(self, budget: &mut Budget) -> Result<(Fragment, Vec<String>)> {
        let Self {
            kind,
            label,
            fields,
            ..
        } = self;
        let mut unused = Vec::new();
        let fragment = read(kind, fields, budget, &mut unused).map_err(|e| e.within(&label))?;
        Ok((
            fragment,
            unused
                .iter()
                .map(|field| format!("{label}, {field}"))
                .collect(),
        ))
    }
}

fn read(
    kind: Kind,
    mut fields: Fields,
    budget: &mut Budget,
    unused: &mut Vec<String>,
) -> Result<Fragment> {
    let mut spec = fields.object("spec")?;
    fields.unused("")?;
    // Listing the ConfigMap in a NodePool is what selects the nodes.
    spec.take::<Value>("machineConfigPoolSelector")?;
    if spec.is_blank() {
        let problem = "is empty; put its settings back, or remove the document";
        return Err(Error::at("spec", problem));
    }
    let of_mirrors = |registries| Fragment {
        registries,
        ..Fragment::default()
    };
    let fragment = match kind {
        Kind::MachineConfig => machine_config(&mut spec, budget, unused)?,
        Kind::ContainerRuntimeConfig => kubelet::runtime_config(&mut spec, unused)?,
        Kind::KubeletConfig => kubelet::kubelet_config(&mut spec)?,
        Kind::ImageContentSourcePolicy => {
            of_mirrors(mirrors::read(&mut spec, "repositoryDigestMirrors", unused)?)
        }
        Kind::ImageDigestMirrorSet => {
            of_mirrors(mirrors::read(&mut spec, "imageDigestMirrors", unused)?)
        }
    };
    unused.extend(spec.unused(match kind {
        Kind::MachineConfig => "baseOSExtensionsContainerImage extensions osImageURL",
        Kind::KubeletConfig => "autoSizingReserved",
        Kind::ContainerRuntimeConfig
        | Kind::ImageContentSourcePolicy
        | Kind::ImageDigestMirrorSet => "",
    })?);
    Ok(fragment)
}

fn machine_config(
    spec: &mut Fields,
    budget: &mut Budget,
    unused: &mut Vec<String>,
) -> Result<Fragment> {
    if spec.take("fips")? {
        return Err(Error::at("spec.fips", NO_FIPS));
    }
    let kernel_type: String = spec.take("kernelType")?;
    match kernel_type.as_str() {
        "" | "default" => {}
        // Whether a node can have the real-time kernel is decided for the merged whole.
        "realtime" | "64k-pages" => unused.push(KERNEL_TYPE.to_owned()),
        _ => {
            return Err(Error::at(
                KERNEL_TYPE,
                "must be default, realtime or 64k-pages",
            ));
        }
    }
    let config = Value::Object(spec.take("config")?);
    let ignition::Read {
        mut system,
        appends,
        unused: more,
        unknown,
    } = ignition::read(config, "spec.config", budget)?;
    if let Some(field) = unknown {
        return Err(unknown_field(field));
    }
    unused.extend(more);
    for (index, text) in spec
        .take::<Vec<String>>("kernelArguments")?
        .iter()
        .enumerate()
    {
        let arguments = split_arguments(text)
            .map_err(|problem| Error::at(format!("spec.kernelArguments[{index}]"), problem))?;
        system.kernel_arguments.extend(arguments);
    }
    for (path, entry) in &system.entries {
        paths::check_not_reserved(path, entry)?;
    }
    Ok(Fragment {
        system,
        appends,
        real_time_kernel: kernel_type == "realtime",
        ..Fragment::default()
    })
}
