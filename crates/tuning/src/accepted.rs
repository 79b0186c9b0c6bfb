//! Tuning that has passed every check that needs no node.

use std::collections::BTreeSet;

use hostel_tuned::{Problem, Rendered, boot_inputs, render};
use serde::{Deserialize, Serialize};

use crate::catalog::{self, Catalog, NamedTuned};
use crate::performance::Performance;
use crate::source::Source;
use crate::target::Target;
use crate::{Invalid, arguments};

const PLUGINS: &str = "acpi amd_x3d audio bootloader cpu disk eeepc_she irq irqbalance kthread modules mounts net rtentsk \
    scheduler script scsi_host selinux service sysctl sysfs systemd uncore usb video vm";
/// Those beside `cmdline*`.
const BOOTLOADER_OPTIONS: &str = "grub2_cfg_file initrd_add_dir initrd_add_img initrd_dst_img initrd_remove_dir skip_grub_config";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Accepted {
    /// The user's, and the PerformanceProfile's.
    pub tuneds: Vec<NamedTuned>,
    pub performance: Option<Performance>,
    /// What is allowed but probably not meant.
    pub notes: Vec<String>,
}

impl Accepted {
    /// Checks what can be checked without following includes. `copy` names the ConfigMap of the
    /// PerformanceProfile.
    pub fn assemble(
        source: Source,
        copy: &str,
        target: &Target,
        earlier: Option<&Self>,
    ) -> Result<Self, Invalid> {
        let Source {
            mut tuneds,
            performance,
            mut notes,
        } = source;
        let earlier = earlier.and_then(|earlier| earlier.performance.as_ref());
        let performance = performance
            .map(|profile| Performance::new(&profile, copy, target, earlier))
            .transpose()?;
        if let Some(performance) = &performance {
            tuneds.push(performance.tuned.clone());
            notes.extend(performance.notes.iter().cloned());
        }
        catalog::check(&tuneds)?;
        tuneds.sort_by(|a, b| a.name.cmp(&b.name));
        tuneds.dedup();
        Ok(Self {
            tuneds,
            performance,
            notes,
        })
    }

    /// [`Accepted::assemble`], and then evaluates every profile that a rule names.
    pub fn new(
        source: Source,
        copy: &str,
        target: &Target,
        earlier: Option<&Self>,
    ) -> Result<Self, Invalid> {
        let mut accepted = Self::assemble(source, copy, target, earlier)?;
        let catalog = Catalog::new(&accepted.tuneds);
        let overrides = |name: &String| hostel_tuned::is_built_in(name);
        let has_effect =
            catalog.own_rules().next().is_some() || catalog.profiles.keys().any(overrides);
        if !has_effect && !accepted.tuneds.is_empty() {
            return Err(Invalid::Whole(
                "no Tuned has a rule in spec.recommend, so no node would get a profile; add one, \
                 or, to remove the tuning, take its ConfigMaps out of spec.tuningConfig"
                    .to_owned(),
            ));
        }
        let named = catalog.own_rules().chain(catalog.reachable_rules());
        for profile in named.map(|rule| &rule.profile).collect::<BTreeSet<_>>() {
            let rendered = render(profile, &catalog.profiles, &target.hardware)?;
            arguments::computed(&rendered.kernel_line)?;
            if let Some(problem) = misspellings(&rendered).into_iter().next() {
                return Err(problem.into());
            }
            accepted.notes.extend(warnings(&rendered));
        }
        // A profile that another one builds on does its work without winning.
        let is_included = |name: &str| {
            catalog.profiles.values().any(|text| {
                text.lines()
                    .any(|line| line.contains("include") && line.contains(name))
            })
        };
        for rule in catalog.own_rules().filter(|rule| {
            !catalog
                .reachable_rules()
                .any(|other| other.profile == rule.profile)
        }) {
            if !is_included(&rule.profile) {
                let (profile, priority, winner) =
                    (&rule.profile, rule.priority, catalog.pool_profile());
                accepted.notes.push(format!("no node gets profile {profile:?} (priority {priority}): {winner:?} comes first and fits all"));
            }
        }
        accepted.notes.sort();
        accepted.notes.dedup();
        accepted.notes.truncate(20);
        Ok(accepted)
    }

    /// Whether the two differ only in what is applied to running nodes.
    pub fn boots_like(&self, other: &Self) -> bool {
        let inputs = |accepted: &Self| {
            let catalog = Catalog::new(&accepted.tuneds);
            let profiles: Vec<_> = (catalog.profiles.iter())
                .map(|(name, text)| (name.clone(), boot_inputs(name, text)))
                .collect();
            let generated = accepted.performance.as_ref().map(|it| it.generated.clone());
            (catalog.pool_profile().to_owned(), profiles, generated)
        };
        inputs(self) == inputs(other)
    }
}

/// Names that TuneD does not know. It would skip them, and nodes would lose what they stood for.
fn misspellings(rendered: &Rendered) -> Vec<Problem> {
    let lists = |names: &str, name: &str| names.split(' ').any(|known| known == name);
    let mut problems = Vec::new();
    for section in &rendered.sections {
        let found = if !lists(PLUGINS, &section.plugin) {
            let message = format!("TuneD has no plug-in {:?}", section.plugin);
            section.settings.first().map(|first| (first, message))
        } else if section.plugin == "bootloader" {
            let mut settings = section.settings.iter();
            let unknown = settings.find(|it| !lists(BOOTLOADER_OPTIONS, &it.name));
            unknown.map(|it| (it, format!("[bootloader] has no option {:?}", it.name)))
        } else {
            None
        };
        problems.extend(found.map(|(setting, message)| Problem {
            at: setting.at.clone(),
            message: crate::text::printable(&format!("{message}; correct or remove it"), 400),
        }));
    }
    problems
}

/// What TuneD would pass over in silence or with a line in its log.
pub(crate) fn warnings(rendered: &Rendered) -> Vec<String> {
    let mut warnings: Vec<String> = rendered.warnings.iter().map(ToString::to_string).collect();
    warnings.extend(misspellings(rendered).iter().map(ToString::to_string));
    for section in &rendered.sections {
        for setting in section.settings.iter().filter(|setting| {
            setting
                .value
                .as_ref()
                .is_ok_and(|value| value.contains("${"))
        }) {
            warnings.push(format!(
                "{}: {:?} refers to something that is not defined",
                setting.at, setting.name
            ));
        }
    }
    warnings
        .iter()
        .map(|warning| crate::text::printable(warning, 400))
        .collect()
}
