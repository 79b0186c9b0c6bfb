//! What may become a pool's kernel arguments.

use std::collections::BTreeSet;

use hostel_tuned::{KernelLine, Location, Problem, command_lines, split_arguments};

/// Node annotation: the command line that the node's profile comes to there.
pub(crate) const REPORTED_LINE: &str = "tuned.openshift.io/bootcmdline";
/// Profile annotation, which the node repeats on itself to say what it reports on.
pub(crate) const EDITION: &str = "tuned.openshift.io/bootcmdline-deps";

/// More than any architecture's kernel takes.
const MAX_BYTES: usize = 4096;

/// Beginnings of the arguments that decide what a machine runs or whom it trusts. One node must
/// not be able to choose those for the others.
const PRIVILEGED: &str = "init= rdinit= root initrd rd. ignition. coreos. ostree= ds= cloud-config-url= \
    systemd.run systemd.unit systemd.wants systemd.mask systemd.setenv systemd.set_credential systemd.debug_shell \
    systemd.mount_extra selinux= enforcing= apparmor= security= lsm= lockdown= module.sig_enforce fips= \
    sysctl. ip= nameserver= netconsole= kgdb ld_ --";

fn split_checked(line: &str) -> Result<Vec<String>, String> {
    if line.len() > MAX_BYTES {
        return Err(format!(
            "the kernel arguments take more than {MAX_BYTES} bytes"
        ));
    }
    if line.matches('"').count() % 2 == 1 {
        return Err("a double quote in the kernel arguments is not closed".to_owned());
    }
    let arguments = split_arguments(line);
    if arguments
        .iter()
        .any(|argument| argument.contains(|c: char| c.is_control() || !c.is_ascii()))
    {
        return Err("kernel arguments must be printable ASCII".to_owned());
    }
    match line.split_once("${") {
        Some((_, rest)) => {
            let name =
                crate::text::printable(rest.split_inclusive('}').next().unwrap_or_default(), 80);
            Err(format!(
                "${{{name} in the kernel arguments is not a defined variable or a valid call"
            ))
        }
        None => Ok(arguments),
    }
}

/// The arguments of a line that is whole, or `None` if only a node can complete it.
pub(crate) fn computed(line: &KernelLine) -> Result<Option<Vec<String>>, Problem> {
    let arguments = split_checked(&line.outline()).map_err(|message| {
        // The line is expanded as a whole, so the key at fault is the one that fails in the same way.
        let culprit = line
            .sources()
            .iter()
            .find(|(_, text)| split_checked(text).as_ref() == Err(&message));
        let at = culprit.or(line.sources().last()).map(|(at, _)| at.clone());
        Problem {
            at: at.unwrap_or(Location {
                profile: String::new(),
                line: 0,
            }),
            message,
        }
    })?;
    Ok(line.text().is_ok().then_some(arguments))
}

/// The arguments that the user spelled out: in `line`, or in a profile that only a node can include.
pub(crate) fn written<'a>(
    line: &KernelLine,
    profiles: impl Iterator<Item = (&'a String, &'a String)>,
) -> BTreeSet<String> {
    let sources = line.sources().iter().map(|(_, text)| text.clone());
    let others = profiles.flat_map(|(name, text)| command_lines(name, text));
    (sources.chain(others))
        .filter(|text| !text.starts_with('-'))
        .flat_map(|text| split_arguments(text.trim_start_matches('+')))
        .collect()
}

/// The arguments of a node's report, if `expected` could have led to it.
pub(crate) fn reported(
    expected: &KernelLine,
    written: &BTreeSet<String>,
    report: &str,
) -> Result<Vec<String>, String> {
    let arguments = split_checked(report)?;
    if !expected.admits(report) {
        return Err("it does not fit the profile's cmdline".to_owned());
    }
    match arguments
        .iter()
        .find(|argument| is_privileged(argument) && !written.contains(*argument))
    {
        Some(argument) => Err(format!(
            "{} may only be written in the profile itself",
            crate::text::printable(argument, 80)
        )),
        None => Ok(arguments),
    }
}

fn is_privileged(argument: &str) -> bool {
    // The kernel drops quotes, and takes dashes and underscores for the same.
    let plain = |text: &str| {
        text.replace('"', "")
            .replace('_', "-")
            .replace('/', ".")
            .to_ascii_lowercase()
    };
    let argument = plain(argument);
    PRIVILEGED
        .split(' ')
        .any(|beginning| argument.starts_with(&plain(beginning)))
}
