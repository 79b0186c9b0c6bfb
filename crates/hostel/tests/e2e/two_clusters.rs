//! Two clusters on one bridge, with the same pod network: their packets and images stay apart.

use std::{fs, process::Command};

use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION};
use hostel_testkit::eventually;

use crate::harness::{Cluster, Host};

const LOADED: &str = "example.invalid/loaded:1";

#[test]
fn clusters_keep_their_own_pods_and_images() {
    Host::with_root(async |host| {
        host.up("--nodes 2").await;
        host.hostel("create cluster local --name second --node-pool-replicas 0 --wait")
            .await
            .ok();
        let (first, second) = (host.guest("demo").await, host.guest("second").await);

        save_image(host).await;
        host.hostel("load image loaded.tar.gz --cluster second")
            .await
            .ok();
        host.management()
            .await
            .kubectl("scale nodepool second --replicas 1")
            .await
            .ok();
        second.ready_nodes(1).await;
        assert_eq!(run_loaded(&second, "later").await, "Succeeded");
        assert_eq!(run_loaded(&first, "before").await, "ErrImageNeverPull");
        host.hostel("load image loaded.tar.gz --cluster demo")
            .await
            .ok();
        assert_eq!(run_loaded(&first, "after").await, "Succeeded");

        let nodes = by_pod_cidr(&first).await;
        let (cidr, only) = by_pod_cidr(&second).await.remove(0);
        assert_eq!(cidr, nodes[0].0);
        let serve = |text: &str| {
            format!("mkdir /www; echo {text} > /www/index.html; exec httpd -f -h /www")
        };
        let (one, other) = (serve("first"), serve("second"));
        tokio::join!(
            first.start_pod("near", &nodes[0].1, &one),
            first.start_pod("far", &nodes[1].1, &one),
            second.start_pod("twin", &only, &other)
        );
        let fetch = async |pod: &str| {
            let address = first
                .kubectl(&format!("get pod {pod} -o jsonpath={{.status.podIP}}"))
                .await
                .ok();
            format!("timeout 5 wget -qO- http://{address}")
        };
        eventually("the first cluster's own pod to answer", || async {
            let answer = first.exec("far", &fetch("near").await).await;
            answer
                .stdout
                .contains('\n')
                .then(|| assert_eq!(answer.stdout, "first\n"))
        })
        .await;
        assert_eq!(second.exec("twin", &fetch("far").await).await.stdout, "");
    });
}

/// Writes the busybox image under the name [`LOADED`].
async fn save_image(host: &Host) {
    let images = host
        .toolchain
        .node_programs(DEFAULT_VERSION)
        .await
        .unwrap()
        .images;
    let busybox = images
        .iter()
        .find(|path| path.to_str().unwrap().contains("image-busybox"))
        .unwrap();
    let layout = host.scratch().join("layout");
    fs::create_dir(&layout).unwrap();
    let tar = |arguments: &[&str]| {
        assert!(
            Command::new("tar")
                .args(arguments)
                .current_dir(&layout)
                .status()
                .unwrap()
                .success()
        )
    };
    tar(&["-xf", busybox.to_str().unwrap()]);
    let index = layout.join("index.json");
    fs::write(
        &index,
        fs::read_to_string(&index)
            .unwrap()
            .replace(BUSYBOX_IMAGE, LOADED),
    )
    .unwrap();
    tar(&["-czf", "../loaded.tar.gz", "."]);
}

/// How a pod of the loaded image ends.
async fn run_loaded(cluster: &Cluster, name: &str) -> &'static str {
    eventually("the pod to be admitted", || async {
        let run = format!("run {name} --image {LOADED} --image-pull-policy Never --restart Never --command -- true");
        (cluster.kubectl(&run).await.code == Some(0)).then_some(())
    })
    .await;
    eventually("the pod to end or to lack its image", || async {
        let status = cluster
            .kubectl(&format!("get pod {name} -o jsonpath={{.status}}"))
            .await
            .ok();
        ["Succeeded", "ErrImageNeverPull"]
            .into_iter()
            .find(|end| status.contains(end))
    })
    .await
}

/// The nodes' pod CIDRs and names.
async fn by_pod_cidr(cluster: &Cluster) -> Vec<(String, String)> {
    let table = cluster
        .kubectl("get nodes --no-headers -o custom-columns=CIDR:.spec.podCIDR,NAME:.metadata.name")
        .await
        .ok();
    let mut nodes: Vec<_> = table
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(cidr, name)| (cidr.to_owned(), name.trim().to_owned()))
        .collect();
    nodes.sort();
    nodes
}
