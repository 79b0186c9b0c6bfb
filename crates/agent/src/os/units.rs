//! What systemd has to be told about the pool's units. Their files and links come with the payload's others.

use std::collections::BTreeMap;

use hostel_linux::{Result, program::call};
use hostel_machine_config::UnitState;

use super::has_systemd;

type Units = BTreeMap<String, UnitState>;

/// A template has no instance of its own to start or stop.
fn is_template(name: &str) -> bool {
    name.contains("@.")
}

/// Before the files change: ends what the pool no longer has in this form.
pub(super) async fn release(old: &Units, new: &Units, live: bool) {
    for (name, unit) in old
        .iter()
        .filter(|(name, unit)| has_systemd() && new.get(*name) != Some(unit))
    {
        if live && unit.has_contents && !is_template(name) {
            tolerate(call(&["systemctl", "stop", "--", name]).await);
        }
        let is_let_go = new.get(name).is_none_or(|it| it.enabled.is_none());
        if is_let_go && !unit.has_contents && !unit.masked && unit.enabled.is_some() {
            tolerate(call(&["systemctl", "preset", "--", name]).await);
        }
    }
}

/// After the files have changed.
pub(super) async fn take_up(units: &Units, live: bool) -> Result<()> {
    if !has_systemd() {
        return Ok(());
    }
    call(&["systemctl", "daemon-reload"]).await?;
    for (name, unit) in units {
        let Some(enabled) = unit.enabled else {
            continue;
        };
        let [link, run] = if enabled {
            ["enable", "start"]
        } else {
            ["disable", "stop"]
        };
        let links = (!unit.has_contents && !unit.masked).then_some(link);
        for verb in links
            .into_iter()
            .chain((live && !is_template(name)).then_some(run))
        {
            let outcome = call(&["systemctl", "--no-block", verb, "--", name]).await;
            match enabled {
                true => drop(outcome?),
                false => tolerate(outcome),
            }
        }
    }
    Ok(())
}

/// A unit that is to be off may not be on the machine at all.
fn tolerate(outcome: Result<String>) {
    if let Err(error) = outcome {
        tracing::info!("{error}");
    }
}
