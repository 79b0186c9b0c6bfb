//! How EC2 names, lists and filters each kind of resource.

pub struct Row {
    /// As in a tag specification.
    pub kind: &'static str,
    pub prefix: &'static str,
    pub id_field: &'static str,
    pub action: &'static str,
    pub id_param: &'static str,
    /// The element of the answer that holds the list.
    pub set: &'static str,
    pub not_found: &'static str,
    /// Each filter's name, and the path that it compares.
    pub filters: &'static [(&'static str, &'static str)],
}

const IN_VPC: (&str, &str) = ("vpc-id", "vpcId");
const STATE: (&str, &str) = ("state", "state");

const fn row_of(names: [&'static str; 7], filters: &'static [(&'static str, &'static str)]) -> Row {
    let [kind, prefix, id_field, action, id_param, set, not_found] = names;
    Row {
        kind,
        prefix,
        id_field,
        action,
        id_param,
        set,
        not_found,
        filters,
    }
}

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row_of(["availability-zone", "", "zoneName", "DescribeAvailabilityZones", "ZoneName", "availabilityZoneInfo", "InvalidParameterValue"], &[]),
    row_of(["vpc", "vpc", "vpcId", "DescribeVpcs", "VpcId", "vpcSet", "InvalidVpcID.NotFound"], &[IN_VPC, STATE]),
    row_of(["dhcp-options", "dopt", "dhcpOptionsId", "DescribeDhcpOptions", "DhcpOptionsId", "dhcpOptionsSet", "InvalidDhcpOptionID.NotFound"], &[]),
    row_of(["internet-gateway", "igw", "internetGatewayId", "DescribeInternetGateways", "InternetGatewayId", "internetGatewaySet", "InvalidInternetGatewayID.NotFound"], &[]),
    row_of(["subnet", "subnet", "subnetId", "DescribeSubnets", "SubnetId", "subnetSet", "InvalidSubnetID.NotFound"],
        &[IN_VPC, STATE, ("subnet-id", "subnetId"), ("availability-zone", "availabilityZone")]),
    row_of(["elastic-ip", "eipalloc", "allocationId", "DescribeAddresses", "AllocationId", "addressesSet", "InvalidAllocationID.NotFound"], &[]),
    row_of(["natgateway", "nat", "natGatewayId", "DescribeNatGateways", "NatGatewayId", "natGatewaySet", "NatGatewayNotFound"], &[IN_VPC, STATE]),
    row_of(["route-table", "rtb", "routeTableId", "DescribeRouteTables", "RouteTableId", "routeTableSet", "InvalidRouteTableID.NotFound"], &[IN_VPC]),
    row_of(["vpc-endpoint", "vpce", "vpcEndpointId", "DescribeVpcEndpoints", "VpcEndpointId", "vpcEndpointSet", "InvalidVpcEndpointId.NotFound"], &[IN_VPC]),
    row_of(["security-group", "sg", "groupId", "DescribeSecurityGroups", "GroupId", "securityGroupInfo", "InvalidGroup.NotFound"],
        &[IN_VPC, ("group-id", "groupId"), ("group-name", "groupName")]),
    row_of(["network-interface", "eni", "networkInterfaceId", "DescribeNetworkInterfaces", "NetworkInterfaceId", "networkInterfaceSet", "InvalidNetworkInterfaceID.NotFound"],
        &[IN_VPC, ("attachment.instance-id", "attachment.instanceId")]),
    row_of(["volume", "vol", "volumeId", "DescribeVolumes", "VolumeId", "volumeSet", "InvalidVolume.NotFound"],
        &[("attachment.instance-id", "attachmentSet.instanceId")]),
    row_of(["instance", "i", "instanceId", "DescribeInstances", "InstanceId", "reservationSet", "InvalidInstanceID.NotFound"],
        &[IN_VPC, ("instance-id", "instanceId"), ("client-token", "clientToken"), ("instance-state-name", "instanceState.name")]),
    row_of(["image", "ami", "imageId", "DescribeImages", "ImageId", "imagesSet", "InvalidAMIID.NotFound"],
        &[("name", "name"), ("architecture", "architecture"), ("state", "imageState"), ("image-id", "imageId"), ("owner-id", "imageOwnerId")]),
];

pub fn row(kind: &str) -> &'static Row {
    ROWS.iter()
        .find(|row| row.kind == kind)
        .unwrap_or_else(|| panic!("EC2 has no kind {kind}"))
}

pub fn not_found(kind: &str) -> &'static str {
    match kind {
        "role" | "role-policy" | "instance-profile" | "oidc-provider" => "NoSuchEntity",
        "hosted-zone" => "NoSuchHostedZone",
        "bucket" => "NoSuchBucket",
        "object" => "NoSuchKey",
        "classic-balancer" | "balancer" => "LoadBalancerNotFound",
        "target-group" => "TargetGroupNotFound",
        _ => row(kind).not_found,
    }
}
