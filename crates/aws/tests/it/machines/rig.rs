//! An account with a cluster's roles, and one API server as both the management cluster and the hosted one.

use hostel_api::conditions::{self, Condition};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_aws::Aws;
use hostel_aws::iam::{Description, IssuerSource, Request};
use hostel_aws::machines::{Accounts, Ec2};
use hostel_machines::{Instance, InstanceState, MachineId, MachineRequest, Provider, Removal};
use hostel_reconcile::{Connection, Guests};
use hostel_testkit::aws::{Account, FakeAws, REGION, Resource, Tags};
use hostel_testkit::{ApiServer, Options, eventually};
use serde_json::{Value, json};

pub const PLANE: &str = "default-demo";

pub struct Rig {
    pub fake: FakeAws,
    pub server: ApiServer,
    pub api: Connection,
    pub accounts: Accounts,
    iam: Description,
    pub vpc: String,
    pub image: String,
}

impl Rig {
    pub async fn start() -> Self {
        let fake = FakeAws::start().await;
        let own = Aws::at(&fake.endpoint(), REGION);
        let issuer = IssuerSource::Bucket {
            name: "hostel-oidc".to_owned(),
            region: REGION.to_owned(),
        };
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
        let request = Request {
            infra_id: "demo".to_owned(),
            issuer,
            vpc: Some(vpc.clone()),
            ecr_pull: None,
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
            json!({
                "apiVersion": "v1", "kind": "Secret", "stringData": {"format": "1", "service-account.key": std::fs::read_to_string(rig.server.kubeconfig_path().with_file_name("server.key")).unwrap()},
                "metadata": {"namespace": PLANE, "name": "control-plane-keys", "annotations": {hostel_api::keys::CLUSTER: "default/demo"}},
            }),
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "admin"}, "stringData": {"kubeconfig": rig.server.kubeconfig()}}),
        ] {
            rig.apply(object).await;
        }
        rig
    }

    pub async fn apply(&self, object: Value) {
        self.server.apply_yaml("default", &object.to_string()).await;
    }

    pub async fn add_cluster(&self, name: &str) {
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

    pub async fn cluster(&self, name: &str) -> Option<HostedCluster> {
        self.api.get("default", name).await.unwrap()
    }

    pub async fn condition(&self, cluster: &str, kind: &str, status: &str, words: &str) {
        let is_it = |it: &&Condition| it.status == status && it.message.contains(words);
        eventually(&format!("{kind}={status} with {words:?}"), || async {
            conditions::find(&self.cluster(cluster).await?.status?.conditions, kind)
                .filter(is_it)
                .map(drop)
        })
        .await;
    }

    pub fn request(&self, name: &str, changes: Value) -> MachineRequest {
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
    pub fn provider(&self) -> Ec2 {
        Ec2::new(self.accounts.clone())
    }

    pub fn live(&self, kind: &str) -> Vec<Resource> {
        self.fake
            .account()
            .all(kind)
            .filter(|it| it.is_live())
            .cloned()
            .collect()
    }

    /// The ID of the subnet in `vpc`.
    pub fn subnet_of(&self, vpc: &str) -> String {
        self.live("subnet")
            .into_iter()
            .find(|it| it.has("vpcId", vpc))
            .unwrap()
            .id
    }

    pub async fn running(&self, request: &MachineRequest) -> Instance {
        eventually("the instance to run", || async {
            let instance = self.provider().ensure(request).await.unwrap();
            (instance.state == InstanceState::Running).then_some(instance)
        })
        .await
    }

    pub async fn remove(&self, id: &MachineId) {
        eventually("the instance to go", || async {
            (self.provider().delete(id).await.unwrap() == Removal::Gone).then_some(())
        })
        .await;
    }
}
