//! A real API server, with the flags that it has as a pod, on an etcd that is another's.

use std::{fs, net::TcpListener, path::Path, process::Stdio, time::Duration};

use hostel_packages::{DEFAULT_VERSION, Toolchain};
use kube::{Config, config::Kubeconfig};
use tokio::process::{Child, Command};

use super::*;
use crate::{becomes_ready, keys::ETCD_CA};

fn spawn(program: &Path, site: &Site, component: &Component) -> Child {
    let directory = site.files_of(component.role);
    fs::create_dir_all(&directory).unwrap();
    for (name, contents) in &component.files.0 {
        fs::write(directory.join(name), contents).unwrap();
    }
    let mut command = Command::new(program);
    command
        .args(&component.args)
        .env("ETCD_UNSUPPORTED_ARCH", "arm64");
    command
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

#[tokio::test]
async fn an_api_server_stores_in_the_users_etcd_and_opens_only_its_probes() {
    let toolchain = Toolchain::from_env().unwrap();
    let programs = toolchain.server_programs(DEFAULT_VERSION).await.unwrap();
    let directory = tempfile::tempdir().unwrap();
    let ports = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = ports.map(|port| port.local_addr().unwrap());
    let mut site = Site::on_one_machine(addresses, directory.path().to_owned());
    let now = Timestamp::now();
    let theirs = Keys::default()
        .complete(&fixtures::settings(), &site, now)
        .unwrap();
    let _etcd = spawn(
        &programs.etcd,
        &site,
        &components(&fixtures::settings(), &site, &theirs)[0],
    );

    let unmanaged = json!({"endpoint": format!("https://{}", site.etcd), "tls": {"clientSecret": {"name": "etcd"}}});
    let cluster = fixtures::cluster(
        json!({"clusterID": "one", "etcd": {"managementType": "Unmanaged", "unmanaged": unmanaged}}),
    );
    let settings = Settings::of(&cluster, DEFAULT_VERSION, &|reference| {
        Ok(theirs
            .text(&reference.entry.replace("etcd-client-ca", ETCD_CA))
            .into())
    });
    let settings = settings.unwrap();
    (site.orchestrated, site.members) = (true, Vec::new());
    let keys = Keys::default().complete(&settings, &site, now).unwrap();
    let _api_server = spawn(
        &programs.kube_apiserver,
        &site,
        &components(&settings, &site, &keys)[0],
    );

    let mut kubeconfig = Kubeconfig::from_yaml(&keys.admin_kubeconfig("one", &site)).unwrap();
    kubeconfig.auth_infos[0].auth_info = Some(Default::default());
    let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
    let anonymous = Connection::from_config(config.unwrap()).unwrap();
    assert!(becomes_ready(&anonymous, Duration::from_secs(120)).await);
    let refusal = anonymous
        .get::<ConfigMap>("kube-public", "any")
        .await
        .unwrap_err();
    assert_eq!(refusal.code, Some(401));
}
