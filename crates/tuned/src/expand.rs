//! Expansion of `${variable}` and `${f:function:argument}`.
//!
//! Text that depends on a missing fact is stood in for by a *hole*: one private-use character,
//! which the parser keeps out of profiles. Holes travel through variables and arguments like any
//! other text, so a result needs exactly the facts whose holes are in it.

use indexmap::IndexMap;
use regex::{Regex, RegexBuilder};

use crate::facts::{Answer, Fact, Needs, Node};
use crate::problem::{Location, Problem, quote};
use crate::{functions, limits};

const FIRST_HOLE: u32 = 0x10_0000;

pub(crate) fn is_hole(c: char) -> bool {
    u32::from(c) >= FIRST_HOLE
}

/// What may come to fill a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filling {
    /// A number, CPU list or CPU mask.
    Numbers,
    Anything,
}

struct Hole {
    needs: Needs,
    filling: Filling,
    /// What it stands for, in a form that changes when that does.
    spelling: String,
}

/// Why a function gave no text.
pub(crate) enum Stop {
    Needs(Fact),
    /// TuneD logs this and leaves the call in the text.
    Failed(String),
    /// The profile cannot be loaded.
    Fatal(String),
}

pub(crate) struct Expander<'a> {
    node: &'a dyn Node,
    holes: Vec<Hole>,
    pub variables: IndexMap<String, String>,
    /// The value of undefined variables, once something unseen may have defined them.
    pub unseen: Option<char>,
    pub warnings: Vec<Problem>,
    /// The line being expanded.
    at: Location,
    work: usize,
    calls: usize,
    regexes: usize,
    questions: usize,
}

impl<'a> Expander<'a> {
    pub fn new(node: &'a dyn Node) -> Self {
        Self {
            node,
            holes: Vec::new(),
            variables: IndexMap::new(),
            unseen: None,
            warnings: Vec::new(),
            at: Location::new("", 0),
            work: 0,
            calls: 0,
            regexes: 0,
            questions: 0,
        }
    }

    /// The node's answer, or `None` if it has no such thing.
    pub fn ask(&self, fact: Fact) -> Result<Option<String>, Stop> {
        match self.node.ask(&fact) {
            Answer::Text(text) => Ok(Some(text.replace(is_hole, "\u{fffd}"))),
            Answer::Absent => Ok(None),
            Answer::Unknown => Err(Stop::Needs(fact)),
        }
    }

    pub fn hole(&mut self, needs: Needs, filling: Filling, stands_for: &str) -> char {
        // The limits on calls, keys and includes keep the count far below the 65,536 there are.
        let hole = char::from_u32(FIRST_HOLE + self.holes.len() as u32).unwrap_or(char::MAX);
        let spelling = self.spell(stands_for);
        self.holes.push(Hole {
            needs,
            filling,
            spelling,
        });
        hole
    }

    /// Accounts for a question that stays open.
    pub fn leave_to_node(&mut self, fact: &Fact, at: &Location) -> Result<(), Problem> {
        self.questions += match fact {
            Fact::Command(words) => words.iter().map(|it| size_of::<String>() + it.len()).sum(),
            Fact::File(path) => path.len(),
            _ => 0,
        };
        if self.questions > limits::QUESTION_BYTES {
            return Err(at.problem(format!(
                "the commands and paths left to the node take more than {} bytes",
                limits::QUESTION_BYTES
            )));
        }
        Ok(())
    }

    pub fn hole_for(&mut self, fact: Fact) -> char {
        let name = format!("<{fact}>");
        self.hole(Needs([fact].into()), Filling::Anything, &name)
    }

    fn behind(&self, c: char) -> Option<&Hole> {
        self.holes
            .get(u32::from(c).checked_sub(FIRST_HOLE)? as usize)
    }

    pub fn filling(&self, c: char) -> Option<Filling> {
        self.behind(c).map(|hole| hole.filling)
    }

    pub fn needs(&self, text: &str) -> Needs {
        let holes: std::collections::BTreeSet<char> =
            text.chars().filter(|&c| is_hole(c)).collect();
        let mut needs = Needs::default();
        for hole in holes.into_iter().filter_map(|hole| self.behind(hole)) {
            needs.add(&hole.needs);
        }
        needs
    }

    /// The start of `text`, with each hole spelled out.
    pub fn spell(&self, text: &str) -> String {
        const MOST: usize = 4096;
        let mut out = String::new();
        for c in text.chars() {
            match self.behind(c) {
                _ if out.len() > MOST => break,
                Some(hole) => out.push_str(&hole.spelling),
                None => out.push(c),
            }
        }
        out
    }

    pub fn warn(&mut self, message: String) {
        const MOST: usize = 50;
        let warning = self.at.problem(message);
        if self.warnings.len() < MOST && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn regex(&mut self, pattern: &str, multi_line: bool) -> Result<Regex, Stop> {
        self.regexes += 1;
        if self.regexes > limits::REGEXES || pattern.len() > limits::REGEX_BYTES {
            return Err(Stop::Fatal(format!(
                "the limit is {} regular expressions of {} bytes each",
                limits::REGEXES,
                limits::REGEX_BYTES
            )));
        }
        RegexBuilder::new(pattern)
            .multi_line(multi_line)
            .size_limit(1 << 20)
            .build()
            .map_err(|error| {
                let text = error.to_string();
                let reason = text
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ");
                Stop::Fatal(format!("regular expression {}: {reason}", quote(pattern)))
            })
    }

    pub fn expand(&mut self, text: &str, at: &Location) -> Result<String, Problem> {
        self.at = at.clone();
        let text = self.substitute_variables(text)?;
        let text = self.call_functions(&unescape_variables(&text))?;
        Ok(text
            .split('\n')
            .map(unescape_call)
            .collect::<Vec<_>>()
            .join("\n"))
    }

    /// Accounts for handling `bytes` of a value that has grown to `length`.
    fn spend(&mut self, bytes: usize, length: usize) -> Result<(), Problem> {
        self.work += bytes;
        let (what, limit) = if length > limits::VALUE_BYTES {
            ("the value expands", limits::VALUE_BYTES)
        } else if self.work > limits::WORK_BYTES {
            ("the profiles expand", limits::WORK_BYTES)
        } else {
            return Ok(());
        };
        Err(self
            .at
            .problem(format!("{what} to more than {limit} bytes")))
    }

    fn substitute_variables(&mut self, text: &str) -> Result<String, Problem> {
        let mut out = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            out.push_str(before);
            let name = variable_name(after).filter(|_| !before.ends_with('\\'));
            let value = name.and_then(|name| {
                self.variables
                    .get(name)
                    .cloned()
                    .or(self.unseen.map(String::from))
            });
            if let (Some(name), Some(value)) = (name, value) {
                self.spend(value.len(), out.len() + value.len())?;
                out.push_str(&value);
                rest = &after[name.len() + 1..];
            } else {
                out.push_str("${");
                rest = after;
            }
        }
        out.push_str(rest);
        self.spend(text.len(), out.len())?;
        Ok(out)
    }

    /// Calls innermost first. A result is not searched for calls, but its colons do separate the
    /// arguments of the call around it.
    fn call_functions(&mut self, text: &str) -> Result<String, Problem> {
        let mut out = String::new();
        let mut open = Vec::new();
        for (index, c) in text.char_indices() {
            if text[index..].starts_with("${") {
                open.push(out.len());
            } else if c == '}' {
                let Some(start) = open.pop() else {
                    // TuneD gives up at a brace that closes nothing.
                    return Ok(out + &text[index..]);
                };
                let (before, call) = out.split_at(start);
                self.spend(call.len(), out.len())?;
                if !before.ends_with('\\')
                    && let Some(call) = call.strip_prefix("${f:")
                    && let Some(result) = self.call(call)?
                {
                    self.spend(result.len(), start + result.len())?;
                    out.truncate(start);
                    out.push_str(&result);
                    continue;
                }
            }
            out.push(c);
        }
        Ok(out)
    }

    fn call(&mut self, call: &str) -> Result<Option<String>, Problem> {
        self.calls += 1;
        if self.calls > limits::CALLS {
            return Err(self
                .at
                .problem(format!("more than {} functions are called", limits::CALLS)));
        }
        let words = split_call(call);
        let Some((name, arguments)) = words.split_first() else {
            return Ok(None);
        };
        let mut needs = self.needs(call);
        if needs.is_empty() {
            match functions::call(self, name, arguments) {
                Ok(result) => return Ok(result),
                Err(Stop::Needs(fact)) => {
                    self.leave_to_node(&fact, &self.at.clone())?;
                    needs.0.insert(fact)
                }
                Err(Stop::Failed(why)) => {
                    self.warn(why);
                    return Ok(None);
                }
                Err(Stop::Fatal(why)) => return Err(self.at.problem(why)),
            };
        }
        Ok(Some(
            self.hole(needs, functions::filling(name), &format!("${{f:{call}}}"))
                .into(),
        ))
    }
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The `name` of a text that begins with `name}`.
fn variable_name(text: &str) -> Option<&str> {
    let (name, rest) = text.split_at(text.find(|c| !is_word(c))?);
    (!name.is_empty() && rest.starts_with('}')).then_some(name)
}

fn unescape_variables(text: &str) -> String {
    let mut pieces = text.split("\\${");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        out.push_str(if variable_name(piece).is_some() {
            "${"
        } else {
            "\\${"
        });
        out.push_str(piece);
    }
    out
}

// Like TuneD, only the first on a line.
fn unescape_call(line: &str) -> String {
    match line.split_once("\\${f:") {
        Some((before, after)) if after.contains('}') => format!("{before}${{f:{after}"),
        _ => line.to_owned(),
    }
}

fn split_call(call: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for piece in call.split(':') {
        match words.last_mut() {
            Some(word) if word.ends_with('\\') => {
                word.pop();
                word.push(':');
                word.push_str(piece);
            }
            _ => words.push(piece.to_owned()),
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use crate::{Hardware, Profiles, limits, render};

    #[test]
    fn what_is_left_to_the_node_is_bounded() {
        let long = "x".repeat(limits::QUESTION_BYTES + 1);
        for line in [format!("v=${{f:exec:{long}}}"), format!("include=/{long}")] {
            let profiles = Profiles::from([("p".into(), format!("[variables]\n{line}"))]);
            let problem = render("p", &profiles, &Hardware::default()).unwrap_err();
            assert!(problem.message.contains("left to the node"), "{problem}");
        }
    }
}
