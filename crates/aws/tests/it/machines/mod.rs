//! The EC2 provider and a cluster's own resources.

mod instances;
mod isolation;
mod rig;

use hostel_api::aws_machine::{AWSMachine, DEFAULT_AMI};
use hostel_api::node_pool::NodePool;
use hostel_api::{conditions, keys, shapes};
use hostel_aws::machines;
use hostel_testkit::aws::REGION;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Event, Secret};
use kube::ResourceExt;
use serde_json::json;

use self::rig::{PLANE, Rig};

#[tokio::test]
async fn a_cluster_gets_instances_under_its_own_roles_and_leaves_nothing() {
    let rig = Rig::start().await;
    let before = rig.fake.snapshot();
    let _controllers = tokio::task::JoinSet::from_iter([machines::run(rig.accounts.clone())]);

    Box::pin(the_roles_open_once_the_issuer_is_published(&rig)).await;
    Box::pin(isolation::an_administrator_reaches_only_the_clusters_volumes(&rig)).await;
    Box::pin(isolation::older_roles_work_and_say_what_they_expose(&rig)).await;
    Box::pin(a_later_cluster_cannot_take_or_remove_the_issuer(&rig)).await;
    Box::pin(instances::failures_are_classed(&rig)).await;
    Box::pin(instances::a_machine_gets_one_instance_whatever_is_lost(
        &rig,
    ))
    .await;
    Box::pin(instances::options_reach_ec2_and_tags_change_in_place(&rig)).await;
    Box::pin(instances::a_running_instance_hides_its_metadata_from_pods(
        &rig,
    ))
    .await;
    Box::pin(instances::an_instance_without_its_tags_is_still_known(&rig)).await;
    Box::pin(instances::only_a_withdrawn_default_image_gives_way_to_the_newest(&rig)).await;
    isolation::the_cloud_controller_may_make_its_calls_in_the_cluster_alone(&rig);
    isolation::no_role_can_disown_or_borrow(&rig);
    Box::pin(pools_learn_their_image_and_shapes(&rig)).await;
    Box::pin(copies_follow_the_tags_of_their_template(&rig)).await;

    // This one has no Machine that would remove it.
    rig.running(&rig.request("stray", json!({}))).await;
    let volume = leave_what_workloads_make(&rig);
    rig.api
        .delete(&rig.cluster("demo").await.unwrap())
        .await
        .unwrap();
    eventually("the cluster to go", || async {
        rig.cluster("demo").await.is_none().then_some(())
    })
    .await;
    eventually("the volume to be named", || async {
        let events = rig.api.list::<Event>(Default::default()).await.unwrap();
        events
            .iter()
            .any(|it| {
                it.reason.as_deref() == Some("VolumesLeft")
                    && it.message.as_ref().unwrap().ends_with(&volume)
            })
            .then_some(())
    })
    .await;
    assert_eq!(rig.live("volume").len(), 1);
    rig.fake.account().remove("volume", &volume);
    assert_eq!(rig.fake.snapshot(), before);
}

/// Load balancers with a group that the nodes admit, and a volume, whose ID it returns.
fn leave_what_workloads_make(rig: &Rig) -> String {
    let (subnet, owned) = (rig.subnet_of(&rig.vpc), hostel_aws::tags::owned("demo"));
    let mut account = rig.fake.account();
    let group = json!({"vpcId": rig.vpc, "groupName": "k8s-elb-web", "ipPermissions": [], "ipPermissionsEgress": []});
    let group = account
        .make("security-group", group, owned.clone())
        .id
        .clone();
    let nodes = account
        .all_mut("security-group")
        .find(|it| it.id != group)
        .unwrap();
    nodes
        .items("ipPermissions")
        .push(json!({"ipProtocol": "-1", "groups": [{"groupId": group}]}));
    account.add_balancers("web", &subnet, &group, &owned);
    let volume = account.make("volume", json!({}), owned).id.clone();
    account.settle();
    volume
}

async fn the_roles_open_once_the_issuer_is_published(rig: &Rig) {
    rig.add_cluster("demo").await;
    rig.condition(
        "demo",
        "ValidOIDCConfiguration",
        "Unknown",
        "yours to publish",
    )
    .await;
    rig.condition(
        "demo",
        "ValidAWSIdentityProvider",
        "False",
        "InvalidIdentityToken",
    )
    .await;
    assert!(rig.live("object").is_empty());

    rig.apply(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": {"name": "hostel-oidc", "region": REGION},
        "metadata": {"namespace": "kube-public", "name": "oidc-storage-provider-s3-config"},
    }))
    .await;
    rig.condition("demo", "AWSDefaultSecurityGroupCreated", "True", "")
        .await;
    let [group] = &rig.live("security-group")[..] else {
        panic!("{:#?}", rig.fake.snapshot())
    };
    let platform = rig
        .cluster("demo")
        .await
        .unwrap()
        .status
        .unwrap()
        .platform
        .unwrap();
    let found = platform.aws.unwrap();
    assert_eq!(found.default_worker_security_group_id.unwrap(), group.id);
    assert_eq!(
        found.cloud_controller_subnet_id.unwrap(),
        rig.subnet_of(&rig.vpc)
    );
    assert!(
        group.has("ipPermissions.groups.groupId", &group.id)
            && group.has("ipPermissions.ipRanges.cidrIp", "10.0.0.0/16")
    );
    eventually("the cloud controller's token", || async {
        rig.api
            .get::<Secret>(PLANE, keys::CLOUD_CONTROLLER_TOKEN_SECRET)
            .await
            .unwrap()
    })
    .await;
}

async fn a_later_cluster_cannot_take_or_remove_the_issuer(rig: &Rig) {
    rig.add_cluster("a-rival").await;
    rig.condition(
        "a-rival",
        "ValidOIDCConfiguration",
        "False",
        "an older HostedCluster",
    )
    .await;
    // It has no keys, so its deletion would wait for a token.
    let rival = rig.cluster("a-rival").await.unwrap();
    let rival = rig
        .api
        .patch(
            &rival,
            json!({"spec": {"platform": {"aws": {"rolesRef": null}}}}),
        )
        .await
        .unwrap();
    rig.api.delete(&rival).await.unwrap();
    eventually("the rival to go", || async {
        rig.cluster("a-rival").await.is_none().then_some(())
    })
    .await;
    assert_eq!(rig.live("object").len(), 2);
}

async fn pools_learn_their_image_and_shapes(rig: &Rig) {
    rig.apply(json!({
        "apiVersion": "hostel.dev/v1alpha1", "kind": "CapacityPolicy", "metadata": {"name": "demo"},
        "spec": {"clusterName": "demo", "template": "pool", "maxNodes": 1, "instanceTypes": ["g6.xlarge", "zz9.large"]},
    }))
    .await;
    rig.apply(json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": "pool"},
        "spec": {
            "clusterName": "demo", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"},
            "platform": {"type": "AWS", "aws": {"instanceType": "m7i.2xlarge", "subnet": {"id": "subnet-1"}}},
        },
    }))
    .await;
    let pool = eventually("the pool's look-ups", || async {
        let pool = rig.api.get::<NodePool>("default", "pool").await.unwrap()?;
        let found = conditions::find(&pool.status.as_ref()?.conditions, "AWSResourcesFound")?;
        found
            .message
            .contains("no instance type zz9.large")
            .then(|| pool.clone())
    })
    .await;
    assert_eq!(pool.annotations()[DEFAULT_AMI], rig.image);
    let shape = |name| shapes::for_pool(&pool, name).map(|it| (it.cpus, it.memory_mib, it.gpus));
    assert_eq!(
        [shape("m7i.2xlarge"), shape("g6.xlarge")],
        [Some((8, 32768, 0)), Some((4, 16384, 1))]
    );

    let older = json!({"metadata": {"annotations": {DEFAULT_AMI: "ami-0ld"}}, "spec": {"platform": {"aws": {"instanceType": "g6.xlarge"}}}});
    rig.api.patch(&pool, older).await.unwrap();
    let pool = eventually("the newer image to be noted", || async {
        let pool = rig.api.get::<NodePool>("default", "pool").await.unwrap()?;
        pool.newer_ami().is_some().then_some(pool)
    })
    .await;
    assert_eq!(
        [pool.default_ami(), pool.newer_ami()],
        [Some("ami-0ld"), Some(&*rig.image)]
    );
    rig.api.delete(&pool).await.unwrap();
}

async fn copies_follow_the_tags_of_their_template(rig: &Rig) {
    let version = "infrastructure.cluster.x-k8s.io/v1beta2";
    rig.apply(json!({
        "apiVersion": version, "kind": "AWSMachine", "spec": {"instanceType": "m5.large", "additionalTags": {"old": "1"}},
        "metadata": {"name": "copy", "annotations": {hostel_api::capi::CLONED_FROM_ANNOTATION: "origin"}},
    }))
    .await;
    rig.apply(json!({
        "apiVersion": version, "kind": "AWSMachineTemplate", "metadata": {"name": "origin"},
        "spec": {"template": {"spec": {"instanceType": "m5.large", "additionalTags": {"new": "2"}}}},
    }))
    .await;
    eventually("the copy's tags", || async {
        let copy = rig
            .api
            .get::<AWSMachine>("default", "copy")
            .await
            .unwrap()?;
        (json!(copy.spec.additional_tags) == json!({"new": "2"})).then_some(())
    })
    .await;
}
