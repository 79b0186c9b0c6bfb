//! GRUB as Debian and Ubuntu set it up. Two hooks make `update-grub` leave the choice to a script
//! of hostel's, so that a kernel from the package manager gets the pool's arguments too.

use std::{fs, path::Path};

use hostel_linux::{Attempt, Error, Result, file, program::call};

use super::kernel::Kernel;

const UPDATE: &str = "/usr/sbin/update-grub";
const MENU: &str = "/boot/grub/grub.cfg";
const ENVIRONMENT: &str = "/boot/grub/grubenv";
const SCRIPT: &str = "/boot/grub/hostel.cfg";
/// Each with its contents and mode. The recovery entries of the menu get no arguments.
const HOOKS: [(&str, &str, u32); 2] = [
    (
        "/etc/default/grub.d/zz-hostel.cfg",
        "GRUB_CMDLINE_LINUX_DEFAULT=\"$GRUB_CMDLINE_LINUX_DEFAULT \\$hostel_arguments\"\n",
        0o644,
    ),
    ("/etc/grub.d/42_hostel", include_str!("grub-hook.sh"), 0o755),
];

/// The error says why this machine cannot try `kernel`.
pub(super) fn check(kernel: &Kernel) -> std::result::Result<(), &'static str> {
    let is_real_time = |name: &str| {
        name.starts_with("vmlinuz-") && (name.contains("-rt-") || name.ends_with("-realtime"))
    };
    let mut in_boot = fs::read_dir("/boot").into_iter().flatten().flatten();
    if ![UPDATE, MENU].iter().all(|path| Path::new(path).exists()) {
        Err(
            "hostel can set up only the GRUB of Debian and Ubuntu; boot it so yourself, or replace it",
        )
    } else if kernel
        .arguments
        .iter()
        .any(|it| it.contains(['"', '\'', '\\']))
    {
        Err("GRUB would alter an argument with a quote or a backslash; remove those")
    } else if kernel.real_time && !in_boot.any(|it| is_real_time(&it.file_name().to_string_lossy()))
    {
        Err("it has no such kernel; install one, such as Debian's linux-image-rt-amd64")
    } else {
        Ok(())
    }
}

fn script(good: &Kernel, trial: Option<&Kernel>) -> String {
    let choose = |kernel: &Kernel| {
        let entry = if kernel.real_time {
            "$hostel_real_time"
        } else {
            "$hostel_usual"
        };
        format!(
            "set hostel_arguments='{}'\nset default=\"{entry}\"\n",
            kernel.arguments.join(" ")
        )
    };
    // A GRUB that cannot write its environment, as on LVM, would try for ever, so it does not try at all.
    let trial = trial.map(|kernel| {
        let chosen = choose(kernel);
        format!("if [ -n \"$hostel_trial\" ]; then\nset hostel_trial=\nif save_env hostel_trial; then\n{chosen}fi\nfi\n")
    });
    let (good, trial) = (choose(good), trial.unwrap_or_default());
    format!("set hostel_usual=\"$default\"\n{good}{trial}export hostel_arguments\n")
}

/// Makes every boot have `good`, except that the next one has `trial`. They have passed [`check`].
pub(super) async fn configure(good: &Kernel, trial: Option<&Kernel>) -> Result<()> {
    file::replace(SCRIPT.as_ref(), script(good, trial).as_bytes(), 0o600).on("write", SCRIPT)?;
    if trial.is_some() {
        for (path, text, mode) in HOOKS {
            let path = Path::new(path);
            let made = path.parent().map_or(Ok(()), fs::create_dir_all);
            made.and_then(|()| file::replace(path, text.as_bytes(), mode))
                .on("write", path)?;
        }
        if !fs::read_to_string(MENU)
            .on("read", MENU)?
            .contains("hostel.cfg")
        {
            call(&[UPDATE]).await?;
        }
    }
    let edit = trial.map_or(["unset", "hostel_trial"], |_| ["set", "hostel_trial=1"]);
    call(&["grub-editenv", ENVIRONMENT, edit[0], edit[1]]).await?;
    // GRUB does not replay the file system's journal.
    nix::unistd::sync();
    Ok(())
}

pub(super) async fn remove() -> Result<()> {
    if !Path::new(SCRIPT).exists() {
        return Ok(());
    }
    for (path, ..) in HOOKS {
        Error::unless_missing(fs::remove_file(path).on("remove", path))?;
    }
    call(&[UPDATE]).await?;
    fs::remove_file(SCRIPT).on("remove", SCRIPT)
}
