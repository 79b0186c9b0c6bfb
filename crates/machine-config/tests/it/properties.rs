//! The same meaning gives the same encoding, however it is written.

use std::collections::BTreeMap;

use proptest::{collection, prelude::*};

use crate::*;

/// By path.
type Files = BTreeMap<String, Vec<u8>>;

/// By name: files and kernel arguments.
fn documents() -> impl Strategy<Value = BTreeMap<String, (Files, Vec<String>)>> {
    let files = collection::btree_map("/etc/[a-d]", collection::vec(any::<u8>(), 0..12), 0..4);
    collection::btree_map("[a-e]", (files, collection::vec("[a-c]=[0-2]", 0..3)), 0..5)
}

fn spell_file(path: &str, bytes: &[u8], style: u8) -> Value {
    let escaped: String = bytes.iter().map(|byte| format!("%{byte:02x}")).collect();
    match style % 3 {
        0 => file(path, &escaped),
        1 => json!({"path": path.replace('/', "//"), "mode": 420, "contents": gzipped(bytes)}),
        _ => json!({
            "path": path, "overwrite": true, "user": {"name": "root"}, "group": {"id": 0},
            "contents": {"source": format!("data:text/plain;charset=utf-8;base64,{}", STANDARD.encode(bytes))},
        }),
    }
}

/// One of many ways to write the same documents.
fn spell(documents: &BTreeMap<String, (Files, Vec<String>)>, style: u8) -> NodeConfig {
    let mut texts = Vec::new();
    for (name, (entries, arguments)) in documents {
        let mut listed: Vec<_> = entries
            .iter()
            .map(|(p, bytes)| spell_file(p, bytes, style))
            .collect();
        if style & 4 != 0 {
            listed.reverse();
        }
        let mut document = files(name, listed.into());
        document["spec"]["config"]["ignition"]["version"] = format!("3.{}.0", style % 7).into();
        document["spec"]["kernelArguments"] = if style & 8 != 0 {
            json!([arguments.join(" ")])
        } else {
            json!(arguments)
        };
        texts.push(match style & 16 {
            0 => document.to_string(),
            _ => format!("# {style}\n{}", serde_saphyr::to_string(&document).unwrap()),
        });
    }
    let turn = usize::from(style) % texts.len().max(1);
    texts.rotate_left(turn);
    let sources = texts
        .chunks(1 + usize::from(style >> 6))
        .map(|texts| Source {
            name: format!("map-{style}"),
            text: texts.join("\n---\n"),
            generated: style & 32 != 0,
        });
    merge(
        &sources.rev().collect::<Vec<_>>(),
        &ClusterSettings::default(),
    )
    .unwrap()
    .config
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(96))]

    #[test]
    fn order_format_names_and_encodings_make_no_difference(documents in documents(), a: u8, b: u8) {
        prop_assert_eq!(spell(&documents, a).encode(), spell(&documents, b).encode());
    }

    #[test]
    fn encodings_differ_exactly_when_there_is_a_diff(old in documents(), new in documents()) {
        let (old, new) = (spell(&old, 0), spell(&new, 1));
        prop_assert_eq!(old.encode() == new.encode(), old.diff(&new).is_empty());
        prop_assert_eq!(NodeConfig::decode(&new.encode()).unwrap(), new);
    }

    #[test]
    fn a_node_gets_the_bytes_of_the_last_document(documents in documents(), style: u8) {
        let received = Payload::from_json(&payload(&spell(&documents, style)).to_json()).unwrap();
        let expected: Files = documents.into_values().flat_map(|(files, _)| files).collect();
        for (path, bytes) in expected {
            prop_assert_eq!(received.file(&path), Some(bytes.as_slice()));
        }
    }

    #[test]
    fn what_is_accepted_after_damage_still_makes_a_payload(
        at in 0..EVERYTHING.len(), cut in 0..12usize, junk in "[ -~\né]{0,6}",
    ) {
        let mut text = EVERYTHING.to_owned();
        text.replace_range(at..EVERYTHING.len().min(at + cut), &junk);
        if let Ok(merged) = merge(&[source(text)], &ClusterSettings::default()) {
            let sent = payload(&merged.config);
            prop_assert_eq!(Payload::from_json(&sent.to_json()), Ok(sent));
        }
    }
}
