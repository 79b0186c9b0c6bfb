//! hostel and Debian's TuneD must come to the same kernel command line and the same sysctls.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use hostel_api::manifest;
use hostel_api::tuned::Tuned;
use hostel_testkit::{debian_package, proptest_config, skip, upstream};
use hostel_tuned::{Answer, Fact, Node, Profiles, render};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde::{Deserialize, Serialize};

use crate::{generator, profiles};

#[derive(Clone, Debug, Serialize)]
pub struct Case {
    pub name: String,
    pub profiles: Profiles,
    cpus: u32,
    sockets: u32,
    cpuinfo: &'static str,
    uname: &'static str,
    /// The unpacked package.
    #[serde(skip)]
    root: PathBuf,
}

impl Case {
    pub fn new(root: &Path, name: &str, profiles: Profiles, cpus: u32) -> Self {
        let (cpuinfo, uname) = (
            "processor : 0\nmodel name : Intel(R) Xeon(R)\n",
            "Linux node 6.1.0 #1 SMP x86_64",
        );
        Self {
            name: name.to_owned(),
            profiles,
            cpus,
            sockets: 2,
            cpuinfo,
            uname,
            root: root.to_owned(),
        }
    }

    fn on_arm(self) -> Self {
        Self {
            cpuinfo: "processor : 0\nCPU part : 0x0af\n",
            uname: "Linux node 6.1.0 #1 SMP aarch64",
            ..self
        }
    }

    fn ours(&self) -> Option<Outcome> {
        let rendered = render(&self.name, &self.profiles, self).ok()?;
        let sysctl = rendered
            .sysctls()
            .into_iter()
            .map(|(name, setting)| (name.to_owned(), setting.value.clone().unwrap()));
        Some(Outcome {
            cmdline: rendered.kernel_line.text().unwrap().to_owned(),
            sysctl: sysctl.collect(),
        })
    }
}

/// The machine that `oracle.py` shows TuneD.
impl Node for Case {
    fn ask(&self, fact: &Fact) -> Answer {
        let read =
            |path: String| fs::read_to_string(self.root.join(path.trim_start_matches('/'))).ok();
        Answer::from(match fact {
            Fact::OnlineCpus | Fact::PresentCpus => Some(format!("0-{}\n", self.cpus - 1)),
            Fact::Sockets => Some(
                (0..self.cpus)
                    .map(|cpu| format!("{} {cpu}\n", cpu * self.sockets / self.cpus))
                    .collect(),
            ),
            Fact::CpuInfo => Some(self.cpuinfo.to_owned()),
            Fact::Uname => Some(self.uname.to_owned()),
            Fact::Command(words) => words.join(" ").strip_prefix("echo -n ").map(str::to_owned),
            Fact::File(path) => read(path.clone()),
            Fact::Profile(name) => read(format!("usr/lib/tuned/{name}/tuned.conf")),
            _ => None,
        })
    }
}

#[derive(Debug, PartialEq, Deserialize)]
struct Outcome {
    cmdline: String,
    sysctl: BTreeMap<String, String>,
}

async fn tuned() -> Option<PathBuf> {
    if Command::new("python3").arg("--version").output().is_err() {
        skip("TuneD needs python3");
        return None;
    }
    debian_package("tuned").await
}

/// Returns how many cases loaded; both must refuse the others.
fn compare(cases: &[Case]) -> usize {
    let mut input = tempfile::tempfile().unwrap();
    input
        .write_all(&serde_json::to_vec(cases).unwrap())
        .and_then(|()| input.rewind())
        .unwrap();
    let oracle = [
        "-B",
        "-W",
        "ignore",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/oracle.py"),
    ];
    let output = Command::new("python3")
        .args(oracle)
        .arg(&cases[0].root)
        .stdin(input)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let answers: Vec<Option<Outcome>> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(answers.len(), cases.len());
    let mut differences = Vec::new();
    for (case, theirs) in cases
        .iter()
        .zip(&answers)
        .filter(|(case, theirs)| case.ours() != **theirs)
    {
        let texts: String = case
            .profiles
            .iter()
            .map(|(name, text)| format!("--- {name}\n{text}"))
            .collect();
        let (name, cpus, ours) = (&case.name, case.cpus, case.ours());
        differences.push(format!(
            "{name} with {cpus} CPUs\nhostel: {ours:?}\nTuneD:  {theirs:?}\n{texts}"
        ));
    }
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} cases differ. The shortest:\n{}",
        differences.len(),
        differences[..differences.len().min(3)].join("\n")
    );
    let loaded = answers.iter().flatten().count();
    let with_arguments = answers
        .iter()
        .flatten()
        .filter(|outcome| !outcome.cmdline.is_empty())
        .count();
    println!(
        "{} cases agree: {loaded} load, {with_arguments} have kernel arguments",
        cases.len()
    );
    loaded
}

#[tokio::test]
async fn stock_profiles_agree() {
    let Some(root) = tuned().await else { return };
    let mut cases = Vec::new();
    for entry in fs::read_dir(root.join("usr/lib/tuned"))
        .unwrap()
        .flatten()
        .filter(|entry| entry.path().join("tuned.conf").exists())
    {
        let name = entry.file_name().into_string().unwrap();
        let variables =
            "isolated_cores=2-5,34\nno_balance_cores=3\nmax_power_state=cstate.name:C1|10";
        let child = format!("[main]\ninclude={name}\n[variables]\n{variables}\n");
        cases.push(Case::new(
            &root,
            "child",
            profiles(&[("child", &child)]),
            48,
        ));
        // Two CPUs a socket: later TuneDs pack `calc_isolated_cores`, as hostel does, and this one does not.
        let alone = Case::new(&root, &name, Profiles::new(), 4);
        // hostel's own profiles have no section for particular processors.
        if !hostel_tuned::is_built_in(&name) {
            cases.push(alone.clone().on_arm());
        }
        cases.push(alone);
    }
    assert!(compare(&cases) > 90);
}

#[tokio::test]
async fn upstreams_examples_agree() {
    let (Some(root), Some(upstream)) = (tuned().await, upstream()) else {
        return;
    };
    let mut tuneds: Vec<Tuned> = Vec::new();
    for mut document in manifest::read_paths(&[upstream.join("manifests-addons")]).unwrap() {
        if let Some(text) = document.value["data"]["tuning"].as_str() {
            document = manifest::parse("tuning", text.as_bytes())
                .unwrap()
                .remove(0);
        }
        if document.kind() == "Tuned" {
            tuneds.push(document.decode().unwrap());
        }
    }
    // Some build on profiles of other files.
    let texts = |tuned: &Tuned| {
        tuned
            .spec
            .profile
            .clone()
            .into_iter()
            .map(|profile| (profile.name, profile.data))
    };
    let all: Profiles = tuneds.iter().flat_map(texts).collect();
    let case = |tuned: &Tuned| {
        Case::new(
            &root,
            &tuned.spec.recommend[0].profile,
            all.clone().into_iter().chain(texts(tuned)).collect(),
            8,
        )
    };
    let cases: Vec<Case> = tuneds.iter().map(case).collect();
    assert!(cases.len() >= 13);
    assert_eq!(compare(&cases), cases.len());
}

#[tokio::test]
async fn generated_profiles_agree() {
    const FAMILIES: u32 = 1000;
    let Some(root) = tuned().await else { return };
    let (mut runner, families) = (
        TestRunner::new(proptest_config(FAMILIES)),
        generator::family(),
    );
    let case = |index: u32| {
        let family = families.new_tree(&mut runner).unwrap().current();
        Case::new(
            &root,
            if index.is_multiple_of(4) {
                "p0 p3"
            } else {
                "p0"
            },
            family,
            [4, 16, 40][index as usize % 3],
        )
    };
    // A mask that is read as a number can name CPU 1000000, which only TuneD goes along with.
    let is_within_limits = |case: &Case| {
        !render(&case.name, &case.profiles, case)
            .is_err_and(|problem| problem.message.starts_with("CPUs are numbered"))
    };
    let cases: Vec<Case> = (0..FAMILIES).map(case).filter(is_within_limits).collect();
    assert!(compare(&cases) > FAMILIES as usize * 3 / 4);
}
