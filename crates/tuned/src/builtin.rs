//! The profiles that hostel has itself, and the names of those that TuneD brings.

pub(crate) fn text(name: &str) -> Option<&'static str> {
    match name {
        "openshift" => Some(include_str!("profiles/openshift.conf")),
        "openshift-node" => Some(include_str!("profiles/openshift-node.conf")),
        "openshift-control-plane" => Some(include_str!("profiles/openshift-control-plane.conf")),
        "hostel-low-latency" => Some(include_str!("profiles/hostel-low-latency.conf")),
        _ => None,
    }
}

/// Whether hostel has a profile of this name.
pub fn is_built_in(name: &str) -> bool {
    text(name).is_some()
}

pub(crate) fn ships_with_tuned(name: &str) -> bool {
    const NAMES: &str = "accelerator-performance atomic-guest atomic-host aws balanced \
        balanced-battery cpu-partitioning cpu-partitioning-powersave default desktop \
        desktop-powersave enterprise-storage hpc-compute intel-sst laptop-ac-powersave \
        laptop-battery-powersave latency-performance mssql network-latency network-throughput \
        optimize-serial-console oracle postgresql powersave realtime realtime-virtual-guest \
        realtime-virtual-host sap-hana sap-hana-kvm-guest sap-netweaver server-powersave \
        spectrumscale-ece spindown-disk throughput-performance virtual-guest virtual-host";
    NAMES.split(' ').any(|known| known == name)
}
