//! Against an imitation that others wrote, which checks the shape of every request and answer.

use hostel_aws::destroy::Destruction;
use hostel_aws::{Aws, Kind};
use hostel_testkit::aws::{Moto, REGION};

use crate::world::*;

const PUBLIC_ZONE: &str = "<CreateHostedZoneRequest xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\">\
    <Name>example.com</Name><CallerReference>1</CallerReference></CreateHostedZoneRequest>";

fn between<'a>(text: &'a str, element: &str) -> Vec<&'a str> {
    text.split(&format!("<{element}>"))
        .skip(1)
        .filter_map(|rest| rest.split('<').next())
        .collect()
}

/// Asked without hostel's own idea of what is whose.
async fn everything(moto: &Moto) -> Vec<String> {
    let ec2 = [
        ("Vpcs", "vpcId"),
        ("Subnets", "subnetId"),
        ("RouteTables", "routeTableId"),
        ("InternetGateways", "internetGatewayId"),
        ("Addresses", "allocationId"),
        ("DhcpOptions", "dhcpOptionsId"),
        ("SecurityGroups", "groupId"),
        ("Volumes", "volumeId"),
    ];
    let mut lists: Vec<_> = ec2
        .map(|(what, element)| {
            (
                "ec2",
                format!("Action=Describe{what}&Version=2016-11-15"),
                element,
            )
        })
        .into();
    lists.extend(
        ["Roles", "InstanceProfiles", "OpenIDConnectProviders"].map(|what| {
            (
                "iam",
                format!("Action=List{what}&Version=2010-05-08"),
                "Arn",
            )
        }),
    );
    lists.extend(["2012-06-01", "2015-12-01"].map(|version| {
        (
            "elasticloadbalancing",
            format!("Action=DescribeLoadBalancers&Version={version}"),
            "LoadBalancerName",
        )
    }));
    lists.push((
        "elasticloadbalancing",
        "Action=DescribeTargetGroups&Version=2015-12-01".to_owned(),
        "TargetGroupArn",
    ));
    let mut ids = Vec::new();
    for (service, body, element) in lists {
        ids.extend(
            between(&moto.send(service, "POST", "/", &body).await, element)
                .into_iter()
                .map(str::to_owned),
        );
    }
    ids.extend(
        between(
            &moto
                .send("route53", "GET", "/2013-04-01/hostedzone", "")
                .await,
            "Id",
        )
        .into_iter()
        .map(str::to_owned),
    );
    ids
}

async fn run_workloads(moto: &Moto, vpc: &str, subnet: &str) {
    let key = "kubernetes.io%2Fcluster%2Ftest";
    let ec2 = |action: &str, kind: &str| {
        format!(
            "Version=2016-11-15&Action={action}&TagSpecification.1.ResourceType={kind}&TagSpecification.1.Tag.1.Key={key}&TagSpecification.1.Tag.1.Value=owned"
        )
    };
    let elb =
        |action: &str| format!("Action={action}&Tags.member.1.Key={key}&Tags.member.1.Value=owned");
    let listener = "Listeners.member.1.Protocol=tcp&Listeners.member.1.LoadBalancerPort=80&Listeners.member.1.InstancePort=80";
    for (service, body) in [
        (
            "ec2",
            ec2(
                &format!("CreateSecurityGroup&VpcId={vpc}&GroupName=nodes&GroupDescription=nodes"),
                "security-group",
            ),
        ),
        (
            "ec2",
            ec2("CreateVolume&AvailabilityZone=us-east-1a&Size=1", "volume"),
        ),
        (
            "ec2",
            ec2(
                &format!(
                    "RunInstances&ImageId=ami-12345678&MinCount=1&MaxCount=1&SubnetId={subnet}"
                ),
                "instance",
            ),
        ),
        (
            "elasticloadbalancing",
            elb(&format!(
                "CreateLoadBalancer&Version=2015-12-01&Name=new&Type=network&Subnets.member.1={subnet}"
            )),
        ),
        (
            "elasticloadbalancing",
            elb(&format!(
                "CreateTargetGroup&Version=2015-12-01&Name=new&Protocol=TCP&Port=80&VpcId={vpc}"
            )),
        ),
        (
            "elasticloadbalancing",
            elb(&format!(
                "CreateLoadBalancer&Version=2012-06-01&LoadBalancerName=old&Subnets.member.1={subnet}&SecurityGroups.member.1=GROUP&{listener}"
            )),
        ),
    ] {
        let groups = moto.send("ec2", "POST", "/", "Version=2016-11-15&Action=DescribeSecurityGroups&Filter.1.Name=group-name&Filter.1.Value.1=nodes").await;
        moto.send(
            service,
            "POST",
            "/",
            &body.replace("GROUP", between(&groups, "groupId").first().unwrap_or(&"")),
        )
        .await;
    }
}

#[tokio::test]
async fn create_rerun_and_destroy() {
    let Some(moto) = Moto::start().await else {
        return;
    };
    moto.send("route53", "POST", "/2013-04-01/hostedzone", PUBLIC_ZONE)
        .await;
    let aws = Aws::at(&moto.endpoint(), REGION);
    create(&aws, NEIGHBOUR, "a").await;
    let before = everything(&moto).await;

    let aws = aws
        .assuming("arn:aws:iam::123456789012:role/installer")
        .await;
    let made = create(&aws, ID, "ab").await;
    made.0.verify(&aws).await.unwrap();
    let once = everything(&moto).await;
    assert!(once.len() > before.len() + 20);
    assert_eq!(create(&aws, ID, "ab").await, made);
    assert_same(&everything(&moto).await, &once, "after the rerun");

    run_workloads(&moto, &made.0.vpc_id, &made.0.zones[0].subnet_id).await;
    let outcome = destroy(
        &aws,
        &Destruction {
            grace_period: std::time::Duration::from_secs(60),
            ..destruction(ID)
        },
    )
    .await;
    assert_eq!(outcome.left, []);
    use Kind::*;
    for kind in [
        Instance,
        ClassicLoadBalancer,
        LoadBalancer,
        TargetGroup,
        NatGateway,
        VpcEndpoint,
    ] {
        assert!(
            outcome.removed.iter().any(|entry| entry.kind == kind),
            "{kind}"
        );
    }
    assert_same(&everything(&moto).await, &before, "after destroy");
    // moto ignores some filters, so the neighbour's NAT gateway was on offer too.
    let preview = network(NEIGHBOUR, "a")
        .plan(&aws, &aws.caller().await.unwrap())
        .await
        .unwrap()
        .preview;
    assert_eq!(preview.create, []);
}
