//! The commands for AWS, against the strict imitation and a real API server with no operator.
#![cfg(feature = "aws")]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::Connection;
use hostel_testkit::ApiServer;
use hostel_testkit::aws::{Account, FakeAws, Tags};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use serde_json::{Value, json};

const BUCKET: &str = "--oidc-storage-provider-s3-bucket-name hostel-oidc --oidc-storage-provider-s3-region us-east-1";

struct Desk {
    aws: FakeAws,
    management: Connection,
    folder: tempfile::TempDir,
    environment: Vec<(&'static str, String)>,
}

impl Desk {
    async fn new() -> Self {
        let (aws, server) = (FakeAws::start().await, ApiServer::shared().await);
        // The commands pause for as long as real AWS needs, and the crate's own tests cover the delays.
        aws.account().lag = 0;
        aws.account()
            .add_image(Account::FLATCAR, "Flatcar-stable-1.0.0-hvm", "2030-01-01");
        let mut environment = aws.environment();
        environment.push(("KUBECONFIG", server.kubeconfig_path().display().to_string()));
        Self {
            aws,
            management: Connection::new(server.client()),
            folder: tempfile::tempdir().unwrap(),
            environment,
        }
    }

    /// Whether it succeeded, what it printed, and what it noted.
    async fn run(&self, line: &str) -> (bool, String, String) {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_hostel"));
        command
            .args(line.split_whitespace())
            .current_dir(&self.folder)
            .kill_on_drop(true);
        let output = command
            .env_clear()
            .env("HOME", self.folder.path())
            .envs(self.environment.clone())
            .output()
            .await
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (
            output.status.success(),
            text(output.stdout),
            text(output.stderr),
        )
    }

    async fn ok(&self, line: &str) -> String {
        let (succeeded, printed, noted) = self.run(line).await;
        assert!(succeeded, "{line}\n{printed}\n{noted}");
        printed
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} -o json")).await).unwrap()
    }

    async fn fails(&self, line: &str, words: &str) {
        let (succeeded, printed, noted) = self.run(line).await;
        assert!(
            !succeeded && (printed.clone() + &noted).contains(words),
            "{line}\n{printed}\n{noted}"
        );
    }

    fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.folder.path().join(name), text.to_string()).unwrap();
    }

    async fn cluster(&self, namespace: &str) -> Option<HostedCluster> {
        self.management.get(namespace, "dev").await.unwrap()
    }
}

#[tokio::test]
async fn a_cluster_makes_its_own_resources_and_takes_them_along() {
    let desk = Desk::new().await;
    let before = desk.aws.snapshot();
    let create = "create cluster aws -n own --name dev --zones us-east-1a,us-east-1b --additional-tags team=a";
    assert!(
        desk.ok(&format!("{create} --render"))
            .await
            .contains("vpc-to-be-created")
    );
    assert_eq!(desk.aws.calls(), [""; 0]);
    desk.fails(create, "no bucket for token issuers").await;
    let bucket = json!({"metadata": {"namespace": "kube-public", "name": "oidc-storage-provider-s3-config"}, "data": {"name": "hostel-oidc", "region": "us-east-1"}});
    desk.management
        .create(&serde_json::from_value::<ConfigMap>(bucket).unwrap())
        .await
        .unwrap();
    let foreseen = desk.json(&format!("{create} --dry-run")).await;
    assert_eq!(
        foreseen["pools"],
        json!(["dev-us-east-1a", "dev-us-east-1b"])
    );
    assert!(
        desk.management
            .get::<Namespace>("", "own")
            .await
            .unwrap()
            .is_none()
    );
    desk.fails(
        &format!("{create} --vpc-cidr 172.31.0.0/16"),
        "serviceNetwork",
    )
    .await;
    desk.fails(&format!("{create} --labels a/b/c=d"), "metadata.labels")
        .await;
    assert_eq!(desk.aws.snapshot(), before);

    assert!(desk.aws.interrupt(60, desk.run(create)).await.is_none());
    assert!(desk.aws.snapshot() != before && desk.cluster("own").await.is_none());
    desk.ok(create).await;
    let pool = async |name| {
        json!(
            desk.management
                .get::<NodePool>("own", name)
                .await
                .unwrap()
                .unwrap()
        )
    };
    desk.ok("destroy nodepool aws -n own --name dev-us-east-1b")
        .await;
    let made = desk.aws.snapshot();
    desk.ok(create).await;
    assert_eq!(desk.aws.snapshot(), made);

    let spec = json!(desk.cluster("own").await.unwrap().spec);
    let (id, platform) = (spec["infraID"].as_str().unwrap(), &spec["platform"]["aws"]);
    assert_eq!(
        spec["issuerURL"],
        format!("https://hostel-oidc.s3.us-east-1.amazonaws.com/{id}")
    );
    assert_eq!(
        platform["rolesRef"]["nodePoolManagementARN"],
        format!("arn:aws:iam::123456789012:role/{id}-node-pool")
    );
    let second = pool("dev-us-east-1b").await["spec"]["platform"]["aws"].clone();
    let subnet = desk
        .aws
        .account()
        .get("subnet", second["subnet"]["id"].as_str().unwrap())
        .unwrap()
        .clone();
    assert_eq!(
        (subnet.tags["Name"].as_str(), subnet.tags["team"].as_str()),
        (format!("{id}-private-us-east-1b").as_str(), "a")
    );
    assert_eq!(platform["cloudProviderConfig"]["vpc"], subnet.text("vpcId"));

    desk.ok("create nodepool aws -n own --cluster-name dev --name big --instance-type m5.4xlarge --securitygroup-id sg-1").await;
    let big = pool("big").await["spec"]["platform"]["aws"].clone();
    assert_eq!(
        (&big["subnet"], &big["instanceProfile"]),
        (
            &platform["cloudProviderConfig"]["subnet"],
            &second["instanceProfile"]
        )
    );
    assert_eq!(
        (&big["instanceType"], &big["securityGroups"]),
        (&json!("m5.4xlarge"), &json!([{"id": "sg-1"}]))
    );

    let destroy = "destroy cluster aws -n own --name dev";
    let going = desk.json(&format!("{destroy} --dry-run")).await;
    assert_eq!(
        going["removed"].as_array().unwrap().len(),
        foreseen["aws"]["create"].as_array().unwrap().len()
    );
    assert_eq!(desk.aws.snapshot(), made);
    let busy = desk.cluster("own").await.unwrap();
    desk.management
        .add_finalizer(&busy, "test.example/operator")
        .await
        .unwrap();
    desk.fails(&format!("{destroy} --timeout 1ms"), "gave up waiting")
        .await;
    assert_eq!(desk.aws.snapshot(), made);
    desk.aws
        .fail("DeleteDhcpOptions", "UnauthorizedOperation", 2);
    desk.fails(
        &format!("{destroy} --timeout 1ms --force"),
        "its roles stay",
    )
    .await;
    assert_eq!(
        ["subnet", "role"].map(|kind| desk.aws.account().all(kind).count()),
        [0, 5]
    );
    let busy = desk.cluster("own").await.unwrap();
    desk.management
        .remove_finalizer(&busy, "test.example/operator")
        .await
        .unwrap();
    desk.fails(destroy, "Left: DHCP options").await;
    assert!(
        desk.cluster("own")
            .await
            .unwrap()
            .metadata
            .deletion_timestamp
            .is_some()
    );
    assert!(desk.ok(destroy).await.contains("Removed 1 resource of"));
    assert_eq!(
        (desk.aws.snapshot(), desk.cluster("own").await),
        (before, None)
    );
}

#[tokio::test]
async fn a_cluster_borrows_what_the_descriptions_name() {
    let desk = Desk::new().await;
    let before = desk.aws.snapshot();
    let create_infra =
        "create infra aws --infra-id shared --base-domain Example.com. --public-only";
    assert!(
        desk.ok(&format!("{create_infra} --dry-run"))
            .await
            .contains("Would create VPC shared-vpc\n")
    );
    let network = desk.json(create_infra).await;
    let lent = desk.aws.snapshot();
    desk.write("iam.json", "x".repeat(9000));
    desk.ok(&format!(
        "create iam aws --infra-id guest {BUCKET} --public-zone-id Z1 --output-file iam.json"
    ))
    .await;
    let create =
        "create cluster aws -n guest --name dev --infra-json infra.json --iam-json iam.json";
    desk.write("infra.json", &network);
    desk.fails(create, "they must be the same").await;

    let mut of_2021 = json!({
        "region": "us-east-1", "zone": "us-east-1b", "infraID": "guest", "computeCIDR": network["machineCIDR"],
        "vpcID": network["vpcID"], "privateSubnetID": network["zones"][0]["subnetID"],
    });
    desk.write("infra.json", &of_2021);
    desk.fails(create, "is in us-east-1a, not in us-east-1b")
        .await;
    of_2021["zone"] = json!("us-east-1a");
    desk.write("infra.json", &of_2021);
    let rendered = desk.json(&format!("{create} --render")).await;
    assert_eq!(
        rendered["items"][2]["spec"]["platform"]["aws"]["subnet"]["id"],
        of_2021["privateSubnetID"]
    );
    let may_launch = || {
        desk.aws
            .account()
            .get("role-policy", "guest-node-pool/guest-node-pool")
            .unwrap()
            .text("Document")
            .contains(network["vpcID"].as_str().unwrap())
    };
    assert!(!may_launch());
    desk.ok(create).await;
    assert!(may_launch());
    desk.fails(
        &create.replace("--name dev", "--name twin"),
        "belongs to cluster guest/dev",
    )
    .await;
    desk.fails(
        "destroy cluster aws -n guest --name twin --infra-id guest --region us-east-1",
        "belongs to cluster guest/dev",
    )
    .await;

    let owned: Tags = [("kubernetes.io/cluster/guest".to_owned(), "owned".to_owned())].into();
    let volume = desk
        .aws
        .account()
        .make("volume", json!({}), owned)
        .id
        .clone();
    let outcome = desk
        .json("destroy cluster aws -n guest --name dev --preserve-iam")
        .await;
    assert_eq!(
        (&outcome["removed"], &outcome["kept"]),
        (&json!([]), &json!([{"kind": "Volume", "id": volume}]))
    );
    tokio::join!(
        desk.ok("destroy infra aws --infra-id guest --delete-volumes"),
        desk.ok("destroy iam aws --infra-id guest")
    );
    assert_eq!(desk.aws.snapshot(), lent);
    desk.ok("destroy infra aws --infra-id shared --base-domain example.com --name example")
        .await;
    assert_eq!(desk.aws.snapshot(), before);
}

#[tokio::test]
async fn mistakes_are_explained_before_anything_is_made() {
    let mut desk = Desk::new().await;
    desk.aws.account().add_vpc(
        "10.0.0.0/16",
        [("kubernetes.io/cluster/far".to_owned(), "owned".to_owned())].into(),
    );
    desk.aws.account().add(
        "bucket",
        "closed",
        json!({"BlockPublicPolicy": true}),
        Tags::new(),
    );
    let before = desk.aws.snapshot();
    let create = "create infra aws --infra-id a --base-domain example.com";
    desk.write("broken.json", "{\"region\": ");
    for (line, words) in [
        (
            "create infra aws --infra-id a --private-zones".to_owned(),
            "--base-domain",
        ),
        (
            "destroy infra aws --infra-id far --region eu-west-1".to_owned(),
            "give --region us-east-1",
        ),
        ("destroy cluster aws --name far".to_owned(), "give --region"),
        (format!("{create} --vpc-cidr 10.0.0.0/33"), "--vpc-cidr"),
        (
            format!("{create} --output-file no/such/folder"),
            "--output-file no/such/folder",
        ),
        (
            format!("{create} --aws-creds missing"),
            "--aws-creds missing",
        ),
        (
            format!("create cluster aws --name a --root-volume-size 12 {BUCKET}"),
            "needs at least 16 GiB",
        ),
        (
            format!("create cluster aws --name a --instance-type zz9.large {BUCKET}"),
            "has no zz9.large",
        ),
        (
            format!("create cluster aws --name a --ami ami-0 {BUCKET}"),
            "--ami: image ami-0 is not available",
        ),
        (
            format!("create cluster aws --name a --arch arm64 {BUCKET}"),
            "has no Flatcar image for arm64",
        ),
        (
            format!(
                "create cluster aws --name a {}",
                BUCKET.replace("hostel-oidc", "closed")
            ),
            "would be refused",
        ),
        (
            format!(
                "install --image a:1 {}",
                BUCKET.replace("hostel-oidc", "closed")
            ),
            "would be refused",
        ),
        (
            format!(
                "install --image a:1 {}",
                BUCKET.replace("hostel-oidc", "absent")
            ),
            "there is no bucket absent",
        ),
        (
            format!(
                "create cluster aws --name a --base-domain example.com --zones us-east-1q {BUCKET}"
            ),
            "choose from",
        ),
        (
            "create cluster aws --name a --infra-json broken.json".to_owned(),
            "--infra-json broken.json",
        ),
        (
            "destroy cluster aws --name nothing --region us-east-1 --dry-run".to_owned(),
            "there is no cluster clusters/nothing",
        ),
        (
            "destroy cluster --name nothing".to_owned(),
            "there is no cluster clusters/nothing",
        ),
        (
            "destroy cluster none --name nothing".to_owned(),
            "there is no cluster clusters/nothing",
        ),
    ] {
        desk.fails(&line, words).await;
    }
    desk.environment
        .retain(|(name, _)| !name.contains("ACCESS_KEY"));
    desk.fails(create, "no usable AWS credentials").await;
    for key in ["wrong", "testing"] {
        desk.write(
            key,
            format!("[default]\naws_access_key_id = {key}\naws_secret_access_key = hunter2\n"),
        );
        let (succeeded, _, noted) = desk
            .run(&format!("{create} --aws-creds {key} --dry-run"))
            .await;
        assert!(
            succeeded == (key == "testing") && !noted.contains("hunter2"),
            "{noted}"
        );
    }
    assert_eq!(desk.aws.snapshot(), before);
}

#[tokio::test]
async fn one_command_makes_a_bucket_that_shows_only_the_issuers() {
    let desk = Desk::new().await;
    let create = "create bucket aws --name issuers";
    assert!(desk.ok(create).await.contains("-s3-bucket-name issuers"));
    let made = desk.aws.snapshot();
    desk.ok(create).await;
    assert_eq!(desk.aws.snapshot(), made);
    let bucket = desk.aws.account().get("bucket", "issuers").unwrap().clone();
    let shown = [
        "arn:aws:s3:::issuers/*/.well-known/openid-configuration",
        "arn:aws:s3:::issuers/*/openid/v1/jwks",
    ];
    assert_eq!(
        bucket.fields["Policy"]["Statement"][0]["Resource"],
        json!(shown)
    );
    assert_eq!(desk.aws.account().all("object").count(), 0);
}
