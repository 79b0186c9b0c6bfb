//! Instances, and the images and types that they are launched from.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::account::{Account, Tags};
use super::ec2::{describe, shown, tags_for};
use super::wire::{Answer, Call, Fault, ensure};

/// Name, CPUs, GiB, NVIDIA GPUs.
const TYPES: [(&str, u32, u32, u32); 5] = [
    ("m6g.large", 2, 8, 0),
    ("m5.large", 2, 8, 0),
    ("m5.xlarge", 4, 16, 0),
    ("m7i.2xlarge", 8, 32, 0),
    ("g6.xlarge", 4, 16, 1),
];
const ROOT_DEVICE: &str = "/dev/xvda";
/// As Flatcar's.
const IMAGE_GIB: u32 = 16;

impl Account {
    /// The account that publishes Flatcar's images.
    pub const FLATCAR: &str = "075585003325";

    /// Publishes an image on `date`, and returns its ID. It is for x86-64 unless its name says arm64.
    pub fn add_image(&mut self, owner: &str, name: &str, date: &str) -> String {
        let fields = json!({
            "name": name, "imageOwnerId": owner, "creationDate": format!("{date}T00:00:00.000Z"),
            "architecture": if name.contains("arm64") { "arm64" } else { "x86_64" }, "imageState": "available", "rootDeviceName": ROOT_DEVICE,
            "blockDeviceMapping": [{"deviceName": ROOT_DEVICE, "ebs": {"volumeSize": IMAGE_GIB}}],
        });
        let id = self.make("image", fields, Tags::new()).id.clone();
        self.settle();
        id
    }
}

/// Asked before the rest of EC2.
pub(super) fn handle(account: &mut Account, call: &Call) -> Option<Answer> {
    release_attachments(account);
    Some(match call.action.as_str() {
        "RunInstances" => account.once(call, |account| run(account, call)),
        "TerminateInstances" => terminate(account, call),
        "ModifyInstanceMetadataOptions" => modify_metadata(account, call),
        "DescribeInstanceTypes" => describe_types(call),
        "DescribeImages" => describe_images(account, call),
        _ => return None,
    })
}

/// What was made with an instance goes with it.
fn release_attachments(account: &mut Account) {
    let ended = account
        .all("instance")
        .filter(|instance| !instance.is_live());
    for id in Vec::from_iter(ended.map(|instance| instance.id.clone())) {
        for (kind, attachment) in [
            ("volume", "attachmentSet"),
            ("network-interface", "attachment"),
        ] {
            account.remove_where(kind, |it| {
                it.has(&format!("{attachment}.instanceId"), &id)
                    && it.has(&format!("{attachment}.deleteOnTermination"), "true")
            });
        }
    }
}

fn describe_images(account: &mut Account, call: &Call) -> Answer {
    let mut call = call.clone();
    if let Some(owner) = call.params.remove("Owner.1") {
        let filter = format!("Filter.{}", call.groups("Filter").len() + 1);
        call.params
            .insert(format!("{filter}.Name"), "owner-id".to_owned());
        call.params.insert(format!("{filter}.Value.1"), owner);
    }
    describe(account, &call, "image")
}

fn architecture_of(kind: &str) -> &'static str {
    if kind.starts_with("m6g.") {
        "arm64"
    } else {
        "x86_64"
    }
}

fn describe_types(call: &Call) -> Answer {
    let filters = call.groups("Filter");
    let [filter] = &filters[..] else {
        return Err(Fault::new(
            "InvalidParameterValue",
            "only one filter is imitated",
        ));
    };
    ensure(
        filter.get("Name") == Some("instance-type"),
        "InvalidParameterValue",
        "the filter",
    )?;
    let wanted = TYPES
        .iter()
        .filter(|(name, ..)| filter.list("Value").contains(name));
    let described = wanted.map(|(name, cpus, gib, gpus)| {
        json!({
            "instanceType": name, "vCpuInfo": {"defaultVCpus": cpus}, "memoryInfo": {"sizeInMiB": gib * 1024},
            "processorInfo": {"supportedArchitectures": [architecture_of(name)]},
            "gpuInfo": (*gpus > 0).then(|| json!({"gpus": [{"manufacturer": "NVIDIA", "count": gpus}]})),
        })
    });
    Ok(json!({"instanceTypeSet": described.collect::<Value>()}))
}

/// The instance keeps the call's parameters in `launch`, for tests to read.
fn run(account: &mut Account, call: &Call) -> Answer {
    let invalid = "InvalidParameterValue";
    ensure(
        (call.need("MinCount")?, call.need("MaxCount")?) == ("1", "1"),
        invalid,
        "only one instance is imitated",
    )?;
    let (image, kind) = (call.need("ImageId")?, call.need("InstanceType")?);
    let suits = account
        .need("image", image)?
        .has("architecture", architecture_of(kind));
    ensure(
        suits,
        invalid,
        "the instance type is not of the image's architecture",
    )?;
    ensure(
        TYPES.iter().any(|(name, ..)| *name == kind),
        invalid,
        format!("Invalid value '{kind}' for InstanceType."),
    )?;
    let user_data = BASE64_STANDARD.decode(call.get("UserData").unwrap_or_default());
    ensure(
        user_data.is_ok_and(|data| data.len() <= 16384),
        invalid,
        "User data is limited to 16384 bytes of base64",
    )?;
    if let Some(profile) = call.get("IamInstanceProfile.Name") {
        let found = account.need("instance-profile", profile);
        ensure(
            found.is_ok(),
            invalid,
            format!("Value ({profile}) for parameter iamInstanceProfile.name is invalid"),
        )?;
    }
    let has_own_network = call
        .get("SubnetId")
        .or(call.get("SecurityGroupId.1"))
        .is_some();
    ensure(
        !has_own_network,
        "InvalidParameterCombination",
        "the network belongs to the interface",
    )?;
    let subnet = account
        .need("subnet", call.need("NetworkInterface.1.SubnetId")?)?
        .clone();
    let vpc = subnet.text("vpcId");
    let mut groups = Vec::new();
    for id in call.list("NetworkInterface.1.SecurityGroupId") {
        let is_in_vpc = account.need("security-group", id)?.has("vpcId", &vpc);
        ensure(
            is_in_vpc,
            "InvalidParameter",
            "the group and the subnet belong to different networks",
        )?;
        groups.push(json!({"groupId": id}));
    }
    let disk = |field: &str| call.get(&format!("BlockDeviceMapping.1.{field}"));
    ensure(
        disk("DeviceName") == Some(ROOT_DEVICE),
        "InvalidBlockDeviceMapping",
        "only a root volume is imitated",
    )?;
    ensure(
        disk("Ebs.VolumeSize").is_none_or(|it| it.parse().is_ok_and(|it: u32| it >= IMAGE_GIB)),
        "InvalidBlockDeviceMapping",
        "the volume is smaller than the snapshot",
    )?;
    let is_encrypted = disk("Ebs.Encrypted") == Some("true");
    ensure(
        is_encrypted || disk("Ebs.KmsKeyId").is_none(),
        "InvalidParameterDependency",
        "KmsKeyId needs Encrypted",
    )?;
    let [own_tags, volume_tags, interface_tags] =
        ["instance", "volume", "network-interface"].map(|kind| tags_for(call, kind));
    let (own_tags, volume_tags, interface_tags) = (own_tags?, volume_tags?, interface_tags?);

    let network: ipnet::Ipv4Net = subnet.text("cidrBlock").parse().unwrap();
    let address = network
        .hosts()
        .nth(3 + account.all("instance").count())
        .unwrap();
    let fields = json!({
        "imageId": image, "instanceType": kind, "clientToken": call.get("ClientToken"),
        "instanceState": {"code": 0, "name": "pending"},
        "placement": {"availabilityZone": subnet.text("availabilityZone")},
        "subnetId": subnet.id, "vpcId": vpc, "groupSet": groups, "rootDeviceName": ROOT_DEVICE,
        "privateIpAddress": address.to_string(), "dnsName": "",
        "privateDnsName": format!("ip-{}.ec2.internal", address.to_string().replace('.', "-")),
        "metadataOptions": {"httpTokens": call.get("MetadataOptions.HttpTokens").unwrap_or("optional"), "httpPutResponseHopLimit": call.get("MetadataOptions.HttpPutResponseHopLimit").unwrap_or("1")},
        "iamInstanceProfile": {"arn": call.get("IamInstanceProfile.Name").and_then(|it| account.get("instance-profile", it)).map(|it| it.text("Arn"))},
        "launch": call.params,
    });
    let id = account.make("instance", fields, own_tags).id.clone();
    let attached = |goes: Option<&str>| json!({"instanceId": id, "deviceIndex": 0, "deleteOnTermination": goes});
    let volume = json!({"size": disk("Ebs.VolumeSize"), "attachmentSet": [attached(disk("Ebs.DeleteOnTermination"))]});
    let volume = account.make("volume", volume, volume_tags).id.clone();
    let attachment = attached(call.get("NetworkInterface.1.DeleteOnTermination"));
    let interface =
        json!({"subnetId": subnet.id, "vpcId": vpc, "groupSet": groups, "attachment": attachment});
    let interface = account.make("network-interface", interface, interface_tags);
    let interface = interface.fields.clone();

    let instance = account.all_mut("instance").find(|it| it.id == id).unwrap();
    instance.fields["networkInterfaceSet"] = json!([interface]);
    instance.later(json!({
        "instanceState": {"code": 16, "name": "running"},
        "blockDeviceMapping": [{"deviceName": ROOT_DEVICE, "ebs": {"volumeId": volume}}],
    }));
    Ok(json!({"instancesSet": [shown(instance)]}))
}

fn modify_metadata(account: &mut Account, call: &Call) -> Answer {
    let options = json!({"httpTokens": call.need("HttpTokens")?, "httpPutResponseHopLimit": call.need("HttpPutResponseHopLimit")?});
    account.need("instance", call.need("InstanceId")?)?.fields["metadataOptions"] = options;
    Ok(json!({}))
}

fn terminate(account: &mut Account, call: &Call) -> Answer {
    for id in call.list("InstanceId") {
        let instance = account.need("instance", id)?;
        if instance.is_live() && !instance.has("instanceState.name", "shutting-down") {
            instance.fields["instanceState"] = json!({"code": 32, "name": "shutting-down"});
            instance.later(json!({"instanceState": {"code": 48, "name": "terminated"}}));
        }
    }
    Ok(json!({}))
}
