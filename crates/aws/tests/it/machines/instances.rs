//! Launching, tagging and removing instances.

use hostel_api::capi::{AddressType, Machine};
use hostel_api::node_pool::NodePool;
use hostel_machines::{InstanceState, MachineRequest, Provider, Removal};
use serde_json::json;

use super::rig::{PLANE, Rig};

pub async fn failures_are_classed(rig: &Rig) {
    let refusal = async |request: MachineRequest| {
        let error = rig.provider().ensure(&request).await.unwrap_err();
        format!("{}, {error}", error.reason())
    };
    for (code, expected) in [
        (
            "SpotMaxPriceTooLow",
            "InsufficientCapacity, no capacity: RunInstances: SpotMaxPriceTooLow",
        ),
        ("VcpuLimitExceeded", "QuotaExceeded, over quota"),
        ("UnauthorizedOperation", "NotAllowed, not allowed"),
        ("RequestLimitExceeded", "Throttled, throttled"),
    ] {
        rig.fake.fail("RunInstances", code, usize::MAX);
        let found = refusal(rig.request("refused", json!({}))).await;
        assert!(found.starts_with(expected), "{found}");
    }
    rig.fake.fail("RunInstances", "", 0);
    for (changes, expected) in [
        (
            json!({"ami": {"id": "ami-0"}}),
            "ResourceGone, gone: image ami-0 is not available",
        ),
        (
            json!({"subnet": {"id": "subnet-0"}}),
            "ResourceGone, gone: RunInstances: InvalidSubnetID.NotFound",
        ),
        (
            json!({"subnet": {"filters": [{"name": "tag:tier", "values": ["x"]}]}}),
            "ResourceGone, gone: no subnet of vpc-",
        ),
        (
            json!({"subnet": {"id": rig.subnet_of("vpc-other")}}),
            "NotAllowed, not allowed",
        ),
        (
            json!({"additionalSecurityGroups": [{}]}),
            "InvalidConfiguration, invalid: give an id or filters",
        ),
        (
            json!({"providerID": "aws:///eu-west-1a/i-0"}),
            "InvalidConfiguration, invalid: aws:///eu-west-1a/i-0 is not in us-east-1",
        ),
        (
            json!({"instanceType": "zz9.large"}),
            "InvalidConfiguration, invalid: RunInstances",
        ),
    ] {
        let found = refusal(rig.request("refused", changes)).await;
        assert!(found.starts_with(expected), "{found}");
    }
    let found = refusal(MachineRequest {
        user_data: vec![b' '; 16385],
        ..rig.request("refused", json!({}))
    })
    .await;
    assert!(found.contains("takes 16385 bytes"), "{found}");
    assert!(rig.live("instance").is_empty());
    assert_eq!(
        rig.provider()
            .delete(&rig.request("refused", json!({})).id)
            .await,
        Ok(Removal::Gone)
    );
}

pub async fn a_machine_gets_one_instance_whatever_is_lost(rig: &Rig) {
    let (mut request, provider) = (rig.request("once", json!({})), rig.provider());
    rig.fake.account().lag = 6;
    rig.fake.lose_answers("RunInstances", 1);
    let launched = provider.ensure(&request).await.unwrap();
    // After a restart, with a token that has been rotated, while EC2 does not list it.
    request.user_data = b"{ }".to_vec();
    let unlisted = rig.provider().ensure(&request).await.unwrap_err();
    assert!(
        unlisted.to_string().contains("does not list it yet"),
        "{unlisted}"
    );
    assert_eq!(provider.delete(&request.id).await, Ok(Removal::InProgress));

    rig.fake.account().lag = 1;
    rig.fake.account().settle();
    let instance = rig.running(&request).await;
    let [described] = &rig.live("instance")[..] else {
        panic!("{:#?}", rig.fake.snapshot())
    };
    assert_eq!(instance.provider_id, launched.provider_id);
    assert_eq!(
        instance.provider_id,
        format!("aws:///us-east-1b/{}", described.id)
    );
    let address = instance
        .addresses
        .iter()
        .find(|it| it.type_ == AddressType::InternalIP);
    assert_eq!(address.unwrap().address, described.text("privateIpAddress"));
    assert_eq!(rig.provider().list().await.unwrap(), [request.id.clone()]);

    rig.remove(&request.id).await;
    request.provisioned = true;
    let state = rig.provider().ensure(&request).await.unwrap().state;
    assert_eq!(
        state,
        InstanceState::Failed(format!("instance {} is terminated", described.id))
    );
    assert!(rig.live("instance").is_empty());
}

pub async fn options_reach_ec2_and_tags_change_in_place(rig: &Rig) {
    let mut request = rig.request(
        "spot",
        json!({
            "rootVolume": {"size": 50, "type": "io2", "iops": 3000, "encryptionKey": "alias/nodes"},
            "spotMarketOptions": {"maxPrice": "0.05"},
            "additionalTags": {"team": "vision", "phase": "trial"},
        }),
    );
    rig.running(&request).await;
    let launch = rig.live("instance").remove(0).fields["launch"].take();
    for (parameter, value) in [
        ("ClientToken", "uid-spot"),
        ("BlockDeviceMapping.1.Ebs.VolumeSize", "50"),
        ("BlockDeviceMapping.1.Ebs.VolumeType", "io2"),
        ("BlockDeviceMapping.1.Ebs.Iops", "3000"),
        ("BlockDeviceMapping.1.Ebs.KmsKeyId", "alias/nodes"),
        ("InstanceMarketOptions.MarketType", "spot"),
        ("InstanceMarketOptions.SpotOptions.MaxPrice", "0.05"),
        ("MetadataOptions.HttpTokens", "required"),
        ("MetadataOptions.HttpPutResponseHopLimit", "1"),
        (
            "NetworkInterface.1.SecurityGroupId.1",
            &rig.live("security-group")[0].id,
        ),
    ] {
        assert_eq!(launch[parameter], value, "{parameter}");
    }

    for instance in rig.fake.account().all_mut("instance") {
        instance
            .tags
            .insert("backup".to_owned(), "daily".to_owned());
    }
    rig.fake.account().settle();
    request.spec["additionalTags"] = json!({"team": "speech"});
    rig.running(&request).await;
    for kind in ["instance", "volume", "network-interface"] {
        let tags = rig.live(kind).remove(0).tags;
        assert!(
            tags["team"] == "speech" && !tags.contains_key("phase"),
            "{kind}: {tags:?}"
        );
    }
    assert_eq!(rig.live("instance")[0].tags["backup"], "daily");

    let provider = rig.provider();
    provider.ensure(&request).await.unwrap();
    rig.fake.take_calls();
    provider.ensure(&request).await.unwrap();
    assert_eq!(rig.fake.take_calls(), [""; 0]);
    rig.remove(&request.id).await;
}

pub async fn an_instance_without_its_tags_is_still_known(rig: &Rig) {
    let mut request = rig.request("untagged", json!({}));
    request.spec["providerID"] = json!(rig.running(&request).await.provider_id);
    request.provisioned = true;
    let live = rig.live("instance").remove(0);
    let untag = || {
        rig.fake
            .account()
            .all_mut("instance")
            .filter(|it| it.id == live.id)
            .for_each(|it| it.tags.clear())
    };

    untag();
    rig.fake.fail("CreateTags", "UnauthorizedOperation", 1);
    let problem = rig
        .provider()
        .ensure(&request)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        problem.contains("put back hostel.dev/launched-by="),
        "{problem}"
    );
    rig.running(&request).await;
    assert_eq!(rig.live("instance")[0].tags, live.tags);

    untag();
    rig.remove(&request.id).await;
    assert!(rig.live("instance").is_empty());
}

pub async fn only_a_withdrawn_default_image_gives_way_to_the_newest(rig: &Rig) {
    rig.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine",
        "metadata": {"namespace": PLANE, "name": "late", "annotations": {hostel_api::keys::NODE_POOL: "default/aged"}},
        "spec": {"clusterName": "demo", "bootstrap": {"dataSecretName": "a"},
            "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "AWSMachine", "name": "late"}},
    })).await;
    rig.apply(json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": "aged"},
        "spec": {"clusterName": "demo", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"},
            "platform": {"type": "AWS", "aws": {"instanceType": "m5.large", "ami": "ami-0ld", "subnet": {"id": "subnet-1"}}}},
    })).await;
    let request = rig.request("late", json!({"ami": {"id": "ami-0ld"}}));
    assert_eq!(
        rig.provider().ensure(&request).await.unwrap_err().reason(),
        "ResourceGone"
    );

    let pool = rig
        .api
        .get::<NodePool>("default", "aged")
        .await
        .unwrap()
        .unwrap();
    rig.api
        .patch(&pool, json!({"spec": {"platform": {"aws": {"ami": null}}}}))
        .await
        .unwrap();
    rig.running(&request).await;
    assert_eq!(rig.live("instance")[0].text("imageId"), rig.image);
    rig.remove(&request.id).await;
    rig.api.delete(&pool).await.unwrap();
    rig.api
        .delete(
            &rig.api
                .get::<Machine>(PLANE, "late")
                .await
                .unwrap()
                .unwrap(),
        )
        .await
        .unwrap();
}

pub async fn a_running_instance_hides_its_metadata_from_pods(rig: &Rig) {
    let open = json!({"httpTokens": "optional", "httpPutResponseHopLimit": 2});
    let request = rig.request(
        "open",
        json!({"instanceMetadataOptions": open, "rootVolume": {"size": 16}}),
    );
    rig.running(&request).await;
    let launched = rig.live("instance").remove(0);
    let closed = json!({"httpTokens": "required", "httpPutResponseHopLimit": "1"});
    assert_eq!(
        [
            &launched.fields["metadataOptions"],
            &launched.fields["launch"]["BlockDeviceMapping.1.Ebs.Encrypted"]
        ],
        [&closed, &json!("true")]
    );
    // As the first release launched it.
    rig.fake
        .account()
        .all_mut("instance")
        .for_each(|it| it.fields["metadataOptions"] = open.clone());
    rig.fake.account().settle();
    rig.fake
        .fail("ModifyInstanceMetadataOptions", "UnauthorizedOperation", 1);
    for expected in [open, closed] {
        rig.running(&request).await;
        let now = rig.live("instance").remove(0);
        assert_eq!(
            (&now.id, &now.fields["metadataOptions"]),
            (&launched.id, &expected)
        );
    }
    rig.remove(&request.id).await;
}
