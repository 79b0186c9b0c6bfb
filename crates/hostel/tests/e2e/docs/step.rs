//! What the test does with one block.

use super::pages::Block;

/// Why a line is only parsed.
#[derive(Clone, Copy, Debug)]
pub enum Why {
    /// This test, as `file: function` below `crates`, does the same.
    DoneBy(&'static str),
    /// A test cannot have this.
    Needs(&'static str),
}

#[derive(Default)]
pub struct Step {
    pub page: &'static str,
    /// Picks the page's blocks that hold this text.
    pub holding: &'static str,
    /// A script for what the page takes as given.
    pub given: &'static str,
    /// A script that checks the effect. The block's output is in the file `printed`.
    pub then: &'static str,
    /// A placeholder, and what stands in for it.
    pub stand_in: Option<(&'static str, &'static str)>,
    /// By their first words.
    pub unrun: Vec<(&'static str, Why)>,
    /// The output that the block shows has names or numbers that differ from run to run.
    pub varies: bool,
    /// For a JSON block: a script that reads it as `block.json`, or else prints the same.
    pub command: &'static str,
    pub needs_aws: bool,
}

pub fn on(page: &'static str, holding: &'static str) -> Step {
    Step {
        page,
        holding,
        ..Step::default()
    }
}

impl Step {
    pub fn given(self, given: &'static str) -> Self {
        Self { given, ..self }
    }

    pub fn then(self, then: &'static str) -> Self {
        Self { then, ..self }
    }

    pub fn with(self, placeholder: &'static str, real: &'static str) -> Self {
        let stand_in = Some((placeholder, real));
        Self { stand_in, ..self }
    }

    pub fn except(mut self, start: &'static str, why: Why) -> Self {
        self.unrun.push((start, why));
        self
    }

    pub fn not_run(self, why: Why) -> Self {
        self.except("", why)
    }

    pub fn output_varies(mut self) -> Self {
        self.varies = true;
        self
    }

    pub fn by(self, command: &'static str) -> Self {
        Self { command, ..self }
    }

    pub fn on_aws(mut self) -> Self {
        self.needs_aws = true;
        self
    }

    pub fn picks(&self, block: &Block) -> bool {
        block.page == self.page && block.text.contains(self.holding)
    }

    pub fn lines_to_run(&self, block: &Block) -> Vec<String> {
        let mut lines = match block.is_shell() {
            true => block.lines(),
            false => vec![self.command.to_owned()],
        };
        lines.retain(|line| !self.unrun.iter().any(|(start, _)| line.starts_with(start)));
        lines.retain(|_| cfg!(feature = "aws") || !self.needs_aws);
        lines
    }
}
