//! Alias bombs, deep nesting and gzip bombs are refused in words, by processes with little memory.

mod files;

use std::{fs, path::Path};

use hostel_api::node_pool::NodePool;
use hostel_testkit::eventually;
use serde_json::Value;
use tar::EntryType;

use self::files::{MACHINE_CONFIG, TUNED};
use crate::harness::{Host, Ran, run};

/// Of heap and stacks, as `RLIMIT_DATA`. An allocation beyond it aborts the process.
const CAP: u64 = 192 << 20;
const CLUSTER: &str = "{apiVersion: hypershift.openshift.io/v1beta1, kind: HostedCluster, \
    metadata: {name: demo}, spec: {release: {image: 1.34.3}, platform: {type: Local}}}";

/// Runs hostel under the cap, with `contents` in the file `bomb`.
async fn capped(host: &Host, arguments: &str, contents: impl AsRef<[u8]>) -> Ran {
    fs::write(host.scratch().join("bomb"), contents).unwrap();
    let arguments = format!("--data={CAP} --core=0 ./hostel {arguments}");
    let mut command = host.command_of(Path::new("prlimit"), &arguments);
    // Each thread's stack counts, and there would be one for each core.
    let mut ran = run(command.env("TOKIO_WORKER_THREADS", "2"), "").await;
    ran.stderr.truncate(ran.stderr.floor_char_boundary(1000));
    ran.stdout.truncate(ran.stdout.floor_char_boundary(1000));
    ran
}

/// Pools, each with the words of its refusal.
fn pools() -> Vec<(&'static str, Value, &'static str)> {
    // Each of these is allowed by itself.
    let heavy = |head: &str, field: &str| {
        let text = format!("{head}metadata: {{name: a}}\nspec: {{{field}}}");
        vec![text.replace("TEXT", &files::long_text(240)); 10]
    };
    let kubelet = MACHINE_CONFIG.replace("MachineConfig", "KubeletConfig");
    let pools = [
        (
            "laughs",
            "config",
            vec![format!("{MACHINE_CONFIG}{}", files::laughs())],
            "is not valid YAML",
        ),
        (
            "gzip",
            "config",
            vec![files::gzip_data_url()],
            "exceed 8 MiB",
        ),
        (
            "many",
            "config",
            heavy(&kubelet, "kubeletConfig: {a: TEXT}"),
            "use fewer aliases",
        ),
        (
            "tuned",
            "tuning",
            vec![format!("{TUNED}{}", files::laughs())],
            "aliases",
        ),
    ];
    let pool = |(name, key, texts, words): (_, _, Vec<_>, _)| {
        (name, files::pool(name, key, &texts), words)
    };
    pools.map(pool).into()
}

#[test]
fn commands_refuse_them() {
    Host::with(async |host| {
        fs::write(host.scratch().join("cluster"), CLUSTER).unwrap();
        let (plan, render) = ("plan --from cluster -f bomb", "tuning render -f bomb");
        let long_text = format!("a: {}", files::long_text(10_000));
        let other_readers = [
            ("status --kubeconfig bomb", "not a kubeconfig"),
            (
                "create cluster local --name a --render --image-content-sources bomb",
                "must hold a YAML list",
            ),
        ];
        for (bomb, words) in [(&long_text, "aliases"), (&files::deep(), "line 1")] {
            capped(host, plan, bomb).await.failed_with(words);
            for (command, words) in other_readers {
                capped(host, command, bomb).await.failed_with(words);
            }
        }
        let (command, words) = other_readers[0];
        capped(host, command, files::laughs())
            .await
            .failed_with(words);
        capped(host, render, files::many_documents(TUNED))
            .await
            .failed_with("aliases");
        capped(host, plan, files::nested_json())
            .await
            .failed_with("bomb: line 1");
        for (_, pool, words) in pools() {
            capped(host, plan, pool.to_string())
                .await
                .failed_with(words);
        }
        let pool = files::pool("name", "config", &[files::long_name()]);
        capped(host, plan, pool.to_string())
            .await
            .failed_with("is not a known field");

        // Many small ones, in ConfigMaps and in a folder.
        let tuned = format!("{TUNED}a: {}", files::long_text(200));
        let pool = files::pool("a", "tuning", &vec![tuned.clone(); 20]);
        capped(host, render, pool.to_string())
            .await
            .failed_with("the tuning takes");
        let folder = host.scratch().join("folder");
        fs::create_dir(&folder).unwrap();
        let small = format!(
            "{TUNED}a: &a {}\nb: [{}]",
            "x".repeat(8000),
            "*a,".repeat(2000)
        );
        for index in 0..20 {
            fs::write(folder.join(format!("{index}.yaml")), &small).unwrap();
        }
        capped(host, "tuning render -f folder", "")
            .await
            .failed_with("earlier files");

        let huge = files::tar_header(EntryType::Regular, "manifest.json", 1 << 30);
        let zeros = format!("[{}0]", "0,".repeat(5 << 20));
        let empty_records = b"\x0a\x00".repeat(3 << 20);
        for (bomb, words) in [
            (
                [files::gzip(&huge), files::gzipped_mib(0, 1024)].concat(),
                "is larger than",
            ),
            (files::backup(zeros.as_bytes(), None), "keys and values"),
            (files::backup(b"[]", Some(&empty_records)), "keys in order"),
        ] {
            capped(host, "restore --check -f bomb", bomb)
                .await
                .failed_with(words);
        }
    });
}

/// For a host that runs the cluster `demo`. It is no test of its own, to save starting another.
pub async fn a_running_plane_refuses_them(host: &Host) {
    let member = |kind, byte| {
        let header = files::gzip(&files::tar_header(kind, "a", 1 << 30));
        [header, files::gzipped_mib(byte, 1024)].concat()
    };
    for (bomb, words) in [
        (files::gzipped_mib(0, 1024), "neither index.json"),
        (member(EntryType::GNULongName, b'a'), "too long"),
        (member(EntryType::Regular, 0), "100 times its size"),
    ] {
        let load = capped(host, "load image bomb --cluster demo", bomb);
        load.await.failed_with(words);
    }

    // The operator gets the cap on top of what it has.
    let pid = host.pid("operator").await.unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let data = status
        .split_once("VmData:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    let limit = (data.unwrap().parse::<u64>().unwrap() << 10) + CAP;
    let arguments = format!("--pid={pid} --data={limit} --core=0");
    run(&mut host.command_of(Path::new("prlimit"), &arguments), "")
        .await
        .ok();

    let management = host.management().await;
    for (name, pool, words) in pools() {
        let mut create = management.command("create -f -");
        run(&mut create, &pool.to_string()).await.ok();
        eventually(&format!("pool {name} to say {words:?}"), || async {
            assert_eq!(
                host.pid("operator").await,
                Some(pid),
                "the operator has ended"
            );
            let pool = management
                .api
                .get::<NodePool>("clusters", name)
                .await
                .ok()??;
            let mut conditions = pool.status?.conditions.into_iter();
            conditions.find(|it| it.status == "False" && it.message.contains(words))
        })
        .await;
    }
}
