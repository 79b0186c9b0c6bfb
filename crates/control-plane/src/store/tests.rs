//! Against three real etcd members.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use hostel_packages::{DEFAULT_VERSION, Toolchain};
use hostel_reconcile::{ObjectKey, metrics};
use hostel_testkit::eventually;

use super::{archive::Record, upkeep::round, *};
use crate::{Keys, fixtures};

const FIRST_REVISION: i64 = 1_800_000_000_000_000;
const QUOTA: usize = 16 << 20;

struct Members {
    directory: tempfile::TempDir,
    program: std::path::PathBuf,
    keys: Keys,
    clients: Vec<String>,
    peers: Vec<String>,
    processes: Vec<Child>,
}

impl Members {
    async fn start() -> Self {
        let toolchain = Toolchain::from_env().unwrap();
        let programs = toolchain.server_programs(DEFAULT_VERSION).await.unwrap();
        let (settings, site) = (fixtures::settings(), fixtures::site());
        let keys = (Keys::default().complete(&settings, &site, jiff::Timestamp::now())).unwrap();
        let ports = [(); 6].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = ports.map(|port| port.local_addr().unwrap().to_string());
        let mut members = Self {
            directory: tempfile::tempdir().unwrap(),
            program: programs.etcd,
            clients: addresses[..3].into(),
            peers: Vec::from_iter(addresses[3..].iter().map(|it| format!("http://{it}"))),
            processes: Vec::new(),
            keys,
        };
        for name in ["etcd.crt", "etcd.key", "etcd-ca.crt"] {
            fs::write(members.directory.path().join(name), members.keys.text(name)).unwrap();
        }
        for index in 0..3 {
            members.spawn(index, &format!("data-{index}"), "new");
        }
        members
    }

    fn spawn(&mut self, index: usize, data: &str, state: &str) {
        seed(&self.directory.path().join(data), FIRST_REVISION).unwrap();
        let (client, peer) = (&self.clients[index], &self.peers[index]);
        let all = Vec::from_iter((0..3).map(|it| format!("m{it}={}", self.peers[it]))).join(",");
        let flags = format!(
            "--name=m{index} --data-dir={data} --quota-backend-bytes={QUOTA} \
             --listen-client-urls=https://{client} --advertise-client-urls=https://{client} \
             --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} \
             --initial-cluster={all} --initial-cluster-state={state} --client-cert-auth \
             --cert-file=etcd.crt --key-file=etcd.key --trusted-ca-file=etcd-ca.crt"
        );
        let process = Command::new(&self.program)
            .args(flags.split_whitespace())
            .env("ETCD_UNSUPPORTED_ARCH", "arm64")
            .current_dir(self.directory.path())
            .stderr(Stdio::null())
            .spawn();
        self.processes.push(process.unwrap());
    }

    async fn connect(&self, index: usize) -> Etcd {
        eventually("an etcd member to serve", || async {
            let etcd = Etcd::connect(&self.clients[index], &self.keys).await.ok()?;
            etcd.extent().await.ok().map(|_| etcd)
        })
        .await
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = (process.kill(), process.wait());
        }
    }
}

fn record(key: String, size: usize, seconds_left: u32) -> Record {
    Record {
        key: key.into(),
        value: vec![7; size].into(),
        seconds_left,
    }
}

async fn all_at(etcd: &Etcd, revision: i64) -> Vec<Record> {
    let (mut dump, mut all) = (etcd.dump(revision), Vec::new());
    while let Some(records) = dump.read().await.unwrap() {
        all.extend(records);
    }
    all
}

#[tokio::test]
async fn a_restored_etcd_is_copied_repaired_and_kept_small() {
    let mut members = Members::start().await;
    let etcd = members.connect(0).await;
    assert_eq!(etcd.extent().await.unwrap(), (FIRST_REVISION, 0));

    // More keys and more bytes than one request takes, in either direction.
    let mut records = Vec::from_iter((0..600).map(|it| record(format!("/a/{it:03}"), 10, 0)));
    records.extend((0..2).map(|it| record(format!("/b/{it}"), 1_400_000, 0)));
    let mut loader = etcd.loader();
    loader.write(records.clone()).await.unwrap();
    let (revision, _) = etcd.extent().await.unwrap();
    let later = vec![
        record("/event".to_owned(), 1, 3600),
        record("compact_rev_key".to_owned(), 1, 0),
    ];
    loader.write(later).await.unwrap();
    assert!(all_at(&etcd, revision).await == records);
    let latest = all_at(&etcd, revision + 1).await.pop().unwrap();
    assert_eq!(latest.key, b"/event");
    assert!((3000..=3600).contains(&latest.seconds_left));

    // A member that lost its disk replays the log, and must arrive at the same revisions.
    members.processes[2].kill().unwrap();
    eventually("the member to be replaced", || async {
        (replace_member(&members.clients[..2], &members.keys, &members.peers[2]).await).ok()
    })
    .await;
    members.spawn(2, "new-disk", "existing");
    assert!(all_at(&members.connect(2).await, revision).await == records);

    let cluster = ObjectKey::new("clusters", "kept-small");
    let upkeep = async |gain| round(&cluster, &members.clients, &members.keys, gain).await;
    let metric = |name: &str| {
        let start = format!("hostel_etcd_{name}{{namespace=\"clusters\",name=\"kept-small\"");
        let text = metrics::encode();
        let line = text.lines().find(|line| line.starts_with(&start))?;
        line.rsplit(' ').next()?.parse::<usize>().ok()
    };
    assert!(!upkeep(QUOTA as i64).await.unwrap());
    assert_eq!(metric("full"), Some(0));

    let rewrite = || vec![record("/busy".to_owned(), 1 << 20, 0)];
    let refusal = loop {
        if let Err(error) = loader.write(rewrite()).await {
            break error.to_string();
        }
    };
    assert!(refusal.contains("space exceeded"), "{refusal}");
    eventually("the alarm", || async {
        etcd.full_members().await.ok()?.pop()
    })
    .await;
    assert!(upkeep(i64::MAX).await.unwrap());
    assert_eq!(metric("compactions_total"), Some(1));
    assert_eq!(metric("defragmentations_total"), Some(3));
    assert!(metric("size_bytes").unwrap() < QUOTA / 2);
    loader.write(rewrite()).await.unwrap();
    let (revision, _) = etcd.extent().await.unwrap();
    assert!(all_at(&etcd, revision).await[..records.len()] == records);
}
