//! hostel as the last plug-in of a pod's network. It notes the pod's address, and returns only when
//! the agent has put the pod's rules in force. No container starts before that.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    net::Ipv4Addr,
    os::unix::{fs::symlink, net::UnixStream},
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use hostel_linux::{Attempt, Result};
use hostel_network_policy::{Attachment, HostPort};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::plugin_directory;
use crate::node::{files, member::Failure};

pub(super) const PLUGIN: &str = "hostel-cni";
const VERSION: &str = "1.0.0";
/// After this the pod's start fails, and its kubelet tries again.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(100);

/// The plug-in writes its container's ID there, and the agent answers with an empty line.
pub(super) fn socket() -> PathBuf {
    files::generated("cni.sock")
}

/// It has a file for each address, so a later pod replaces what an earlier one has left.
fn directory() -> PathBuf {
    files::generated("attachments")
}

pub(super) fn attachments() -> Vec<Attachment> {
    let files = fs::read_dir(directory()).into_iter().flatten().flatten();
    let files = files.filter(|it| it.file_name().to_string_lossy().parse::<Ipv4Addr>().is_ok());
    let mut all: Vec<Attachment> = files
        .filter_map(|it| files::read_json(it.path()).ok())
        .collect();
    all.sort_by_key(|it| it.address);
    all
}

/// containerd 1 looks for plug-ins in one directory only. Links work where `/run` allows no programs.
pub(super) fn link_plugins(upstream: &Path) -> Result<()> {
    let directory = plugin_directory();
    fs::remove_dir_all(&directory).ok();
    fs::create_dir_all(&directory).on("make", &directory)?;
    let own = (
        PLUGIN,
        PathBuf::from(format!("/proc/{}/exe", std::process::id())),
    );
    let others = hostel_packages::CNI_PLUGINS.map(|name| (name, upstream.join(name)));
    for (name, program) in others.into_iter().chain([own]) {
        symlink(program, directory.join(name)).on("write to", &directory)?;
    }
    Ok(())
}

/// `None` unless the program was called by the plug-in's name.
pub fn run_as_cni_plugin() -> Option<ExitCode> {
    env::args_os()
        .next()
        .filter(|name| Path::new(name).ends_with(PLUGIN))?;
    let (answer, code) = match run(&env::var("CNI_COMMAND").unwrap_or_default()) {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        // The code stands for "try again later".
        Err(error) => (
            json!({"cniVersion": VERSION, "code": 11, "msg": error.to_string()}),
            ExitCode::FAILURE,
        ),
    };
    if !answer.is_null() {
        writeln!(io::stdout(), "{answer}").ok();
    }
    Some(code)
}

fn run(command: &str) -> std::result::Result<Value, Failure> {
    let container = env::var("CNI_CONTAINERID").unwrap_or_default();
    match command {
        "VERSION" => return Ok(json!({"cniVersion": VERSION, "supportedVersions": [VERSION]})),
        "ADD" => return add(container, serde_json::from_reader(io::stdin().lock())?),
        "DEL" => {
            for attachment in attachments()
                .iter()
                .filter(|it| it.container_id == container)
            {
                fs::remove_file(directory().join(attachment.address.to_string()))?;
                // The agent finds out by itself too, and a pod's end must not depend on it.
                UnixStream::connect(socket()).ok();
            }
        }
        _ => {}
    }
    Ok(Value::Null)
}

fn add(container_id: String, mut config: Value) -> std::result::Result<Value, Failure> {
    let result = config["prevResult"].take();
    let arguments = env::var("CNI_ARGS")?;
    let argument = |name: &str| {
        let found = arguments
            .split(';')
            .find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        found
            .map(str::to_owned)
            .ok_or_else(|| format!("the runtime gave no {name}"))
    };
    let address: Ipv4Net = serde_json::from_value(result["ips"][0]["address"].clone())?;
    let mappings = config["runtimeConfig"]["portMappings"].as_array();
    let attachment = Attachment {
        container_id,
        namespace: argument("K8S_POD_NAMESPACE")?,
        name: argument("K8S_POD_NAME")?,
        uid: argument("K8S_POD_UID")?,
        address: address.addr(),
        host_ports: mappings
            .into_iter()
            .flatten()
            .filter_map(host_port)
            .collect(),
    };
    let links = result["interfaces"].as_array().into_iter().flatten();
    for link in links
        .filter(|it| it["sandbox"].is_null())
        .filter_map(|it| it["name"].as_str())
    {
        // The pod could reach the node by IPv6, past its policies. Not every kernel has IPv6.
        fs::write(format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"), "1").ok();
        if !attachment.host_ports.is_empty() {
            // The node reaches a host port on its loopback address too.
            fs::write(
                format!("/proc/sys/net/ipv4/conf/{link}/route_localnet"),
                "1",
            )?;
        }
    }
    files::write_json(
        directory().join(attachment.address.to_string()),
        &attachment,
    )?;
    let began = Instant::now();
    while let Err(error) = await_rules(&attachment.container_id) {
        if began.elapsed() >= TIME_LIMIT {
            return Err(format!("hostel's agent has not put the pod's NetworkPolicies in force ({error}); see the node's log").into());
        }
        std::thread::sleep(RETRY);
    }
    Ok(result)
}

/// containerd capitalises the fields. `None` for a port on an IPv6 address.
fn host_port(mapping: &Value) -> Option<HostPort> {
    let field = |name: &str| {
        Some(
            mapping
                .as_object()?
                .iter()
                .find(|it| it.0.eq_ignore_ascii_case(name))?
                .1,
        )
    };
    let port = |name| field(name)?.as_u64()?.try_into().ok();
    let address = match field("hostIP").and_then(Value::as_str).unwrap_or_default() {
        "" | "0.0.0.0" => None,
        address => Some(address.parse().ok()?),
    };
    Some(HostPort {
        protocol: serde_json::from_value(field("protocol")?.clone()).ok()?,
        address,
        host_port: port("hostPort")?,
        container_port: port("containerPort")?,
    })
}

fn await_rules(container_id: &str) -> io::Result<()> {
    let mut agent = UnixStream::connect(socket())?;
    agent.set_read_timeout(Some(TIME_LIMIT))?;
    agent.write_all(format!("{container_id}\n").as_bytes())?;
    match BufReader::new(agent).read_line(&mut String::new())? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}
