//! A simulated machine: every setting exists, and holds what was last written to it.

use std::collections::BTreeMap;
use std::io;

use hostel_api::node_pool::Arch;
use hostel_tuned::{Answer, Fact, Hardware, Node};
use parking_lot::Mutex;

use super::system::{Kernel, System};

pub(super) struct Simulated {
    hardware: Hardware,
    files: Mutex<BTreeMap<String, String>>,
}

impl Simulated {
    pub fn new(cpus: u32, arch: Option<Arch>, kernel_arguments: &[String]) -> Self {
        let hardware = Hardware {
            cpus: Some(cpus),
            arch,
            is_virtual: Some(true),
            provider: None,
        };
        Self {
            hardware,
            files: Mutex::new([("/proc/cmdline".to_owned(), kernel_arguments.join(" "))].into()),
        }
    }
}

impl Node for Simulated {
    fn ask(&self, fact: &Fact) -> Answer {
        match fact {
            Fact::Sockets => Answer::Text(
                (0..self.hardware.cpus.unwrap_or_default())
                    .map(|cpu| format!("0 {cpu}\n"))
                    .collect(),
            ),
            _ => self.hardware.ask(fact),
        }
    }
}

impl System for Simulated {
    fn kernel(&self) -> Kernel {
        Kernel::Simulated
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let is_setting = path.starts_with("/proc/sys/") || path.starts_with("/sys/");
        let text = self
            .files
            .lock()
            .get(path)
            .cloned()
            .or(is_setting.then(|| "0".to_owned()));
        text.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn set(&self, path: &str, value: &str) -> io::Result<()> {
        self.store(path, Some(value))
    }

    fn store(&self, path: &str, text: Option<&str>) -> io::Result<()> {
        match text {
            Some(text) => self.files.lock().insert(path.to_owned(), text.to_owned()),
            None => self.files.lock().remove(path),
        };
        Ok(())
    }

    fn list(&self, _: &str) -> Vec<String> {
        Vec::new()
    }

    fn run(&self, _: &[&str]) -> io::Result<String> {
        Err(io::ErrorKind::NotFound.into())
    }
}
