use std::io::{Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use proptest::prelude::*;
use serde_json::json;

use super::*;

fn manifest() -> Manifest {
    Manifest {
        namespace: "clusters".to_owned(),
        name: "demo".to_owned(),
        created: Timestamp::constant(1_800_000_000, 0),
        kubernetes_version: "1.34.3".to_owned(),
        revision: 4711,
        api_address: Some("10.0.0.1:6443".to_owned()),
    }
}

fn objects() -> Vec<Value> {
    vec![json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tuning"}})]
}

fn record(key: &str, value: impl Into<Vec<u8>>, seconds_left: u32) -> Record {
    Record {
        key: key.into(),
        value: value.into().into(),
        seconds_left,
    }
}

fn records() -> Vec<Record> {
    vec![
        record("/registry/configmaps/default/a", *b"k8s\0\xff", 0),
        record("/registry/events/default/b", "soon gone", 3600),
    ]
}

fn written(records: &[Record]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), &manifest(), &objects()).unwrap();
    for record in records {
        writer.add(record.clone()).unwrap();
    }
    writer.finish().unwrap()
}

fn contents(file: &[u8]) -> Result<(Manifest, Vec<Value>, Vec<Record>), Error> {
    let mut records = Vec::new();
    let backup = read(file, |page| {
        records.extend(page);
        Ok(())
    })?;
    assert_eq!(backup.records, records.len() as u64);
    Ok((backup.manifest, backup.objects, records))
}

#[track_caller]
fn assert_refused(file: &[u8], words: &str) {
    let error = contents(file).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn gunzip(file: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    GzDecoder::new(file).read_to_end(&mut plain).unwrap();
    plain
}

/// A well-formed tar.gz with the members of a sound backup, after `edit`.
fn repacked(edit: impl FnOnce(&mut Vec<(String, Vec<u8>)>)) -> Vec<u8> {
    let plain = gunzip(&written(&records()));
    let mut members = Vec::new();
    for entry in tar::Archive::new(&plain[..]).entries().unwrap() {
        let (mut entry, mut contents) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut contents).unwrap();
        members.push((entry.path().unwrap().display().to_string(), contents));
    }
    edit(&mut members);
    let mut tar = tar::Builder::new(Vec::new());
    for (name, contents) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        tar.append_data(&mut header, name, &contents[..]).unwrap();
    }
    gzip(&tar.into_inner().unwrap())
}

/// The file is never rewritten: every later release must read it.
#[test]
fn a_backup_in_format_1_is_read() {
    assert_eq!(
        contents(include_bytes!("format-1.tar.gz")).unwrap(),
        (manifest(), objects(), records())
    );
}

#[test]
fn much_data_takes_several_pages() {
    let records: Vec<_> = (0..7)
        .map(|index| record(&format!("/{index}"), vec![index; 1_400_000], 0))
        .collect();
    let mut pages = Vec::new();
    let counted = read(&written(&records)[..], |page| {
        pages.push(page);
        Ok(())
    });
    assert_eq!((counted.unwrap().records, pages.len()), (7, 3));
    assert!(pages.concat() == records);
}

#[test]
fn every_truncation_and_any_addition_is_refused() {
    let file = written(&records());
    for length in 0..file.len() {
        let words = if length < 2 {
            "not a backup"
        } else {
            "damaged"
        };
        assert_refused(&file[..length], words);
    }
    assert_refused(&[&file[..], b"\n"].concat(), "follows its end");
    assert_refused(&[&file[..], &file].concat(), "follows its end");
    let padded = [gunzip(&file), vec![0; 1 << 20]].concat();
    assert_refused(&gzip(&padded), "follows its end");
}

#[test]
fn members_that_were_edited_dropped_or_added_are_noticed() {
    contents(&repacked(|_| {})).unwrap();
    let edited = repacked(|members| members[2].1[25] ^= 1);
    assert_refused(&edited, "checksums do not match");
    let without = |index| repacked(|members| drop(members.remove(index)));
    assert_refused(&without(0), "not a backup");
    assert_refused(&without(1), "objects.json is missing");
    assert_refused(&without(2), "checksums do not match");
    assert_refused(&without(3), "SHA256SUMS is missing");
    let added = repacked(|members| members.push(("more".to_owned(), Vec::new())));
    assert_refused(&added, "something follows");
    let long_name = repacked(|members| members[2].0 = "x".repeat(5000));
    assert_refused(&long_name, "is missing");
    let repeated = [records(), records()].concat();
    assert_refused(&written(&repeated), "keys in order");
    assert_refused(b"apiVersion: v1\n", "not a backup");
}

#[test]
fn a_newer_format_is_named_whatever_else_it_changed() {
    let newer = repacked(|members| {
        members.truncate(1);
        members[0].1 = br#"{"format": 2, "name": {"other": "shape"}}"#.into();
    });
    assert_refused(&newer, "it has format 2, and this release reads up to 1");
}

#[test]
fn what_is_too_large_is_refused_by_its_header() {
    let mut header = tar::Header::new_gnu();
    header.set_path(MANIFEST).unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    assert_refused(&gzip(header.as_bytes()), "manifest.json is larger");

    let mut tally = Tally::default();
    let pages = (0..).take_while(|index| tally.admit(&page_name(*index), MAX_PAGE).is_ok());
    assert_eq!(pages.count() as u64, MAX_SIZE / MAX_PAGE);
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(256))]

    #[test]
    fn what_is_written_is_read(stored in prop::collection::btree_map(
        prop::collection::vec(any::<u8>(), 1..20),
        (prop::collection::vec(any::<u8>(), 0..200), any::<u32>()),
        0..20,
    )) {
        let records: Vec<_> = (stored.into_iter())
            .map(|(key, (value, seconds_left))| Record { key, value: value.into(), seconds_left })
            .collect();
        prop_assert_eq!(contents(&written(&records)).unwrap(), (manifest(), objects(), records));
    }

    /// Some bytes mean nothing, such as gzip's date and tar's padding.
    #[test]
    fn a_changed_byte_never_changes_what_is_read(
        at: prop::sample::Index, flip in 1..=u8::MAX, before_packing: bool,
    ) {
        let damage = |mut bytes: Vec<u8>| {
            *at.get_mut(&mut bytes) ^= flip;
            bytes
        };
        let file = written(&records());
        let file = if before_packing { gzip(&damage(gunzip(&file))) } else { damage(file) };
        if let Ok(found) = contents(&file) {
            prop_assert_eq!(found, (manifest(), objects(), records()));
        }
    }
}
