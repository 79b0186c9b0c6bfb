//! Evaluates the node's profile and hands each setting to whatever can apply it.

use hostel_api::tuned::ProfileSpec;
use hostel_tuned::{Fact, Profiles, Rendered, Section, Setting, render, split_arguments};
use indexmap::IndexMap;

use super::report::{Outcome, SettingOutcome, Tuned};
use super::system::{Kernel, System};
use super::{daemon, kernel_files, modules};
use crate::catalog::Catalog;

pub(super) const SHARED: &str = "it is host-wide, and this node shares its host's kernel";

/// A setting whose value is known, and which the node is allowed to try.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub section: &'a Section,
    pub setting: &'a Setting,
    pub value: &'a str,
}

impl Wanted<'_> {
    pub fn plugin(&self) -> &str {
        &self.section.plugin
    }

    pub fn name(&self) -> &str {
        &self.setting.name
    }
}

pub(super) fn tune(system: &dyn System, spec: &ProfileSpec) -> Outcome {
    let profiles: Profiles = spec
        .profile
        .iter()
        .map(|profile| (profile.name.clone(), profile.data.clone()))
        .collect();
    let node = |fact: &Fact| match fact {
        Fact::Provider => spec.config.provider_name.clone().into(),
        // hostel's own output is no stock profile.
        Fact::Profile(name) if name == daemon::PROFILE => None.into(),
        _ => system.ask(fact),
    };
    let rendered = render(&spec.config.tuned_profile, &profiles, &node)
        .map_err(|problem| problem.to_string())?;
    if !rendered.unseen.is_empty() {
        return Err(format!(
            "this node cannot evaluate the profile without {}",
            rendered.unseen
        ));
    }

    let mut tuned = Tuned::default();
    let mut report = |section: &Section, setting: &Setting, outcome| {
        let value = setting.value.as_ref().unwrap_or(&setting.written);
        tuned.report(
            &section.plugin,
            &setting.name,
            value,
            outcome,
            !Catalog::is_built_in(&profiles, &setting.at.profile),
        );
    };
    let (mut files, mut options, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for (section, setting) in last_words(&rendered) {
        let group = match section.plugin.as_str() {
            "sysctl" | "sysfs" => &mut files,
            "vm" if kernel_files::is_vm_setting(&setting.name) => &mut files,
            "modules" => &mut options,
            _ => &mut others,
        };
        match admit(system, section, setting) {
            Ok(value) => group.push(Wanted {
                section,
                setting,
                value,
            }),
            Err(why) => report(section, setting, SettingOutcome::refused(why)),
        }
    }
    let system_wins = spec
        .config
        .tuned_config
        .as_ref()
        .and_then(|config| config.reapply_sysctl)
        .unwrap_or(true);
    // Modules first: loading one may be what makes a sysctl exist.
    let option_fates = modules::apply(system, &options);
    let file_fates = kernel_files::apply(system, &files, system_wins)
        .map_err(|error| format!("cannot keep the original settings: {error}"))?;
    let other_fates = daemon::apply(system, &others, &rendered);
    for (wanted, outcome) in [files, options, others]
        .concat()
        .iter()
        .zip([file_fates, option_fates, other_fates].concat())
    {
        report(wanted.section, wanted.setting, outcome);
    }
    check_kernel_arguments(system, &rendered, &mut tuned);
    Ok(tuned)
}

/// Where two sections of a plug-in without devices set the same thing, the later one counts.
fn last_words(rendered: &Rendered) -> Vec<(&Section, &Setting)> {
    let mut last = IndexMap::new();
    for section in &rendered.sections {
        let is_global = ["sysctl", "sysfs", "vm", "modules"].contains(&section.plugin.as_str());
        for (index, setting) in section.settings.iter().enumerate() {
            let instance = (!is_global).then_some((&section.name, index));
            last.insert(
                (&section.plugin, &setting.name, instance),
                (section, setting),
            );
        }
    }
    last.into_values().collect()
}

fn admit<'a>(
    system: &dyn System,
    section: &Section,
    setting: &'a Setting,
) -> Result<&'a str, String> {
    let mut unknown = section
        .controls
        .iter()
        .chain([setting])
        .filter_map(|setting| setting.value.as_ref().err());
    if let Some(needs) = unknown.next() {
        return Err(format!("it needs {needs}, which this node cannot provide"));
    }
    if section.plugin == "bootloader" {
        return Err("of the boot loader's settings, only cmdline is supported".to_owned());
    }
    if system.kernel() == Kernel::Shared && section.plugin != "sysctl" {
        return Err(SHARED.to_owned());
    }
    Ok(setting.value.as_deref().unwrap_or_default())
}

fn check_kernel_arguments(system: &dyn System, rendered: &Rendered, tuned: &mut Tuned) {
    let line = match rendered.kernel_line.text() {
        Ok(line) => line,
        Err(needs) => {
            let outcome = SettingOutcome::refused(format!(
                "it needs {needs}, which this node cannot provide"
            ));
            return tuned.report(
                "bootloader",
                "cmdline",
                &rendered.kernel_line.outline(),
                outcome,
                true,
            );
        }
    };
    tuned.kernel_line = Some(line.to_owned());
    let booted = split_arguments(&system.read("/proc/cmdline").unwrap_or_default());
    for argument in split_arguments(line) {
        let outcome = match system.kernel() {
            _ if !booted.contains(&argument) => {
                SettingOutcome::awaiting_reboot("the node did not boot with it")
            }
            Kernel::Own => SettingOutcome::APPLIED,
            Kernel::Shared => SettingOutcome::applied(
                "it is in the node's /proc/cmdline, but the host's kernel does not act on it",
            ),
            Kernel::Simulated => SettingOutcome::applied("simulated"),
        };
        tuned.report("bootloader", "cmdline", &argument, outcome, true);
    }
}
