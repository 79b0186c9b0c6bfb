//! Running a block as its reader would, in a copy of the checkout after `hostel up`.

use std::{fs, os::unix::fs::symlink, path::PathBuf, time::Duration};

use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::aws::FakeAws;
use serde_json::Value;

use super::{
    pages::{Block, checkout},
    step::Step,
};
use crate::harness::{Host, run};

/// Only ever waited out by a block that hangs.
const TIME_LIMIT: Duration = Duration::from_secs(600);

pub struct Terminal<'a> {
    host: &'a Host,
    directory: PathBuf,
    aws: FakeAws,
    /// For the blocks that load one.
    image: PathBuf,
    /// The variables that `up` told the user to set.
    exports: String,
}

impl<'a> Terminal<'a> {
    /// Starts the home, and does what `up` suggests.
    pub async fn after_up(host: &'a Host) -> Self {
        let directory = host.scratch().join("checkout");
        fs::create_dir(&directory).unwrap();
        for folder in ["examples", "charts"] {
            symlink(checkout().join(folder), directory.join(folder)).unwrap();
        }
        let programs = host.toolchain.node_programs(DEFAULT_VERSION).await.unwrap();
        let mut terminal = Self {
            host,
            directory,
            aws: FakeAws::start().await,
            image: programs.images[0].clone(),
            exports: String::new(),
        };
        let printed = host
            .hostel("up --simulated --isolated --nodes 1")
            .await
            .ok();
        let (_, advice) = printed.split_once("To go on:\n").unwrap();
        let (advice, _) = advice.split_once("hostel down").unwrap();
        terminal.run(advice).await.unwrap();
        let exports = advice.lines().filter(|it| it.trim().starts_with("export "));
        terminal.exports = exports.map(|line| format!("{line}\n")).collect();
        terminal
    }

    pub fn write(&self, name: &str, contents: &str) {
        fs::write(self.directory.join(name), contents).unwrap();
    }

    async fn run(&self, script: &str) -> Result<String, String> {
        let mut shell = self.host.shell(&format!("{}{script}", self.exports));
        shell.current_dir(&self.directory);
        shell.envs(self.aws.environment());
        shell.env("AN_IMAGE", &self.image);
        let ran = tokio::time::timeout(TIME_LIMIT, run(&mut shell, "")).await;
        match ran.map_err(|_| format!("this did not end:\n{script}"))? {
            ran if ran.code == Some(0) => Ok(ran.stdout),
            ran => Err(format!(
                "this failed:\n{script}\n{}{}",
                ran.stdout, ran.stderr
            )),
        }
    }

    pub async fn follow(&self, step: &Step, block: &Block) -> Result<(), String> {
        let mut script = step.lines_to_run(block).join("\n");
        if script.is_empty() {
            return Ok(());
        }
        if let Some((placeholder, real)) = step.stand_in {
            script = script.replace(placeholder, real);
        }
        if block.language == "json" {
            self.write("block.json", &block.text);
        }
        let given = format!("{{ :\n{}\n}} >&2", step.given);
        let printed = self.run(&format!("{given}\n{script}")).await?;
        let as_json = |text: &str| serde_json::from_str::<Value>(text).ok();
        let is_as_shown = match block.language == "json" {
            true => script.contains("block.json") || as_json(&printed) == as_json(&block.text),
            false => step.varies || block.shown().is_empty() || block.shown() == printed,
        };
        if !is_as_shown {
            return Err(format!("the output is now:\n{printed}"));
        }
        self.write("printed", &printed);
        let checked = self.run(step.then).await;
        (checked.map(drop)).map_err(|why| format!("{why}after the block printed:\n{printed}"))
    }
}
