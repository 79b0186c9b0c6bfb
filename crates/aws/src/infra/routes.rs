//! Routes, and the VPC's DNS settings. Each is read first, so that a rerun changes nothing.

use aws_sdk_ec2::types::{AttributeBooleanValue, VpcAttributeName};

use crate::error::{Class, Error, Result, call, required};
use crate::poller::VISIBILITY;
use crate::resource::Task;
use crate::session::Aws;
use crate::site::Site;

const ANYWHERE: &str = "0.0.0.0/0";

#[derive(Clone, Copy)]
pub(super) enum Gateway<'a> {
    Internet(&'a str),
    Nat(&'a str),
}

/// Those of the two settings for private zones and for instances' names that are off.
pub(super) async fn dns_settings_off(aws: &Aws, vpc: &str) -> Result<Vec<VpcAttributeName>> {
    let mut off = Vec::new();
    for name in [
        VpcAttributeName::EnableDnsSupport,
        VpcAttributeName::EnableDnsHostnames,
    ] {
        let request = aws
            .ec2()
            .describe_vpc_attribute()
            .vpc_id(vpc)
            .attribute(name.clone());
        let answer = aws
            .once_known(|| call("DescribeVpcAttribute", request.clone().send()))
            .await?;
        if answer
            .enable_dns_support
            .or(answer.enable_dns_hostnames)
            .and_then(|setting| setting.value)
            != Some(true)
        {
            off.push(name);
        }
    }
    Ok(off)
}

impl Site<'_> {
    pub(super) fn enable_dns<'t>(&'t self, vpc: &'t str) -> Task<'t, ()> {
        Box::pin(async move {
            // EC2 takes one at a time.
            for name in dns_settings_off(self.aws, vpc).await? {
                let (request, on) = (
                    self.aws.ec2().modify_vpc_attribute().vpc_id(vpc),
                    AttributeBooleanValue::builder().value(true).build(),
                );
                let request = match name {
                    VpcAttributeName::EnableDnsSupport => request.enable_dns_support(on),
                    _ => request.enable_dns_hostnames(on),
                };
                self.aws
                    .once_known(|| call("ModifyVpcAttribute", request.clone().send()))
                    .await?;
            }
            Ok(())
        })
    }

    /// Leads the traffic of `subnets` through `table` to `gateway`.
    pub(super) fn route<'t>(
        &'t self,
        table: &'t str,
        subnets: &'t [String],
        gateway: Gateway<'t>,
    ) -> Task<'t, ()> {
        Box::pin(async move {
            let mut poller = self.aws.poller(VISIBILITY);
            loop {
                // A conflict is most often an earlier attempt that the table does not show yet.
                match self
                    .aws
                    .once_known(|| Box::pin(complete_table(self.aws, table, subnets, gateway)))
                    .await
                {
                    Err(error) if error.class == Class::Exists && poller.pause().await => {}
                    outcome => {
                        return outcome.map_err(|error: Error| {
                            error.about(format_args!("route table {table}"))
                        });
                    }
                }
            }
        })
    }
}

async fn complete_table(
    aws: &Aws,
    id: &str,
    subnets: &[String],
    gateway: Gateway<'_>,
) -> Result<()> {
    let ec2 = aws.ec2();
    let answer = call(
        "DescribeRouteTables",
        ec2.describe_route_tables().route_table_ids(id).send(),
    )
    .await?;
    let table = required(answer.route_tables().first(), "route table")?;
    let (internet, nat) = match gateway {
        Gateway::Internet(id) => (Some(id.to_owned()), None),
        Gateway::Nat(id) => (None, Some(id.to_owned())),
    };
    match table
        .routes()
        .iter()
        .find(|route| route.destination_cidr_block() == Some(ANYWHERE))
    {
        Some(route) if (&route.gateway_id, &route.nat_gateway_id) == (&internet, &nat) => {}
        Some(_) => {
            let request = ec2
                .replace_route()
                .route_table_id(id)
                .destination_cidr_block(ANYWHERE);
            call(
                "ReplaceRoute",
                request
                    .set_gateway_id(internet)
                    .set_nat_gateway_id(nat)
                    .send(),
            )
            .await?;
        }
        None => {
            let request = ec2
                .create_route()
                .route_table_id(id)
                .destination_cidr_block(ANYWHERE);
            call(
                "CreateRoute",
                request
                    .set_gateway_id(internet)
                    .set_nat_gateway_id(nat)
                    .send(),
            )
            .await?;
        }
    }
    for subnet in subnets {
        if !table
            .associations()
            .iter()
            .any(|link| link.subnet_id() == Some(subnet))
        {
            call(
                "AssociateRouteTable",
                ec2.associate_route_table()
                    .route_table_id(id)
                    .subnet_id(subnet)
                    .send(),
            )
            .await?;
        }
    }
    Ok(())
}
