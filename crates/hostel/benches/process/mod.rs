//! What the kernel has counted for a process.

/// Of `/proc/PID/stat`, on every Linux.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_mib: f64,
    pub peak_mib: f64,
    pub anonymous_mib: f64,
}

pub fn usage(pid: u32) -> Usage {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let (stat, status) = (read("stat"), read("status"));
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = after_name.skip(11).take(2);
    let mib = |field: &str| {
        let (_, rest) = status.split_once(field).unwrap();
        let kib: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
        kib / 1024.0
    };
    Usage {
        cpu_seconds: ticks.map(|it| it.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND,
        resident_mib: mib("VmRSS:"),
        peak_mib: mib("VmHWM:"),
        anonymous_mib: mib("RssAnon:"),
    }
}
