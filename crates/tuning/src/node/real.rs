//! A machine with files and programs.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hostel_api::node_spec::SYSTEM_PATH;
use hostel_tuned::{Answer, Fact, Node};

use super::facts;
use super::system::{Kernel, System};

/// `/proc/cpuinfo` of the largest machines fits.
const MAX_READ: u64 = 4 << 20;
const COMMAND_TIME: Duration = Duration::from_secs(60);
const COMMAND_POLL: Duration = Duration::from_millis(5);

pub(super) struct Real {
    root: PathBuf,
    kernel: Kernel,
}

impl Real {
    pub fn new(root: &Path, shares_kernel: bool) -> Self {
        Self {
            root: root.to_owned(),
            kernel: if shares_kernel {
                Kernel::Shared
            } else {
                Kernel::Own
            },
        }
    }

    fn locate(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    fn program(&self, name: &str) -> Option<PathBuf> {
        let directories = if name.contains('/') { "" } else { SYSTEM_PATH };
        directories
            .split(':')
            .map(|directory| self.locate(&format!("{directory}/{name}")))
            .find(|path| path.is_file())
    }
}

fn read_some(file: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_READ).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Node for Real {
    fn ask(&self, fact: &Fact) -> Answer {
        facts::find_out(self, fact)
    }
}

impl System for Real {
    fn kernel(&self) -> Kernel {
        self.kernel
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let path = self.locate(path);
        // Opening a pipe or a device could block for ever.
        if !fs::metadata(&path)?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        read_some(&File::open(path)?)
    }

    fn set(&self, path: &str, value: &str) -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .truncate(true)
            .open(self.locate(path))?;
        // In one write, and never an empty one, which the kernel would not see.
        file.write_all(format!("{value}\n").as_bytes())
    }

    fn store(&self, path: &str, text: Option<&str>) -> io::Result<()> {
        let path = self.locate(path);
        let Some(text) = text else {
            return fs::remove_file(path).or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound {
                    Ok(())
                } else {
                    Err(error)
                }
            });
        };
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = path.with_extension("new");
        fs::write(&draft, text)?;
        fs::rename(draft, path)
    }

    fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.locate(directory))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    fn run(&self, command: &[&str]) -> io::Result<String> {
        let (program, arguments) = command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let path = self.program(program).ok_or(io::ErrorKind::NotFound)?;
        // Files, because a pipe stays open as long as any child of the command does.
        let (mut output, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut child = Command::new(path)
            .args(arguments)
            .env_clear()
            .envs([("LC_ALL", "C"), ("PATH", SYSTEM_PATH)])
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?)
            .spawn()?;
        let started = Instant::now();
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            if started.elapsed() > COMMAND_TIME
                || output.metadata()?.len() + errors.metadata()?.len() > MAX_READ
            {
                child.kill().and_then(|()| child.wait())?;
                return Err(io::Error::other(format!(
                    "{program} ran too long or wrote too much"
                )));
            }
            std::thread::sleep(COMMAND_POLL);
        };
        output.rewind().and_then(|()| errors.rewind())?;
        let output = read_some(&output)?;
        if status.success() {
            return Ok(output);
        }
        let said = read_some(&errors)? + &output;
        Err(io::Error::other(format!(
            "{program} failed: {}",
            said.lines().next().unwrap_or("it gave no reason")
        )))
    }
}
