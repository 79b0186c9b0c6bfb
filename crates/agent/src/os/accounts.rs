//! Users and their SSH keys, through the system's own tools.
//!
//! A user whom the pool no longer has loses the keys, the password and the groups that it gave.
//! The account and its home stay, since they may hold data.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use hostel_linux::{
    Attempt,
    program::{self, call},
};
use hostel_machine_config::User;
use nix::unistd::{self, Group};
use tokio::process::Command;

use super::{OsError, Result};

type Users = BTreeMap<String, User>;

const KEYS: &str = ".ssh/authorized_keys";
/// Where Ignition writes a user's keys. Some systems copy them from there to [`KEYS`].
const IGNITIONS_KEYS: &str = ".ssh/authorized_keys.d/ignition";
/// Ends each line that hostel writes, so that it never removes a key that somebody else has added.
const MARK: &str = " (hostel)";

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
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        if new.contains_key(name) && account(name)?.is_none() {
            create(name, &new[name]).await?;
        }
        if account(name)?.is_some() {
            let [before, user] = [old, new].map(|users| users.get(name).unwrap_or(&nothing));
            change(name, before, user).await?;
            authorize(name, &user.ssh_keys).await?;
        }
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

async fn change(name: &str, before: &User, user: &User) -> Result<()> {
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
            user.groups.contains(group),
            found.is_some_and(|it| it.mem.iter().any(|it| it == name)),
        ) {
            (true, false) => drop(call(&["gpasswd", "--add", name, "--", group]).await?),
            (false, true) => drop(call(&["gpasswd", "--delete", name, "--", group]).await?),
            _ => {}
        }
    }
    if before.password_hash != user.password_hash {
        let hash = user
            .password_hash
            .as_ref()
            .map_or("*".to_owned(), |it| it.text());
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
async fn authorize(name: &str, keys: &BTreeSet<String>) -> Result<()> {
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
    let wanted = with_keys(&present, &ignitions, keys);
    if wanted != present || !ignitions.is_empty() {
        let write = format!(
            "umask 077; mkdir -p ~/.ssh; cat >~/{KEYS}.new; sync ~/{KEYS}.new; mv ~/{KEYS}.new ~/{KEYS}"
        );
        shell(format!("{write}; rm -f ~/{IGNITIONS_KEYS}"), &wanted).await?;
    }
    Ok(())
}

/// `present` with `keys` in place of those that hostel or Ignition has written.
fn with_keys(present: &str, ignitions: &str, keys: &BTreeSet<String>) -> String {
    let is_others = |line: &&str| !line.ends_with(MARK) && !ignitions.lines().any(|it| it == *line);
    let others = present
        .lines()
        .filter(is_others)
        .map(|line| format!("{line}\n"));
    others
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
        let both = with_keys(own, "", &pools);
        assert_eq!(both, format!("{own}ssh-ed25519 A (hostel)\n"));
        assert_eq!(with_keys(&both, "", &pools), both);
        assert_eq!(with_keys(&both, "", &BTreeSet::new()), own);
        assert_eq!(
            with_keys(own, "ssh-ed25519 A\n", &BTreeSet::new()),
            "# mine\n"
        );
    }
}
