//! `hostel tuning`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fmt, fs, io::Read};

use hostel_api::{manifest, node_pool::Arch};
use hostel_tuned::{Answer, Fact, Hardware, Node, limits};
use hostel_tuning::Evaluation;
use serde::Serialize;

use crate::output::{OutputArgs, note};

/// Work with node tuning
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Render(Render),
}

/// Show the kernel arguments and settings that a Tuned or PerformanceProfile comes to
///
/// Needs no cluster. It runs no command and reads no file that a profile names: what depends on
/// those, or on the hardware, is listed as needing a node.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel tuning render -f examples/tuning-hugepages.yaml
  hostel tuning render -f tuned.yaml --cpus 16 -o json
  hostel tuning render -f tuned.yaml --profile latency --profiles-dir /usr/lib/tuned")]
struct Render {
    /// A Tuned, a PerformanceProfile, or a ConfigMap that holds one; - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// The profile to evaluate [default: that of the rule with the lowest priority number]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// How many CPUs the node has
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::CPUS)))]
    cpus: Option<u32>,
    /// The node's architecture: amd64, arm64, ppc64le or s390x
    #[arg(long, value_name = "ARCH", default_value = "amd64", value_parser = parse_arch)]
    arch: Arch,
    /// A folder of TuneD's stock profiles, each in NAME/tuned.conf
    #[arg(long, value_name = "DIR")]
    profiles_dir: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

fn parse_arch(text: &str) -> Result<Arch, serde_json::Error> {
    serde_json::from_value(text.into())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Command::Render(args) = args.command;
    if let Some(directory) = args
        .profiles_dir
        .as_ref()
        .filter(|directory| !directory.is_dir())
    {
        anyhow::bail!("--profiles-dir {} is not a folder", directory.display());
    }
    let hardware = Hardware {
        cpus: args.cpus,
        arch: Some(args.arch),
        ..Hardware::default()
    };
    let node = |fact: &Fact| match (fact, &args.profiles_dir) {
        (Fact::Profile(name), Some(directory)) => Answer::from(stock_profile(directory, name)),
        _ => hardware.ask(fact),
    };
    let documents = manifest::read_paths(&args.files)?;
    let evaluation = hostel_tuning::evaluate(documents, args.profile.as_deref(), args.arch, &node)?;
    evaluation
        .warnings
        .iter()
        .for_each(|warning| note(format!("warning: {warning}")));
    args.output.print(&Report::new(&evaluation))?;
    Ok(ExitCode::SUCCESS)
}

/// TuneD 2.23 moved its profiles one folder down.
fn stock_profile(directory: &Path, name: &str) -> Option<String> {
    let open = |directory: PathBuf| fs::File::open(directory.join(name).join("tuned.conf")).ok();
    let file = open(directory.to_owned()).or_else(|| open(directory.join("profiles")))?;
    let mut bytes = Vec::new();
    // One byte more, so that an overlong profile is refused and not cut short.
    file.take(limits::TEXT_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    profile: &'a str,
    /// Empty unless all are known.
    kernel_arguments: &'a [String],
    kernel_arguments_known: bool,
    sysctl: BTreeMap<&'a str, &'a str>,
    /// The other sections' settings.
    settings: BTreeMap<&'a str, BTreeMap<&'a str, &'a str>>,
    needs_node: Vec<String>,
    warnings: &'a [String],
    #[serde(skip)]
    evaluation: &'a Evaluation,
}

impl<'a> Report<'a> {
    fn new(evaluation: &'a Evaluation) -> Self {
        let rendered = &evaluation.rendered;
        let known = |setting: &'a hostel_tuned::Setting| {
            Some((setting.name.as_str(), setting.value.as_deref().ok()?))
        };
        let others = rendered
            .sections
            .iter()
            .filter(|section| section.plugin != "sysctl" && !section.settings.is_empty());
        Self {
            profile: &evaluation.profile,
            kernel_arguments: evaluation.kernel_arguments.as_deref().unwrap_or_default(),
            kernel_arguments_known: evaluation.kernel_arguments.is_some(),
            sysctl: rendered.sysctls().into_values().filter_map(known).collect(),
            settings: others
                .map(|section| {
                    (
                        section.name.as_str(),
                        section.settings.iter().filter_map(known).collect(),
                    )
                })
                .collect(),
            needs_node: rendered.needs().0.iter().map(Fact::to_string).collect(),
            warnings: &evaluation.warnings,
            evaluation,
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rendered = &self.evaluation.rendered;
        writeln!(f, "Profile: {}", self.profile)?;
        match rendered.kernel_line.text() {
            Ok(_) if self.kernel_arguments.is_empty() => writeln!(f, "Kernel arguments: none")?,
            Ok(_) => writeln!(f, "Kernel arguments: {}", self.kernel_arguments.join(" "))?,
            Err(needs) => writeln!(
                f,
                "Kernel arguments: {}  (needs {needs})",
                rendered.kernel_line.outline()
            )?,
        }
        for section in rendered
            .sections
            .iter()
            .filter(|section| !section.settings.is_empty())
        {
            writeln!(f, "\n[{}]", visible(&section.name))?;
            for setting in section.controls.iter().chain(&section.settings) {
                let name = visible(&setting.name);
                match &setting.value {
                    Ok(value) => writeln!(f, "{name} = {}", visible(value))?,
                    Err(needs) => writeln!(f, "{name} = <?>  (needs {needs})")?,
                }
            }
        }
        if !self.needs_node.is_empty() {
            writeln!(
                f,
                "\nOnly a node can supply: {}",
                self.needs_node.join(", ")
            )?;
        }
        for fact in rendered.needs().0 {
            match fact {
                Fact::OnlineCpus => writeln!(f, "Pass --cpus to supply the CPUs.")?,
                Fact::Profile(name) => writeln!(f, "Pass --profiles-dir to supply {name}.")?,
                _ => {}
            }
        }
        Ok(())
    }
}

fn visible(text: &str) -> String {
    text.replace(char::is_control, " ")
}
