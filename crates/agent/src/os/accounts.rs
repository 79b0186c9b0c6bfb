//! Users and their SSH keys, through the system's own tools.
//!
//! A user whom the pool no longer has loses the keys and groups that it gave, and gets its earlier
//! password back. The account and its home stay, since they may hold data.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use hostel_api::node_spec::V1;
use hostel_linux::{
    Attempt, Error,
    program::{self, call},
};
use hostel_machine_config::User;
use nix::unistd::{self, Group};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::{OsError, Result};
use crate::node::{read_json, write_json};

type Users = BTreeMap<String, User>;

const KEYS: &str = ".ssh/authorized_keys";
/// Where Ignition writes a user's keys. Some systems copy them from there to [`KEYS`].
const IGNITIONS_KEYS: &str = ".ssh/authorized_keys.d/ignition";
/// Ends each line that hostel writes, so that it never removes a key that somebody else has added.
const MARK: &str = " (hostel)";

const RECORD: &str = "/var/lib/hostel/accounts.json";

/// What accounts had before a pool named them.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: V1,
    originals: BTreeMap<String, Original>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Original {
    password_hash: Option<String>,
    groups: BTreeSet<String>,
}

async fn original(name: &str) -> Result<Original> {
    let shadow = fs::read_to_string("/etc/shadow").on("read", "/etc/shadow")?;
    let hash = |line: &str| {
        Some(
            line.strip_prefix(name)?
                .strip_prefix(':')?
                .split(':')
                .next()?
                .to_owned(),
        )
    };
    let groups = call(&["id", "-Gn", "--", name]).await?;
    Ok(Original {
        password_hash: shadow.lines().find_map(hash),
        groups: groups.split_whitespace().map(str::to_owned).collect(),
    })
}

fn account(name: &str) -> Result<Option<unistd::User>> {
    Ok(unistd::User::from_name(name).to(format_args!("look up user {name}"))?)
}

pub(super) fn check(users: &Users) -> Result<()> {
    for (name, user) in users {
        let refuse = |problem: String| Err(OsError::Refused(format!("user {name}: {problem}")));
        let uid = account(name)?.map(|it| i64::from(it.uid.as_raw()));
        if let Some((has, wanted)) = uid.zip(user.uid).filter(|(has, wanted)| has != wanted) {
            return refuse(format!(
                "it has uid {has} on this machine, not {wanted}; leave the uid out"
            ));
        }
        if !Path::new("/usr/sbin/useradd").exists() {
            return refuse("this machine has no useradd; install its shadow tools".to_owned());
        }
        for group in &user.groups {
            if Group::from_name(group)
                .to(format_args!("look up group {group}"))?
                .is_none()
            {
                return refuse(format!(
                    "this machine has no group {group}; add it there, or leave it out"
                ));
            }
        }
    }
    Ok(())
}

pub(super) async fn apply(old: &Users, new: &Users) -> Result<()> {
    let nothing = User::default();
    let mut record: Record = Error::unless_missing(read_json(RECORD))?.unwrap_or_default();
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        if new.contains_key(name) && account(name)?.is_none() {
            create(name, &new[name]).await?;
        }
        if account(name)?.is_none() {
            continue;
        }
        if !old.contains_key(name) && !record.originals.contains_key(name) {
            record.originals.insert(name.clone(), original(name).await?);
            write_json(RECORD, &record)?;
        }
        let original = record.originals.get(name).cloned().unwrap_or_default();
        let [before, user] = [old, new].map(|users| users.get(name).unwrap_or(&nothing));
        change(name, before, user, &original).await?;
        authorize(name, &before.ssh_keys, &user.ssh_keys).await?;
    }
    Ok(())
}

async fn create(name: &str, user: &User) -> Result<()> {
    // A star lets keys in, where the default would lock the account.
    let mut words = vec!["useradd", "--create-home", "--password=*"];
    let options = [
        user.uid.map(|it| format!("--uid={it}")),
        user.home.as_ref().map(|it| format!("--home-dir={it}")),
    ];
    words.extend(options.iter().flatten().map(String::as_str));
    words.push(name);
    Ok(call(&words).await.map(drop)?)
}

async fn change(name: &str, before: &User, user: &User, original: &Original) -> Result<()> {
    let has = account(name)?;
    let differs = |wanted: &&String, has: Option<&Path>| has != Some(Path::new(wanted));
    let home = user
        .home
        .as_ref()
        .filter(|it| differs(it, has.as_ref().map(|it| &*it.dir)));
    let shell = user
        .shell
        .as_ref()
        .filter(|it| differs(it, has.as_ref().map(|it| &*it.shell)));
    for option in [
        home.map(|it| format!("--home={it}")),
        shell.map(|it| format!("--shell={it}")),
    ]
    .iter()
    .flatten()
    {
        call(&["usermod", option, name]).await?;
    }
    for group in before.groups.union(&user.groups) {
        let found = Group::from_name(group).to(format_args!("look up group {group}"))?;
        match (
            user.groups.contains(group) || original.groups.contains(group),
            found.is_some_and(|it| it.mem.iter().any(|it| it == name)),
        ) {
            (true, false) => drop(call(&["gpasswd", "--add", name, "--", group]).await?),
            (false, true) => drop(call(&["gpasswd", "--delete", name, "--", group]).await?),
            _ => {}
        }
    }
    if before.password_hash != user.password_hash {
        let hash = user.password_hash.as_ref().map(|it| it.text());
        let hash = hash.or(original.password_hash.clone()).unwrap_or_default();
        let mut command = Command::new("chpasswd");
        command.arg("--encrypted");
        // A second line would set another user's password.
        let line = format!("{name}:{}\n", hash.lines().next().unwrap_or("*"));
        program::run(command, &line)
            .await
            .to(format_args!("set the password of {name}"))?;
    }
    Ok(())
}

/// It runs as the user, who controls every link in the home.
async fn authorize(name: &str, before: &BTreeSet<String>, keys: &BTreeSet<String>) -> Result<()> {
    let Some(user) = account(name)? else {
        return Ok(());
    };
    let shell = async |script: String, input: &str| {
        let mut command = Command::new("sh");
        command
            .args(["-ec", &script])
            .env_remove("ENV")
            .env("HOME", &user.dir);
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        program::run(command, input)
            .await
            .to(format_args!("update the SSH keys of {name}"))
    };
    let read = |file| shell(format!("[ ! -e ~/{file} ] || cat ~/{file}"), "");
    let (present, ignitions) = (read(KEYS).await?, read(IGNITIONS_KEYS).await?);
    // On a machine that its owner has set up with Ignition, the keys there are the owner's.
    let is_pools = |line: &str| before.contains(line) && ignitions.lines().any(|it| it == line);
    for (file, text, keys) in [
        (KEYS, &present, keys),
        (IGNITIONS_KEYS, &ignitions, &BTreeSet::new()),
    ] {
        let wanted = with_keys(text, is_pools, keys);
        if wanted != *text {
            let write = format!(
                "umask 077; mkdir -p ~/.ssh; cat >~/{file}.new; sync ~/{file}.new; mv ~/{file}.new ~/{file}"
            );
            shell(write, &wanted).await?;
        }
    }
    Ok(())
}

/// `present` with `keys` in place of those that hostel has written, or Ignition has for the pool.
fn with_keys(present: &str, is_pools: impl Fn(&str) -> bool, keys: &BTreeSet<String>) -> String {
    let others = present
        .lines()
        .filter(|line| !line.ends_with(MARK) && !is_pools(line));
    (others.map(|line| format!("{line}\n")))
        .chain(keys.iter().map(|key| format!("{key}{MARK}\n")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pools_keys_come_and_go() {
        let (own, pools) = (
            "# mine\nssh-ed25519 A\n",
            ["ssh-ed25519 A".to_owned()].into(),
        );
        let both = with_keys(own, |_| false, &pools);
        assert_eq!(both, format!("{own}ssh-ed25519 A (hostel)\n"));
        assert_eq!(with_keys(&both, |_| false, &pools), both);
        assert_eq!(with_keys(&both, |_| false, &BTreeSet::new()), own);
        assert_eq!(
            with_keys(own, |line| line == "ssh-ed25519 A", &BTreeSet::new()),
            "# mine\n"
        );
    }
}
