//! The agent of a local virtual machine, which the unit in its payload starts.

use std::process::ExitCode;

use hostel_agent::node;
use hostel_linux::{boot, program::call};

use super::installed;

pub async fn run() -> anyhow::Result<ExitCode> {
    call(&["modprobe", "qemu_fw_cfg"]).await?;
    let identity = node::read_json(format!(
        "/sys/firmware/qemu_fw_cfg/by_name/{}/raw",
        boot::VM_IDENTITY
    ))?;
    // This waits for udev's loading of it. If the image has no such module, the mounts say so.
    let _ = call(&["modprobe", "9pnet_virtio"]).await;
    for (tag, directory) in
        boot::VM_SHARES
            .into_iter()
            .zip([boot::IMAGES, boot::IMAGE_RECEIPTS, boot::VOLUMES])
    {
        if call(&["mountpoint", directory]).await.is_err() {
            std::fs::create_dir_all(directory)?;
            let options = "trans=virtio,version=9p2000.L,msize=512000";
            if let Err(error) = call(&["mount", "-t", "9p", "-o", options, tag, directory]).await {
                tracing::warn!("{error}; this node will lack the cluster's {tag}");
            }
        }
    }
    installed::run(identity, None).await
}
