//! The operating system of a machine that hostel did not assemble.

use hostel_agent::os::Os;
use hostel_linux::program::call;
use nix::unistd::{AccessFlags, access};

/// `None` if the machine is itself a container, and so shares another's kernel.
pub fn own_os(may_reboot: bool) -> Option<Os> {
    let has_kernel = access("/proc/sys/vm/overcommit_memory", AccessFlags::W_OK).is_ok();
    has_kernel.then_some(Os { may_reboot })
}

pub async fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    call(&[&["systemctl"], arguments].concat()).await?;
    Ok(())
}
