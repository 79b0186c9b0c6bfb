//! The parts of a VPC, each made unless it is there. Each returns its ID.

use std::time::Duration;

use aws_sdk_ec2::types::{
    DomainType, NewDhcpConfiguration, ResourceType, TagSpecification, VpcEndpointType,
};
use ipnet::Ipv4Net;

use super::layout::Subnet;
use crate::error::{Class, Error, Result, call, required, unless};
use crate::resource::{Found, Kind, State, Task};
use crate::site::Site;
use crate::{inventory, tags};

const NAT_GATEWAY_LIMIT: Duration = Duration::from_secs(600);

impl Site<'_> {
    fn labelled(&self, kind: ResourceType, name: &str, role: Option<&str>) -> TagSpecification {
        let mut all = self.tags.clone();
        all.insert("Name".to_owned(), name.to_owned());
        all.extend(role.map(|role| (format!("kubernetes.io/role/{role}"), "1".to_owned())));
        tags::specification(kind, &all)
    }

    async fn part(
        &self,
        kind: Kind,
        name: &str,
        create: impl AsyncFn() -> Result<Option<String>>,
    ) -> Result<Found> {
        let find = || inventory::named(self.aws, self.infra_id, kind, name);
        self.ensure(kind, name, &find, &|| {
            Box::pin(async { required(create().await?, "ID") })
        })
        .await
    }

    pub(super) fn vpc<'t>(&'t self, name: &'t str, cidr: Ipv4Net) -> Task<'t, String> {
        Box::pin(async move {
            let request = self
                .aws
                .ec2()
                .create_vpc()
                .cidr_block(cidr.to_string())
                .tag_specifications(self.labelled(ResourceType::Vpc, name, None));
            let create = async || {
                Ok(call("CreateVpc", request.clone().send())
                    .await?
                    .vpc
                    .and_then(|vpc| vpc.vpc_id))
            };
            Ok(self.part(Kind::Vpc, name, create).await?.id)
        })
    }

    pub(super) fn dhcp_options<'t>(&'t self, name: &'t str, vpc: &'t str) -> Task<'t, ()> {
        Box::pin(async move {
            let ec2 = self.aws.ec2();
            let domain = match self.aws.region() {
                "us-east-1" => "ec2.internal".to_owned(),
                region => format!("{region}.compute.internal"),
            };
            let request = (ec2.create_dhcp_options())
                .dhcp_configurations(
                    NewDhcpConfiguration::builder()
                        .key("domain-name")
                        .values(domain)
                        .build(),
                )
                .dhcp_configurations(
                    NewDhcpConfiguration::builder()
                        .key("domain-name-servers")
                        .values("AmazonProvidedDNS")
                        .build(),
                )
                .tag_specifications(self.labelled(ResourceType::DhcpOptions, name, None));
            let create = async || {
                let made = required(
                    call("CreateDhcpOptions", request.clone().send())
                        .await?
                        .dhcp_options,
                    "options",
                )?;
                // moto, with which users try their scripts, drops this call's tags.
                if made.tags().is_empty() {
                    let tags = self.labelled(ResourceType::DhcpOptions, name, None).tags;
                    let request = ec2
                        .create_tags()
                        .resources(made.dhcp_options_id().unwrap_or_default())
                        .set_tags(tags);
                    self.aws
                        .once_known(|| call("CreateTags", request.clone().send()))
                        .await?;
                }
                Ok(made.dhcp_options_id)
            };
            let id = self.part(Kind::DhcpOptions, name, create).await?.id;
            let answer = self
                .aws
                .once_known(|| call("DescribeVpcs", ec2.describe_vpcs().vpc_ids(vpc).send()))
                .await?;
            if !answer
                .vpcs()
                .iter()
                .any(|vpc| vpc.dhcp_options_id() == Some(&id))
            {
                let request = ec2
                    .associate_dhcp_options()
                    .dhcp_options_id(&id)
                    .vpc_id(vpc);
                self.aws
                    .once_known(|| call("AssociateDhcpOptions", request.clone().send()))
                    .await?;
            }
            Ok(())
        })
    }

    pub(super) fn internet_gateway<'t>(&'t self, name: &'t str, vpc: &'t str) -> Task<'t, String> {
        Box::pin(async move {
            let ec2 = self.aws.ec2();
            let request = ec2
                .create_internet_gateway()
                .tag_specifications(self.labelled(ResourceType::InternetGateway, name, None));
            let create = async || {
                Ok(call("CreateInternetGateway", request.clone().send())
                    .await?
                    .internet_gateway
                    .and_then(|it| it.internet_gateway_id))
            };
            let gateway = self.part(Kind::InternetGateway, name, create).await?;
            if gateway.links != [vpc] {
                let request = ec2
                    .attach_internet_gateway()
                    .internet_gateway_id(&gateway.id)
                    .vpc_id(vpc);
                // If it is attached elsewhere, the route through it is refused.
                unless(
                    Class::Exists,
                    self.aws
                        .once_known(|| call("AttachInternetGateway", request.clone().send()))
                        .await,
                )?;
            }
            Ok(gateway.id)
        })
    }

    pub(super) fn subnet<'t>(&'t self, subnet: &'t Subnet, vpc: &'t str) -> Task<'t, String> {
        Box::pin(async move {
            // The cloud controller manager places load balancers by this tag.
            let role = if subnet.is_public {
                "elb"
            } else {
                "internal-elb"
            };
            let request = (self.aws.ec2().create_subnet())
                .vpc_id(vpc)
                .availability_zone(&subnet.zone)
                .cidr_block(subnet.cidr.to_string())
                .tag_specifications(self.labelled(ResourceType::Subnet, &subnet.name, Some(role)));
            let create = async || {
                Ok(call("CreateSubnet", request.clone().send())
                    .await?
                    .subnet
                    .and_then(|it| it.subnet_id))
            };
            Ok(self.part(Kind::Subnet, &subnet.name, create).await?.id)
        })
    }

    pub(super) fn route_table<'t>(&'t self, name: &'t str, vpc: &'t str) -> Task<'t, String> {
        Box::pin(async move {
            let request = self
                .aws
                .ec2()
                .create_route_table()
                .vpc_id(vpc)
                .tag_specifications(self.labelled(ResourceType::RouteTable, name, None));
            let create = async || {
                Ok(call("CreateRouteTable", request.clone().send())
                    .await?
                    .route_table
                    .and_then(|it| it.route_table_id))
            };
            Ok(self.part(Kind::RouteTable, name, create).await?.id)
        })
    }

    pub(super) fn address<'t>(&'t self, name: &'t str) -> Task<'t, String> {
        Box::pin(async move {
            let request = self
                .aws
                .ec2()
                .allocate_address()
                .domain(DomainType::Vpc)
                .tag_specifications(self.labelled(ResourceType::ElasticIp, name, None));
            let create = async || {
                Ok(call("AllocateAddress", request.clone().send())
                    .await?
                    .allocation_id)
            };
            Ok(self.part(Kind::ElasticIp, name, create).await?.id)
        })
    }

    /// Waits until it carries traffic, since EC2 accepts a gateway that cannot work and lets it fail later.
    pub(super) fn nat_gateway<'t>(
        &'t self,
        name: &'t str,
        subnet: &'t str,
        address: &'t str,
    ) -> Task<'t, String> {
        let work = async move {
            let mut poller = self.aws.poller(NAT_GATEWAY_LIMIT);
            let mut made = None;
            loop {
                let all = inventory::named(self.aws, self.infra_id, Kind::NatGateway, name).await?;
                if let Some(ready) = all.iter().find(|nat| nat.state == State::Ready) {
                    self.report(ready, made.is_some());
                    return Ok(ready.id.clone());
                }
                if let Some(State::Ended(why)) = all
                    .iter()
                    .find(|nat| Some(&nat.id) == made.as_ref())
                    .map(|nat| &nat.state)
                {
                    return Err(Error::invalid(format!("it did not start: {why}")));
                }
                if made.is_none() && all.iter().all(|nat| matches!(nat.state, State::Ended(_))) {
                    // The same for a rerun, and another once a gateway has failed.
                    let mut ended: Vec<_> = all.iter().map(|nat| nat.id.as_str()).collect();
                    ended.sort_unstable();
                    let token = hostel_api::names::digest(
                        format!("{subnet} {address} {ended:?}").as_bytes(),
                        64,
                    );
                    let request = (self.aws.ec2().create_nat_gateway())
                        .client_token(token)
                        .subnet_id(subnet)
                        .allocation_id(address)
                        .tag_specifications(self.labelled(ResourceType::Natgateway, name, None));
                    let answer = self
                        .aws
                        .once_known(|| call("CreateNatGateway", request.clone().send()))
                        .await?;
                    made = Some(required(
                        answer.nat_gateway.and_then(|nat| nat.nat_gateway_id),
                        "ID",
                    )?);
                    (self.progress)(&format!(
                        "Waiting for NAT gateway {name}, which takes about two minutes"
                    ));
                }
                if !poller.pause().await {
                    return Err(Error::new(
                        Class::Unavailable,
                        "it is not available after ten minutes",
                    ));
                }
            }
        };
        Box::pin(async move {
            work.await
                .map_err(|error: Error| error.about(format_args!("NAT gateway {name}")))
        })
    }

    pub(super) fn s3_endpoint<'t>(
        &'t self,
        name: &'t str,
        vpc: &'t str,
        tables: &'t [String],
    ) -> Task<'t, ()> {
        Box::pin(async move {
            let ec2 = self.aws.ec2();
            let request = (ec2.create_vpc_endpoint())
                .vpc_id(vpc)
                .vpc_endpoint_type(VpcEndpointType::Gateway)
                .service_name(format!("com.amazonaws.{}.s3", self.aws.region()))
                .set_route_table_ids(Some(tables.to_vec()))
                .tag_specifications(self.labelled(ResourceType::VpcEndpoint, name, None));
            let create = async || {
                Ok(call("CreateVpcEndpoint", request.clone().send())
                    .await?
                    .vpc_endpoint
                    .and_then(|it| it.vpc_endpoint_id))
            };
            let endpoint = self.part(Kind::VpcEndpoint, name, create).await?;
            let added: Vec<_> = tables
                .iter()
                .filter(|table| !endpoint.links.contains(table))
                .cloned()
                .collect();
            if !added.is_empty() {
                let request = ec2
                    .modify_vpc_endpoint()
                    .vpc_endpoint_id(endpoint.id)
                    .set_add_route_table_ids(Some(added));
                self.aws
                    .once_known(|| call("ModifyVpcEndpoint", request.clone().send()))
                    .await?;
            }
            Ok(())
        })
    }
}
