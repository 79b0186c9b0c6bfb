//! The `modules` plug-in: options for kernel modules.

use super::apply::Wanted;
use super::kernel_files::same;
use super::report::SettingOutcome;
use super::system::{Kernel, System};

pub(super) const OPTIONS_FILE: &str = "/etc/modprobe.d/hostel-tuning.conf";

struct Module<'a> {
    name: &'a str,
    options: &'a str,
    /// `+r`: unload and load it, so that the options count at once.
    reload: bool,
}

impl<'a> Module<'a> {
    fn parse(wanted: &'a Wanted) -> Option<Self> {
        let name = wanted.name();
        let (options, reload) = wanted
            .value
            .strip_prefix("+r")
            .map_or((wanted.value, false), |rest| {
                (rest.trim_start_matches([' ', ',']), true)
            });
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        // A second line would be a command of modprobe's.
        (is_name && !options.contains(|c: char| c.is_control() || c == '\\')).then_some(Self {
            name,
            options,
            reload,
        })
    }

    fn directory(&self) -> String {
        format!("/sys/module/{}", self.name.replace('-', "_"))
    }

    /// The first option that the loaded module has otherwise. Not every option is shown.
    fn lagging(&self, system: &dyn System) -> Option<String> {
        self.options.split_whitespace().find_map(|option| {
            let (key, value) = option.split_once('=').unwrap_or((option, "1"));
            if key.contains('/') {
                return None;
            }
            let now = system
                .read(&format!("{}/parameters/{key}", self.directory()))
                .ok()?;
            (!same(&now, value)).then(|| format!("the loaded module has {key}={}", now.trim()))
        })
    }

    fn bring_about(&self, system: &dyn System, options_changed: bool) -> SettingOutcome {
        if system.kernel() == Kernel::Simulated {
            return SettingOutcome::applied("simulated");
        }
        let is_loaded = || !system.list(&self.directory()).is_empty();
        if self.reload && (options_changed || !is_loaded()) {
            // One that is in use stays, and is found lagging below.
            let _ = system.run(&["modprobe", "-r", self.name]);
            if let Err(error) = system.run(&["modprobe", self.name]) {
                return SettingOutcome::refused(format!("cannot load it: {error}"));
            }
        }
        if !is_loaded() {
            return SettingOutcome::applied(
                "the module is not loaded, and gets the options when it is",
            );
        }
        self.lagging(system)
            .map_or(SettingOutcome::APPLIED, SettingOutcome::awaiting_reboot)
    }
}

pub(super) fn apply(system: &dyn System, settings: &[Wanted]) -> Vec<SettingOutcome> {
    let modules: Vec<_> = settings.iter().map(Module::parse).collect();
    let line = |module: &Module| {
        (!module.options.is_empty())
            .then(|| format!("options {} {}\n", module.name, module.options))
    };
    let text: String = modules.iter().flatten().filter_map(line).collect();
    let before = system.read(OPTIONS_FILE).unwrap_or_default();
    let stored = if text == before {
        Ok(())
    } else {
        system.store(
            OPTIONS_FILE,
            Some(text.as_str()).filter(|text| !text.is_empty()),
        )
    };
    let outcome = |module: &Option<Module>| match (module, &stored) {
        (None, _) => {
            SettingOutcome::refused("expected a module's name, and its options on one line")
        }
        (_, Err(error)) => SettingOutcome::refused(format!("cannot write {OPTIONS_FILE}: {error}")),
        (Some(module), Ok(())) => module.bring_about(
            system,
            line(module).is_some_and(|line| !before.contains(&line)),
        ),
    };
    modules.iter().map(outcome).collect()
}
