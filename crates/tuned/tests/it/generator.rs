//! Families of profiles that include one another and use the whole language.

use hostel_tuned::Profiles;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

fn one_of(texts: &'static [&'static str]) -> BoxedStrategy<String> {
    select(texts).prop_map(str::to_owned).boxed()
}

fn cpu_list() -> BoxedStrategy<String> {
    let item = prop_oneof![
        4 => (0..40_u32).prop_map(|cpu| cpu.to_string()),
        4 => (0..36_u32, 0..9_u32).prop_map(|(first, more)| format!("{first}-{}", first + more)),
        2 => one_of(&["^2", "!3-5", "0xf0,", "0x1,00000003,", "7-2", " 4", "", "x", "${a}"]),
    ];
    vec(item, 1..4).prop_map(|items| items.join(",")).boxed()
}

fn expression() -> BoxedStrategy<String> {
    let leaf = prop_oneof![
        3 => one_of(&["1", "7", "10", "-3", "on", "x=1", "two words", "a\\:b", "\"q r\"", ""]),
        3 => one_of(&["${a}", "${b}", "${c}", "${none}", "\\${a}", "\\${f:strip:x}"]),
        3 => cpu_list(),
        1 => one_of(&["${f:exec:echo:-n:hi}", "${f:exec:false}", "${f:nothing:1}", "${f:kb2s}", "${f:virt_check:vm:metal}",
            "${f:cpuinfo_check:^Arm:arm:Intel.*:intel:other}", "${f:cpuinfo_check:AMD:amd}", "${f:cpulist_unpack:${f:calc_isolated_cores:2}}"]),
    ];
    let nested = leaf.prop_recursive(3, 8, 2, |inner| {
        let unary = one_of(&[
            "strip", "kb2s", "s2kb", "cpulist_unpack", "cpulist_pack", "cpulist2hex", "cpulist2hex_invert", "cpulist2devs",
            "cpulist_online", "cpulist_present", "check_net_queue_count",
        ]);
        let pattern = one_of(&["^1", "[0-9]+-", "\\bon\\b", "^$", "x|q"]);
        prop_oneof![
            6 => (unary, inner.clone()).prop_map(|(name, argument)| format!("${{f:{name}:{argument}}}")),
            // TuneD gives the complement in the order of a Python set, so it is put in order.
            1 => inner.clone().prop_map(|list| format!("${{f:cpulist_pack:${{f:cpulist_invert:{list}}}}}")),
            1 => cpu_list().prop_map(|list| format!("${{f:hex2cpulist:${{f:cpulist2hex:{list}}}}}")),
            1 => (cpu_list(), cpu_list()).prop_map(|(a, b)| format!("${{f:cpulist_unpack:{a}:{b}}}")),
            2 => (inner.clone(), pattern, inner.clone()).prop_map(|(text, pattern, yes)| format!("${{f:regex_search_ternary:{text}:{pattern}:{yes}:no}}")),
            1 => (inner.clone(), inner).prop_map(|(a, b)| format!("{a} {b}")),
        ]
    });
    nested.boxed()
}

fn lines(key: BoxedStrategy<String>, value: BoxedStrategy<String>) -> BoxedStrategy<String> {
    let equals = one_of(&["=", "=", " = "]);
    let end = one_of(&[
        "\n",
        "\n",
        "\n",
        "\r\n",
        "  # remark\n",
        "#glued\n",
        "\n\n; remark\n",
        "\n  more\n",
        "\n\n  # remark\n\tlast\n",
    ]);
    vec(
        (key, equals, value, end)
            .prop_map(|(key, equals, value, end)| key + &equals + &value + &end),
        0..4,
    )
    .prop_map(|lines| lines.concat())
    .boxed()
}

fn section() -> BoxedStrategy<String> {
    let control = prop_oneof![
        6 => Just(String::new()),
        3 => one_of(&["replace=true\n", "replace=yes\n", "enabled=false\n", "enabled=1\n", "drop=k.a,cmdline_a; b\n", "priority=5\n", "priority=-1\n",
            "uname_regex=x86\n", "uname_regex=aarch64\n", "cpuinfo_regex=^model name.*Intel\n"]),
    ];
    let word = prop_oneof![
        3 => one_of(&["nosmt", "a", "a=1", "b=${a}", "b=1", "quiet", "s=\"x y\""]),
        1 => expression().prop_map(|value| format!("v={value}")),
    ];
    let change = (
        one_of(&["", "", "+", "+ ", "-", "-", "\\-", "\\+", "\\\\"]),
        vec(word, 0..4),
    )
        .prop_map(|(sign, words)| sign + &words.join(" "));
    let sysctl = prop_oneof![4 => expression(), 1 => expression().prop_map(|value| format!("\"{value}\"")), 1 => one_of(&[">10", "<5"])];
    let assertion =
        expression().prop_map(|value| format!("${{f:assertion_non_equal:message:{value}:1}}"));
    let body = prop_oneof![
        (
            one_of(&["[variables]\n"]),
            lines(
                one_of(&["a", "b", "c", "no-name"]),
                prop_oneof![9 => expression(), 1 => assertion].boxed()
            )
        ),
        (
            one_of(&["[sysctl]\n", "[sysctl] ignored\n", "[more]\ntype=sysctl\n"]),
            lines(one_of(&["k.a", "k.b", "K.a", "k c"]), sysctl.boxed())
        ),
        (
            one_of(&[
                "[bootloader]\n",
                "[bootloader]\n",
                "[second]\ntype=bootloader\n"
            ]),
            lines(
                one_of(&["cmdline", "cmdline_a", "cmdline_b", "cmdline_c"]),
                change.boxed()
            )
        ),
    ];
    (body, control)
        .prop_map(|((header, lines), control)| header + &control + &lines)
        .boxed()
}

fn profile() -> BoxedStrategy<String> {
    let parent = one_of(&[
        "p0",
        "p1",
        "p1",
        "p2",
        "p2",
        "p3",
        "-p3",
        "-absent",
        "p${f:s2kb:4}",
        "network-latency",
        "openshift-node",
    ]);
    let main = (vec(parent, 0..3), one_of(&[",", " ; "])).prop_map(|(parents, separator)| {
        match parents.as_slice() {
            [] => String::new(),
            _ => format!("[main]\ninclude={}\n", parents.join(&separator)),
        }
    });
    let last = prop_oneof![60 => Just(String::new()), 3 => one_of(&["[DEFAULT]\nk.d=4\n"]), 1 => one_of(&["[sysctl]\nstray\n", "[main]\ninclude=absent\n"])];
    (main, vec(section(), 1..6), last)
        .prop_map(|(main, sections, last)| main + &sections.concat() + &last)
        .boxed()
}

/// Profiles `p0` to `p3`.
pub fn family() -> impl Strategy<Value = Profiles> {
    vec(profile(), 4).prop_map(|texts| {
        texts
            .into_iter()
            .enumerate()
            .map(|(index, text)| (format!("p{index}"), text))
            .collect()
    })
}
