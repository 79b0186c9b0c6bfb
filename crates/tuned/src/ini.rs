//! The INI dialect of Python's ConfigParser, as TuneD configures it.

use indexmap::IndexMap;

use crate::expand::is_hole;
use crate::limits;
use crate::problem::{Location, Problem, quote};

/// A key's value and the line that it starts on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub text: String,
    pub at: Location,
}

pub(crate) type Keys = IndexMap<String, Entry>;
pub(crate) type Sections = IndexMap<String, Keys>;

/// Its keys are inherited by every other section of the same file.
const DEFAULT: &str = "DEFAULT";

pub(crate) fn parse_profile(name: &str, text: &str) -> Result<Sections, Problem> {
    parse(name, text, None)
}

/// A file of `name=value` lines, which needs no section header.
pub(crate) fn parse_variables(name: &str, text: &str) -> Result<Keys, Problem> {
    Ok(parse(name, text, Some("variables"))?
        .into_values()
        .flatten()
        .collect())
}

fn parse(name: &str, text: &str, first_section: Option<&str>) -> Result<Sections, Problem> {
    if text.len() > limits::TEXT_BYTES {
        let message = format!("it is longer than {} bytes", limits::TEXT_BYTES);
        return Err(Location::new(name, 0).problem(message));
    }
    let mut parser = Parser::default();
    if let Some(section) = first_section {
        parser.open(section);
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        parser.line(line, Location::new(name, index + 1))?;
    }
    parser.finish(name)
}

#[derive(Default)]
struct Parser {
    sections: Sections,
    section: Option<usize>,
    /// The key that deeper lines continue, and how far it was indented.
    key: Option<(usize, usize)>,
}

impl Parser {
    fn open(&mut self, section: &str) {
        let entry = self.sections.entry(section.to_owned());
        self.section = Some(entry.index());
        entry.or_default();
        self.key = None;
    }

    fn keys(&mut self) -> Option<&mut Keys> {
        Some(self.sections.get_index_mut(self.section?)?.1)
    }

    fn continue_value(&mut self, more: &str) {
        if let Some((key, _)) = self.key
            && let Some((_, entry)) = self.keys().and_then(|keys| keys.get_index_mut(key))
        {
            entry.text.push('\n');
            entry.text.push_str(more);
        }
    }

    fn line(&mut self, line: &str, at: Location) -> Result<(), Problem> {
        if let Some(bad) = line.chars().find(|&c| c == '\0' || is_hole(c)) {
            return Err(at.problem(format!("the character {bad:?} is not allowed")));
        }
        if line.trim_start().starts_with(['#', ';']) {
            return Ok(());
        }
        let content = without_comment(line).trim();
        let indent = line.chars().take_while(|c| c.is_whitespace()).count();
        if content.is_empty() || self.key.is_some_and(|(_, key_indent)| indent > key_indent) {
            self.continue_value(content);
            return Ok(());
        }
        if let Some(header) = section_header(content) {
            self.open(header);
            return Ok(());
        }
        let pair = content.split_once('=').filter(|(key, _)| !key.is_empty());
        let Some((key, value)) = pair else {
            let found = quote(content);
            return Err(at.problem(format!(
                "expected `key=value` or `[section]`, found {found}"
            )));
        };
        let Some(keys) = self.keys() else {
            return Err(at.problem("a section header such as `[main]` must come first"));
        };
        let entry = Entry {
            text: value.trim().to_owned(),
            at,
        };
        let (index, _) = keys.insert_full(key.trim_end().to_owned(), entry);
        self.key = Some((index, indent));
        Ok(())
    }

    fn finish(mut self, name: &str) -> Result<Sections, Problem> {
        for entry in self.sections.values_mut().flat_map(Keys::values_mut) {
            entry.text.truncate(entry.text.trim_end().len());
        }
        let defaults = self.sections.shift_remove(DEFAULT).unwrap_or_default();
        let inherited: usize = defaults
            .iter()
            .map(|(key, entry)| key.len() + entry.text.len())
            .sum();
        if inherited * self.sections.len() > limits::TEXT_BYTES {
            return Err(
                Location::new(name, 0).problem("[DEFAULT] is too large for so many sections")
            );
        }
        for keys in self.sections.values_mut() {
            for (key, entry) in &defaults {
                keys.entry(key.clone()).or_insert_with(|| entry.clone());
            }
        }
        Ok(self.sections)
    }
}

fn without_comment(line: &str) -> &str {
    let mut before_hashes = line.match_indices('#').map(|(index, _)| &line[..index]);
    before_hashes
        .find(|before| before.ends_with(char::is_whitespace))
        .unwrap_or(line)
}

fn section_header(content: &str) -> Option<&str> {
    let (header, _) = content.strip_prefix('[')?.rsplit_once(']')?;
    (!header.is_empty()).then_some(header)
}
