//! Unpacks the distribution's packages into the cache. Needs no root and installs nothing; apt checks the signatures.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::cache::{Cache, Entry};
use crate::error::{Error, failed_to};
use crate::progress::Progress;

/// The system's hooks would refresh system-wide caches, and the extra indexes only cost time.
const APT_CONF: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::CNF;
Acquire::Languages "none";
Acquire::Retries "2";
Debug::NoLocking "true";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"#;

const LISTS_STAY_FRESH: Duration = Duration::from_secs(600);

pub(crate) fn is_this_system() -> bool {
    [
        "/etc/debian_version",
        "/usr/bin/apt-get",
        "/usr/bin/dpkg-deb",
    ]
    .iter()
    .all(|path| Path::new(path).exists())
}

/// A root directory with the package and those of its dependencies that the system lacks.
pub(crate) async fn unpacked(
    cache: &Cache,
    package: &str,
    progress: &Progress,
) -> Result<PathBuf, Error> {
    let is_name = package.starts_with(|c: char| c.is_ascii_alphanumeric())
        && package
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    if !is_name || !is_this_system() {
        return Err(Error::NotInstalled {
            program: package.to_owned(),
            package: package.to_owned(),
        });
    }
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let claim = match cache
        .entry(&format!("{package}-{}", system_name(&os_release)))
        .await?
    {
        Entry::Ready(root) => return Ok(root),
        Entry::Missing(claim) => claim,
    };
    let bar = progress.step(format!("Downloading {package} with apt"), None);
    let apt = Apt {
        state: cache.entries().join("apt"),
        package: package.to_owned(),
    };
    let downloads = claim.scratch().join("downloads");
    claim
        .fill(move |root| {
            let _shown_until_done = bar;
            apt.download(&downloads)?;
            for deb in fs::read_dir(&downloads)
                .map_err(failed_to("read", &downloads))?
                .flatten()
            {
                apt.run(
                    Command::new("dpkg-deb")
                        .arg("--extract")
                        .arg(deb.path())
                        .arg(root),
                )?;
            }
            Ok(())
        })
        .await
}

/// Such as `debian12-x86_64`: what was unpacked for one release may not run on the next.
pub(crate) fn system_name(os_release: &str) -> String {
    let field = |key: &str| {
        os_release
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap_or_default()
    };
    let release = [field("ID="), field("VERSION_ID=")]
        .concat()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "");
    format!("{release}-{}", std::env::consts::ARCH)
}

struct Apt {
    state: PathBuf,
    package: String,
}

impl Apt {
    fn download(&self, downloads: &Path) -> Result<(), Error> {
        let _ = fs::remove_dir_all(downloads);
        for directory in [
            downloads,
            &self.state.join("lists/partial"),
            &self.state.join("archives/partial"),
        ] {
            fs::create_dir_all(directory).map_err(failed_to("create", directory))?;
        }
        let lock_path = self.state.join("hostel.lock");
        let lock = fs::File::create(&lock_path).and_then(|file| file.lock().map(|()| file));
        let _lock = lock.map_err(failed_to("lock", &lock_path))?;
        let conf = self.state.join("apt.conf");
        fs::write(&conf, APT_CONF).map_err(failed_to("write", &conf))?;

        let stamp = self.state.join("updated");
        let age = stamp
            .metadata()
            .and_then(|found| found.modified())
            .ok()
            .and_then(|at| at.elapsed().ok());
        let is_fresh = age.is_some_and(|age| age < LISTS_STAY_FRESH);
        // One broken third-party source fails the update, so its error counts only if the download fails too.
        let updated = match is_fresh {
            true => Ok(String::new()),
            false => self.run(
                self.apt_get()
                    .args(["-o", "APT::Update::Error-Mode=any", "update"]),
            ),
        };
        let downloaded = self
            .run(self.apt_get().args([
                "--simulate",
                "--no-install-recommends",
                "install",
                &self.package,
            ]))
            .and_then(|plan| {
                self.run(
                    self.apt_get()
                        .current_dir(downloads)
                        .arg("download")
                        .args(to_fetch(&plan, &self.package)),
                )
            });
        if let Err(error) = downloaded {
            let _ = fs::remove_file(&stamp);
            return Err(updated.err().unwrap_or(error));
        }
        if !is_fresh {
            fs::write(&stamp, "").map_err(failed_to("write", &stamp))?;
        }
        Ok(())
    }

    fn apt_get(&self) -> Command {
        let mut command = Command::new("apt-get");
        command.arg("-q").arg("-c").arg(self.state.join("apt.conf"));
        for (key, directory) in [
            ("Dir::State::Lists=", self.state.join("lists")),
            ("Dir::Cache=", self.state.clone()),
        ] {
            let mut option = OsString::from(key);
            option.push(directory);
            command.arg("-o").arg(option);
        }
        command
    }

    fn run(&self, command: &mut Command) -> Result<String, Error> {
        let failed = |reason| Error::Apt {
            package: self.package.clone(),
            reason,
        };
        let output = command
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .output()
            .map_err(|cause| failed(cause.to_string()))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        let first = errors
            .lines()
            .find_map(|line| line.strip_prefix("E: "))
            .or(errors.lines().next());
        Err(failed(
            first.map_or_else(|| output.status.to_string(), str::to_owned),
        ))
    }
}

/// The package itself, and what a simulated installation would add.
pub(crate) fn to_fetch<'a>(plan: &'a str, package: &'a str) -> Vec<&'a str> {
    let added = plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    // A second C library would not match the system's loader.
    added
        .filter(|&name| name != package && name != "libc6")
        .chain([package])
        .collect()
}

/// The directories under an unpacked root that hold shared libraries.
pub(crate) fn library_dirs(root: &Path) -> Vec<PathBuf> {
    let triplet = format!("{}-linux-gnu", std::env::consts::ARCH);
    let candidates = ["usr/lib", "lib"].map(|lib| root.join(lib).join(&triplet));
    candidates
        .into_iter()
        .filter(|directory| directory.is_dir())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_dependencies_are_fetched_with_the_package() {
        let plan = "Reading package lists...\nInst libc6 [2.35] (2.36 Debian)\nInst libnftnl11 (1.2 Debian)\nInst nftables (1.0 Debian)\nConf nftables (1.0 Debian)\n";
        assert_eq!(to_fetch(plan, "nftables"), ["libnftnl11", "nftables"]);
        assert_eq!(
            to_fetch("nftables is already the newest version.\n", "nftables"),
            ["nftables"]
        );
    }

    #[test]
    fn each_release_has_its_own_entries() {
        assert!(
            system_name("VERSION_ID=\"24.04\"\nID=ubuntu\nID_LIKE=debian\n")
                .starts_with("ubuntu2404-")
        );
    }
}
