use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::json;

use super::*;

const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";

fn values(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let documents = parse("a.yaml", bytes.as_ref()).unwrap();
    documents.into_iter().map(|d| d.value).collect()
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    parse("a.yaml", bytes.as_ref()).unwrap_err().to_string()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_spelling_of_a_file_reads_the_same() {
    let plain = format!("{HEAD}data:\n  text: |\n    é😀\n    two\n");
    let expected = values(&plain);
    assert_eq!(expected[0]["data"]["text"], "é😀\ntwo\n");
    let marked = format!("\u{feff}{plain}");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": expected});
    for bytes in [
        marked.clone().into_bytes(),
        plain.replace('\n', "\r\n").into_bytes(),
        format!("# note\n---\n---\n# only a note\n---\n{marked}...\n---\n").into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        format!("{:#}", expected[0])
            .replace("  ", "\t")
            .into_bytes(),
        list.to_string().into_bytes(),
    ] {
        assert_eq!(values(&bytes), expected, "{bytes:?}");
    }
}

#[test]
fn json_objects_may_follow_each_other() {
    let object = json!({"apiVersion": "v1", "kind": "Secret"});
    assert_eq!(values(format!("{object}\n{object}")).len(), 2);
    assert_eq!(values(format!("{object}\n---\n{object}")).len(), 2);
}

#[test]
fn nothing_is_no_documents() {
    for text in ["", "\n", "# note", "---\n---\n", "\u{feff}"] {
        assert!(values(text).is_empty(), "{text:?}");
    }
}

#[test]
fn scalars_and_merges_read_as_for_kubectl() {
    let text = format!("{HEAD}a: &a {{mode: 0644, on: yes, v: 1.34.3}}\nb: {{<<: *a, c: '1'}}");
    let expected = json!({"mode": 420, "on": true, "v": "1.34.3", "c": "1"});
    assert_eq!(values(text)[0]["b"], expected);
}

#[test]
fn errors_say_where_and_what_to_do() {
    assert_eq!(
        refusal(format!("{HEAD}---\nname: b")),
        "a.yaml, document 2: not a Kubernetes object: it needs apiVersion and kind"
    );
    assert_eq!(
        refusal(format!("{HEAD}{HEAD}")),
        "a.yaml: line 5, column 1: this key appears twice; remove one, or put --- between two objects"
    );
    assert_eq!(
        refusal(b"kind: A\nname: caf\xe9\n"),
        "a.yaml: line 2: not UTF-8 or UTF-16 text; save the file as UTF-8"
    );
    assert!(refusal(HEAD.replacen(' ', "\u{a0}", 1)).ends_with("(line 1 has a no-break space)"));
    let documents = parse("a.yaml", format!("{HEAD}data: {{port: 80}}").as_bytes()).unwrap();
    assert_eq!(
        documents[0].decode::<ConfigMap>().unwrap_err().to_string(),
        "a.yaml, document 1 (ConfigMap a): data.port: expected a string, found integer; put the value in quotes"
    );
}

#[test]
fn errors_never_quote_a_secret() {
    for body in [
        "data: hunter2",
        "data: {key: hunter2!}",
        "data: [hunter2]",
        "stringData: {key: 'hunter2}",
        "stringData: {key: *hunter2}",
        "stringData: {key: !!int hunter2}",
        "stringData: {key: \"hunter2\\q\"}",
        "stringData: {hunter2, hunter2}",
        "stringData:\n  key: hunter2: x",
        "stringData: 'a, expected hunter2'",
    ] {
        let text = format!("apiVersion: v1\nkind: Secret\n{body}");
        let error = parse("a.yaml", text.as_bytes())
            .and_then(|documents| documents[0].decode::<Secret>())
            .expect_err(body);
        assert!(!error.to_string().contains("hunter"), "{error}");
    }
}

#[test]
fn limits_are_enforced() {
    assert!(refusal(vec![b' '; MAX_BYTES + 1]).contains("32 MiB"));
    let nested = |n| format!("{}{}", "[".repeat(n), "]".repeat(n));
    assert_eq!(
        values(format!("{HEAD}a: {}", nested(MAX_DEPTH - 1))).len(),
        1
    );
    assert!(refusal(format!("{HEAD}a: {}", nested(MAX_DEPTH))).contains("64 levels"));
    assert!(refusal(format!("{{\"a\": {}}}", nested(MAX_DEPTH))).contains("64 levels"));
    assert!(refusal(nested(100_000)).starts_with("a.yaml: line 1"));
    assert!(refusal("{}".repeat(MAX_DOCUMENTS + 1)).contains("documents"));

    let mut laughs = format!("{HEAD}a0: &a0 [x]\n");
    for level in 1..12 {
        let aliases = format!("*a{}, ", level - 1).repeat(9);
        laughs += &format!("a{level}: &a{level} [{aliases}x]\n");
    }
    assert!(refusal(laughs).contains("aliases"));
    let wide = format!(
        "a: &a {}\nb: [{}x]",
        "x".repeat(100_000),
        "*a, ".repeat(5_000)
    );
    assert!(refusal(wide).contains("aliases"));
}

#[test]
fn json_values_are_counted_outside_strings() {
    assert_eq!(count_json_values(br#"{"a": [1, 2], "b\"{,": "\\"}"#), 6);
}

#[test]
fn a_folder_gives_its_manifests_in_order() {
    let folder = tempfile::tempdir().unwrap();
    for below in ["a", ".github"] {
        fs::create_dir(folder.path().join(below)).unwrap();
    }
    for name in [
        "b.yml",
        "a.yaml",
        "notes.txt",
        "a/z.yaml",
        ".github/ci.yaml",
    ] {
        fs::write(
            folder.path().join(name),
            HEAD.replace(": a", &format!(": {name}")),
        )
        .unwrap();
    }
    let documents = read_paths(&[folder.path().to_owned()]).unwrap();
    let names: Vec<_> = documents.iter().filter_map(Document::name).collect();
    assert_eq!(names, ["a/z.yaml", "a.yaml", "b.yml"]);
    let missing = read_file(&folder.path().join("c.yaml")).unwrap_err();
    assert!(missing.to_string().contains("c.yaml: cannot be read"));
}
