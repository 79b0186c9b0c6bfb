use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::Path,
};

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{payload, with_files};
use crate::payload::{Payload, apply, apply::apply_and_list};

/// Everything below `root` but the ledger: modes, and contents or targets.
fn tree(root: &Path) -> BTreeMap<String, String> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = pending.pop() {
        for path in fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let metadata = fs::symlink_metadata(&path).unwrap();
            let name = format!("/{}", path.strip_prefix(root).unwrap().display());
            let mode = metadata.mode() & 0o7777;
            if metadata.is_symlink() {
                found.insert(
                    name,
                    format!("-> {}", fs::read_link(path).unwrap().display()),
                );
            } else if metadata.is_file() {
                found.insert(
                    name,
                    format!("{mode:o} {}", fs::read_to_string(path).unwrap()),
                );
            } else if name != "/var" {
                found.insert(name, format!("{mode:o}/"));
                pending.push(path);
            }
        }
    }
    found
}

/// A machine's own files, before any payload.
fn image() -> TempDir {
    let root = tempdir().unwrap();
    fs::create_dir_all(root.path().join("etc/d")).unwrap();
    fs::write(root.path().join("etc/a"), "original").unwrap();
    fs::set_permissions(root.path().join("etc/a"), Permissions::from_mode(0o440)).unwrap();
    symlink("a", root.path().join("etc/l")).unwrap();
    root
}

#[test]
fn what_a_later_payload_lacks_is_removed_or_restored() {
    let root = image();
    apply(&with_files("r0", &[]), root.path()).unwrap();
    let before = tree(root.path());

    let storage = json!({
        "files": [
            {"path": "/etc/a", "mode": 0o600, "contents": {"source": "data:,mine"}},
            {"path": "/etc/l", "contents": {"source": "data:,no%20link"}},
            {"path": "/opt/deep/new"},
        ],
        "directories": [{"path": "/etc/d", "mode": 0o700}],
        "links": [{"path": "/etc/m", "target": "/nowhere"}],
    });
    apply(&payload("r1", storage), root.path()).unwrap();
    let during = tree(root.path());
    let seen = [
        "/etc/a",
        "/etc/l",
        "/opt/deep",
        "/opt/deep/new",
        "/etc/d",
        "/etc/m",
    ]
    .map(|p| &during[p]);
    assert_eq!(
        seen,
        [
            "600 mine",
            "644 no link",
            "755/",
            "644 ",
            "700/",
            "-> /nowhere"
        ]
    );

    apply(&with_files("r2", &[("/etc/a", "again")]), root.path()).unwrap();
    apply(&with_files("r0", &[]), root.path()).unwrap();
    assert_eq!(tree(root.path()), before);
    assert_eq!(
        fs::read_dir(root.path().join("var/lib/hostel/payload"))
            .unwrap()
            .count(),
        1
    );
}

#[test]
fn a_second_run_changes_only_what_has_drifted() {
    let (root, payload) = (
        image(),
        with_files("r1", &[("/etc/a", "a"), ("/etc/b", "b")]),
    );
    apply(&payload, root.path()).unwrap();
    assert!(apply_and_list(&payload, root.path()).unwrap().is_empty());
    fs::write(root.path().join("etc/b"), "c").unwrap();
    assert_eq!(
        Vec::from_iter(apply_and_list(&payload, root.path()).unwrap()),
        ["/etc/b"]
    );
}

#[test]
fn a_directory_that_others_use_is_kept() {
    let root = image();
    apply(&with_files("r1", &[("/opt/mine", "")]), root.path()).unwrap();
    fs::write(root.path().join("opt/theirs"), "").unwrap();
    apply(&with_files("r2", &[]), root.path()).unwrap();
    assert!(root.path().join("opt/theirs").exists() && !root.path().join("opt/mine").exists());
}

#[test]
fn links_never_lead_out_of_the_root() {
    let outer = tempdir().unwrap();
    let (root, outside) = (outer.path().join("root"), outer.path().join("outside"));
    fs::create_dir(&root).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "untouched").unwrap();
    symlink(&outside, root.join("absolute")).unwrap();
    symlink("../outside", root.join("relative")).unwrap();
    symlink(outside.join("file"), root.join("last")).unwrap();
    symlink("loop", root.join("loop")).unwrap();
    let before = tree(&outside);

    let files = [
        ("/absolute/file", "1"),
        ("/relative/file", "2"),
        ("/last", "3"),
    ];
    apply(&with_files("r1", &files), &root).unwrap();
    let inside = tree(&root);
    assert_eq!(inside[&format!("{}/file", outside.display())], "644 1");
    assert_eq!(
        [&inside["/outside/file"], &inside["/last"]],
        ["644 2", "644 3"]
    );
    let error = apply(&with_files("r2", &[("/loop/file", "")]), &root).unwrap_err();
    assert!(error.to_string().contains("too many levels"), "{error}");
    apply(&with_files("r3", &[]), &root).unwrap();
    assert_eq!(tree(&outside), before);
}

#[test]
fn a_payload_that_cannot_be_written_replaces_no_file() {
    let root = image();
    apply(
        &with_files("r1", &[("/etc/b", "old"), ("/etc/c", "old")]),
        root.path(),
    )
    .unwrap();
    let before = tree(root.path());
    for (bad, expected) in [
        (
            json!({"path": "/etc/d"}),
            "cannot write /etc/d: a directory or device is in the way",
        ),
        (
            json!({"path": "/etc/z", "user": {"name": "nobody"}}),
            "/etc/passwd has no nobody",
        ),
    ] {
        let files =
            json!({"files": [{"path": "/etc/b", "contents": {"source": "data:,new"}}, bad]});
        let error = apply(&payload("r2", files), root.path()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(tree(root.path()), before);
    }
}

#[test]
fn owners_are_looked_up_on_the_node() {
    if !hostel_testkit::require_root() {
        return;
    }
    let root = image();
    fs::write(
        root.path().join("etc/passwd"),
        "apple:x:7:7\napp:x:1234:1234::/:/bin/sh\n",
    )
    .unwrap();
    let files =
        json!({"files": [{"path": "/etc/b", "user": {"name": "app"}, "group": {"id": 99}}]});
    apply(&payload("r1", files), root.path()).unwrap();
    let written = fs::metadata(root.path().join("etc/b")).unwrap();
    assert_eq!((written.uid(), written.gid()), (1234, 99));
}

#[test]
fn only_a_local_node_leaves_out_its_hosts_paths() {
    let payload = with_files("r1", &[("/usr/bin/x", ""), ("/usr/local/bin/x", "")]);
    let (local, other) = (image(), image());
    fs::create_dir_all(local.path().join(&hostel_linux::boot::DRIVE[1..])).unwrap();
    let written = [local, other].map(|root| {
        apply(&payload, root.path()).unwrap();
        ["usr/bin/x", "usr/local/bin/x"].map(|path| root.path().join(path).exists())
    });
    assert_eq!(written, [[false, true], [true, true]]);
}

#[test]
fn a_later_ledger_is_refused() {
    let root = image();
    apply(&with_files("r1", &[]), root.path()).unwrap();
    fs::write(
        root.path().join("var/lib/hostel/payload/ledger.json"),
        r#"{"version":2}"#,
    )
    .unwrap();
    let error = apply(&with_files("r2", &[]), root.path()).unwrap_err();
    assert!(error.to_string().contains("upgrade hostel"), "{error}");
}

/// Payloads in which the same few paths are files, links, directories and parents in turn.
fn payloads() -> impl Strategy<Value = Payload> {
    let paths = proptest::sample::select(
        ["/etc/a", "/etc/l", "/etc/d/x", "/x", "/x/y", "/x/y/z"].as_slice(),
    );
    proptest::collection::btree_map(paths, 0..4u8, 0..5).prop_map(|kinds| {
        let mut lists = BTreeMap::<&str, Vec<Value>>::new();
        for (path, kind) in &kinds {
            let is_parent = kinds
                .keys()
                .any(|other| other.starts_with(&format!("{path}/")));
            let (list, entry) = match kind {
                0 if !path.starts_with("/etc") => {
                    ("directories", json!({"path": path, "mode": 0o700}))
                }
                _ if is_parent => continue,
                1 => ("links", json!({"path": path, "target": "/etc/d"})),
                _ => (
                    "files",
                    json!({"path": path, "contents": {"source": format!("data:,{kind}")}}),
                ),
            };
            lists.entry(list).or_default().push(entry);
        }
        payload("r", json!(lists))
    })
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(32))]

    #[test]
    fn an_updated_node_equals_a_new_one(history in proptest::collection::vec(payloads(), 2..5)) {
        let (updated, new) = (image(), image());
        for payload in &history {
            apply(payload, updated.path()).unwrap();
        }
        apply(history.last().unwrap(), new.path()).unwrap();
        prop_assert_eq!(tree(updated.path()), tree(new.path()));
    }
}
