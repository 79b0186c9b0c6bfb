//! A Debian machine that its owner joins over SSH, and that is then updated in place.

use std::{fs, path::Path};

use hostel_api::{node_pool::LocalVm, node_update::NodeUpdate};
use hostel_linux::boot;
use hostel_local::{
    network::Network,
    sandbox::{Sandbox, Spec},
    supervisor::Supervisor,
};
use hostel_packages::DEFAULT_VERSION;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{guaranteed, pool_says, running, slowly, with_vms};
use crate::harness::{Cluster, Host, Ran, run, walk};

const NODE: &str = "rack-1";
const PROGRAMS: &str = "/opt/programs";

struct Debian<'a> {
    host: &'a Host,
    address: String,
}

/// Makes a key pair in the test's folder, and returns the public key.
async fn new_key(host: &Host, name: &str) -> String {
    let script = format!("ssh-keygen -q -t ed25519 -N '' -f {name}; cat {name}.pub");
    run(&mut host.shell(&script), "")
        .await
        .ok()
        .trim()
        .to_owned()
}

/// The machine cannot download, so it gets what `HOSTEL_PROGRAMS` may hold.
async fn gather_programs(host: &Host, directory: &Path) {
    let node = host.toolchain.node_programs(DEFAULT_VERSION).await.unwrap();
    let mut files = walk(host.toolchain.cache(), 4);
    files.retain(|it| {
        ["bin/busybox", "bin/coredns", "bin/runc"]
            .iter()
            .any(|end| it.ends_with(end))
    });
    files.retain(|it| !it.to_string_lossy().contains("relocated"));
    files.extend([
        node.kubelet,
        node.kube_proxy,
        node.containerd,
        node.ctr,
        node.shim,
    ]);
    files.extend(hostel_packages::CNI_PLUGINS.map(|it| node.cni_dir.join(it)));
    files.push(host.program().with_file_name("hostel-node"));
    fs::create_dir(directory).unwrap();
    for file in files {
        fs::copy(&file, directory.join(file.file_name().unwrap())).unwrap();
    }
}

impl<'a> Debian<'a> {
    /// The default image, with nothing but its owner's key.
    async fn boot(host: &'a Host) -> Self {
        let shared = host.scratch().join("programs");
        gather_programs(host, &shared).await;
        let sandbox = Sandbox::named(&host.home, "debian");
        let spec = Spec {
            images: Some(shared),
            vm: Some(LocalVm {
                cpus: 1,
                disk: "4Gi".to_owned(),
                ..LocalVm::default()
            }),
            ..Spec::default()
        };
        let address = sandbox.create(spec).await.unwrap().to_string();
        let owner = json!({"name": "core", "sshAuthorizedKeys": [new_key(host, "owner").await]});
        let config = json!({"ignition": {"version": "3.3.0"}, "passwd": {"users": [owner]}});
        fs::create_dir_all(sandbox.drive()).unwrap();
        fs::write(sandbox.drive().join(boot::USER_DATA), config.to_string()).unwrap();
        let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
        let network = Network::load(&host.home).unwrap().unwrap();
        let mut machine = sandbox.unit(&host.program(), &host.toolchain);
        machine
            .env
            .insert("HOSTEL_VM_ACCELERATOR".to_owned(), "tcg".to_owned());
        for unit in [network.dhcp_unit(&host.toolchain).unwrap(), machine] {
            supervisor.ensure(&unit).await.unwrap();
        }
        let debian = Self { host, address };
        let mount = "mount -t 9p -o trans=virtio,msize=512000 images /mnt";
        debian
            .root(&format!("{mount}; cp -r /mnt {PROGRAMS}; umount /mnt"))
            .await;
        debian
    }

    async fn ssh(&self, user: &str, key: &str, command: &str, input: &str) -> Ran {
        let options = "-F none -o BatchMode=yes -o IdentitiesOnly=yes -o ConnectTimeout=60 \
            -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=known_hosts -o LogLevel=error";
        let mut ssh = Command::new("ssh");
        ssh.current_dir(self.host.scratch())
            .args(options.split(' '));
        run(
            ssh.args(["-i", key, "-l", user, &self.address, command]),
            input,
        )
        .await
    }

    async fn try_root(&self, script: &str) -> Ran {
        slowly("SSH", || async {
            (self.ssh("core", "owner", "true", "").await.code == Some(0)).then_some(())
        })
        .await;
        self.ssh("core", "owner", "sudo sh -e", script).await
    }

    async fn root(&self, script: &str) -> String {
        self.try_root(script).await.ok()
    }

    async fn lets_in(&self, user: &str) -> bool {
        self.ssh(user, user, "true", "").await.code == Some(0)
    }
}

async fn configure(management: &Cluster, arguments: &[&str], users: Value) {
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "rack"},
        "spec": {"kernelArguments": arguments, "config": {"ignition": {"version": "3.2.0"}, "passwd": {"users": users}}},
    });
    let data = json!({"config": config.to_string()});
    management.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rack"}, "data": data})).await;
}

/// Waits until the node is Ready on another revision than `old`, and returns that.
async fn updated(guest: &Cluster, old: &str) -> String {
    slowly("the node to be done", || async {
        let update = NodeUpdate::of(&guest.api.get::<Node>("", NODE).await.ok()??);
        let is_done = update.ready && !update.is_under_way();
        update.current.filter(|current| is_done && current != old)
    })
    .await
}

#[test]
#[ignore = "slow: boots a virtual machine five times"]
fn a_debian_machine_joins_is_updated_in_place_and_leaves() {
    with_vms(async |host| {
        host.up("--nodes 0").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        configure(&management, &[], json!([])).await;
        host.hostel("create nodepool none --cluster-name demo --name rack")
            .await
            .ok();
        let patch = r#"patch nodepool rack --type merge -p {"spec":{"config":[{"name":"rack"}]}}"#;
        management.kubectl(patch).await.ok();
        let debian = Debian::boot(host).await;
        let invite = format!(
            "node invite rack --name {NODE} --address {}",
            debian.address
        );
        let invitation = host.hostel(&invite).await.ok();
        let hostel = format!("HOSTEL_PROGRAMS={PROGRAMS} {PROGRAMS}/hostel-node");
        let join = format!("sudo {hostel} node join - --service --allow-reboot");
        debian.ssh("core", "owner", &join, &invitation).await.ok();
        let joined = updated(&guest, "").await;

        let operator = json!([{"name": "ops", "sshAuthorizedKeys": [new_key(host, "ops").await]}]);
        configure(&management, &["hugepages=4"], operator.clone()).await;
        let tuned = updated(&guest, &joined).await;
        let pages = "cat /proc/sys/vm/nr_hugepages";
        assert_eq!(debian.root(pages).await, "4\n");
        assert!(debian.lets_in("ops").await);

        configure(
            &management,
            &["hugepages=8", "rdinit=/usr/bin/true"],
            operator,
        )
        .await;
        pool_says(&management, "rack", "UpdatingConfig", Some("fell back")).await;
        assert_eq!(debian.root(pages).await, "4\n");

        configure(&management, &[], json!([])).await;
        assert_eq!(updated(&guest, &tuned).await, joined);
        assert_eq!(debian.root(pages).await, "0\n");
        assert!(!debian.lets_in("ops").await);

        // Under disk pressure the kubelet deletes every image that it may.
        let has_pressure = async |wanted: &str| {
            slowly(&format!("DiskPressure={wanted}"), || async {
                let all = guest
                    .api
                    .get::<Node>("", NODE)
                    .await
                    .ok()??
                    .status?
                    .conditions?;
                all.into_iter()
                    .find(|it| it.type_ == "DiskPressure" && it.status == wanted)
            })
            .await
        };
        debian
            .root("fallocate -l $(($(df --output=avail / | tail -1) - 50000))K /filler")
            .await;
        has_pressure("True").await;
        debian.root("rm /filler").await;
        has_pressure("False").await;
        guest
            .apply(guaranteed(
                "after",
                json!({"cpu": "100m", "memory": "32Mi"}),
            ))
            .await;
        running(&guest, "after").await;

        let leave = format!("{hostel} node leave");
        debian
            .try_root(&leave)
            .await
            .failed_with("delete its Machine first");
        let delete = format!("-n clusters-demo delete machine {NODE} --timeout 10m");
        management.kubectl(&delete).await.ok();
        debian.root(&leave).await;
        let remains = "ls -d /etc/hostel /var/lib/hostel /var/lib/kubelet /etc/systemd/system/hostel-node.service \
            /boot/grub/hostel.cfg /sys/class/net/cni0 2>/dev/null || true; nft list ruleset | grep -iE 'kube|cni|hostel' || true; \
            grep hostel /proc/mounts /boot/grub/grub.cfg || true; pgrep -a 'kube|containerd|hostel|pause|coredns' || true";
        assert_eq!(debian.root(remains).await, "");
    });
}
