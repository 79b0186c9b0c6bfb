use hostel_api::conditions;
use hostel_api::tuning_status::{TUNING_CONSISTENT, VALID_TUNING_CONFIG};
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::consensus::GRACE_PERIOD;
use super::*;

const BY_HARDWARE: &str = "[bootloader]\ncmdline=nosmt isolcpus=${f:cpulist_invert:0}";
const START: Timestamp = Timestamp::UNIX_EPOCH;

fn tuned(name: &str, text: &str, priority: i64, matches: Value) -> String {
    json!({"apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": name}, "spec": {
        "profile": [{"name": name, "data": text}],
        "recommend": [{"profile": name, "priority": priority, "match": matches}],
    }})
    .to_string()
}

fn with_spec(spec: Value) -> String {
    json!({"apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": "t"}, "spec": spec}).to_string()
}

fn for_pool(text: &str) -> String {
    tuned("all", text, 10, json!([]))
}

fn performance(reserved: &str, isolated: &str) -> String {
    let spec = json!({"cpu": {"reserved": reserved, "isolated": isolated}});
    json!({"apiVersion": "performance.openshift.io/v2", "kind": "PerformanceProfile", "metadata": {"name": "pp"}, "spec": spec}).to_string()
}

/// A pool through a series of reconciles.
struct Pool {
    case: Case,
    now: Timestamp,
    review_at: Option<Timestamp>,
    bootable: bool,
}

impl Pool {
    fn with(texts: &[String], nodes: &[&str]) -> Self {
        let member = |name: &&str| Member {
            name: name.to_string(),
            profile: "all".into(),
            ..Member::default()
        };
        let target = Target {
            pool: "p".into(),
            ..Target::default()
        };
        let case = Case {
            target,
            members: nodes.iter().map(member).collect(),
            ..Case::default()
        };
        let mut pool = Self {
            case,
            now: START,
            review_at: None,
            bootable: false,
        };
        pool.tune(texts);
        pool
    }

    fn tune(&mut self, texts: &[String]) {
        self.case.inputs.texts = texts.to_vec();
        self.pass();
    }

    fn pass(&mut self) {
        let case = &mut self.case;
        (case.record, case.refusal) =
            accept(case.record.clone(), &case.inputs, &case.target, self.now);
        let judgement = judge(case, self.now);
        case.record =
            serde_json::from_str(&serde_json::to_string(&judgement.record).unwrap()).unwrap();
        case.conditions = judgement.verdict.conditions.clone();
        assert_eq!(
            judge(case, self.now),
            judgement,
            "a second pass changes nothing"
        );
        (self.review_at, self.bootable) = (judgement.review_at, judgement.verdict.bootable);
    }

    fn report(&mut self, node: usize, line: &str) {
        let member = &mut self.case.members[node];
        member.edition = Some(self.case.record.catalog().edition(&member.profile));
        member.line = Some(line.to_owned());
        self.pass();
    }

    fn arguments(&self) -> String {
        let Some(config) = self.case.record.generated.get("nto-mc-p") else {
            return String::new();
        };
        let document: Value = serde_saphyr::from_str(&config.yaml).unwrap();
        serde_json::from_value::<Vec<String>>(document["spec"]["kernelArguments"].clone())
            .unwrap()
            .join(" ")
    }

    #[track_caller]
    fn assert_says(&self, kind: &str, status: &str, words: &[&str]) {
        let found = conditions::find(&self.case.conditions, kind).unwrap();
        let text = format!("{}: {}", found.reason, found.message);
        assert!(
            found.status == status && words.iter().all(|word| text.contains(word)),
            "{} {text}",
            found.status
        );
    }
}

#[test]
fn the_instance_type_supplies_the_cpus() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &[]);
    assert!(pool.bootable && pool.arguments().is_empty());
    pool.assert_says(TUNING_CONSISTENT, "Unknown", &["need online CPUs"]);

    (pool.case.target.basis, pool.case.target.hardware.cpus) = (Some("m5.xlarge".into()), Some(4));
    pool.pass();
    assert_eq!(pool.arguments(), "nosmt isolcpus=1,2,3");
}

#[test]
fn a_report_cannot_override_what_the_operator_computes() {
    let mut pool = Pool::with(&[for_pool("[bootloader]\ncmdline=nosmt")], &["a"]);
    pool.report(0, "mitigations=off");
    assert_eq!(pool.arguments(), "nosmt");
}

#[test]
fn nodes_must_all_agree_and_decide_only_once() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &["a", "b"]);
    pool.report(0, "nosmt isolcpus=1");
    assert_eq!(pool.arguments(), "");
    pool.assert_says(TUNING_CONSISTENT, "Unknown", &["waiting for node b"]);

    pool.report(1, "nosmt isolcpus=1,2");
    assert_eq!(pool.arguments(), "");
    pool.assert_says(
        TUNING_CONSISTENT,
        "False",
        &[
            "NodesDisagree",
            "node a (profile all): `nosmt isolcpus=1`",
            "node b (profile all)",
        ],
    );

    pool.report(1, "nosmt isolcpus=1");
    assert_eq!(pool.arguments(), "nosmt isolcpus=1");

    // Otherwise nodes could have the pool replaced again and again.
    pool.report(0, "nosmt isolcpus=2");
    pool.report(1, "nosmt isolcpus=2");
    assert_eq!(pool.arguments(), "nosmt isolcpus=1");
    pool.assert_says(
        TUNING_CONSISTENT,
        "False",
        &["nodes a, b", "the pool (profile all): `nosmt isolcpus=1`"],
    );
}

#[test]
fn an_edited_sysctl_does_not_let_nodes_decide_again() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &["a"]);
    pool.report(0, "nosmt isolcpus=1,2,3");
    pool.tune(&[for_pool(&format!("[sysctl]\na=1\n{BY_HARDWARE}"))]);
    // Booted with `nosmt`, it has fewer CPUs.
    pool.report(0, "nosmt isolcpus=1");
    assert_eq!(pool.arguments(), "nosmt isolcpus=1,2,3");

    pool.tune(&[for_pool(&format!("{BY_HARDWARE} quiet"))]);
    pool.report(0, "nosmt isolcpus=1 quiet");
    assert_eq!(pool.arguments(), "nosmt isolcpus=1 quiet");
}

#[test]
fn a_silent_node_is_waited_for_only_so_long() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &["a", "mute"]);
    pool.report(0, "nosmt isolcpus=1");
    assert_eq!(pool.review_at, Some(START + GRACE_PERIOD));
    pool.now = START + GRACE_PERIOD - SignedDuration::from_secs(1);
    pool.pass();
    assert_eq!(pool.arguments(), "");
    pool.now = START + GRACE_PERIOD;
    pool.pass();
    assert_eq!(
        (pool.arguments().as_str(), pool.review_at),
        ("nosmt isolcpus=1", None)
    );
    pool.assert_says(TUNING_CONSISTENT, "True", &["no answer from node mute"]);
}

#[test]
fn a_report_on_an_earlier_text_or_instance_type_does_not_count() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &["a"]);
    pool.report(0, "nosmt isolcpus=1");
    pool.tune(&[for_pool(&BY_HARDWARE.replace("nosmt", "${f:exec:x}"))]);
    pool.assert_says(TUNING_CONSISTENT, "Unknown", &["waiting for node a"]);

    pool.case.members[0].instance_type = Some("old".into());
    pool.case.target.instance_type = Some("new".into());
    pool.report(0, "x isolcpus=1");
    assert_eq!(pool.arguments(), "nosmt isolcpus=1");
}

#[test]
fn forged_reports_are_ignored_and_named() {
    let long = "a".repeat(5000);
    let open = "[bootloader]\ncmdline=rd.quiet ${f:exec:x}";
    for (profile, forged, why) in [
        (BY_HARDWARE, "nosmt isolcpus=1 debug", "does not fit"),
        (BY_HARDWARE, "isolcpus=1", "does not fit"),
        (open, "rd.quiet init=/bin/sh", "init=/bin/sh may only"),
        (open, "rd.quiet \"systemd.debug-shell\"", "may only"),
        (open, "rd.quiet a=\"b", "double quote"),
        (open, "rd.quiet \u{1b}[0m", "printable"),
        (open, &long, "4096 bytes"),
    ] {
        let mut pool = Pool::with(&[for_pool(profile)], &["a"]);
        pool.report(0, forged);
        assert_eq!(pool.arguments(), "");
        pool.assert_says(
            TUNING_CONSISTENT,
            "False",
            &["InvalidReport", "node a", why],
        );
    }
    let mut pool = Pool::with(&[for_pool(open)], &["honest", "forger"]);
    pool.report(1, "rd.quiet init=/bin/sh");
    pool.report(0, "rd.quiet x=1");
    assert_eq!(pool.arguments(), "rd.quiet x=1");
}

#[test]
fn arguments_by_label_are_reported_before_a_node_has_the_label_and_hold_changes_after() {
    let special = tuned(
        "special",
        "[bootloader]\ncmdline=nosmt",
        5,
        json!([{"label": "special"}]),
    );
    let mut pool = Pool::with(
        &[for_pool("[bootloader]\ncmdline=one"), special.clone()],
        &["a", "b"],
    );
    assert_eq!(pool.arguments(), "one");
    pool.assert_says(
        TUNING_CONSISTENT,
        "False",
        &[
            "LabelMatchedKernelArguments",
            "Profile special",
            "no node so far",
        ],
    );

    pool.case.members[1].profile = "special".into();
    pool.tune(&[for_pool("[bootloader]\ncmdline=two"), special]);
    assert_eq!(pool.arguments(), "one");
    pool.assert_says(
        TUNING_CONSISTENT,
        "False",
        &[
            "node b (profile special, chosen by label): `nosmt`",
            "node a (profile all): `two`",
        ],
    );
}

#[test]
fn a_label_rule_that_builds_on_the_pools_profile_is_no_conflict() {
    let special = tuned(
        "special",
        "[main]\ninclude=all\n[sysctl]\na=1",
        5,
        json!([{"label": "special"}]),
    );
    let mut pool = Pool::with(
        &[for_pool("[bootloader]\ncmdline=one"), special],
        &["a", "b"],
    );
    pool.case.members[1].profile = "special".into();
    pool.pass();
    pool.assert_says(TUNING_CONSISTENT, "True", &["`one`"]);
}

#[test]
fn invalid_tuning_is_explained_and_the_last_good_stays() {
    let good = for_pool("[bootloader]\ncmdline=nosmt");
    let mut twin: Value = serde_json::from_str(&for_pool("[bootloader]\ncmdline=other")).unwrap();
    twin["metadata"]["name"] = json!("twin");
    for (texts, why) in [
        (
            vec![for_pool("[sysctl]\noops")],
            "profile \"all\", line 2: expected",
        ),
        (
            vec![for_pool("[main]\ninclude=nope")],
            "profile \"all\", line 2: there is no profile named \"nope\"",
        ),
        (
            vec![for_pool("[bootloader]\ncmdline_a=x=${typo}\ncmdline_b=y")],
            "line 2: ${typo} in the kernel arguments",
        ),
        (
            vec![good.clone(), twin.to_string()],
            "profile \"all\", line 2: it differs from the profile of that name in Tuned \"all\"",
        ),
        (
            vec![good.clone(), for_pool("[main]")],
            "two different objects",
        ),
        (
            vec![good.replace("\"profile\":\"all\"", "\"profile\":\"al\"")],
            "there is no profile named \"al\"",
        ),
        (
            vec![tuned("all", "", -1, json!([]))],
            "must not be negative",
        ),
        (vec![tuned("All", "", 1, json!([]))], "metadata.name"),
        (
            vec![tuned(
                "all",
                "",
                1,
                json!([{"label": "a", "match": [{"label": "b=c"}]}]),
            )],
            "\"b=c\" is not a label key",
        ),
        (vec![for_pool(&"#".repeat(300_000))], "the limit is"),
        (vec![for_pool("# emptied")], "it is empty"),
        (vec![for_pool("[main]\ninclde=a")], "may have only"),
        (vec![for_pool("[bootloder]\ncmdline=a")], "no plug-in"),
        (vec![for_pool("[bootloader]\ncmdlin=a")], "no option"),
        (vec![with_spec(json!({}))], "its spec is empty"),
        (
            vec![with_spec(
                json!({"profile": [{"name": "a", "data": "[vm]\na=1"}]}),
            )],
            "no Tuned has a rule",
        ),
        (
            vec![performance("0-2", "2-3")],
            "spec.cpu.reserved and spec.cpu.isolated overlap in CPUs 2",
        ),
    ] {
        assert!(!Pool::with(&texts, &[]).bootable);
        let mut pool = Pool::with(std::slice::from_ref(&good), &["a"]);
        let before = pool.case.record.clone();
        pool.tune(&texts);
        pool.assert_says(
            VALID_TUNING_CONFIG,
            "False",
            &[why, "The last valid tuning stays"],
        );
        assert!(pool.bootable && pool.case.record == before);
    }
}

#[test]
fn what_has_no_effect_is_named() {
    let pool = Pool::with(&[tuned("late", "[sysctl]\na=${b}", 50, json!([]))], &[]);
    pool.assert_says(
        VALID_TUNING_CONFIG,
        "True",
        &["no node gets profile \"late\"", "not defined"],
    );
}

#[test]
fn a_performance_profile_waits_for_arguments_that_nodes_supply() {
    let child = for_pool(&format!(
        "[main]\ninclude=openshift-node-performance-pp\n{BY_HARDWARE}\nreplace=true"
    ));
    let mut pool = Pool::with(&[performance("0", "1"), child], &["a"]);
    assert!(pool.case.record.generated.is_empty());
    pool.assert_says("performance.operator.openshift.io/Progressing", "True", &[]);
    pool.report(0, "nosmt isolcpus=1");
    let names: Vec<_> = pool.case.record.generated.keys().collect();
    assert_eq!(names, ["kubeletconfig-p", "machineconfig-p", "nto-mc-p"]);
}

#[test]
fn what_an_earlier_hostel_generated_stays_until_the_user_changes_its_source() {
    let mut pool = Pool::with(&[performance("0", "1")], &[]);
    let stored = serde_json::to_string(&pool.case.record).unwrap();
    pool.case.record = serde_json::from_str(
        &stored
            .replace("nohz=on", "older=on")
            .replace("500Mi", "400Mi"),
    )
    .unwrap();
    let older = pool.case.record.generated.clone();
    pool.pass();
    assert_eq!(pool.case.record.generated, older);
    pool.tune(&[
        performance("0", "1"),
        for_pool("[main]\ninclude=openshift-node-performance-pp\n[sysctl]\na=1"),
    ]);
    assert_eq!(pool.case.record.generated, older);
    pool.tune(&[performance("0", "1-2")]);
    assert!(pool.arguments().starts_with("nohz=on"));
}

#[test]
fn a_lost_record_is_not_bootable_until_the_nodes_have_answered_again() {
    let mut pool = Pool::with(&[for_pool(BY_HARDWARE)], &["a"]);
    pool.case.record = Record {
        provisional: true,
        ..Record::default()
    };
    pool.pass();
    assert!(!pool.bootable);
    pool.report(0, "nosmt isolcpus=1");
    assert!(pool.bootable && pool.arguments() == "nosmt isolcpus=1");
}

#[test]
fn copies_that_are_missing_or_emptied_are_not_judged() {
    let texts = [performance("0", "1"), for_pool("[sysctl]\na=1")];
    let mut pool = Pool::with(&texts, &[]);
    let mut lacks = |texts: &[String], listed| {
        pool.case.inputs.texts = texts.to_vec();
        lacks_copies(&pool.case.record, &pool.case, listed)
    };
    assert!(lacks(&texts[..1], 2) && lacks(&[texts[0].clone(), String::new()], 2));
    // The user has taken one out, or has added one that the pool refuses to copy.
    assert!(!lacks(&texts[..1], 1) && !lacks(&texts, 3));
}

/// A pool whose only argument is in a profile that `choice` may include.
fn including(choice: &str) -> String {
    let outer = format!("[main]\ninclude=${{f:lscpu_check:{choice}:inner}}");
    with_spec(json!({
        "profile": [{"name": "all", "data": outer}, {"name": "inner", "data": "[bootloader]\ncmdline=rd.driver.pre=iavf"}],
        "recommend": [{"profile": "all", "priority": 10}],
    }))
}

#[test]
fn the_architecture_decides_an_include_but_rolls_no_pool_of_an_earlier_release() {
    let texts = [including(r"Architecture\:\s*x86_64")];
    let mut pool = Pool::with(&texts, &[]);
    pool.case.target.hardware.arch = Some(hostel_api::node_pool::Arch::Amd64);
    pool.case.record.good.as_mut().unwrap().follows_includes = false;
    pool.pass();
    assert_eq!(pool.arguments(), "");
    pool.case.target.basis = Some("refreshed".to_owned());
    pool.pass();
    assert_eq!(pool.arguments(), "rd.driver.pre=iavf");
}

#[test]
fn a_node_may_report_a_privileged_argument_only_if_some_profile_spells_it_out() {
    let mut pool = Pool::with(&[including("GenuineIntel")], &["a"]);
    pool.report(0, "rd.driver.pre=other");
    pool.assert_says(
        TUNING_CONSISTENT,
        "False",
        &["only be written in the profile"],
    );
    pool.report(0, "rd.driver.pre=iavf");
    assert_eq!(pool.arguments(), "rd.driver.pre=iavf");
}

#[test]
fn every_node_counts_as_a_worker() {
    let workers = json!([{"label": "node-role.kubernetes.io/worker"}]);
    let pool = Pool::with(
        &[tuned("all", "[bootloader]\ncmdline=nosmt", 15, workers)],
        &[],
    );
    assert_eq!(pool.arguments(), "nosmt");
}
