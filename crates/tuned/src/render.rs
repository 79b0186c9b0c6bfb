//! From merged profiles to the settings that a node should have.

use std::collections::BTreeMap;

use crate::cmdline::{KernelLine, is_cmdline_key, unquote};
use crate::expand::{Expander, Stop, is_word};
use crate::facts::{Fact, Needs, Node};
use crate::ini::{self, Entry, Keys};
use crate::load::{Profiles, Unit, load};
use crate::problem::{Location, Problem, quote};

/// What a profile comes to on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rendered {
    pub kernel_line: KernelLine,
    /// The sections that apply, or may, in the order in which to apply them.
    pub sections: Vec<Section>,
    /// The variables whose values are known.
    pub variables: Vec<(String, String)>,
    /// What is needed to learn of further settings, which are in profiles that could not be seen.
    pub unseen: Needs,
    /// What TuneD would log and pass over.
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub name: String,
    pub plugin: String,
    /// `devices` and the like, for a plug-in that works device by device.
    pub controls: Vec<Setting>,
    pub settings: Vec<Setting>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub name: String,
    pub value: Result<String, Needs>,
    /// The value before expansion.
    pub written: String,
    pub at: Location,
}

impl Rendered {
    /// Each sysctl's last word.
    pub fn sysctls(&self) -> BTreeMap<&str, &Setting> {
        let sections = self
            .sections
            .iter()
            .filter(|section| section.plugin == "sysctl");
        sections
            .flat_map(|section| &section.settings)
            .map(|setting| (&*setting.name, setting))
            .collect()
    }

    /// Every fact that some result is waiting for.
    pub fn needs(&self) -> Needs {
        let mut needs = self.unseen.clone();
        let settings = self
            .sections
            .iter()
            .flat_map(|section| section.controls.iter().chain(&section.settings));
        for more in settings
            .filter_map(|setting| setting.value.as_ref().err())
            .chain(self.kernel_line.text().err())
        {
            needs.add(more);
        }
        needs
    }
}

/// Evaluates the profiles in `names`, which spaces separate, for `node`.
pub fn render(names: &str, custom: &Profiles, node: &dyn Node) -> Result<Rendered, Problem> {
    let on = &mut Expander::new(node);
    let mut merged = load(names, custom, on)?;
    if let Some(variables) = merged.units.shift_remove("variables") {
        define_variables(&variables.keys, on)?;
    }
    let mut units = Vec::new();
    for (name, unit) in merged.units.iter().filter(|(_, unit)| unit.enabled) {
        if let Some(doubts) = applies(unit, on)? {
            units.push((priority(unit)?, name, unit, doubts));
        }
    }
    units.sort_by_key(|(priority, ..)| *priority);

    // Of several bootloader sections, the last that has a command line decides.
    let mut bootloader = (&Keys::new(), merged.unseen.clone());
    let mut sections = Vec::new();
    for (_, name, unit, doubts) in &units {
        if unit.plugin == "bootloader" && KernelLine::is_set_by(&unit.keys)? {
            bootloader = (&unit.keys, format!("{}{doubts}", merged.unseen));
        }
        sections.push(section(name, unit, doubts, on)?);
    }
    let kernel_line = KernelLine::evaluate(bootloader.0, &bootloader.1, on)?;
    let known = on
        .variables
        .iter()
        .filter(|(_, value)| on.needs(value).is_empty());
    Ok(Rendered {
        kernel_line,
        sections,
        variables: known
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect(),
        unseen: on.needs(&merged.unseen),
        warnings: std::mem::take(&mut on.warnings),
    })
}

fn define_variables(keys: &Keys, on: &mut Expander) -> Result<(), Problem> {
    for (name, entry) in keys {
        if name != "include" {
            define(name, entry, on)?;
        } else if on.needs(&entry.text).is_empty() {
            include_variables(entry, on)?;
        }
    }
    Ok(())
}

fn define(name: &str, entry: &Entry, on: &mut Expander) -> Result<(), Problem> {
    if name.chars().all(is_word) {
        let value = on.expand(&entry.text, &entry.at)?;
        on.variables.insert(name.to_owned(), value);
    } else {
        on.warnings.push(
            entry
                .at
                .problem(format!("{} cannot be a variable's name", quote(name))),
        );
    }
    Ok(())
}

fn include_variables(include: &Entry, on: &mut Expander) -> Result<(), Problem> {
    let file = Fact::File(include.text.clone());
    match on.ask(file.clone()) {
        Ok(Some(text)) => {
            // The message would quote the file, which may be any file of the node.
            let keys = ini::parse_variables(&include.text, &text).map_err(|problem| {
                include.at.problem(format!(
                    "line {} of {file} is not `name=value`",
                    problem.at.line
                ))
            })?;
            keys.iter()
                .try_for_each(|(name, entry)| define(name, entry, on))?;
        }
        Ok(None) => on
            .warnings
            .push(include.at.problem(format!("there is no {file}"))),
        Err(_) => {
            // The file may define any variable, or define one again.
            on.leave_to_node(&file, &include.at)?;
            let hole = on.hole_for(file);
            on.unseen = Some(hole);
            on.variables
                .values_mut()
                .for_each(|value| *value = hole.into());
        }
    }
    Ok(())
}

/// `None` if the section is not for this node; otherwise holes for what might still rule it out.
fn applies(unit: &Unit, on: &mut Expander) -> Result<Option<String>, Problem> {
    let mut doubts = String::new();
    for (control, fact) in [
        ("cpuinfo_regex", Fact::CpuInfo),
        ("uname_regex", Fact::Uname),
    ] {
        let Some(entry) = unit.controls.get(control) else {
            continue;
        };
        let pattern = on.expand(&entry.text, &entry.at)?;
        if !on.needs(&pattern).is_empty() {
            doubts.push_str(&pattern);
            continue;
        }
        let found = on
            .regex(&pattern, true)
            .and_then(|regex| Ok(regex.is_match(&on.ask(fact)?.unwrap_or_default())));
        match found {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(Stop::Needs(fact)) => doubts.push(on.hole_for(fact)),
            Err(Stop::Failed(why) | Stop::Fatal(why)) => return Err(entry.at.problem(why)),
        }
    }
    Ok(Some(doubts))
}

fn priority(unit: &Unit) -> Result<i64, Problem> {
    let Some(entry) = unit.controls.get("priority") else {
        return Ok(0);
    };
    let refusal = |_| {
        entry.at.problem(format!(
            "priority {} is not a whole number",
            quote(&entry.text)
        ))
    };
    entry.text.parse().map_err(refusal)
}

fn section(name: &str, unit: &Unit, doubts: &str, on: &mut Expander) -> Result<Section, Problem> {
    let doubts = on.needs(doubts);
    let plugin = unit.plugin.as_str();
    let mut setting = |(key, entry): (&String, &Entry)| {
        let written = if plugin == "sysctl" {
            unquote(&entry.text)
        } else {
            &entry.text
        };
        let value = on.expand(written, &entry.at)?;
        let mut needs = on.needs(&value);
        needs.add(&doubts);
        let mut name = key.clone();
        if ["sysfs", "modules"].contains(&plugin) {
            let expanded = on.expand(key, &entry.at)?;
            match on.needs(&expanded) {
                more if more.is_empty() => name = expanded,
                more => needs.add(&more),
            }
        }
        let value = if needs.is_empty() {
            Ok(value)
        } else {
            Err(needs)
        };
        Ok(Setting {
            name,
            value,
            written: on.spell(written),
            at: entry.at.clone(),
        })
    };
    let script = "script".to_owned();
    let keys = unit
        .keys
        .iter()
        .filter(|(key, _)| plugin != "bootloader" || !is_cmdline_key(key));
    let keys = keys.chain(unit.scripts.iter().map(|entry| (&script, entry)));
    let decided = ["priority", "cpuinfo_regex", "uname_regex"];
    let controls = unit
        .controls
        .iter()
        .filter(|(key, _)| !decided.contains(&key.as_str()));
    Ok(Section {
        name: name.to_owned(),
        plugin: plugin.to_owned(),
        controls: controls.map(&mut setting).collect::<Result<_, Problem>>()?,
        settings: keys.map(&mut setting).collect::<Result<_, Problem>>()?,
    })
}
