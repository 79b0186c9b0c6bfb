//! Listing and deleting load balancers, in both versions of their API.

use serde_json::json;

use super::account::{ACCOUNT_ID, Account, REGION, Tags};
use super::iam::tag_list;
use super::wire::{Answer, Call, Fault, ensure};

impl Account {
    /// What Services of type LoadBalancer leave: one of each generation, and a target group.
    pub fn add_balancers(&mut self, name: &str, subnet: &str, group: &str, tags: &Tags) {
        let vpc = self.get("subnet", subnet).unwrap().text("vpcId");
        let fields = json!({"LoadBalancerName": name, "VPCId": vpc, "Subnets": [subnet], "SecurityGroups": [group]});
        self.add("classic-balancer", name, fields, tags.clone());
        let arn = |kind: &str| {
            format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT_ID}:{kind}/{name}/1")
        };
        let (balancer, targets) = (arn("loadbalancer/net"), arn("targetgroup"));
        let fields = json!({"LoadBalancerArn": balancer, "LoadBalancerName": name, "VpcId": vpc, "AvailabilityZones": [{"SubnetId": subnet}], "Targets": targets});
        self.add("balancer", &balancer, fields, tags.clone());
        self.add(
            "target-group",
            &targets,
            json!({"TargetGroupArn": targets, "TargetGroupName": name, "VpcId": vpc}),
            tags.clone(),
        );
    }
}

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    let is_classic = call.get("Version") == Some("2012-06-01");
    let mut list = |kind: &str, element: &str| {
        let seen = account.look(kind);
        let (page, next) = account.page(seen, call.get("Marker"));
        let items: Vec<_> = page.into_iter().map(|resource| resource.fields).collect();
        Ok(json!({element: items, "NextMarker": next}))
    };
    match (call.action.as_str(), is_classic) {
        ("DescribeLoadBalancers", true) => {
            return list("classic-balancer", "LoadBalancerDescriptions");
        }
        ("DescribeLoadBalancers", false) => return list("balancer", "LoadBalancers"),
        ("DescribeTargetGroups", false) => return list("target-group", "TargetGroups"),
        ("DescribeTags", _) => return describe_tags(account, call, is_classic),
        ("DeleteLoadBalancer", true) => {
            account.remove("classic-balancer", call.need("LoadBalancerName")?)
        }
        ("DeleteLoadBalancer", false) => account.remove("balancer", call.need("LoadBalancerArn")?),
        ("DeleteTargetGroup", false) => {
            let arn = call.need("TargetGroupArn")?;
            account.unused(arn, "ResourceInUse", &[("balancer", "Targets")])?;
            account.remove("target-group", arn);
        }
        (other, _) => return Err(Fault::new("InvalidAction", other)),
    }
    Ok(json!({}))
}

fn describe_tags(account: &mut Account, call: &Call, is_classic: bool) -> Answer {
    let element = if is_classic {
        "LoadBalancerName"
    } else {
        "ResourceArn"
    };
    let ids = call.list(&format!("{element}s.member"));
    ensure(
        (1..=20).contains(&ids.len()),
        "ValidationError",
        "one to twenty resources at a time",
    )?;
    let mut descriptions = Vec::new();
    for id in ids {
        let kind = match (is_classic, id.contains(":targetgroup/")) {
            (true, _) => "classic-balancer",
            (false, true) => "target-group",
            (false, false) => "balancer",
        };
        descriptions.push(json!({element: id, "Tags": tag_list(&account.need(kind, id)?.tags)}));
    }
    Ok(json!({"TagDescriptions": descriptions}))
}
