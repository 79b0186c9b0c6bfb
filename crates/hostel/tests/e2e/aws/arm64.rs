//! A pool of another architecture than the operator's, as far as its payload. The programs are stand-ins, and nothing boots.
#![cfg(target_arch = "x86_64")]

use std::{fs, path::Path};

use hostel_packages::sha256_of;
use hostel_testkit::{aws::Account, eventually};

use super::{CREATE, Hardware, hostel, hypervisor, live_instances, on_aws};
use crate::harness::Host;

/// Never released, since its stand-ins land in the cache.
const VERSION: &str = "1.33.99";

/// Writes the header of a static program, and returns the file's checksum.
fn stand_in(path: &Path) -> String {
    let mut bytes = b"\x7fELF\x02\x01".to_vec();
    bytes.resize(64, 0);
    bytes.extend(path.file_name().unwrap().as_encoded_bytes());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    sha256_of(path).unwrap()
}

#[test]
fn an_arm64_instance_is_given_arm64_programs() {
    Host::with_root(async |host| {
        on_aws(host, Hardware::None, async |aws| {
            let image = (aws.account()).add_image(Account::FLATCAR, "Flatcar-stable-1.0.0-arm64-hvm", "2029-01-01");
            let before = aws.snapshot();
            let refused = hostel(host, aws, &format!("{CREATE} --arch arm64")).await;
            refused.failed_with("has no folder hostel-arm64");
            assert_eq!(aws.snapshot(), before);

            let folder = host.scratch().join("hostel-arm64");
            stand_in(&folder.join("busybox"));
            let names = "hostel-node containerd ctr containerd-shim-runc-v2 runc nft host-local loopback ptp lib/libmnl.so.0";
            let mut wanted = Vec::from_iter(names.split(' ').map(|it| stand_in(&folder.join(it))));
            let mirror = host.scratch().join(format!("mirror/v{VERSION}/bin/linux/arm64"));
            for name in ["kubelet", "kube-proxy"] {
                let checksum = stand_in(&mirror.join(name));
                fs::write(mirror.join(format!("{name}.sha256")), &checksum).unwrap();
                wanted.push(checksum);
            }
            hostel(host, aws, &format!("{CREATE} --node-pool-replicas 0")).await.ok();
            let pool = format!("create nodepool aws --cluster-name demo --name arm --arch arm64 --replicas 1 --release-image {VERSION}");
            hostel(host, aws, &pool).await.ok();

            let instance = eventually("an instance", || async { live_instances(aws).pop() }).await;
            assert_eq!(instance.text("imageId"), image);
            assert_eq!(instance.text("instanceType"), "m6g.large");
            let user_data = hypervisor::user_data(&instance);
            let payload = hostel_agent::payload::fetch(&user_data).await.unwrap();
            let payload = format!("{payload:?}");
            for checksum in wanted {
                assert!(payload.contains(&checksum), "{checksum}");
            }
        })
        .await
    });
}
