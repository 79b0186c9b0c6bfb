//! TuneD's built-in functions.

use std::collections::BTreeMap;

use crate::cpus::{CpuList, CpuListError};
use crate::expand::{Expander, Filling, Stop};
use crate::facts::Fact;
use crate::problem::quote;

/// What a function can return, whatever its arguments turn out to be.
pub(crate) fn filling(name: &str) -> Filling {
    match name {
        "calc_isolated_cores"
        | "check_net_queue_count"
        | "cpulist2hex"
        | "cpulist2hex_invert"
        | "cpulist_invert"
        | "cpulist_online"
        | "cpulist_pack"
        | "cpulist_present"
        | "cpulist_unpack"
        | "hex2cpulist"
        | "kb2s"
        | "s2kb" => Filling::Numbers,
        _ => Filling::Anything,
    }
}

/// `None` leaves the call in the text, which is what an assertion that holds does.
pub(crate) fn call(
    on: &mut Expander,
    name: &str,
    arguments: &[String],
) -> Result<Option<String>, Stop> {
    let text = match (name, arguments) {
        ("assertion" | "assertion_non_equal", [message, a, b]) => {
            if (a == b) == (name == "assertion") {
                return Ok(None);
            }
            let relation = if a == b { "equals" } else { "differs from" };
            let (message, a, b) = (quote(message), quote(a), quote(b));
            return Err(Stop::Fatal(format!(
                "assertion {message} failed: {a} {relation} {b}"
            )));
        }
        ("strip", [_, ..]) => arguments.concat().trim().to_owned(),
        ("log", [_, ..]) => arguments.concat(),
        ("regex_search_ternary", [text, pattern, yes, no]) => {
            if on.regex(pattern, false)?.is_match(text) {
                yes.clone()
            } else {
                no.clone()
            }
        }
        ("kb2s", [kilobytes]) => (integer(kilobytes)? * 2).to_string(),
        ("s2kb", [sectors]) => {
            ((integer(sectors)? as f64 / 2.0).round_ties_even() as i128).to_string()
        }
        ("hex2cpulist", [mask]) => or_empty(on, CpuList::from_mask(mask))?.unpacked(""),
        ("cpulist_unpack", _) => cpus(on, arguments, ",,")?.unpacked(""),
        ("cpulist_pack", _) => cpus(on, arguments, ",,")?.to_string(),
        ("cpulist2hex", _) => cpus(on, arguments, ",,")?.mask(),
        ("cpulist2devs", _) => cpus(on, arguments, ",")?.unpacked("cpu"),
        ("cpulist_invert", _) => inverted(on, arguments)?.unpacked(""),
        ("cpulist2hex_invert", _) => inverted(on, arguments)?.mask(),
        ("cpulist_online", _) => node_cpus(on, Fact::OnlineCpus)?
            .shared_with(&cpus(on, arguments, ",")?)
            .unpacked(""),
        ("cpulist_present", _) => node_cpus(on, Fact::PresentCpus)?
            .shared_with(&cpus(on, arguments, ",,")?)
            .unpacked(""),
        ("calc_isolated_cores", []) => isolated_cores(on, 1)?,
        ("calc_isolated_cores", [kept]) => {
            isolated_cores(on, kept.parse().map_err(|_| not_a_number(kept))?)?
        }
        ("package2cpus", [_, ..]) => {
            let chosen = sockets(on)?
                .into_iter()
                .filter(|(socket, _)| is_chosen(arguments, *socket));
            chosen
                .flat_map(|(_, cpus)| cpus)
                .collect::<CpuList>()
                .unpacked("cpu")
        }
        ("package2uncores", [_, ..]) => uncores(on, arguments)?,
        ("check_net_queue_count", [count]) => {
            if !count.is_empty() && count.bytes().all(|byte| byte.is_ascii_digit()) {
                count.clone()
            } else {
                node_cpus(on, Fact::OnlineCpus)?.len().to_string()
            }
        }
        ("cpuinfo_check", [_, _, ..]) => first_match(on, Fact::CpuInfo, arguments)?,
        ("lscpu_check", [_, _, ..]) => first_match(on, Fact::Lscpu, arguments)?,
        ("virt_check", [in_guest, on_metal]) => {
            if on.ask(Fact::Hypervisor)?.is_some() {
                in_guest.clone()
            } else {
                on_metal.clone()
            }
        }
        ("intel_recommended_pstate", _) => {
            let older = [
                "",
                "sandybridge",
                "ivybridge",
                "haswell",
                "broadwell",
                "skylake",
            ];
            let name = on.ask(Fact::PmuName)?.unwrap_or_default();
            if older.contains(&name.trim()) {
                "disable"
            } else {
                "active"
            }
            .to_owned()
        }
        ("exec", [program, ..]) => on
            .ask(Fact::Command(arguments.to_vec()))?
            .ok_or_else(|| Stop::Failed(format!("the command {} failed", quote(program))))?,
        _ => {
            let (name, count) = (quote(name), arguments.len());
            return Err(Stop::Failed(format!(
                "no function {name} takes {count} argument(s)"
            )));
        }
    };
    Ok(Some(text))
}

fn not_a_number(text: &str) -> Stop {
    Stop::Failed(format!("{} is not a whole number", quote(text)))
}

fn integer(text: &str) -> Result<i128, Stop> {
    text.trim()
        .parse::<i64>()
        .map(i128::from)
        .map_err(|_| not_a_number(text))
}

/// TuneD reads a malformed list as an empty one.
fn or_empty(on: &mut Expander, list: Result<CpuList, CpuListError>) -> Result<CpuList, Stop> {
    list.or_else(|error| match error {
        CpuListError::TooLarge => Err(Stop::Fatal(error.to_string())),
        CpuListError::Malformed(item) => {
            // Stock profiles pass variables that may be undefined and count on the empty list.
            if !item.contains("${") {
                on.warn(format!(
                    "{}, so the list is empty",
                    CpuListError::Malformed(item)
                ));
            }
            Ok(CpuList::default())
        }
    })
}

/// The `separator` decides whether a mask in one argument runs on into the next.
fn cpus(on: &mut Expander, arguments: &[String], separator: &str) -> Result<CpuList, Stop> {
    or_empty(on, CpuList::from_tuned(&arguments.join(separator)))
}

fn node_cpus(on: &mut Expander, fact: Fact) -> Result<CpuList, Stop> {
    let list = on.ask(fact)?.unwrap_or_default();
    or_empty(on, list.parse())
}

fn inverted(on: &mut Expander, arguments: &[String]) -> Result<CpuList, Stop> {
    Ok(node_cpus(on, Fact::OnlineCpus)?.without(&cpus(on, arguments, ",,")?))
}

fn sockets(on: &Expander) -> Result<BTreeMap<u32, Vec<u32>>, Stop> {
    let mut sockets = BTreeMap::<u32, Vec<u32>>::new();
    for line in on.ask(Fact::Sockets)?.unwrap_or_default().lines() {
        if let Some((Ok(socket), Ok(cpu))) =
            line.split_once(' ').map(|(a, b)| (a.parse(), b.parse()))
        {
            sockets.entry(socket).or_default().push(cpu);
        }
    }
    sockets.values_mut().for_each(|cpus| cpus.sort_unstable());
    Ok(sockets)
}

fn isolated_cores(on: &Expander, kept: usize) -> Result<String, Stop> {
    let isolated = sockets(on)?
        .into_values()
        .flat_map(|cpus| cpus.into_iter().skip(kept));
    Ok(isolated.collect::<CpuList>().to_string())
}

fn uncores(on: &Expander, patterns: &[String]) -> Result<String, Stop> {
    let devices = on.ask(Fact::Uncores)?.unwrap_or_default();
    let socket = |device: &str| {
        device
            .strip_prefix("package_")?
            .split('_')
            .next()?
            .parse()
            .ok()
    };
    let chosen = devices
        .lines()
        .filter(|device| socket(device).is_some_and(|n| is_chosen(patterns, n)));
    Ok(chosen.collect::<Vec<_>>().join(","))
}

fn is_chosen(patterns: &[String], socket: u32) -> bool {
    patterns
        .iter()
        .any(|pattern| matches_wildcard(pattern, &socket.to_string()))
}

/// Whether `name` fits a shell pattern with `*`, `?` and `[a-z]` or `[!a-z]`.
pub fn matches_wildcard(pattern: &str, name: &str) -> bool {
    let name: Vec<char> = name.chars().collect();
    // `fits[n]`: the pattern so far matches the first n characters. No backtracking is needed.
    let mut fits = vec![false; name.len() + 1];
    fits[0] = true;
    let mut pattern = pattern.chars();
    while let Some(token) = pattern.next() {
        if token == '*' {
            let first = fits.iter().position(|fits| *fits).unwrap_or(fits.len());
            fits[first..].fill(true);
            continue;
        }
        let class: Vec<char> = match token {
            '[' => pattern.by_ref().take_while(|&c| c != ']').collect(),
            _ => Vec::new(),
        };
        let accepts = |c: char| match (token, class.as_slice()) {
            ('?', _) => true,
            ('[', ['!', class @ ..]) => !in_class(class, c),
            ('[', class) => in_class(class, c),
            _ => token == c,
        };
        let next = fits.iter().zip(&name).map(|(&fits, &c)| fits && accepts(c));
        fits = std::iter::once(false).chain(next).collect();
    }
    fits[name.len()]
}

fn in_class(class: &[char], c: char) -> bool {
    class.contains(&c)
        || class
            .windows(3)
            .any(|run| run[1] == '-' && (run[0]..=run[2]).contains(&c))
}

/// The value after the first pattern that is found, else the odd last argument, else nothing.
fn first_match(on: &mut Expander, fact: Fact, arguments: &[String]) -> Result<String, Stop> {
    let answer = on.ask(fact.clone());
    let architecture = match (&answer, &fact) {
        (Err(_), Fact::Lscpu) => on.ask(Fact::Architecture).ok().flatten(),
        _ => None,
    };
    let line = architecture.map(|name| format!("Architecture:        {name}"));
    let text = answer.map(Option::unwrap_or_default);
    let (pairs, fallback) = arguments.as_chunks();
    for [pattern, value] in pairs {
        let text = match (&text, &line) {
            (Ok(text), _) => text,
            (_, Some(line)) if is_about_architecture(pattern) => line,
            _ => return Err(Stop::Needs(fact)),
        };
        if on.regex(pattern, true)?.is_match(text) {
            return Ok(value.clone());
        }
    }
    Ok(fallback.concat())
}

/// Whether the first line of `lscpu` decides the pattern. An alternative could match another line.
fn is_about_architecture(pattern: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_:.*+ ^$".contains(c);
    let rest = pattern.trim_start_matches('^').strip_prefix("Architecture");
    rest.is_some_and(|rest| rest.replace("\\s", "").chars().all(is_plain))
}
