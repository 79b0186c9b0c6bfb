//! Removing one resource.

use aws_sdk_ec2::types::{IpPermission, UserIdGroupPair};

use crate::error::{Class, Error, Result, call, unless};
use crate::resource::{Found, Kind, Task};
use crate::session::Aws;
use crate::{balancers, iam, zones};

/// What is gone already counts as removed.
pub(crate) fn remove<'a>(aws: &'a Aws, found: &'a Found) -> Task<'a, ()> {
    Box::pin(async move { unless(Class::Gone, delete(aws, found).await).map(drop) })
}

async fn delete(aws: &Aws, found: &Found) -> Result<()> {
    let (ec2, id) = (aws.ec2(), &found.id);
    macro_rules! send {
        ($action:literal, $request:expr) => {
            call($action, $request.send()).await.map(drop)
        };
    }
    match found.kind {
        Kind::Instance => send!(
            "TerminateInstances",
            ec2.terminate_instances().instance_ids(id)
        ),
        Kind::ClassicLoadBalancer | Kind::LoadBalancer | Kind::TargetGroup => {
            balancers::remove(aws, found).await
        }
        Kind::VpcEndpoint => {
            let answer = call(
                "DeleteVpcEndpoints",
                ec2.delete_vpc_endpoints().vpc_endpoint_ids(id).send(),
            )
            .await?;
            // This call reports a failure in the body of a success.
            match answer.unsuccessful().iter().find_map(|item| item.error()) {
                Some(error) => Err(Error::refused(
                    "DeleteVpcEndpoints",
                    400,
                    error.code(),
                    error.message(),
                )),
                None => Ok(()),
            }
        }
        Kind::NatGateway => send!(
            "DeleteNatGateway",
            ec2.delete_nat_gateway().nat_gateway_id(id)
        ),
        Kind::HostedZone => Box::pin(zones::remove(aws, found)).await,
        Kind::Volume => send!("DeleteVolume", ec2.delete_volume().volume_id(id)),
        Kind::NetworkInterface => send!(
            "DeleteNetworkInterface",
            ec2.delete_network_interface().network_interface_id(id)
        ),
        // EC2 says this for a while after the address's NAT gateway has gone.
        Kind::ElasticIp => send!("ReleaseAddress", ec2.release_address().allocation_id(id))
            .map_err(|mut error: crate::error::Error| {
                if error.code == "AuthFailure" {
                    error.class = Class::InUse;
                }
                error
            }),
        Kind::InternetGateway => {
            for vpc in &found.links {
                unless(
                    Class::Gone,
                    send!(
                        "DetachInternetGateway",
                        ec2.detach_internet_gateway()
                            .internet_gateway_id(id)
                            .vpc_id(vpc)
                    ),
                )?;
            }
            send!(
                "DeleteInternetGateway",
                ec2.delete_internet_gateway().internet_gateway_id(id)
            )
        }
        Kind::SecurityGroup => {
            revoke_rules_about_others(aws, id).await?;
            send!(
                "DeleteSecurityGroup",
                ec2.delete_security_group().group_id(id)
            )
        }
        Kind::RouteTable => {
            for association in &found.links {
                unless(
                    Class::Gone,
                    send!(
                        "DisassociateRouteTable",
                        ec2.disassociate_route_table().association_id(association)
                    ),
                )?;
            }
            send!(
                "DeleteRouteTable",
                ec2.delete_route_table().route_table_id(id)
            )
        }
        Kind::Subnet => send!("DeleteSubnet", ec2.delete_subnet().subnet_id(id)),
        Kind::Vpc => send!("DeleteVpc", ec2.delete_vpc().vpc_id(id)),
        Kind::DhcpOptions => send!(
            "DeleteDhcpOptions",
            ec2.delete_dhcp_options().dhcp_options_id(id)
        ),
        Kind::IssuerDocument => iam::remove_document(aws, found).await,
        Kind::InstanceProfile => {
            for role in &found.links {
                let request = aws
                    .iam()
                    .remove_role_from_instance_profile()
                    .instance_profile_name(id)
                    .role_name(role);
                unless(Class::Gone, send!("RemoveRoleFromInstanceProfile", request))?;
            }
            send!(
                "DeleteInstanceProfile",
                aws.iam()
                    .delete_instance_profile()
                    .instance_profile_name(id)
            )
        }
        Kind::Role => iam::remove_role(aws, id).await,
        Kind::OidcProvider => send!(
            "DeleteOpenIDConnectProvider",
            aws.iam()
                .delete_open_id_connect_provider()
                .open_id_connect_provider_arn(id)
        ),
    }
}

/// Two groups that name each other could otherwise never go.
async fn revoke_rules_about_others(aws: &Aws, id: &str) -> Result<()> {
    let ec2 = aws.ec2();
    let answer = call(
        "DescribeSecurityGroups",
        ec2.describe_security_groups().group_ids(id).send(),
    )
    .await?;
    let about_others = |rules: &[IpPermission]| {
        let narrowed = |rule: &IpPermission| {
            let others = rule
                .user_id_group_pairs()
                .iter()
                .filter_map(UserIdGroupPair::group_id)
                .filter(|peer| *peer != id);
            let others: Vec<_> = others
                .map(|peer| UserIdGroupPair::builder().group_id(peer).build())
                .collect();
            let ports = IpPermission::builder()
                .set_ip_protocol(rule.ip_protocol.clone())
                .set_from_port(rule.from_port)
                .set_to_port(rule.to_port);
            (!others.is_empty()).then(|| ports.set_user_id_group_pairs(Some(others)).build())
        };
        Some(rules.iter().filter_map(narrowed).collect::<Vec<_>>())
            .filter(|rules| !rules.is_empty())
    };
    for group in answer.security_groups() {
        if let rules @ Some(_) = about_others(group.ip_permissions()) {
            let request = ec2
                .revoke_security_group_ingress()
                .group_id(id)
                .set_ip_permissions(rules);
            unless(
                Class::Gone,
                call("RevokeSecurityGroupIngress", request.send()).await,
            )?;
        }
        if let rules @ Some(_) = about_others(group.ip_permissions_egress()) {
            let request = ec2
                .revoke_security_group_egress()
                .group_id(id)
                .set_ip_permissions(rules);
            unless(
                Class::Gone,
                call("RevokeSecurityGroupEgress", request.send()).await,
            )?;
        }
    }
    Ok(())
}
