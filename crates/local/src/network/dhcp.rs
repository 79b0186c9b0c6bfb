//! Tells virtual machines their addresses. Any disk image can ask by DHCP, even in its initramfs.

use std::net::Ipv4Addr;

use hostel_linux::{netlink::hardware_address, resolver::Resolver};
use hostel_packages::Toolchain;

use super::Network;
use crate::{node_error::NodeError, supervisor::Unit};

pub(crate) fn mac_address(address: Ipv4Addr) -> String {
    Vec::from_iter(
        hardware_address(address)
            .iter()
            .map(|byte| format!("{byte:02x}")),
    )
    .join(":")
}

impl Network {
    /// A dnsmasq that answers only on the bridge. A node's MAC address follows from its IP
    /// address, so the table never changes.
    pub fn dhcp_unit(&self, toolchain: &Toolchain) -> Result<Unit, NodeError> {
        let mut unit = Unit::new("dhcp", toolchain.vm_programs()?.dnsmasq);
        let fixed = "--keep-in-foreground --conf-file=/dev/null --pid-file= --log-facility=- --port=0 \
            --leasefile-ro --dhcp-authoritative --no-ping --bind-dynamic --except-interface=lo";
        unit.args.extend(fixed.split(' ').map(str::to_owned));
        unit.args.push(format!("--interface={}", self.bridge));
        unit.args.push(format!(
            "--dhcp-range={},static,{}",
            self.subnet.network(),
            self.subnet.netmask()
        ));
        let servers = Resolver::of_this_machine().unwrap_or_default().servers;
        for (option, values) in [("router", vec![self.gateway()]), ("dns-server", servers)] {
            // An option without values is not sent.
            let values = values
                .iter()
                .filter(|_| !self.isolated)
                .map(|it| format!(",{it}"));
            unit.args.push(format!(
                "--dhcp-option=option:{option}{}",
                String::from_iter(values)
            ));
        }
        let nodes = self.subnet.hosts().filter(|it| *it != self.gateway());
        unit.args
            .extend(nodes.map(|it| format!("--dhcp-host={},id:*,{it},infinite", mac_address(it))));
        Ok(unit)
    }
}
