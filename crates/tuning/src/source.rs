//! The objects of `spec.tuningConfig`, decoded.

use hostel_api::manifest::{self, Document};
use hostel_api::performance::{self, PerformanceProfile};
use hostel_api::tuned::Tuned;
use kube::{Resource, ResourceExt};

use crate::Invalid;
use crate::catalog::NamedTuned;

/// The key of a ConfigMap that holds tuning.
pub(crate) const KEY: &str = "tuning";
/// All of a pool's tuning is copied into each node's Profile, and into one ConfigMap.
const MAX_BYTES: usize = 256 * 1024;
const DEFERRED: &str = "tuned.openshift.io/deferred";

#[derive(Debug, Default)]
pub(crate) struct Source {
    pub tuneds: Vec<NamedTuned>,
    pub performance: Option<PerformanceProfile>,
    /// What was asked for and has no effect.
    pub notes: Vec<String>,
}

/// Documents within [`MAX_BYTES`]. They are measured as they come, since aliases can make each huge.
#[derive(Default)]
pub(crate) struct Documents {
    all: Vec<Document>,
    bytes: usize,
}

impl Documents {
    pub fn add(&mut self, documents: Vec<Document>) -> Result<(), Invalid> {
        let sizes = documents.iter().map(|it| it.value.to_string().len());
        self.bytes += sizes.sum::<usize>();
        if self.bytes > MAX_BYTES {
            return Err(Invalid::Whole(format!(
                "the tuning takes {} bytes; the limit is {MAX_BYTES}",
                self.bytes
            )));
        }
        self.all.extend(documents);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

impl Source {
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, Invalid> {
        let mut documents = Documents::default();
        for text in texts {
            documents.add(manifest::parse("spec.tuningConfig", text.as_bytes())?)?;
        }
        Self::decode(&documents)
    }

    pub fn decode(documents: &Documents) -> Result<Self, Invalid> {
        let mut source = Self::default();
        for document in &documents.all {
            match (document.api_version(), document.kind()) {
                (version, "Tuned") if version == Tuned::api_version(&()) => {
                    source.add(document.decode()?)
                }
                (version, performance::KIND) if PerformanceProfile::is_version(version) => {
                    if source
                        .performance
                        .replace(PerformanceProfile::read(document)?)
                        .is_some()
                    {
                        return Err(document
                            .error("a pool can have only one PerformanceProfile")
                            .into());
                    }
                }
                _ => {
                    let wanted = "expected a tuned.openshift.io/v1 Tuned or a performance.openshift.io/v2 PerformanceProfile";
                    return Err(document.error(wanted).into());
                }
            }
        }
        Ok(source)
    }

    fn add(&mut self, mut tuned: Tuned) {
        let name = tuned.name_any();
        let state = tuned.spec.management_state.take();
        let operands = || {
            tuned
                .spec
                .recommend
                .iter()
                .filter_map(|rule| rule.operand.as_ref())
        };
        let ignored = [
            (
                DEFERRED,
                tuned
                    .annotations()
                    .get(DEFERRED)
                    .is_some_and(|when| when != "never"),
            ),
            (
                "managementState",
                matches!(state.as_deref(), Some("Unmanaged" | "Removed")),
            ),
            (
                "operand.debug",
                operands().any(|operand| operand.debug == Some(true)),
            ),
            (
                "operand.verbosity",
                operands().any(|operand| operand.verbosity.is_some_and(|level| level > 0)),
            ),
        ];
        let set = ignored.into_iter().filter(|(_, is_set)| *is_set);
        self.notes
            .extend(set.map(|(field, _)| format!("Tuned {name:?}: {field} has no effect")));
        self.tuneds.push(NamedTuned {
            name,
            spec: tuned.spec,
        });
    }
}
