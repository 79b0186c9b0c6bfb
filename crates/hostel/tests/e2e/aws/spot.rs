//! A Spot instance that is a virtual machine, from its user data to its notice.

use hostel_packages::BUSYBOX_IMAGE;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{CREATE, Hardware, hostel, hypervisor, live_instances, metadata, on_aws};
use crate::vm::{slowly, with_vms};

#[test]
#[ignore = "slow: boots virtual machines"]
fn a_spot_instance_boots_from_its_user_data_and_is_replaced_at_its_notice() {
    with_vms(async |host| {
        on_aws(host, Hardware::Vm, async |aws| {
            let before = aws.snapshot();
            hostel(host, aws, &format!("{CREATE} --node-pool-replicas -1")).await.ok();
            let (management, guest) = (host.management().await, host.guest("demo").await);
            let variables = format!("[Service]\nEnvironment=AWS_EC2_METADATA_DISABLED=true AWS_EC2_METADATA_SERVICE_ENDPOINT={}\n", metadata::endpoint(host));
            let unit = json!({"name": "hostel-node.service", "dropins": [{"name": "metadata.conf", "contents": variables}]});
            let config = json!({
                "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "metadata"},
                "spec": {"config": {"ignition": {"version": "3.2.0"}, "systemd": {"units": [unit]}}},
            });
            management.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "metadata"}, "data": {"config": config.to_string()}})).await;
            let mut pool = hostel(host, aws, "create nodepool aws --cluster-name demo --name spot --replicas 1 --render -o json").await.json()["items"][0].take();
            pool["spec"]["platform"]["aws"]["placement"] = json!({"marketType": "Spot"});
            pool["spec"]["config"] = json!([{"name": "metadata"}]);
            management.apply(pool).await;

            let web = json!({
                "name": "main", "image": BUSYBOX_IMAGE, "ports": [{"containerPort": 8080, "hostPort": 80}],
                "command": ["sh", "-c", "mkdir /www && hostname > /www/index.html && exec httpd -f -p 8080 -h /www"],
            });
            let labels = json!({"app": "web"});
            let template = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [web]}});
            guest.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": labels}, "template": template}})).await;
            // It holds the drain, so that the replacement is seen to start beside it.
            guest.kubectl("create poddisruptionbudget web --selector app=web --min-available 1").await.ok();
            let serving = async |not: &str| slowly("a page on an instance's port 80", || async {
                let instance = live_instances(aws).into_iter().find(|it| it.id != not)?;
                Some((page(&instance.text("privateIpAddress")).await?, instance.id))
            }).await;
            let (first_pod, first) = serving("").await;

            hypervisor::edit(aws, &first, |it| it.fields[metadata::NOTICE] = json!({"action": "terminate", "time": "2030-01-01T00:02:00Z"}));
            slowly("the drain and the replacement to begin", || async {
                let is_cordoned = guest.api.get::<Node>("", &first).await.ok()??.spec?.unschedulable?;
                (is_cordoned && live_instances(aws).len() == 2).then_some(())
            }).await;
            guest.kubectl("delete poddisruptionbudget web").await.ok();
            slowly("the instance to go", || async { live_instances(aws).iter().all(|it| it.id != first).then_some(()) }).await;
            assert!(guest.api.get::<Pod>("default", &first_pod).await.unwrap().is_none());
            assert_ne!(serving(&first).await.0, first_pod);
            assert_eq!(aws.account().all("instance").count(), 2);

            hostel(host, aws, "destroy cluster aws --name demo").await.ok();
            assert_eq!(aws.snapshot(), before);
        }).await
    });
}

/// The name of the pod that answers.
async fn page(address: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect((address, 80)).await.ok()?, String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.ok()?;
    stream.read_to_string(&mut answer).await.ok()?;
    Some(
        answer
            .lines()
            .last()
            .filter(|it| it.starts_with("web-"))?
            .to_owned(),
    )
}
