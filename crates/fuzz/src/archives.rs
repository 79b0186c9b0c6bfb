//! Backups and image archives. Their checksums are put right, or no mutation would get past them.

use std::mem::size_of;

use hostel_api::names::digest;
use hostel_control_plane::store::archive::{self, Backup, Record, Writer};
use hostel_local::fuzzing::copy_image;

use crate::input::gzip;

fn with_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.chunks_exact_mut(size_of::<tar::Header>()) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        if header.as_ustar().is_some() || header.as_gnu().is_some() {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    tar
}

fn read(file: &[u8]) -> Option<(Backup, Vec<Record>)> {
    let mut records = Vec::new();
    let backup = archive::read(file, |page| {
        records.extend(page);
        Ok(())
    });
    Some((backup.ok()?, records))
}

fn round_trip(file: &[u8]) -> Option<()> {
    let (backup, records) = read(file)?;
    assert!(records.is_sorted_by(|one, next| one.key < next.key));
    let mut writer = Writer::new(Vec::new(), &backup.manifest, &backup.objects).unwrap();
    for record in &records {
        writer.add(record.clone()).unwrap();
    }
    let (again, records_again) = read(&writer.finish().unwrap()).unwrap();
    assert_eq!(again.objects.len(), backup.objects.len());
    assert_eq!((again.manifest, records_again), (backup.manifest, records));
    Some(())
}

/// A tar file, gzipped or not.
pub fn backup_file(input: &[u8]) -> Option<()> {
    round_trip(input).or_else(|| round_trip(&gzip(&with_checksums(input))))
}

/// The manifest, the objects and the pages, with form feeds between them.
pub fn backup_members(input: &[u8]) -> Option<()> {
    let names = [
        "manifest.json",
        "objects.json",
        "etcd/000000",
        "etcd/000001",
    ];
    let members: Vec<_> = names
        .into_iter()
        .zip(input.split(|byte| *byte == 0xc))
        .collect();
    let sum = |(name, contents): &(&str, &[u8])| format!("{}  {name}\n", digest(contents, 64));
    let sums: String = members.iter().map(sum).collect();
    let mut tar = tar::Builder::new(Vec::new());
    for (name, contents) in members.into_iter().chain([("SHA256SUMS", sums.as_bytes())]) {
        let mut header = tar::Header::new_ustar();
        header.set_size(contents.len() as u64);
        tar.append_data(&mut header, name, contents).unwrap();
    }
    round_trip(&gzip(&tar.into_inner().unwrap()))
}

/// The copy is whole, and is the same image.
pub fn image(input: &[u8]) -> Option<()> {
    let (archive, mut copy) = (with_checksums(input), Vec::new());
    let digest = copy_image(&archive, &mut copy)?;
    assert!(copy == archive || archive.starts_with(&[0x1f, 0x8b]));
    assert_eq!(copy_image(&gzip(&copy), &mut Vec::new()), Some(digest));
    Some(())
}
