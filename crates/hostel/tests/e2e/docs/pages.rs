//! Finding the examples: fenced blocks of Markdown, and the commands in the comments of example files.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use crate::harness::walk;

pub fn checkout() -> PathBuf {
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    crate_root.ancestors().nth(2).unwrap().to_owned()
}

pub struct Page {
    /// Below the checkout.
    pub path: String,
    pub text: String,
}

/// The README, and every file of `docs` and `examples` with this extension.
pub fn pages(extension: &str) -> Vec<Page> {
    let root = checkout();
    let below = ["docs", "examples"].map(|folder| walk(&root.join(folder), usize::MAX));
    let mut paths = [vec![root.join("README.md")], below.concat()].concat();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    let read = |path: PathBuf| Page {
        path: path.strip_prefix(&root).unwrap().display().to_string(),
        text: fs::read_to_string(path).unwrap(),
    };
    paths.into_iter().map(read).collect()
}

#[derive(Default)]
pub struct Block {
    pub page: String,
    pub line: usize,
    pub language: String,
    pub text: String,
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.page, self.line)
    }
}

impl Block {
    pub fn is_shell(&self) -> bool {
        matches!(self.language.as_str(), "sh" | "bash" | "console")
    }

    /// What a user would type, a continued line counting as one.
    pub fn lines(&self) -> Vec<String> {
        let prompt = if self.language == "console" { "$ " } else { "" };
        let text = self.text.replace("\\\n", "");
        let typed = text.lines().filter_map(|line| line.strip_prefix(prompt));
        let is_command = |line: &&str| !line.is_empty() && !line.starts_with('#');
        typed.filter(is_command).map(str::to_owned).collect()
    }

    /// The output that the block shows.
    pub fn shown(&self) -> String {
        let lines = self.text.lines().filter(|_| self.language == "console");
        let shown = lines.filter(|line| !line.starts_with("$ "));
        shown.map(|line| format!("{line}\n")).collect()
    }
}

pub fn blocks() -> Vec<Block> {
    let fenced = pages("md").into_iter().flat_map(|page| page.split().0);
    let commented = pages("yaml").into_iter().filter_map(|page| page.usage());
    fenced.chain(commented).collect()
}

impl Page {
    /// The fenced blocks, and the prose around them.
    pub fn split(&self) -> (Vec<Block>, String) {
        let (mut blocks, mut prose) = (Vec::new(), String::new());
        let mut open: Option<(Block, &str)> = None;
        for (index, line) in self.text.lines().enumerate() {
            let fence = (line.split_once("```").or(line.split_once("~~~")))
                .filter(|(indent, _)| indent.trim().is_empty());
            match (&mut open, fence) {
                (None, Some((indent, language))) => {
                    open = Some((self.block(index + 1, language.trim()), indent));
                }
                (None, None) => prose += &format!("{line}\n"),
                (Some(_), Some(_)) => blocks.extend(open.take().map(|(block, _)| block)),
                (Some((block, indent)), None) => {
                    block.text += &format!("{}\n", line.strip_prefix(*indent).unwrap_or(line));
                }
            }
        }
        assert!(open.is_none(), "{}: a fence is not closed", self.path);
        (blocks, prose)
    }

    /// The indented lines of an example file's comments, which say how to use it.
    fn usage(&self) -> Option<Block> {
        let lines = self.text.lines().filter_map(|it| it.strip_prefix("#   "));
        let text: String = lines.map(|line| format!("{line}\n")).collect();
        (!text.is_empty()).then(|| Block {
            text,
            ..self.block(1, "sh")
        })
    }

    pub fn block(&self, line: usize, language: &str) -> Block {
        Block {
            page: self.path.clone(),
            line,
            language: language.to_owned(),
            text: String::new(),
        }
    }
}
