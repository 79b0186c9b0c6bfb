//! The kernel command line that `[bootloader]` asks for.

use crate::expand::{Expander, Filling};
use crate::facts::Needs;
use crate::ini::Keys;
use crate::limits;
use crate::problem::{Location, Problem};

/// A command line, whole or with parts that only a node can fill in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelLine {
    parts: Vec<Part>,
    needs: Needs,
    recipe: String,
    /// Each `cmdline` key that went into it, before expansion.
    sources: Vec<(Location, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Hole(Filling),
}

impl KernelLine {
    pub(crate) fn is_set_by(keys: &Keys) -> Result<bool, Problem> {
        Ok(!fold(&sources(keys))?.trim().is_empty())
    }

    /// `doubts` are holes for whatever might change the line as a whole.
    pub(crate) fn evaluate(keys: &Keys, doubts: &str, on: &mut Expander) -> Result<Self, Problem> {
        let sources = sources(keys);
        let mut text = match sources.last() {
            Some((at, _)) => on.expand(unquote(fold(&sources)?.trim()), at)?,
            None => String::new(),
        };
        let mut needs = on.needs(&text);
        let mut recipe = on.spell(&text);
        if !doubts.is_empty() {
            // An unseen profile may make arguments of any variable.
            let variables: String = on
                .variables
                .iter()
                .map(|(name, value)| format!(" {name}={value}"))
                .collect();
            recipe += &on.spell(&format!(" {doubts}{variables}"));
            needs.add(&on.needs(doubts));
            text = on.hole(needs.clone(), Filling::Anything, doubts).into();
        }
        let mut parts = Vec::new();
        for c in text.chars() {
            match (on.filling(c), parts.last_mut()) {
                (Some(filling), _) => parts.push(Part::Hole(filling)),
                (None, Some(Part::Text(text))) => text.push(c),
                (None, _) => parts.push(Part::Text(c.into())),
            }
        }
        Ok(Self {
            parts,
            recipe,
            needs,
            sources,
        })
    }

    /// The line, if it is whole.
    pub fn text(&self) -> Result<&str, &Needs> {
        match self.parts.as_slice() {
            [] => Ok(""),
            [Part::Text(text)] => Ok(text),
            _ => Err(&self.needs),
        }
    }

    /// The line with `<?>` for each part that is missing.
    pub fn outline(&self) -> String {
        let part = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Hole(_) => "<?>".to_owned(),
        };
        self.parts.iter().map(part).collect()
    }

    /// The line with each missing part described. It changes when the node's answer might.
    pub fn recipe(&self) -> &str {
        self.recipe.trim()
    }

    /// The `cmdline` keys that were seen, as they were written.
    pub fn sources(&self) -> &[(Location, String)] {
        &self.sources
    }

    /// Whether a node could have arrived at `line` by filling in only what is missing.
    pub fn admits(&self, line: &str) -> bool {
        let line = line.as_bytes();
        // `ends[n]`: the parts so far can account for the first n bytes.
        let mut ends = vec![false; line.len() + 1];
        ends[0] = true;
        for part in &self.parts {
            match part {
                Part::Text(text) => {
                    for end in (0..ends.len()).rev() {
                        ends[end] =
                            line[..end].ends_with(text.as_bytes()) && ends[end - text.len()];
                    }
                }
                Part::Hole(filling) => {
                    for (index, byte) in line.iter().enumerate() {
                        let fits = *filling == Filling::Anything
                            || byte.is_ascii_hexdigit()
                            || b",-".contains(byte);
                        ends[index + 1] |= ends[index] && fits;
                    }
                }
            }
        }
        ends[line.len()]
    }
}

pub(crate) fn is_cmdline_key(key: &str) -> bool {
    key.starts_with("cmdline")
}

fn sources(keys: &Keys) -> Vec<(Location, String)> {
    let entries = keys.iter().filter(|(key, _)| is_cmdline_key(key));
    entries
        .map(|(_, entry)| (entry.at.clone(), entry.text.clone()))
        .collect()
}

/// Applies each key's `+` or `-`. It happens before expansion, so `-a=1` leaves `a=${one}`.
fn fold(sources: &[(Location, String)]) -> Result<String, Problem> {
    let mut line = String::new();
    let mut work = 0;
    for (at, value) in sources {
        if let Some(unwanted) = value.strip_prefix('-') {
            work += line.len();
            line = without_words(&line, &unwanted.split_whitespace().collect());
        } else {
            let escaped = value
                .strip_prefix('\\')
                .filter(|rest| rest.starts_with(['\\', '+', '-']));
            let added = value
                .strip_prefix('+')
                .or(escaped)
                .map_or(value.as_str(), str::trim);
            if !added.is_empty() {
                line.push(' ');
                line.push_str(added);
            }
        }
        if line.len() > limits::VALUE_BYTES || work > limits::WORK_BYTES {
            return Err(at.problem("the kernel command line is too long"));
        }
    }
    Ok(line)
}

/// Each removed word takes the one space before it along.
fn without_words(line: &str, unwanted: &std::collections::BTreeSet<&str>) -> String {
    let mut kept = String::new();
    for piece in line.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end();
        if unwanted.contains(word) {
            kept.pop();
            kept.push_str(&piece[word.len()..]);
        } else {
            kept.push_str(piece);
        }
    }
    kept
}

/// Removes one pair of double quotes from around a one-line value.
pub(crate) fn unquote(text: &str) -> &str {
    let inner = text
        .strip_prefix('"')
        .and_then(|text| text.strip_suffix('"'));
    inner.filter(|inner| !inner.contains('\n')).unwrap_or(text)
}

/// The arguments of a profile's or a kernel's command line.
pub fn split_arguments(line: &str) -> Vec<String> {
    hostel_api::kernel_line::split(line, char::is_whitespace)
}
