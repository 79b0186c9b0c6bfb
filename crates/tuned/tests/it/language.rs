//! What Debian's TuneD cannot check: messages, later functions, and the deliberate differences.

use hostel_tuned::{Answer, CpuList, Fact, Hardware, matches_wildcard, render, split_arguments};
use proptest::prelude::*;

use crate::{profiles, render_text};

fn machine(fact: &Fact) -> Answer {
    Answer::Text(
        match fact {
            Fact::OnlineCpus => "0-15",
            Fact::Sockets => "0 0\n0 1\n0 2\n1 3\n1 4\n1 5\n",
            Fact::Uncores => "package_00_die_00\npackage_01_die_00\npackage_01_die_01",
            Fact::Lscpu => "Architecture: x86_64\nVendor ID: AuthenticAMD\n",
            Fact::PmuName => "skylake\n",
            Fact::Hypervisor => "",
            _ => return Answer::Absent,
        }
        .to_owned(),
    )
}

#[test]
fn functions_of_later_tuneds_work() {
    for (call, expected) in [
        ("${f:log:a:b}", "ab"),
        ("${f:calc_isolated_cores}", "1-2,4-5"),
        ("${f:package2cpus:1}", "cpu3,cpu4,cpu5"),
        (
            "${f:package2uncores:[1-9]}",
            "package_01_die_00,package_01_die_01",
        ),
        (
            "${f:lscpu_check:Intel:intel:^Vendor ID.*AMD:amd:other}",
            "amd",
        ),
        ("${f:intel_recommended_pstate}", "disable"),
        ("${f:virt_check:vm:metal}", "vm"),
        ("${f:cpulist_invert:2-7,10-15}", "0,1,8,9"),
        // TuneD overlooks a call that follows an empty result at the very start.
        ("${f:strip: }${f:kb2s:2}", "4"),
        (
            "${i:PROFILE_DIR} \\${i:PROFILE_DIR}",
            "/etc/tuned/p \\${i:PROFILE_DIR}",
        ),
    ] {
        let rendered = render_text(&format!("[sysctl]\nk={call}"), &machine).unwrap();
        assert_eq!(
            rendered.sysctls()["k"].value.as_deref(),
            Ok(expected),
            "{call}"
        );
    }
}

#[test]
fn errors_name_the_profile_and_the_line() {
    for (text, expected) in [
        (
            "a=1",
            "line 1: a section header such as `[main]` must come first",
        ),
        (
            "[sysctl]\n\nvm.swappiness 10",
            "line 3: expected `key=value` or `[section]`, found \"vm.swappiness 10\"",
        ),
        (
            "[main]\nsummary=x\ninclude=opnshift",
            "line 3: there is no profile named \"opnshift\"",
        ),
        (
            "[main]\ninclude=../../etc",
            "line 2: there is no profile named \"../../etc\"",
        ),
        (
            "[main]\ninclude=realtime",
            "line 2: \"realtime\" is one of TuneD's stock profiles, and is not installed here",
        ),
        (
            "[variables]\na=${f:assertion:cores:1:2}",
            "line 2: assertion \"cores\" failed: \"1\" differs from \"2\"",
        ),
        (
            "[vm]\npriority=high",
            "line 2: priority \"high\" is not a whole number",
        ),
        (
            "[vm]\nuname_regex=(",
            "line 2: regular expression \"(\": unclosed group",
        ),
        (
            "[vm]\na=\u{100000}",
            "line 2: the character '\\u{100000}' is not allowed",
        ),
    ] {
        assert_eq!(
            render_text(text, &machine).unwrap_err().to_string(),
            format!("profile \"p\", {expected}")
        );
    }
}

#[test]
fn what_tuned_only_logs_is_a_warning() {
    let rendered =
        render_text("[sysctl]\na=${f:nope:1}\nb=${f:cpulist2hex:1-x}", &machine).unwrap();
    let warnings: Vec<_> = rendered
        .warnings
        .iter()
        .map(|warning| warning.at.line)
        .collect();
    assert_eq!(warnings, [2, 3]);
}

#[test]
fn prepended_variables_come_before_the_parents() {
    let parent = "[variables]\nlater=${early}!\n[sysctl]\nk=${later}";
    let child = "[main]\ninclude=parent\n[variables]\nprepend=true\nearly=1";
    let rendered = render(
        "child",
        &profiles(&[("parent", parent), ("child", child)]),
        &machine,
    )
    .unwrap();
    assert_eq!(rendered.sysctls()["k"].value.as_deref(), Ok("1!"));
}

#[test]
fn scripts_add_up() {
    let texts = profiles(&[
        ("a", "[script]\nscript=one.sh"),
        ("b", "[main]\ninclude=a\n[script]\nscript=/two.sh"),
    ]);
    let rendered = render("b", &texts, &machine).unwrap();
    let scripts: Vec<_> = rendered.sections[0]
        .settings
        .iter()
        .map(|script| script.value.as_deref().unwrap())
        .collect();
    assert_eq!(scripts, ["/etc/tuned/a/one.sh", "/two.sh"]);
}

#[test]
fn a_providers_profile_is_included_on_that_provider_only() {
    let texts = profiles(&[("provider-aws", "[sysctl]\ncloud=1")]);
    let has_setting = |provider: &str| {
        let node = Hardware {
            provider: Some(provider.to_owned()),
            ..Hardware::default()
        };
        render("openshift-node", &texts, &node)
            .unwrap()
            .sysctls()
            .contains_key("cloud")
    };
    assert!(has_setting("aws") && !has_setting("gce") && !has_setting("x\n[vm]"));
}

#[test]
fn arguments_split_outside_quotes() {
    assert_eq!(
        split_arguments(" a  b=\"c d\"\n a "),
        ["a", "b=\"c d\"", "a"]
    );
}

#[test]
fn wildcards_match_whole_names() {
    for (pattern, name, fits) in [
        ("cpu*", "cpu12", true),
        ("cpu[0-9]", "cpufreq", false),
        ("[!a]?", "bc", true),
        ("*a*a", "aab", false),
        ("", "a", false),
    ] {
        assert_eq!(matches_wildcard(pattern, name), fits, "{pattern} {name}");
    }
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(64))]

    #[test]
    fn a_cpu_list_survives_printing(cpus in proptest::collection::vec(0..100_u32, 0..60)) {
        let list: CpuList = cpus.into_iter().collect();
        prop_assert_eq!(list.to_string().parse(), Ok(list));
    }
}
