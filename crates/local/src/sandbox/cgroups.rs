//! A node's control groups, on version 1, version 2, or both.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use hostel_linux::{Attempt, Error, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{AccessFlags, Pid, access},
};
use serde::{Deserialize, Serialize};

use crate::{home, node_error::NodeError};

pub(super) const ROOT: &str = "/sys/fs/cgroup";
const RECORD_VERSION: u32 = 1;
/// The kubelet does not start without these.
const REQUIRED: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// A place in one hierarchy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Group {
    /// As a version 1 mount option, such as `cpu,cpuacct`. Empty on version 2.
    pub controllers: String,
    pub mount_point: PathBuf,
    pub directory: PathBuf,
}

impl Group {
    /// Whether this is version 2 with no version 1 beside it.
    pub fn is_unified(&self) -> bool {
        self.mount_point == Path::new(ROOT)
    }
}

/// Whether groups for a node could be made.
pub(crate) fn check() -> Result<()> {
    let parents = parents()?;
    let mut offered = String::new();
    for parent in &parents {
        access(&parent.directory, AccessFlags::W_OK).on("write to", &parent.directory)?;
        offered += &if parent.is_unified() {
            check_can_delegate(&parent.directory)?;
            read(&parent.directory.join("cgroup.controllers"))?
        } else {
            parent.controllers.clone()
        };
        offered.push(' ');
    }
    match REQUIRED.iter().find(|required| {
        !offered
            .split([' ', ',', '\n'])
            .any(|name| name == **required)
    }) {
        Some(missing) => Err(io::ErrorKind::NotFound)
            .to(format_args!("use the {missing} controller under {ROOT}")),
        None => Ok(()),
    }
}

/// In a container, the top of the hierarchy is an ordinary group, which `cgroup.type` betrays. It
/// cannot pass the memory controller down while it holds processes.
fn check_can_delegate(top: &Path) -> Result<()> {
    if top.join("cgroup.type").exists() && !read(&top.join("cgroup.procs"))?.is_empty() {
        let remedy = "it holds this container's processes; move them into a group beneath it";
        return Err(io::Error::other(remedy)).on("enable controllers in", top);
    }
    Ok(())
}

/// Makes a group called `name` in every hierarchy, having noted them in `record`.
pub(super) fn create(name: &str, record: &Path) -> std::result::Result<Vec<Group>, NodeError> {
    let parents = parents()?;
    let groups: Vec<_> = parents
        .iter()
        .map(|parent| Group {
            directory: parent.directory.join(name),
            ..parent.clone()
        })
        .collect();
    home::write_state(
        record,
        RECORD_VERSION,
        &Record {
            groups: groups.clone(),
        },
    )?;
    for (parent, group) in parents.iter().zip(&groups) {
        if parent.is_unified() {
            delegate(&parent.directory, REQUIRED)?;
        }
        fs::create_dir_all(&group.directory).on("make", &group.directory)?;
        if group
            .controllers
            .split(',')
            .any(|controller| controller == "cpuset")
        {
            // A new version 1 cpuset is empty, and refuses processes until it is filled.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                write(
                    &group.directory.join(file),
                    &read(&parent.directory.join(file))?,
                )?;
            }
        }
    }
    Ok(groups)
}

/// Moves this process into the group.
pub(super) fn join(directory: &Path) -> Result<()> {
    write(&directory.join("cgroup.procs"), "0")
}

/// On version 2 a group holds either processes or groups with controllers. This moves init out of
/// the node's top group, now mounted at [`ROOT`], so that the kubelet can build beneath it.
pub(super) fn vacate_root() -> Result<()> {
    let (root, leaf) = (Path::new(ROOT), Path::new(ROOT).join("init"));
    fs::create_dir_all(&leaf).on("make", &leaf)?;
    join(&leaf)?;
    delegate(
        root,
        read(&root.join("cgroup.controllers"))?.split_whitespace(),
    )
}

/// Removes the recorded groups with all that is in them.
pub(super) async fn remove(record: &Path) -> std::result::Result<(), NodeError> {
    let Some(Record { groups }) = home::read_state(record, RECORD_VERSION)? else {
        return Ok(());
    };
    let deadline = tokio::time::Instant::now() + REMOVAL_TIMEOUT;
    loop {
        // Every hierarchy is visited each time: a process frozen in one keeps the others busy.
        let attempts: Vec<_> = groups
            .iter()
            .map(|group| remove_tree(&group.directory))
            .collect();
        match attempts.into_iter().find_map(Result::err) {
            None => break,
            Some(error)
                if error.cause.kind() == io::ErrorKind::ResourceBusy
                    && tokio::time::Instant::now() < deadline =>
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Some(error) => return Err(error.into()),
        }
    }
    Error::unless_missing(fs::remove_file(record).on("remove", record))?;
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Record {
    groups: Vec<Group>,
}

fn remove_tree(directory: &Path) -> Result<()> {
    let Some(entries) = Error::unless_missing(fs::read_dir(directory).on("list", directory))?
    else {
        return Ok(());
    };
    // Failures here are of processes that have just ended, or show below as a busy group.
    let members = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    for pid in members
        .lines()
        .filter_map(|line| line.parse().ok())
        .filter(|pid| *pid > 0)
    {
        kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
    }
    if directory.join("freezer.state").exists() {
        fs::write(directory.join("freezer.state"), "THAWED").ok();
    }
    let children = entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let attempts: Vec<_> = children.map(|child| remove_tree(&child.path())).collect();
    attempts.into_iter().collect::<Result<()>>()?;
    Error::unless_missing(fs::remove_dir(directory).on("remove the control group", directory))
        .map(drop)
}

fn delegate<'a>(directory: &Path, controllers: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let file = directory.join("cgroup.subtree_control");
    let enabled = read(&file)?;
    for controller in controllers {
        if !enabled.split_whitespace().any(|name| name == controller) {
            write(&file, &format!("+{controller}"))?;
        }
    }
    Ok(())
}

fn parents() -> Result<Vec<Group>> {
    Ok(find_parents(
        &read(Path::new("/proc/self/mountinfo"))?,
        &read(Path::new("/proc/self/cgroup"))?,
    ))
}

/// Where a node's groups go. On version 1 that is under this process's own, so that its limits
/// hold for the node too. On version 2 it is the top, since a group that has processes, as ours
/// does, cannot pass controllers down.
pub(crate) fn find_parents(mountinfo: &str, membership: &str) -> Vec<Group> {
    let parent = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount_root, mount_point) = mountinfo
            .lines()
            .rev()
            .find_map(|mount| mount_of(mount, controllers))?;
        let below = match controllers {
            "" => Path::new(""),
            _ => Path::new(path)
                .strip_prefix(mount_root)
                .unwrap_or(Path::new("")),
        };
        Some(Group {
            controllers: controllers.to_owned(),
            mount_point: mount_point.into(),
            directory: Path::new(mount_point).join(below),
        })
    };
    let mut parents: Vec<_> = membership.lines().filter_map(parent).collect();
    if parents.iter().any(Group::is_unified) {
        parents.retain(Group::is_unified);
    }
    parents
}

/// The root and the mount point of a line of `mountinfo`, if it mounts these controllers.
fn mount_of<'a>(line: &'a str, controllers: &str) -> Option<(&'a str, &'a str)> {
    let (place, filesystem) = line.split_once(" - ")?;
    let mut place = place.split(' ').skip(3);
    let (root, mount_point) = (place.next()?, place.next()?);
    let mut filesystem = filesystem.split(' ');
    let (kind, options) = (filesystem.next()?, filesystem.nth(1)?);
    let matches = match controllers {
        "" => kind == "cgroup2",
        _ => {
            kind == "cgroup"
                && controllers
                    .split(',')
                    .all(|name| options.split(',').any(|option| option == name))
        }
    };
    (matches && Path::new(mount_point).starts_with(ROOT)).then_some((root, mount_point))
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).on("read", path)
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).on(&format!("write {:?} to", text.trim()), path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directories(mountinfo: &str, membership: &str) -> Vec<PathBuf> {
        find_parents(mountinfo, membership)
            .into_iter()
            .map(|group| group.directory)
            .collect()
    }

    #[test]
    fn on_version_1_groups_go_under_our_own_in_each_mounted_hierarchy() {
        let mountinfo = "\
30 25 0:26 / /sys/fs/cgroup rw - tmpfs tmpfs rw
31 30 0:27 / /sys/fs/cgroup/cpuset rw shared:9 - cgroup cgroup rw,cpuset
32 30 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 30 0:29 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
34 30 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let membership = "4:rdma:/\n3:memory:/box/shell\n2:cpu,cpuacct:/user\n1:cpuset:/\n0::/user";
        let expected = ["memory/shell", "cpu,cpuacct/user", "cpuset", "unified"];
        assert_eq!(
            directories(mountinfo, membership),
            expected.map(|below| Path::new(ROOT).join(below))
        );
    }

    #[test]
    fn on_version_2_they_go_at_the_top() {
        let mountinfo = "\
30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate
31 30 0:27 / /sys/fs/cgroup/net_cls rw - cgroup net_cls rw,net_cls";
        assert_eq!(
            directories(mountinfo, "1:net_cls:/\n0::/user.slice/session-2.scope"),
            [Path::new(ROOT)]
        );
    }

    #[test]
    fn only_a_container_must_have_its_top_group_empty() {
        let top = tempfile::tempdir().unwrap();
        let set = |name: &str, text: &str| fs::write(top.path().join(name), text).unwrap();
        set("cgroup.procs", "1\n");
        check_can_delegate(top.path()).unwrap();
        set("cgroup.type", "domain\n");
        let refusal = check_can_delegate(top.path()).unwrap_err();
        assert!(refusal.to_string().contains("move them"));
        set("cgroup.procs", "");
        check_can_delegate(top.path()).unwrap();
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn the_record_opens_whole() {
        let sandbox = crate::sandbox::Sandbox::all(&home()).unwrap().remove(0);
        assert_opens::<Record>(&sandbox.cgroup_record(), RECORD_VERSION);
    }
}
