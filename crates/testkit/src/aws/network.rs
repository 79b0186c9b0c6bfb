//! VPCs and their parts, with the dependencies that EC2 enforces between them.

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::account::{Account, REGION, Resource, Tags};
use super::ec2::{shown, tags_for};
use super::wire::{Answer, Call, Fault, ensure};

const IN_USE: &str = "DependencyViolation";

pub(super) fn handle(account: &mut Account, call: &Call) -> Answer {
    match call.action.as_str() {
        "CreateVpc" => {
            let id = account.add_vpc(
                &block(call, "InvalidVpc.Range")?.to_string(),
                tags_for(call, "vpc")?,
            );
            Ok(json!({"vpc": shown(account.get("vpc", &id).unwrap())}))
        }
        "DescribeVpcAttribute" => {
            let (vpc, name) = (
                account.need("vpc", call.need("VpcId")?)?,
                call.need("Attribute")?,
            );
            Ok(json!({name: vpc.fields[name]}))
        }
        "CreateDhcpOptions" => {
            let option = |option: &Call| json!({"key": option.get("Key"), "valueSet": [{"value": option.get("Value.1")}]});
            let options: Vec<_> = call
                .groups("DhcpConfiguration")
                .iter()
                .map(option)
                .collect();
            make(
                account,
                call,
                "dhcp-options",
                "dhcpOptions",
                json!({"dhcpConfigurationSet": options}),
            )
        }
        "CreateInternetGateway" => make(
            account,
            call,
            "internet-gateway",
            "internetGateway",
            json!({"attachmentSet": []}),
        ),
        "CreateSubnet" => create_subnet(account, call),
        "AllocateAddress" => {
            let address = account.make(
                "elastic-ip",
                json!({"domain": "vpc"}),
                tags_for(call, "elastic-ip")?,
            );
            Ok(address.fields.clone())
        }
        "CreateNatGateway" => account.once(call, |account| create_nat_gateway(account, call)),
        "CreateRouteTable" => account.once(call, |account| {
            let vpc = account.need("vpc", call.need("VpcId")?)?.id.clone();
            make(
                account,
                call,
                "route-table",
                "routeTable",
                json!({"vpcId": vpc, "routeSet": [], "associationSet": []}),
            )
        }),
        "CreateVpcEndpoint" => account.once(call, |account| create_endpoint(account, call)),
        "DeleteVpcEndpoints" => {
            // A failure is reported in the body of a success.
            let mut failures = Vec::new();
            for id in call.list("VpcEndpointId") {
                match account.need("vpc-endpoint", id) {
                    Ok(endpoint) => begin_deleting(endpoint),
                    Err(fault) => failures.push(json!({"resourceId": id, "error": {"code": fault.code, "message": fault.message}})),
                }
            }
            Ok(json!({"unsuccessful": failures}))
        }
        action if action.starts_with("Delete") || action == "ReleaseAddress" => {
            delete(account, call).map(|()| json!({"return": true}))
        }
        _ => connect(account, call).map(|()| json!({"return": true})),
    }
}

impl Account {
    /// With the main route table and the default security group that every VPC has.
    pub fn add_vpc(&mut self, cidr: &str, tags: Tags) -> String {
        let fields = json!({
            "cidrBlock": cidr,
            "cidrBlockAssociationSet": [{"cidrBlock": cidr, "cidrBlockState": {"state": "associated"}}],
            "state": "available",
            "dhcpOptionsId": "default",
            "enableDnsSupport": {"value": true},
            "enableDnsHostnames": {"value": false},
        });
        let id = self.make("vpc", fields, tags).id.clone();
        self.make(
            "route-table",
            json!({"vpcId": id, "routeSet": [], "associationSet": [{"main": true}]}),
            Tags::new(),
        );
        self.make("security-group", json!({"vpcId": id, "groupName": "default", "ipPermissions": [], "ipPermissionsEgress": []}), Tags::new());
        id
    }

    pub fn add_subnet(&mut self, vpc: &str, zone: &str, cidr: &str, tags: Tags) -> String {
        let fields = json!({"vpcId": vpc, "availabilityZone": zone, "cidrBlock": cidr, "state": "available", "availableIpAddressCount": 250});
        self.make("subnet", fields, tags).id.clone()
    }
}

fn make(
    account: &mut Account,
    call: &Call,
    kind: &'static str,
    element: &str,
    fields: Value,
) -> Answer {
    Ok(json!({element: shown(account.make(kind, fields, tags_for(call, kind)?))}))
}

fn block(call: &Call, code: &str) -> Result<Ipv4Net, Fault> {
    let text = call.need("CidrBlock")?;
    let block = text
        .parse::<Ipv4Net>()
        .ok()
        .filter(|block| (16..=28).contains(&block.prefix_len()));
    block.ok_or_else(|| Fault::new(code, text))
}

fn create_subnet(account: &mut Account, call: &Call) -> Answer {
    let (vpc, zone, block) = (
        call.need("VpcId")?,
        call.need("AvailabilityZone")?,
        block(call, "InvalidSubnet.Range")?,
    );
    let block_of = |resource: &Resource| resource.text("cidrBlock").parse::<Ipv4Net>().unwrap();
    ensure(
        block_of(account.need("vpc", vpc)?).contains(&block),
        "InvalidSubnet.Range",
        block.to_string(),
    )?;
    account.need("availability-zone", zone)?;
    let mut others = account
        .all("subnet")
        .filter(|subnet| subnet.has("vpcId", vpc))
        .map(block_of);
    ensure(
        !others.any(|other| other.contains(&block) || block.contains(&other)),
        "InvalidSubnet.Conflict",
        block.to_string(),
    )?;
    drop(others);
    let id = account.add_subnet(vpc, zone, &block.to_string(), tags_for(call, "subnet")?);
    Ok(json!({"subnet": shown(account.get("subnet", &id).unwrap())}))
}

/// Like the real one, it accepts a gateway that cannot work, and lets it fail later.
fn create_nat_gateway(account: &mut Account, call: &Call) -> Answer {
    let (subnet, address) = (call.need("SubnetId")?, call.need("AllocationId")?);
    let vpc = account.need("subnet", subnet)?.text("vpcId");
    account.need("elastic-ip", address)?;
    let outcome = if account
        .unused(
            address,
            "",
            &[("natgateway", "natGatewayAddressSet.allocationId")],
        )
        .is_err()
    {
        json!({"state": "failed", "failureMessage": "The address is already associated"})
    } else if !account
        .all("internet-gateway")
        .any(|gateway| gateway.has("attachmentSet.vpcId", &vpc))
    {
        json!({"state": "failed", "failureMessage": "The network has no Internet gateway attached"})
    } else {
        json!({"state": "available"})
    };
    let fields = json!({"vpcId": vpc, "subnetId": subnet, "state": "pending", "natGatewayAddressSet": [{"allocationId": address}]});
    let gateway = account.make("natgateway", fields, tags_for(call, "natgateway")?);
    gateway.later(outcome);
    Ok(json!({"natGateway": shown(gateway)}))
}

fn create_endpoint(account: &mut Account, call: &Call) -> Answer {
    let (vpc, service, tables) = (
        call.need("VpcId")?,
        call.need("ServiceName")?,
        call.list("RouteTableId"),
    );
    account.need("vpc", vpc)?;
    ensure(
        service == format!("com.amazonaws.{REGION}.s3"),
        "InvalidServiceName",
        service,
    )?;
    for table in &tables {
        account.need("route-table", table)?;
        account.unused(
            table,
            "RouteAlreadyExists",
            &[("vpc-endpoint", "routeTableIdSet")],
        )?;
    }
    let fields = json!({"vpcId": vpc, "serviceName": service, "state": "available", "routeTableIdSet": tables});
    make(account, call, "vpc-endpoint", "vpcEndpoint", fields)
}

fn connect(account: &mut Account, call: &Call) -> Result<(), Fault> {
    match call.action.as_str() {
        "ModifyVpcAttribute" => {
            let vpc = account.need("vpc", call.need("VpcId")?)?;
            match (
                call.get("EnableDnsSupport.Value"),
                call.get("EnableDnsHostnames.Value"),
            ) {
                (Some(on), None) => vpc.fields["enableDnsSupport"]["value"] = json!(on == "true"),
                (None, Some(on)) => vpc.fields["enableDnsHostnames"]["value"] = json!(on == "true"),
                _ => {
                    return Err(Fault::new(
                        "InvalidParameterCombination",
                        "one attribute at a time",
                    ));
                }
            }
        }
        "AssociateDhcpOptions" => {
            let options = account
                .need("dhcp-options", call.need("DhcpOptionsId")?)?
                .id
                .clone();
            account.need("vpc", call.need("VpcId")?)?.fields["dhcpOptionsId"] = json!(options);
        }
        "AttachInternetGateway" => {
            let (vpc, id) = (call.need("VpcId")?, call.need("InternetGatewayId")?);
            account.need("vpc", vpc)?;
            account.unused(
                vpc,
                "Resource.AlreadyAssociated",
                &[("internet-gateway", "attachmentSet.vpcId")],
            )?;
            account.need("internet-gateway", id)?.fields["attachmentSet"] =
                json!([{"vpcId": vpc, "state": "available"}]);
        }
        "DetachInternetGateway" => {
            let (vpc, id) = (call.need("VpcId")?, call.need("InternetGatewayId")?);
            ensure(
                account
                    .need("internet-gateway", id)?
                    .has("attachmentSet.vpcId", vpc),
                "Gateway.NotAttached",
                id,
            )?;
            account.unused(
                vpc,
                IN_USE,
                &[
                    ("natgateway", "vpcId"),
                    ("classic-balancer", "VPCId"),
                    ("balancer", "VpcId"),
                ],
            )?;
            account
                .need("internet-gateway", id)?
                .items("attachmentSet")
                .clear();
        }
        "CreateRoute" | "ReplaceRoute" => {
            let destination = call.need("DestinationCidrBlock")?;
            let (gateway, nat) = (call.get("GatewayId"), call.get("NatGatewayId"));
            let vpc = match gateway {
                Some(id) => account
                    .need("internet-gateway", id)?
                    .text("attachmentSet.vpcId"),
                None => account
                    .need("natgateway", call.need("NatGatewayId")?)?
                    .text("vpcId"),
            };
            let table = account.need("route-table", call.need("RouteTableId")?)?;
            ensure(
                table.has("vpcId", &vpc),
                "InvalidParameterValue",
                "the gateway belongs to another network",
            )?;
            match (
                call.action.as_str(),
                table.has("routeSet.destinationCidrBlock", destination),
            ) {
                ("CreateRoute", true) => return Err(Fault::new("RouteAlreadyExists", destination)),
                ("ReplaceRoute", false) => {
                    return Err(Fault::new(
                        "InvalidParameterValue",
                        "there is no such route",
                    ));
                }
                _ => table
                    .items("routeSet")
                    .retain(|route| route["destinationCidrBlock"] != destination),
            }
            table.items("routeSet").push(json!({"destinationCidrBlock": destination, "gatewayId": gateway, "natGatewayId": nat}));
        }
        "AssociateRouteTable" => {
            let subnet = account.need("subnet", call.need("SubnetId")?)?.id.clone();
            account.unused(
                &subnet,
                "Resource.AlreadyAssociated",
                &[("route-table", "associationSet.subnetId")],
            )?;
            let association = json!({"routeTableAssociationId": account.new_id("rtbassoc"), "subnetId": subnet, "main": false});
            account
                .need("route-table", call.need("RouteTableId")?)?
                .items("associationSet")
                .push(association);
        }
        "DisassociateRouteTable" => {
            let id = call.need("AssociationId")?;
            let table = account
                .all_mut("route-table")
                .find(|table| table.has("associationSet.routeTableAssociationId", id));
            let table = table.ok_or_else(|| Fault::new("InvalidAssociationID.NotFound", id))?;
            table
                .items("associationSet")
                .retain(|association| association["routeTableAssociationId"] != id);
        }
        "ModifyVpcEndpoint" => {
            let added = call.list("AddRouteTableId");
            for table in &added {
                account.need("route-table", table)?;
            }
            let endpoint = account.need("vpc-endpoint", call.need("VpcEndpointId")?)?;
            endpoint
                .items("routeTableIdSet")
                .extend(added.into_iter().map(Value::from));
        }
        other => return Err(Fault::new("InvalidAction", other)),
    }
    Ok(())
}

fn begin_deleting(resource: &mut Resource) {
    if resource.is_live() && !resource.has("state", "deleting") {
        resource.fields["state"] = json!("deleting");
        resource.later(json!({"state": "deleted"}));
    }
}

fn delete(account: &mut Account, call: &Call) -> Result<(), Fault> {
    let in_subnet = [
        ("instance", "subnetId"),
        ("natgateway", "subnetId"),
        ("network-interface", "subnetId"),
        ("classic-balancer", "Subnets"),
        ("balancer", "AvailabilityZones.SubnetId"),
    ];
    let in_vpc = [
        ("subnet", "vpcId"),
        ("vpc-endpoint", "vpcId"),
        ("internet-gateway", "attachmentSet.vpcId"),
    ];
    let (kind, parameter, users): (_, _, &[_]) = match call.action.as_str() {
        "DeleteVpc" => ("vpc", "VpcId", &in_vpc),
        "DeleteSubnet" => ("subnet", "SubnetId", &in_subnet),
        "DeleteDhcpOptions" => ("dhcp-options", "DhcpOptionsId", &[("vpc", "dhcpOptionsId")]),
        "DeleteInternetGateway" => ("internet-gateway", "InternetGatewayId", &[]),
        "DeleteRouteTable" => (
            "route-table",
            "RouteTableId",
            &[("vpc-endpoint", "routeTableIdSet")],
        ),
        "ReleaseAddress" => (
            "elastic-ip",
            "AllocationId",
            &[("natgateway", "natGatewayAddressSet.allocationId")],
        ),
        "DeleteNatGateway" => {
            begin_deleting(account.need("natgateway", call.need("NatGatewayId")?)?);
            return Ok(());
        }
        other => return Err(Fault::new("InvalidAction", other)),
    };
    let id = call.need(parameter)?;
    let resource = account.need(kind, id)?;
    let is_held = ["attachmentSet", "associationSet"].iter().any(|field| {
        resource.fields[field]
            .as_array()
            .is_some_and(|list| !list.is_empty())
    });
    ensure(!is_held, IN_USE, format!("{id} is attached"))?;
    account.unused(
        id,
        if kind == "elastic-ip" {
            "InvalidIPAddress.InUse"
        } else {
            IN_USE
        },
        users,
    )?;
    if kind == "vpc" {
        let parts = || {
            account
                .all("route-table")
                .chain(account.all("security-group"))
                .filter(|part| part.has("vpcId", id))
        };
        ensure(
            parts().count() == 2,
            IN_USE,
            format!("{id} has route tables or security groups"),
        )?;
        account.remove_where("route-table", |table| table.has("vpcId", id));
        account.remove_where("security-group", |group| group.has("vpcId", id));
    }
    for table in account.all_mut("route-table") {
        table
            .items("associationSet")
            .retain(|association| association["subnetId"] != id);
    }
    account.remove(kind, id);
    Ok(())
}
