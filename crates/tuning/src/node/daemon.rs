//! Hands the plug-ins that hostel lacks to TuneD, where the machine has it.
//!
//! TuneD gets one flat profile with everything expanded, so the two never set the same thing.

use std::io;

use hostel_tuned::{Rendered, Section};

use super::apply::Wanted;
use super::report::SettingOutcome;
use super::system::{Kernel, System};

pub(super) const PROFILE: &str = "hostel";
/// TuneD 2.23 moved its profiles.
const FILES: [&str; 2] = [
    "/etc/tuned/hostel/tuned.conf",
    "/etc/tuned/profiles/hostel/tuned.conf",
];
const ACTIVE: &str = "/etc/tuned/active_profile";
/// The profile that was active before. Like TuneD's own choice, it lasts through reboots.
const DISPLACED: &str = "/etc/tuned/hostel/displaced_profile";

pub(super) fn apply(
    system: &dyn System,
    settings: &[Wanted],
    rendered: &Rendered,
) -> Vec<SettingOutcome> {
    let has_tuned = system.kernel() == Kernel::Own
        && system
            .find("/usr/*bin/tuned-adm")
            .iter()
            .any(|path| system.read(path).is_ok());
    let outcome = if !has_tuned {
        SettingOutcome::refused("this plug-in needs TuneD, which the node does not have")
    } else if settings.is_empty() {
        withdraw(system).unwrap_or_else(|error| {
            tracing::warn!("cannot give TuneD its earlier profile back: {error}")
        });
        SettingOutcome::APPLIED
    } else {
        match activate(system, &flat_profile(settings, rendered)) {
            Err(error) => {
                SettingOutcome::refused(format!("TuneD did not take the profile: {error}"))
            }
            Ok(()) => match system.run(&["tuned-adm", "verify", "--ignore-missing"]) {
                Ok(_) => SettingOutcome::applied("by TuneD"),
                Err(_) => SettingOutcome::refused(
                    "TuneD has it, but some of its settings did not take effect; its log says which",
                ),
            },
        }
    };
    vec![outcome; settings.len()]
}

fn activate(system: &dyn System, text: &str) -> io::Result<()> {
    let active = system.read(ACTIVE).unwrap_or_default();
    let is_active = active.trim() == PROFILE;
    if is_active
        && FILES
            .iter()
            .all(|file| system.read(file).is_ok_and(|held| held == text))
    {
        return Ok(());
    }
    if !is_active {
        system.store(DISPLACED, Some(active.trim()))?;
    }
    FILES
        .iter()
        .try_for_each(|file| system.store(file, Some(text)))?;
    // Without the files, the next reconcile tries again.
    let undo = |error| {
        FILES
            .iter()
            .try_for_each(|file| system.store(file, None))
            .and(Err(error))
    };
    system
        .run(&["tuned-adm", "profile", PROFILE])
        .map(drop)
        .or_else(undo)
}

fn withdraw(system: &dyn System) -> io::Result<()> {
    let Ok(displaced) = system.read(DISPLACED) else {
        return Ok(());
    };
    let mut command = vec![
        "tuned-adm",
        if displaced.is_empty() {
            "off"
        } else {
            "profile"
        },
    ];
    command.extend(displaced.split_whitespace());
    system.run(&command)?;
    FILES
        .iter()
        .chain([&DISPLACED])
        .try_for_each(|file| system.store(file, None))
}

fn flat_profile(settings: &[Wanted], rendered: &Rendered) -> String {
    // TuneD is not to expand anything a second time, or to read a value's lines as keys.
    let line = |key: &str, value: &str| {
        format!(
            "{key}={}\n",
            value
                .trim()
                .replace("${", "\\${")
                .replace(['\n', '\r'], "\n  ")
        )
    };
    let mut text = "[main]\nsummary=Written by hostel from this node's Profile\n".to_owned();
    // Scripts get the variables in their environment.
    if settings.iter().any(|wanted| wanted.plugin() == "script") {
        text += "\n[variables]\n";
        text.extend(
            rendered
                .variables
                .iter()
                .filter(|(_, value)| !value.contains("${"))
                .map(|(name, value)| line(name, value)),
        );
    }
    let mut open: Option<&Section> = None;
    for (index, wanted) in settings.iter().enumerate() {
        // A section holds only one script.
        if wanted.plugin() == "script"
            || open.is_none_or(|section| section.name != wanted.section.name)
        {
            open = Some(wanted.section);
            text += &format!("\n[section_{index}]\n{}", line("type", wanted.plugin()));
            text.extend(
                wanted
                    .section
                    .controls
                    .iter()
                    .filter_map(|control| Some(line(&control.name, control.value.as_ref().ok()?))),
            );
        }
        text += &line(wanted.name(), wanted.value);
    }
    text
}
