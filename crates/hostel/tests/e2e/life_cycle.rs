//! The main job, from `up` to `down --purge`, on real nodes.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::config::Kubeconfig;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::{Cluster, Host, run, walk};

const SECRET_TEXT: &str = "only-the-api-server-may-read-this";

#[test]
fn a_hosted_cluster_runs_pods_survives_faults_and_leaves_nothing() {
    Host::with_root(async |host| {
        let (links, settings) = (links(), kernel_settings());
        let result = host.up("").await;
        assert_eq!(result["cluster"]["simulated"], false);
        assert!(
            result["cluster"]["pod"]["output"]
                .as_str()
                .unwrap()
                .starts_with("Hello from pod hello-")
        );
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let nodes = guest.ready_nodes(2).await;

        pods_talk_across_nodes(&guest, &nodes).await;
        secrets_are_encrypted_and_keys_private(host, &guest).await;
        killed_processes_come_back(host, &management, &guest).await;
        scaling_adds_and_drains_nodes(&management, &guest).await;
        a_second_cluster_is_apart_and_goes_whole(host, &management, &guest).await;
        down_and_up_keep_everything(host, &management, &guest).await;
        assert_eq!(kernel_settings(), settings);

        let running = processes_of(host);
        assert!(
            running.len() > 10 && !cgroups_of(host).is_empty() && self::links() != links,
            "there is something to clean up"
        );
        host.hostel("down --purge").await.ok();
        let alive = |pid: &&String| {
            std::fs::read_to_string(format!("/proc/{pid}/stat"))
                .is_ok_and(|stat| !stat.contains(") Z "))
        };
        assert_eq!(
            running.iter().filter(alive).collect::<Vec<_>>(),
            Vec::<&String>::new()
        );
        assert_eq!(
            (processes_of(host), cgroups_of(host), self::links()),
            (vec![], vec![], links)
        );
        assert!(
            !std::fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .contains(host.home.path().to_str().unwrap())
        );
        let mut nft = tokio::process::Command::from(
            host.toolchain
                .network_programs()
                .await
                .unwrap()
                .nft_command(),
        );
        assert_eq!(run(nft.args(["list", "ruleset"]), "").await.ok(), "");
        assert!(!host.home.path().exists());
    });
}

async fn pods_talk_across_nodes(guest: &Cluster, nodes: &[String]) {
    let serve =
        "mkdir /www; echo served > /www/index.html; echo listening; exec httpd -f -p 8080 -h /www";
    tokio::join!(
        guest.start_pod("web", &nodes[0], serve),
        guest.start_pod("client", &nodes[1], "exec sleep 3600")
    );
    guest
        .kubectl("expose pod web --port 80 --target-port 8080")
        .await
        .ok();
    eventually("the Service to answer by its name", || async {
        (guest
            .exec(
                "client",
                "timeout 3 wget -qO- http://web.default.svc.cluster.local",
            )
            .await
            .stdout
            == "served\n")
            .then_some(())
    })
    .await;
    a_stub_domain_leads_to_web(guest).await;
    assert_eq!(guest.kubectl("logs web").await.ok(), "listening\n");

    let mut forward = guest
        .command("port-forward --address 127.0.0.1 pod/web :8080")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(forward.stdout.take().unwrap()).lines();
    let announced = lines.next_line().await.unwrap().unwrap();
    let mut stream = tokio::net::TcpStream::connect(announced.split(' ').nth(2).unwrap())
        .await
        .unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(reply.ends_with("served\n"), "{reply}");
    guest.kubectl("delete pod web client").await.ok();
}

async fn a_stub_domain_leads_to_web(guest: &Cluster) {
    let address = guest.kubectl("get service web -o jsonpath={.spec.clusterIP}");
    let address = address.await.ok();
    let server = format!("corp.example:53 {{\n hosts {{\n {address} www.corp.example\n }}\n}}\n");
    let custom = serde_json::json!({
        "metadata": {"namespace": "kube-system", "name": "coredns-custom"}, "data": {"corp.server": server},
    });
    let custom: k8s_openapi::api::core::v1::ConfigMap = serde_json::from_value(custom).unwrap();
    guest.api.create(&custom).await.unwrap();
    let restart = "-n kube-system rollout restart daemonset/coredns";
    guest.kubectl(restart).await.ok();
    eventually("the stub domain to answer", || async {
        let fetch = "timeout 3 wget -qO- http://www.corp.example.";
        (guest.exec("client", fetch).await.stdout == "served\n").then_some(())
    })
    .await;
}

async fn secrets_are_encrypted_and_keys_private(host: &Host, guest: &Cluster) {
    guest
        .kubectl(&format!(
            "create secret generic kept --from-literal=text={SECRET_TEXT}"
        ))
        .await
        .ok();
    guest
        .kubectl("create configmap kept --from-literal=text=anyone-may-read-this")
        .await
        .ok();
    let plane = host.home.path().join("planes/clusters-demo");
    let holds = async |text: &str| {
        run(
            tokio::process::Command::new("grep")
                .args(["-rqF", text])
                .arg(&plane),
            "",
        )
        .await
        .code
            == Some(0)
    };
    assert!(holds("anyone-may-read-this").await && !holds(SECRET_TEXT).await);

    let keys = walk(&plane, 2)
        .into_iter()
        .filter(|path| path.extension().is_some_and(|extension| extension == "key"));
    let private: Vec<_> = keys
        .chain([host.home.path().to_owned(), host.home.kubeconfig()])
        .collect();
    assert!(private.len() > 5);
    for path in private {
        assert_eq!(
            path.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{path:?}"
        );
    }
}

async fn killed_processes_come_back(host: &Host, management: &Cluster, guest: &Cluster) {
    const API_SERVER: &str = "kube-apiserver.clusters-demo";
    let (machines, api_server) = (
        management.machines("demo").await,
        host.pid(API_SERVER).await,
    );
    let restarted = async |unit: &str| {
        let killed = host.kill(unit).await;
        eventually(&format!("{unit} to restart"), || async {
            host.pid(unit).await.filter(|pid| *pid != killed)
        })
        .await;
    };
    restarted("operator").await;
    // Only the new operator can put this back.
    management
        .kubectl("delete secret demo-admin-kubeconfig")
        .await
        .ok();
    eventually("the kubeconfig", || async {
        (management
            .kubectl("get secret demo-admin-kubeconfig")
            .await
            .code
            == Some(0))
        .then_some(())
    })
    .await;
    assert_eq!(host.pid(API_SERVER).await, api_server);

    restarted(API_SERVER).await;
    eventually("the API server to answer", || async {
        (guest.kubectl("get secret kept").await.code == Some(0)).then_some(())
    })
    .await;
    assert_eq!(management.machines("demo").await, machines);
}

async fn scaling_adds_and_drains_nodes(management: &Cluster, guest: &Cluster) {
    management
        .kubectl("scale nodepool demo --replicas 3")
        .await
        .ok();
    guest.ready_nodes(3).await;
    management
        .kubectl("scale nodepool demo --replicas 1")
        .await
        .ok();
    guest.ready_nodes(1).await;
    eventually("one Machine", || async {
        (management.machines("demo").await.len() == 1).then_some(())
    })
    .await;
    management
        .kubectl("wait nodepool demo --for jsonpath={.status.replicas}=1 --timeout 2m")
        .await
        .ok();
}

async fn a_second_cluster_is_apart_and_goes_whole(
    host: &Host,
    management: &Cluster,
    first: &Cluster,
) {
    let before = (links(), processes_named(host, "clusters-second"));
    host.hostel("create cluster local --name second --node-pool-replicas 1 --wait")
        .await
        .ok();
    let second = host.guest("second").await;
    second.ready_nodes(1).await;
    assert_ne!(processes_named(host, "clusters-second"), before.1);

    let mut borrowed = Kubeconfig::read_from(&second.kubeconfig).unwrap();
    borrowed.auth_infos[0].auth_info = Kubeconfig::read_from(&first.kubeconfig)
        .unwrap()
        .auth_infos
        .remove(0)
        .auth_info;
    let intruder = Connection::from_kubeconfig(&json!(borrowed).to_string())
        .await
        .unwrap();
    assert_eq!(
        intruder
            .list::<Node>(Filter::default())
            .await
            .unwrap_err()
            .code,
        Some(401)
    );
    host.hostel(&format!(
        "status --kubeconfig {}",
        second.kubeconfig.display()
    ))
    .await
    .failed_with("is a hosted cluster");

    host.hostel("destroy cluster --name second").await.ok();
    assert!(
        management
            .api
            .get::<Namespace>("", "clusters-second")
            .await
            .unwrap()
            .is_none()
    );
    assert!(
        !management
            .kubectl("get hostedclusters,nodepools,secrets -o name")
            .await
            .ok()
            .contains("second")
    );
    assert_eq!((links(), processes_named(host, "clusters-second")), before);
    let left = walk(host.home.path(), 2)
        .into_iter()
        .filter(|path| path.to_str().unwrap().contains("clusters-second"));
    assert_eq!(left.collect::<Vec<_>>(), Vec::<PathBuf>::new());
}

async fn down_and_up_keep_everything(host: &Host, management: &Cluster, guest: &Cluster) {
    let (machines, secret) = (
        management.machines("demo").await,
        guest.kubectl("get secret kept -o json").await.json(),
    );
    host.hostel("down").await.ok();
    assert_eq!(processes_of(host), [""; 0]);
    let result = host.up("").await;
    assert_eq!(result["cluster"]["nodes"].as_array().unwrap().len(), 1);
    assert!(result["cluster"]["pod"]["output"].is_string());
    assert_eq!(
        guest.kubectl("get secret kept -o json").await.json(),
        secret
    );
    assert_eq!(management.machines("demo").await, machines);
}

fn links() -> Vec<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let mut names: Vec<_> = table
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned()))
        .collect();
    names.sort();
    names
}

/// Those that a kubelet or kube-proxy sets on a machine of its own.
fn kernel_settings() -> Vec<String> {
    let names = [
        "vm/overcommit_memory",
        "vm/panic_on_oom",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/keys/root_maxkeys",
        "kernel/hostname",
        "net/netfilter/nf_conntrack_max",
    ];
    names
        .map(|name| std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default())
        .into()
}

fn cgroups_of(host: &Host) -> Vec<PathBuf> {
    walk(Path::new("/sys/fs/cgroup"), 8)
        .into_iter()
        .filter(|path| path.is_dir() && path.to_str().unwrap().contains(host.home.id()))
        .collect()
}

fn processes(mut belongs: impl FnMut(&dyn Fn(&str) -> String) -> bool) -> Vec<String> {
    let pids = walk(Path::new("/proc"), 1)
        .into_iter()
        .map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
    pids.filter(|pid| pid.parse::<u32>().is_ok())
        .filter(|pid| {
            belongs(&|file| {
                String::from_utf8_lossy(
                    &std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default(),
                )
                .into_owned()
            })
        })
        .collect()
}

/// Control planes name the home's directory on their command lines, and all of a node is in its cgroups.
fn processes_of(host: &Host) -> Vec<String> {
    processes_named(host, "")
}

fn processes_named(host: &Host, words: &str) -> Vec<String> {
    processes(|read| {
        let marks = read("cmdline") + &read("cgroup");
        (marks.contains(host.scratch().to_str().unwrap()) || marks.contains(host.home.id()))
            && marks.contains(words)
    })
}
