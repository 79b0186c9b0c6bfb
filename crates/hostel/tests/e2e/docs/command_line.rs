//! Holding command lines to hostel's own parser and help.

use std::{collections::BTreeMap, process::Command};

use super::{pages::Block, words};
use crate::harness::program_under_test;

/// The standard output, or the complaint.
fn ask(arguments: &[String]) -> Result<String, String> {
    let mut hostel = Command::new(program_under_test());
    // So wide that no example is wrapped.
    hostel.env_clear().env("COLUMNS", "1000");
    let output = hostel.arg("--parse-only").args(arguments).output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

pub fn check_accepted(line: &str) -> Result<(), String> {
    if line.contains("$HOSTEL_HOME") {
        return Err("most users have not set HOSTEL_HOME".to_owned());
    }
    let mut commands = words::commands(line);
    commands.retain(|words| words::is_hostel(&words[0]));
    (commands.iter()).try_for_each(|words| ask(&words[1..]).map(drop))
}

/// The help of every command, by its words.
pub struct Help(BTreeMap<Vec<String>, String>);

impl Help {
    pub fn read() -> Self {
        let (mut pages, mut unread) = (BTreeMap::new(), vec![Vec::new()]);
        while let Some(command) = unread.pop() {
            let with = |word: &str| [command.clone(), vec![word.to_owned()]].concat();
            let text = ask(&with("--help")).unwrap();
            let listed = section(&text, "Commands").filter_map(|line| line.split(' ').next());
            unread.extend(listed.filter(|name| !["", "help"].contains(name)).map(with));
            pages.insert(command, text);
        }
        Self(pages)
    }

    pub fn examples(&self) -> impl Iterator<Item = Block> {
        self.0.iter().map(|(command, text)| Block {
            page: format!("hostel {} --help", command.join(" ")),
            text: (section(text, "Example").map(|line| format!("{line}\n"))).collect(),
            ..Block::default()
        })
    }

    /// Prose names a command and some flags, and often leaves out what else it needs.
    pub fn check_mention(&self, arguments: &[String]) -> Result<(), String> {
        let mut known = self.0.iter().rev();
        let (command, text) = known.find(|(it, _)| arguments.starts_with(it)).unwrap();
        let rest = &arguments[command.len()..];
        let is_name = |word: &&String| word.chars().all(|c| c.is_ascii_lowercase());
        if let Some(word) = rest.first().filter(is_name)
            && section(text, "Commands").next().is_some()
            && !is_hidden(command, word)
        {
            return Err(format!("there is no command {word}"));
        }
        let flags = rest.iter().filter(|word| word.starts_with("--"));
        let mut flags = flags.filter_map(|flag| flag.split('=').next());
        match flags.find(|flag| !text.split([' ', ',', '\n']).any(|word| word == *flag)) {
            Some(flag) => Err(format!("there is no flag {flag}")),
            None => Ok(()),
        }
    }
}

/// What hostel runs itself.
fn is_hidden(command: &[String], word: &str) -> bool {
    command == ["node"] && word == "sandbox"
}

fn section<'a>(help: &'a str, title: &'a str) -> impl Iterator<Item = &'a str> {
    let is_title = move |line: &str| line.starts_with(title) && line.ends_with(':');
    let below = help.lines().skip_while(move |it| !is_title(it)).skip(1);
    below.map_while(|line| line.strip_prefix("  "))
}
