//! The examples of the README, the docs, `examples/` and `--help`, taken from where they stand.

mod command_line;
mod developer;
mod manifests;
mod pages;
mod step;
mod terminal;
mod tour;
mod words;

use std::{collections::BTreeMap, fmt::Display, time::Instant};

use hostel_packages::Toolchain;

use self::{
    command_line::Help,
    manifests::Readers,
    pages::{Block, blocks, checkout, pages},
    step::{Step, Why},
    terminal::Terminal,
};
use crate::harness::{Host, block_on};

/// So that one run names every broken example.
#[derive(Default)]
struct Problems(Vec<String>);

impl Problems {
    fn note(&mut self, place: impl Display, outcome: Result<(), String>) {
        self.0
            .extend(outcome.err().map(|why| format!("{place}: {why}")));
    }

    fn assert_none(self) {
        assert!(self.0.is_empty(), "\n{}", self.0.join("\n\n"));
    }
}

#[test]
fn every_block_is_tested_or_listed_with_a_reason() {
    let (steps, blocks) = (tour::steps(), blocks());
    let (mut problems, mut counts) = (Problems::default(), BTreeMap::<_, usize>::new());
    for block in &blocks {
        let treatment = treatment(block, &steps);
        let counted = treatment.map(|name| *counts.entry(name).or_default() += 1);
        problems.note(block, counted);
    }
    for step in &steps {
        let place = format!("tour.rs, {} with {:?}", step.page, step.holding);
        problems.note(place, check_current(step, &blocks));
    }
    println!("{counts:#?}");
    problems.assert_none();
}

fn treatment(block: &Block, steps: &[Step]) -> Result<&'static str, String> {
    let listed: Vec<_> = steps.iter().filter(|step| step.picks(block)).collect();
    let is_command = |line: &str| {
        let starts = ["$ ", "hostel ", "kubectl ", "cargo ", "scripts/"];
        starts.iter().any(|start| line.starts_with(start))
    };
    Ok(match (listed.as_slice(), block.language.as_str()) {
        ([step], _) if step.lines_to_run(block).is_empty() => match step.unrun.first() {
            Some((_, Why::DoneBy(_))) => "parsed, and done by another test",
            _ => "not run",
        },
        ([step], _) if step.unrun.is_empty() => "run",
        ([_], _) => "run in part",
        ([], "yaml") => "validated",
        ([], "" | "text") if !block.text.lines().any(is_command) => "diagrams and sample output",
        ([], _) if developer::is_all_of(block) => "builds and tests, whose targets exist",
        _ => return Err("it needs exactly one entry in tests/e2e/docs/tour.rs".to_owned()),
    })
}

fn check_current(step: &Step, blocks: &[Block]) -> Result<(), String> {
    let picked = blocks.iter().filter(|block| step.picks(block));
    let lines: Vec<_> = picked.clone().flat_map(Block::lines).collect();
    match picked.count() {
        0 => return Err("there is no such block".to_owned()),
        2.. if !step.holding.is_empty() => return Err("it fits several blocks".to_owned()),
        _ => {}
    }
    for (start, why) in &step.unrun {
        if !lines.iter().any(|line| line.starts_with(start)) {
            let (Why::DoneBy(reason) | Why::Needs(reason)) = why;
            return Err(format!("no line starts with {start:?} ({reason})"));
        }
        if let Why::DoneBy(test) = why {
            let (place, name) = test.split_once(": ").unwrap();
            if !developer::defines(&checkout().join("crates").join(place), name) {
                return Err(format!("there is no test {test}"));
            }
        }
    }
    Ok(())
}

#[test]
fn every_command_line_is_accepted_and_names_what_exists() {
    let (help, mut problems) = (Help::read(), Problems::default());
    let of_help: Vec<_> = help.examples().collect();
    let count: usize = of_help.iter().map(|block| block.lines().len()).sum();
    println!("{count} lines of --help");
    assert!(count > 0);
    for block in blocks().into_iter().filter(Block::is_shell).chain(of_help) {
        for line in block.lines() {
            let place = format!("{block}: {line}");
            problems.note(&place, command_line::check_accepted(&line));
            for command in words::commands(&line) {
                problems.note(&place, developer::check(&command));
            }
        }
    }
    for page in pages("md") {
        for span in page.split().1.split('`').skip(1).step_by(2) {
            for command in words::commands(&span.replace('\n', " ")) {
                let outcome = match words::is_hostel(&command[0]) {
                    true => help.check_mention(&command[1..]),
                    false => developer::check(&command),
                };
                problems.note(format!("{}: `{span}`", page.path), outcome);
            }
        }
    }
    problems.assert_none();
}

#[test]
fn the_examples_work_as_they_are_written() {
    let helm = block_on(Toolchain::from_env().unwrap().helm()).unwrap();
    Host::with_root(async |host| {
        std::os::unix::fs::symlink(helm, host.scratch().join("helm")).unwrap();
        let (steps, blocks, mut problems) = (tour::steps(), blocks(), Problems::default());
        let started = Instant::now();
        let terminal = Terminal::after_up(host).await;
        let readers = Readers {
            host,
            management: host.management().await,
            hosted: host.guest("demo").await,
        };
        let is_listed = |block: &Block| steps.iter().any(|step| step.picks(block));
        let yaml = || blocks.iter().filter(|block| block.language == "yaml");
        for block in yaml().filter(|block| !is_listed(block)) {
            problems.note(block, readers.check(&block.text).await);
        }
        // Kueue's kinds are applied by the test of its guide.
        for file in pages("yaml")
            .into_iter()
            .filter(|it| it.path != "examples/kueue/queues.yaml")
        {
            problems.note(&file.path, readers.check(&file.text).await);
        }
        for step in &steps {
            if let Some(first) = yaml().find(|block| block.page == step.page) {
                terminal.write("page.yaml", &first.text);
            }
            for block in blocks.iter().filter(|block| step.picks(block)) {
                println!("{:4.0?} {block}", started.elapsed());
                problems.note(block, terminal.follow(step, block).await);
            }
        }
        problems.assert_none();
    });
}
