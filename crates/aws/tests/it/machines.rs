//! The EC2 provider and a cluster's own resources. One API server is both the management cluster and the hosted one.

use hostel_api::aws_machine::{AWSMachine, DEFAULT_AMI};
use hostel_api::capi::AddressType;
use hostel_api::conditions::{self, Condition};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_api::{keys, shapes};
use hostel_aws::Aws;
use hostel_aws::iam::{Description, IssuerSource, Request};
use hostel_aws::machines::{self, Accounts, Ec2};
use hostel_machines::{Instance, InstanceState, MachineId, MachineRequest, Provider, Removal};
use hostel_reconcile::{Connection, Guests};
use hostel_testkit::aws::{Account, FakeAws, REGION, Resource, Tags};
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};

const PLANE: &str = "default-demo";

struct Rig {
    fake: FakeAws,
    server: ApiServer,
    api: Connection,
    accounts: Accounts,
    iam: Description,
    vpc: String,
    image: String,
}

impl Rig {
    async fn start() -> Self {
        let fake = FakeAws::start().await;
        let own = Aws::at(&fake.endpoint(), REGION);
        let issuer = IssuerSource::Bucket {
            name: "hostel-oidc".to_owned(),
            region: REGION.to_owned(),
        };
        let request = Request {
            infra_id: "demo".to_owned(),
            issuer,
            tags: Tags::new(),
        };
        let caller = own.caller().await.unwrap();
        let iam = request
            .plan(&own, &caller)
            .await
            .unwrap()
            .create(&own, &|_| {})
            .await
            .unwrap();
        let (vpc, image) = {
            let mut account = fake.account();
            let vpc = account.make("vpc", json!({}), Tags::new()).id.clone();
            // The same tag in another VPC must not match.
            for vpc in [vpc.as_str(), "vpc-other"] {
                let fields = json!({"vpcId": vpc, "cidrBlock": "10.0.0.0/20", "availabilityZone": "us-east-1b"});
                account.make(
                    "subnet",
                    fields,
                    [("tier".to_owned(), "nodes".to_owned())].into(),
                );
            }
            account.add_image(Account::FLATCAR, "Flatcar-stable-1.0.0-hvm", "2029-01-01");
            account.add_image(Account::FLATCAR, "Flatcar-alpha-3.0.0-hvm", "2031-01-01");
            account.add_image("999999999999", "Flatcar-stable-9.0.0-hvm", "2032-01-01");
            (
                vpc,
                account.add_image(Account::FLATCAR, "Flatcar-stable-2.0.0-hvm", "2030-01-01"),
            )
        };
        let server = ApiServer::start(Options {
            crds: hostel_api::crds::management(),
            api_server_args: vec![format!("--service-account-issuer={}", iam.issuer_url)],
            ..Options::default()
        })
        .await;
        let api = Connection::new(server.client());
        let accounts = Accounts::new(&api, Guests::new(&api)).with(own);
        let rig = Self {
            fake,
            server,
            api,
            accounts,
            iam,
            vpc,
            image,
        };
        for object in [
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": PLANE}}),
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "admin"}, "stringData": {"kubeconfig": rig.server.kubeconfig()}}),
        ] {
            rig.apply(object).await;
        }
        rig
    }

    async fn apply(&self, object: Value) {
        self.server.apply_yaml("default", &object.to_string()).await;
    }

    async fn add_cluster(&self, name: &str) {
        let aws = json!({"region": REGION, "rolesRef": self.iam.roles_ref(), "cloudProviderConfig": {"vpc": self.vpc}});
        self.apply(json!({
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "HostedCluster", "metadata": {"name": name},
            "spec": {
                "release": {"image": "1.34.3"}, "infraID": "demo", "issuerURL": self.iam.issuer_url,
                "platform": {"type": "AWS", "aws": aws}, "networking": {"machineNetwork": [{"cidr": "10.0.0.0/16"}]},
            },
            "status": {"kubeconfig": {"name": "admin"}},
        }))
        .await;
    }

    async fn cluster(&self, name: &str) -> Option<HostedCluster> {
        self.api.get("default", name).await.unwrap()
    }

    async fn condition(&self, cluster: &str, kind: &str, status: &str, words: &str) {
        let is_it = |it: &&Condition| it.status == status && it.message.contains(words);
        eventually(&format!("{kind}={status} with {words:?}"), || async {
            conditions::find(&self.cluster(cluster).await?.status?.conditions, kind)
                .filter(is_it)
                .map(drop)
        })
        .await;
    }

    fn request(&self, name: &str, changes: Value) -> MachineRequest {
        let mut spec = json!({
            "instanceType": "m5.large", "ami": {"id": self.image}, "iamInstanceProfile": self.iam.profile_name,
            "subnet": {"filters": [{"name": "tag:tier", "values": ["nodes"]}]},
            "additionalSecurityGroups": [{"filters": [{"name": "group-name", "values": ["demo-default-sg"]}]}],
        });
        spec.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        let id = MachineId {
            namespace: PLANE.to_owned(),
            name: name.to_owned(),
            uid: format!("uid-{name}"),
        };
        MachineRequest {
            id,
            spec,
            user_data: b"{}".to_vec(),
            provisioned: false,
        }
    }

    /// A provider that remembers nothing, as after a restart.
    fn provider(&self) -> Ec2 {
        Ec2::new(self.accounts.clone())
    }

    fn live(&self, kind: &str) -> Vec<Resource> {
        self.fake
            .account()
            .all(kind)
            .filter(|it| it.is_live())
            .cloned()
            .collect()
    }

    async fn running(&self, request: &MachineRequest) -> Instance {
        eventually("the instance to run", || async {
            let instance = self.provider().ensure(request).await.unwrap();
            (instance.state == InstanceState::Running).then_some(instance)
        })
        .await
    }

    async fn remove(&self, id: &MachineId) {
        eventually("the instance to go", || async {
            (self.provider().delete(id).await.unwrap() == Removal::Gone).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_cluster_gets_instances_under_its_own_roles_and_leaves_nothing() {
    let rig = Rig::start().await;
    let before = rig.fake.snapshot();
    let _controllers = tokio::task::JoinSet::from_iter([machines::run(rig.accounts.clone())]);

    Box::pin(the_roles_open_once_the_issuer_is_published(&rig)).await;
    Box::pin(a_later_cluster_cannot_take_or_remove_the_issuer(&rig)).await;
    Box::pin(failures_are_classed(&rig)).await;
    Box::pin(a_machine_gets_one_instance_whatever_is_lost(&rig)).await;
    Box::pin(options_reach_ec2_and_tags_change_in_place(&rig)).await;
    Box::pin(pools_learn_their_image_and_shapes(&rig)).await;
    Box::pin(copies_follow_the_tags_of_their_template(&rig)).await;

    // This one has no Machine that would remove it.
    rig.running(&rig.request("stray", json!({}))).await;
    rig.api
        .delete(&rig.cluster("demo").await.unwrap())
        .await
        .unwrap();
    eventually("the cluster to go", || async {
        rig.cluster("demo").await.is_none().then_some(())
    })
    .await;
    assert_eq!(rig.fake.snapshot(), before);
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
    assert_eq!(
        platform
            .aws
            .unwrap()
            .default_worker_security_group_id
            .unwrap(),
        group.id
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
    // Here both have the same keys. A real rival's tokens would open no role.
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

async fn failures_are_classed(rig: &Rig) {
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
            "ResourceGone, gone: DescribeImages: InvalidAMIID.NotFound",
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

async fn a_machine_gets_one_instance_whatever_is_lost(rig: &Rig) {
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

async fn options_reach_ec2_and_tags_change_in_place(rig: &Rig) {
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
    rig.api.delete(&pool).await.unwrap();
}

async fn copies_follow_the_tags_of_their_template(rig: &Rig) {
    let version = "infrastructure.cluster.x-k8s.io/v1beta2";
    rig.apply(json!({
        "apiVersion": version, "kind": "AWSMachine", "spec": {"instanceType": "m5.large", "additionalTags": {"old": "1"}},
        "metadata": {"name": "copy", "annotations": {hostel_machines::CLONED_FROM_ANNOTATION: "origin"}},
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
