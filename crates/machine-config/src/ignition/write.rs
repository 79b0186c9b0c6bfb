//! Writing an Ignition 3.3 configuration.

use std::collections::BTreeSet;

use ignition_config::v3_3 as spec;

use super::{FirstBoot, contents::inline};
use crate::{
    fields::{canonical_json, is_empty, prune},
    system::{Account, Contents, Entry, EntryKind, System, Unit, User},
};

/// Leaves out what is unset, which the schema's types would write as nulls.
pub(crate) fn to_json(config: &spec::Config, first_boot: &FirstBoot) -> Vec<u8> {
    let mut value = serde_json::to_value(config).unwrap_or_default();
    prune(&mut value, is_empty);
    first_boot.add_to(&mut value);
    canonical_json(&value)
}

pub(crate) fn write(system: &System) -> spec::Config {
    let users = system
        .users
        .iter()
        .map(|(name, given)| user(name, given))
        .collect();
    let units = system
        .units
        .iter()
        .map(|(name, given)| unit(name, given))
        .collect();
    spec::Config {
        kernel_arguments: Some(kernel_arguments(&system.kernel_arguments)),
        passwd: Some(spec::Passwd {
            users: Some(users),
            groups: None,
        }),
        storage: Some(storage(system)),
        systemd: Some(spec::Systemd { units: Some(units) }),
        ..spec::Config::default()
    }
}

fn kernel_arguments(arguments: &[String]) -> spec::KernelArguments {
    // Ignition refuses a list with repeats, yet `hugepages=4` may rightly follow two page sizes.
    let has_repeats = arguments.iter().collect::<BTreeSet<_>>().len() < arguments.len();
    let list = if has_repeats {
        vec![arguments.join(" ")]
    } else {
        arguments.to_vec()
    };
    spec::KernelArguments {
        should_exist: Some(list),
        should_not_exist: None,
    }
}

fn storage(system: &System) -> spec::Storage {
    let (mut files, mut directories, mut links) = (Vec::new(), Vec::new(), Vec::new());
    for (path, Entry { kind, user, group }) in &system.entries {
        let path = path.clone();
        let user = user
            .as_ref()
            .map(account)
            .map(|(id, name)| spec::NodeUser { id, name });
        let group = group
            .as_ref()
            .map(account)
            .map(|(id, name)| spec::NodeGroup { id, name });
        match kind {
            EntryKind::File { contents, mode } => files.push(spec::File {
                contents: Some(inline(contents.as_ref())),
                mode: Some((*mode).into()),
                overwrite: Some(true),
                user,
                group,
                ..spec::File::new(path)
            }),
            EntryKind::Directory { mode } => directories.push(spec::Directory {
                mode: Some((*mode).into()),
                user,
                group,
                ..spec::Directory::new(path)
            }),
            EntryKind::Link { target } => links.push(spec::Link {
                target: Some(target.clone()),
                overwrite: Some(true),
                user,
                group,
                ..spec::Link::new(path)
            }),
        }
    }
    spec::Storage {
        files: Some(files),
        directories: Some(directories),
        links: Some(links),
        disks: None,
        filesystems: None,
        luks: None,
        raid: None,
    }
}

fn account(account: &Account) -> (Option<i64>, Option<String>) {
    match account {
        Account::Id(id) => (Some((*id).into()), None),
        Account::Name(name) => (None, Some(name.clone())),
    }
}

fn unit(name: &str, unit: &Unit) -> spec::Unit {
    let dropins = unit.dropins.iter();
    let dropins = dropins.map(|(name, text)| spec::Dropin {
        name: name.clone(),
        contents: Some(text.text()),
    });
    spec::Unit {
        name: name.to_owned(),
        contents: unit.contents.as_ref().map(Contents::text),
        dropins: Some(dropins.collect()),
        enabled: unit.enabled,
        mask: unit.mask,
    }
}

fn user(name: &str, user: &User) -> spec::User {
    spec::User {
        ssh_authorized_keys: Some(user.ssh_keys.iter().cloned().collect()),
        groups: Some(user.groups.iter().cloned().collect()),
        password_hash: user.password_hash.as_ref().map(Contents::text),
        uid: user.uid,
        home_dir: user.home.clone(),
        shell: user.shell.clone(),
        ..spec::User::new(name.to_owned())
    }
}
