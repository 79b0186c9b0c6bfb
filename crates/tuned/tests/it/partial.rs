//! Evaluation without a node.

use std::path::Path;

use hostel_tuned::{Answer, Fact, Hardware, Node, render};
use proptest::prelude::*;

use crate::differential::Case;
use crate::{generator, render_text};

fn needs_of_line(text: &str) -> String {
    render_text(text, &Hardware::default())
        .unwrap()
        .kernel_line
        .text()
        .unwrap_err()
        .to_string()
}

#[test]
fn the_built_in_profiles_need_nothing() {
    let rendered = render(
        "openshift-node openshift-control-plane",
        &Default::default(),
        &Hardware::default(),
    )
    .unwrap();
    assert!(rendered.needs().is_empty() && rendered.warnings.is_empty());
    assert_eq!(rendered.kernel_line.text(), Ok(""));
}

#[test]
fn a_result_names_the_facts_that_it_lacks() {
    let line = "[bootloader]\ncmdline=a=${v}\n";
    for (before, needs) in [
        (
            "[variables]\nv=${f:cpulist2hex:${f:cpulist_invert:1}}${f:exec:id:-u}\n",
            "online CPUs, command id -u",
        ),
        (
            "[variables]\nv=1\ninclude=/etc/x.conf\n",
            "file /etc/x.conf",
        ),
        (
            "[main]\ninclude=realtime\n[variables]\nv=1\n",
            "stock profile realtime",
        ),
        (
            "[main]\ninclude=${f:virt_check:a:b}\n",
            "virtual machine or bare metal",
        ),
        ("[bootloader]\nuname_regex=x86\n", "uname"),
    ] {
        assert_eq!(needs_of_line(&format!("{before}{line}")), needs);
    }
}

#[test]
fn a_missing_fact_spoils_only_what_depends_on_it() {
    let text = "[variables]\ninclude=/x\nv=1\nunused=${f:exec:reboot}\n[sysctl]\nknown=${v}\nopen=${f:cpulist_invert:0}\n[bootloader]\ncmdline=a=${v}";
    let rendered = render_text(text, &Hardware::default()).unwrap();
    assert_eq!(rendered.kernel_line.text(), Ok("a=1"));
    assert_eq!(rendered.sysctls()["known"].value.as_deref(), Ok("1"));
    assert_eq!(rendered.needs().to_string(), "online CPUs");
    assert!(
        render_text(
            text,
            &Hardware {
                cpus: Some(2),
                ..Hardware::default()
            }
        )
        .unwrap()
        .needs()
        .is_empty()
    );
}

#[test]
fn an_unseen_parent_casts_doubt_on_what_came_before_it() {
    let rendered = render_text(
        "[main]\ninclude=openshift-node,realtime\n[sysctl]\nown=1",
        &Hardware::default(),
    )
    .unwrap();
    assert!(rendered.sysctls()["own"].value.is_ok());
    assert!(rendered.sysctls()["vm.swappiness"].value.is_err());
}

#[test]
fn a_node_may_fill_in_only_what_is_missing() {
    let line = |kept: u32| {
        let text = format!(
            "[variables]\nv=${{f:calc_isolated_cores:{kept}}}\n[bootloader]\ncmdline=nosmt isolcpus=${{v}} quiet"
        );
        render_text(&text, &Hardware::default())
            .unwrap()
            .kernel_line
    };
    assert_eq!(line(1).outline(), "nosmt isolcpus=<?> quiet");
    assert!(line(1).admits("nosmt isolcpus=1-3,5 quiet"));
    for forged in [
        "isolcpus=1 quiet",
        "nosmt isolcpus=1 debug quiet",
        "nosmt isolcpus=1 quiet x",
    ] {
        assert!(!line(1).admits(forged), "{forged}");
    }
    assert_ne!(line(1).recipe(), line(2).recipe());
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(200))]

    /// What the operator works out before the first boot must be what the node finds afterwards.
    #[test]
    fn whatever_is_known_without_a_node_holds_on_the_node(mut family in generator::family(), hidden in 0..32_u8) {
        family.insert("network-latency".to_owned(), "[main]\n".to_owned());
        let node = Case::new(Path::new("/nonexistent"), "p0", family, 16);
        let partly = |fact: &Fact| {
            let group = match fact {
                Fact::OnlineCpus | Fact::PresentCpus => 0,
                Fact::CpuInfo => 1,
                Fact::Uname => 2,
                Fact::Command(_) => 3,
                Fact::Profile(_) | Fact::Provider => return node.ask(fact),
                _ => 4,
            };
            if hidden >> group & 1 == 1 { Answer::Unknown } else { node.ask(fact) }
        };
        let (Ok(early), Ok(late)) = (render("p0", &node.profiles, &partly), render("p0", &node.profiles, &node)) else { return Ok(()) };
        let line = late.kernel_line.text().unwrap();
        // A call that fails on the node stays in the line, and no such line is ever accepted.
        prop_assert!(early.kernel_line.admits(line) || line.contains("${"), "{:?} does not admit {line:?}", early.kernel_line.outline());
        for (name, setting) in early.sysctls().into_iter().filter(|(_, setting)| setting.value.is_ok()) {
            prop_assert_eq!(&setting.value, &late.sysctls()[name].value);
        }
    }
}
