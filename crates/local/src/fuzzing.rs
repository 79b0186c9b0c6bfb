//! What the fuzz targets need of private parsers.

use std::path::PathBuf;

use tokio::net::UnixStream;

use crate::{
    image_archive,
    sandbox::cgroups,
    supervisor::{process::Identity, protocol},
};

/// The archive's digest, if it is one. `copy` gets what would be written to disk.
pub fn copy_image(archive: &[u8], copy: &mut Vec<u8>) -> Option<String> {
    image_archive::copy(archive, Some(archive.len() as u64), copy).ok()
}

/// Receives a request, or else a reply, and sends it back without acting on it.
pub async fn echo(stream: &mut UnixStream, is_request: bool) -> std::io::Result<()> {
    if is_request {
        let request: protocol::Envelope = protocol::receive(stream).await?;
        protocol::send(stream, &request).await
    } else {
        let reply: protocol::Reply = protocol::receive(stream).await?;
        protocol::send(stream, &reply).await
    }
}

pub fn is_live_process(stat: &str) -> bool {
    Identity::from_stat(stat).is_some()
}

/// Where a node's control groups would be made.
pub fn cgroup_parents(mountinfo: &str, membership: &str) -> Vec<PathBuf> {
    let groups = cgroups::find_parents(mountinfo, membership).into_iter();
    groups.map(|group| group.directory).collect()
}
