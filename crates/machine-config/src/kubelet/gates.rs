//! The feature gates of each kubelet that hostel can fetch.

use serde_json::Value;

use super::Fault;

/// A line for each gate: its name, and then `STAGE=DEFAULT` or `-` for each of [`MINORS`]. The
/// differential test compares it with what the kubelets report.
const TABLE: &str = include_str!("gates.txt");
const MINORS: [u32; 3] = [32, 33, 34];

/// The gates of one kubelet, under the user's `featureGates`.
pub(super) struct Gates<'a> {
    /// `None` for a version that the table does not have.
    column: Option<usize>,
    chosen: &'a Value,
}

impl<'a> Gates<'a> {
    pub fn new(minor: u32, chosen: &'a Value) -> Self {
        let column = MINORS.iter().position(|known| *known == minor);
        Self { column, chosen }
    }

    /// Whether hostel knows this version's kubelet.
    pub fn are_known(&self) -> bool {
        self.column.is_some()
    }

    fn stage_and_default(&self, gate: &str) -> Option<(&'static str, bool)> {
        let row = |line: &'static str| line.strip_prefix(gate)?.strip_prefix(' ');
        let cell = TABLE.lines().find_map(row)?.split(' ').nth(self.column?)?;
        let (stage, default) = cell.split_once('=')?;
        Some((stage, default == "on"))
    }

    /// False for a gate that this kubelet does not have, since gates go when they are on for good.
    pub fn is_off(&self, gate: &str) -> bool {
        let Some((stage, default)) = self.stage_and_default(gate) else {
            return false;
        };
        let of_stage = match stage {
            "alpha" => self.chosen["AllAlpha"].as_bool(),
            "beta" => self.chosen["AllBeta"].as_bool(),
            _ => None,
        };
        !self.chosen[gate].as_bool().or(of_stage).unwrap_or(default)
    }

    pub fn check(&self) -> Result<(), Fault> {
        let chosen = self.chosen.as_object().filter(|_| self.are_known());
        for (gate, value) in chosen.into_iter().flatten() {
            let problem = match self.stage_and_default(gate) {
                None => "is not a feature gate of this Kubernetes version; correct or remove it",
                Some(("locked", default)) if *value != default => {
                    "cannot be changed in this Kubernetes version; remove it"
                }
                Some(_) => continue,
            };
            return Err(Fault::at(format!("featureGates.{gate:.100}"), problem));
        }
        Ok(())
    }
}
