//! The files and programs of the machine that hostel runs on.

use std::{fs, path::Path};

use hostel_linux::resolver::Resolver;
use hostel_numa::exporter::{Config, fuzzing as exporter};
use hostel_packages::fuzzing as packages;
use hostel_tuned::CpuList;

use crate::input::{file, text, texts};

fn write(root: &Path, path: &str, text: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

pub fn resolv_conf(input: &[u8]) -> Option<()> {
    let resolver = Resolver::parse(text(input)?);
    assert!(!resolver.servers.iter().any(|it| it.is_loopback()));
    assert_eq!(Resolver::parse(&resolver.render()), resolver);
    resolver.servers.first().map(drop)
}

pub fn passwd(input: &[u8]) -> Option<()> {
    let (text, root) = (text(input)?, tempfile::tempdir().unwrap());
    write(root.path(), "etc/passwd", text);
    let id = hostel_agent::payload::fuzzing::user_id(root.path(), "core")?;
    let gives_it = |line: &str| line.starts_with("core:") && line.contains(&id.to_string());
    assert!(text.lines().any(gives_it));
    Some(())
}

/// `mountinfo`, `cgroup` and `stat`.
pub fn proc(input: &[u8]) -> Option<()> {
    use hostel_local::fuzzing::{cgroup_parents, is_live_process};
    let [mountinfo, membership, stat] = texts(input)?;
    let parents = cgroup_parents(mountinfo, membership);
    assert!(parents.iter().all(|it| it.starts_with("/sys/fs/cgroup")));
    // A process chooses its name, and none makes it look dead.
    assert!(is_live_process(&format!("7 ({stat}) S{}", " 1".repeat(20))));
    (is_live_process(stat) && !parents.is_empty()).then_some(())
}

/// A NUMA node's `meminfo`, `cpulist` and `distance`, then the size and number of its huge pages.
pub fn numa_sysfs(input: &[u8]) -> Option<()> {
    let [meminfo, cpus, distance, size, pages] = texts(input)?;
    let size: String = size.chars().filter(char::is_ascii_digit).take(30).collect();
    let sysfs = tempfile::tempdir().unwrap();
    let node = sysfs.path().join("devices/system/node/node0");
    write(&node, "meminfo", meminfo);
    write(&node, "cpulist", cpus);
    write(&node, "distance", distance);
    write(
        &node,
        &format!("hugepages/hugepages-{size}kB/nr_hugepages"),
        pages,
    );
    let found = exporter::cpus(sysfs.path())?;
    let listed: CpuList = cpus.parse().unwrap();
    assert_eq!(found, [listed.iter().map(i64::from).collect()]);
    Some(())
}

pub fn numa_config(input: &[u8]) -> Option<()> {
    let read = |bytes: &[u8]| Config::read(file(bytes).path()).ok();
    let config = read(input)?;
    // A pattern that backtracks without end shows as a timeout.
    exporter::excludes(&config, &"a".repeat(63), &"a".repeat(253));
    let written = serde_saphyr::to_string(&config).unwrap();
    assert_eq!(read(written.as_bytes()), Some(config));
    Some(())
}

/// No URL is fetched.
pub fn condarc(input: &[u8]) -> Option<()> {
    let (url, shown) = packages::conda_url(file(input).path(), "a.conda").ok()?;
    assert!(url.contains("/linux-64/a.conda"), "{url}");
    let host = shown.split('/').nth(2).unwrap();
    assert!(!host.contains('@') && !shown.contains('?'), "{shown}");
    Some(())
}

/// apt's plan for an installation, `os-release`, and a line of the table of conda packages.
pub fn package_lists(input: &[u8]) -> Option<()> {
    let [plan, os_release, pin] = texts(input)?;
    let wanted = packages::to_fetch(plan, "tuned");
    assert_eq!(wanted.iter().filter(|name| **name == "tuned").count(), 1);
    assert!(!wanted.contains(&"libc6"));
    assert!(!packages::system_name(os_release).contains(['/', '.']));
    let [file, name, version] = packages::pin(pin)?;
    assert!(file.starts_with(&format!("{name}-{version}-")));
    Some(())
}

pub fn elf(input: &[u8]) -> Option<()> {
    let mut program = input.to_vec();
    let relocated = packages::set_library_path(&mut program, b"/lib").is_ok();
    let changed = program.iter().zip(input).filter(|(new, old)| new != old);
    assert!(changed.count() <= if relocated { b"/lib\0".len() } else { 0 });
    let loader = packages::elf_interpreter(file(input).path()).ok()??;
    assert!(loader.to_str().unwrap().chars().count() <= 4096);
    Some(())
}
