//! The real host's code, on a folder that stands in for the machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hostel_api::tuned::{DaemonConfig, ProfileConfig, ProfileSpec, ProfileText, SettingState};

use super::real::Real;
use super::report::{Outcome, Tuned};
use super::system::System;
use super::*;

struct Machine {
    root: tempfile::TempDir,
    shares_kernel: bool,
    reapply_sysctl: Option<bool>,
}

impl Machine {
    fn with(files: &[(&str, &str)]) -> Self {
        let machine = Self {
            root: tempfile::tempdir().unwrap(),
            shares_kernel: false,
            reapply_sysctl: None,
        };
        files
            .iter()
            .for_each(|(path, text)| machine.system().store(path, Some(text)).unwrap());
        machine
    }

    /// A new one each time, as after a restart of the agent.
    fn system(&self) -> Real {
        Real::new(self.root.path(), self.shares_kernel)
    }

    /// A program that notes its arguments in /calls and then runs `script` in the root.
    fn install(&self, program: &str, script: &str) {
        let root = self.root.path().display();
        let text = format!("#!/bin/sh\ncd {root}\necho {program} \"$@\" >> calls\n{script}\n");
        // Written by a child: a file that this process had open could be "busy" when another test forks.
        let path = self.root.path().join("usr/sbin").join(program);
        self.system().store("/draft", Some(&text)).unwrap();
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        assert!(
            std::process::Command::new("cp")
                .arg(self.root.path().join("draft"))
                .arg(&path)
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        self.system()
            .read(path)
            .unwrap_or_default()
            .trim()
            .to_owned()
    }

    fn try_tune(&self, text: &str) -> Outcome {
        let tuned_config = Some(DaemonConfig {
            reapply_sysctl: self.reapply_sysctl,
        });
        let config = ProfileConfig {
            tuned_profile: "p".into(),
            tuned_config,
            ..ProfileConfig::default()
        };
        apply::tune(
            &self.system(),
            &ProfileSpec {
                config,
                profile: vec![ProfileText {
                    name: "p".into(),
                    data: text.into(),
                }],
            },
        )
    }

    fn tune(&self, text: &str) -> Tuned {
        self.try_tune(text).unwrap()
    }
}

#[track_caller]
fn assert_outcome(tuned: &Tuned, name: &str, state: SettingState, words: &str) {
    let (report, _) = tuned
        .reports
        .iter()
        .find(|(report, _)| report.name == name || report.value == name)
        .unwrap();
    assert!(
        report.state == state && report.reason.as_deref().unwrap_or_default().contains(words),
        "{report:?}"
    );
}

const SWAPPINESS: &str = "/proc/sys/vm/swappiness";
const BACKLOG: &str = "/proc/sys/net/core/somaxconn";
const HUGE: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

#[test]
fn settings_are_applied_changed_and_restored() {
    let queues = [
        "/sys/block/sda/queue/nr",
        "/sys/block/sdb/queue/nr",
        "/sys/block/loop0/queue/nr",
    ];
    let vlan = "/proc/sys/net/ipv4/conf/eth0.5/rp_filter";
    let machine = Machine::with(&[
        (SWAPPINESS, "60\n"),
        (HUGE, "always [madvise] never\n"),
        (vlan, "0"),
        (queues[0], "1"),
        (queues[1], "2"),
        (queues[2], "3"),
    ]);
    let state =
        || [SWAPPINESS, HUGE, vlan, queues[0], queues[1], queues[2]].map(|path| machine.read(path));
    let tuned = machine.tune("[sysctl]\nvm.swappiness=\"5\"\nnet.ipv4.conf.eth0/5.rp_filter=2\nvm.none=1\n[vm]\ntransparent_hugepages=never\n[sysfs]\n/sys/block/sd*/queue/nr=9");
    assert_eq!(state(), ["5", "never", "2", "9", "9", "3"]);
    assert_outcome(&tuned, "vm.swappiness", SettingState::Applied, "");
    assert_outcome(&tuned, "vm.none", SettingState::Refused, "no such setting");

    machine.tune("[sysctl]\nvm.swappiness=6");
    assert_eq!(state(), ["6", "madvise", "0", "1", "2", "3"]);
    assert!(
        machine
            .try_tune("[main]\ninclude=realtime")
            .unwrap_err()
            .contains("not installed")
    );
    assert_eq!(machine.read(SWAPPINESS), "6");
    machine.tune("");
    assert_eq!(machine.read(SWAPPINESS), "60");
}

#[test]
fn a_bound_is_measured_against_the_untuned_value() {
    let machine = Machine::with(&[(BACKLOG, "4096")]);
    for (value, expected) in [
        (">2048", "4096"),
        (">8000", "8000"),
        (">2048", "4096"),
        ("<100", "100"),
        ("<5000", "4096"),
    ] {
        machine.tune(&format!("[sysctl]\nnet.core.somaxconn={value}"));
        assert_eq!(machine.read(BACKLOG), expected, "{value}");
    }
}

#[test]
fn a_value_that_does_not_read_back_is_refused() {
    // A file that holds `a [b]` reads as the choice `b`.
    let tuned = Machine::with(&[(SWAPPINESS, "60")]).tune("[sysctl]\nvm.swappiness=a [b]");
    assert_outcome(
        &tuned,
        "vm.swappiness",
        SettingState::Refused,
        "the kernel made it b",
    );
    for (a, b, same) in [
        ("0000000f", "F", true),
        ("0,00000001", "1", true),
        ("1 2", "1\t2", true),
        ("Y", "1", true),
        ("1,2", "12", false),
        ("0", "", false),
    ] {
        assert_eq!(kernel_files::same(a, b), same, "{a} {b}");
    }
}

#[test]
fn a_shared_kernel_keeps_its_host_wide_settings() {
    let global = [
        SWAPPINESS,
        HUGE,
        "/proc/sys/net/core/rmem_max",
        "/proc/sys/net/netfilter/nf_conntrack_max",
        "/sys/x",
    ];
    let mut machine = Machine::with(&global.map(|path| (path, "1")));
    machine.system().store(BACKLOG, Some("1")).unwrap();
    machine.shares_kernel = true;
    ["modprobe", "tuned-adm", "sysctl"]
        .into_iter()
        .for_each(|program| machine.install(program, ""));
    let tuned = machine.tune(
        "[sysctl]\nnet.core.somaxconn=2\nvm.swappiness=2\nnet.core.rmem_max=2\nnet.netfilter.nf_conntrack_max=2\nnet.netfilter.*=2\n\
         net.//.vm.swappiness=2\nnet/../vm/swappiness=2\nnet.ipv4.x=${f:exec:sysctl:-w:a=1}\n[sysfs]\n/sys/x=2\n[vm]\ntransparent_hugepages=never\n\
         [modules]\nm=+r a=1\n[cpu]\ngovernor=performance",
    );
    let applied = tuned
        .reports
        .iter()
        .filter(|(report, _)| report.state != SettingState::Refused);
    assert_eq!(
        applied.map(|(report, _)| &report.name).collect::<Vec<_>>(),
        ["net.core.somaxconn"]
    );
    assert_outcome(
        &tuned,
        "vm.swappiness",
        SettingState::Refused,
        "shares its host's kernel",
    );
    assert_eq!(global.map(|path| machine.read(path)), ["1"; 5]);
    assert_eq!(
        (
            machine.read(BACKLOG).as_str(),
            machine.read("/calls").as_str()
        ),
        ("2", "")
    );
}

#[test]
fn no_setting_reaches_outside_its_tree() {
    let machine = Machine::with(&[("/etc/passwd", "kept"), ("/sys/a/b", "")]);
    let tuned = machine.tune("[sysfs]\n/etc/passwd=x\n/sys/../etc/passwd=x\n/sys/.?/etc/passwd=x\n[modules]\nm=a=1\n  install m /bin/sh\n-x=a");
    assert!(
        tuned
            .reports
            .iter()
            .all(|(report, _)| report.state == SettingState::Refused)
    );
    assert_eq!(
        (
            machine.read("/etc/passwd").as_str(),
            machine.system().list("/etc").len()
        ),
        ("kept", 1)
    );
}

#[test]
fn the_machines_own_sysctl_files_win_unless_the_rule_says_otherwise() {
    let mut machine = Machine::with(&[
        (SWAPPINESS, "7"),
        ("/etc/sysctl.d/9.conf", "# x\nvm.swappiness = 7"),
    ]);
    assert_outcome(
        &machine.tune("[sysctl]\nvm.swappiness=1"),
        "vm.swappiness",
        SettingState::Refused,
        "/etc/sysctl.d/9.conf sets it to 7",
    );
    machine.reapply_sysctl = Some(false);
    machine.tune("[sysctl]\nvm.swappiness=1");
    assert_eq!(machine.read(SWAPPINESS), "1");
}

#[test]
fn kernel_arguments_are_worked_out_from_the_machine_and_checked_against_its_boot() {
    let cpus = "/sys/devices/system/cpu";
    let machine = Machine::with(&[
        ("/proc/cmdline", "ro nosmt\n"),
        (&format!("{cpus}/online"), "0-2\n"),
        (
            "/usr/lib/tuned/stock/tuned.conf",
            "[bootloader]\ncmdline=nosmt",
        ),
    ]);
    for cpu in 0..3 {
        machine
            .system()
            .store(
                &format!("{cpus}/cpu{cpu}/topology/physical_package_id"),
                Some("0\n"),
            )
            .unwrap();
    }
    machine.install("say", "printf hi");
    let tuned = machine.tune("[main]\ninclude=stock\n[bootloader]\ncmdline_b=a=${f:calc_isolated_cores} b=${f:cpulist_invert:1} ${f:exec:say}");
    assert_eq!(tuned.kernel_line.as_deref(), Some("nosmt a=1-2 b=0,2 hi"));
    assert_outcome(&tuned, "nosmt", SettingState::Applied, "");
    assert_outcome(&tuned, "a=1-2", SettingState::AwaitingReboot, "");
}

#[test]
fn module_options_are_stored_read_back_and_removed() {
    let machine = Machine::with(&[
        ("/sys/module/busy/parameters/a", "0"),
        ("/sys/module/my_mod/parameters/b", "N"),
        ("/elsewhere", "private"),
    ]);
    let outside = machine.tune("[modules]\nbusy=../../../../elsewhere=1");
    assert_outcome(&outside, "busy", SettingState::Applied, "");
    machine.install("modprobe", "echo Y > sys/module/my_mod/parameters/b");
    let text = "[modules]\nbusy=a=1\nmy-mod=+r b=1\nlater=c=2";
    let tuned = machine.tune(text);
    assert_outcome(&tuned, "busy", SettingState::AwaitingReboot, "has a=0");
    assert_outcome(&tuned, "my-mod", SettingState::Applied, "");
    assert_outcome(&tuned, "later", SettingState::Applied, "not loaded");
    assert_eq!(
        machine.read("/etc/modprobe.d/hostel-tuning.conf"),
        "options busy a=1\noptions my-mod b=1\noptions later c=2"
    );
    machine.tune(text);
    assert_eq!(
        machine.read("/calls"),
        "modprobe -r my-mod\nmodprobe my-mod"
    );
    machine.tune("");
    assert!(machine.system().list("/etc/modprobe.d").is_empty());
}

#[test]
fn other_plug_ins_go_to_tuned_where_there_is_one() {
    let machine = Machine::with(&[("/etc/tuned/active_profile", "balanced\n")]);
    let text = "[variables]\nd=sda\n[sysctl]\na=1\n[fast]\ntype=disk\ndevices=${d}\nreadahead=4096";
    assert_outcome(
        &machine.tune(text),
        "readahead",
        SettingState::Refused,
        "needs TuneD",
    );

    machine.install("tuned-adm", "test -e broken && { echo no bus >&2; exit 1; }\n[ $1 != profile ] || echo $2 > etc/tuned/active_profile");
    assert_outcome(
        &machine.tune(text),
        "readahead",
        SettingState::Applied,
        "by TuneD",
    );
    assert!(
        machine
            .read("/etc/tuned/hostel/tuned.conf")
            .ends_with("Profile\n\n[section_0]\ntype=disk\ndevices=sda\nreadahead=4096")
    );
    machine.tune(text);
    assert_eq!(machine.read("/calls").matches("profile hostel").count(), 1);

    machine.system().store("/broken", Some("")).unwrap();
    assert_outcome(
        &machine.tune("[cpu]\ngovernor=x"),
        "governor",
        SettingState::Refused,
        "no bus",
    );
    machine.system().store("/broken", None).unwrap();
    machine.tune("");
    assert_eq!(machine.read("/etc/tuned/active_profile"), "balanced");
}

#[test]
fn nothing_is_changed_if_the_record_of_originals_is_from_a_later_release() {
    let machine = Machine::with(&[
        (SWAPPINESS, "60"),
        ("/run/hostel/tuning.json", r#"{"version": 2}"#),
    ]);
    assert!(
        machine
            .try_tune("[sysctl]\nvm.swappiness=1")
            .unwrap_err()
            .contains("later release")
    );
    assert_eq!(machine.read(SWAPPINESS), "60");
}
