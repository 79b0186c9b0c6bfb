//! Evaluates up to three profiles, separated by form feeds, with and without a node.
#![no_main]

use hostel_tuned::{Answer, Fact, Hardware, Profiles, render, split_arguments};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let texts = ["a", "b", "c"].into_iter().zip(text.split('\u{c}'));
    let profiles: Profiles = texts
        .map(|(name, text)| (name.into(), text.into()))
        .collect();
    // The last text doubles as every file, command output and stock profile.
    let anything = profiles.values().next_back().cloned();
    let node = |fact: &Fact| match fact {
        Fact::OnlineCpus | Fact::PresentCpus => Answer::Text("0-7".into()),
        _ => anything.clone().into(),
    };

    if let Ok(rendered) = render("a", &profiles, &node) {
        assert!(rendered.needs().is_empty(), "the node answered everything");
        let line = rendered.kernel_line.text().expect("nothing is missing");
        assert!(rendered.kernel_line.admits(line));
        assert!(split_arguments(line).iter().all(|word| !word.is_empty()));
    }
    if let Ok(rendered) = render("a", &profiles, &Hardware::default()) {
        assert!(
            !rendered
                .kernel_line
                .text()
                .is_err_and(|needs| needs.is_empty())
        );
        let values = rendered
            .sections
            .iter()
            .flat_map(|section| &section.settings);
        for value in values.filter_map(|setting| setting.value.as_ref().ok()) {
            assert!(value.chars().all(|c| c < '\u{100000}'), "a hole got out");
        }
    }
});
