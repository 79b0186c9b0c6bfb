//! Profiles that are built to be expensive are refused.

use hostel_tuned::{Hardware, Profiles, limits, render};

use crate::render_text;

fn refusal(text: &str) -> String {
    render_text(
        text,
        &Hardware {
            cpus: Some(4),
            ..Hardware::default()
        },
    )
    .unwrap_err()
    .message
}

fn repeated(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

#[test]
fn each_limit_is_enforced() {
    let doubling = |count| repeated(count, |n| format!("v{}=${{v{n}}}${{v{n}}}", n + 1));
    for (text, expected) in [
        (
            format!("[main]\nsummary={}", "x".repeat(limits::TEXT_BYTES)),
            "longer than",
        ),
        (
            format!("[variables]\nv0=xx\n{}", doubling(60)),
            "the value expands",
        ),
        (
            format!(
                "[variables]\nv0=xx\n{}{}",
                doubling(14),
                repeated(300, |n| format!("w{n}=${{v14}}"))
            ),
            "the profiles expand",
        ),
        (
            format!("[vm]\nk={}{}", "${".repeat(20_000), "}".repeat(20_000)),
            "the profiles expand",
        ),
        (
            format!("[vm]\nk={}", "${f:kb2s:1}".repeat(limits::CALLS + 1)),
            "functions are called",
        ),
        (
            format!("[vm]\n{}", repeated(limits::KEYS, |n| format!("k{n}=1"))),
            "keys",
        ),
        (
            format!("[main]\ninclude={}p", "p,".repeat(limits::INCLUDES)),
            "includes",
        ),
        (
            "[vm]\nk=${f:cpulist_unpack:0-4000000000}".to_owned(),
            "CPUs are numbered below",
        ),
        (
            format!("[vm]\nk=${{f:hex2cpulist:{}}}", "f".repeat(3000)),
            "CPUs are numbered below",
        ),
        (
            "[vm]\nuname_regex=((a{1000}){1000}){1000}".to_owned(),
            "size limit",
        ),
        (
            repeated(limits::REGEXES + 1, |n| format!("[s{n}]\nuname_regex=a")),
            "regular expressions",
        ),
        (
            format!(
                "[DEFAULT]\nk={}\n{}",
                "x".repeat(50_000),
                repeated(1000, |n| format!("[s{n}]"))
            ),
            "[DEFAULT]",
        ),
    ] {
        let message = refusal(&text);
        assert!(
            message.contains(expected),
            "expected {expected:?} in {message:?}"
        );
    }
}

#[test]
fn a_long_chain_of_includes_is_refused_but_a_cycle_just_ends() {
    let chain = |length: usize| -> Profiles {
        (0..length)
            .map(|n| {
                (
                    format!("p{n}"),
                    format!("[main]\ninclude=p{}", (n + 1) % length),
                )
            })
            .collect()
    };
    assert!(render("p0", &chain(3), &Hardware::default()).is_ok());
    assert!(
        render("p0", &chain(100), &Hardware::default())
            .unwrap_err()
            .message
            .contains("32 deep")
    );
}
