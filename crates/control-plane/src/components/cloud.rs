//! The AWS cloud controller manager, which gives a cluster's Services their load balancers.

use hostel_api::{hosted_cluster::HostedCluster, keys::CLOUD_CONTROLLER_TOKEN_SECRET};

use super::Builder;

#[derive(Clone)]
pub(crate) struct Cloud {
    infra_id: String,
    region: String,
    role_arn: String,
    /// The contents of `aws.conf`.
    config: String,
}

impl Cloud {
    /// `None` for a cluster that names no role or network for it, and until it has a subnet.
    pub fn of(cluster: &HostedCluster) -> Result<Option<Self>, String> {
        let spec = &cluster.spec;
        let Some(aws) = &spec.platform.aws else {
            return Ok(None);
        };
        let role = (aws.roles_ref.as_ref()).and_then(|roles| roles.kube_cloud_controller.as_ref());
        let (Some(role_arn), Some(network)) = (
            role.filter(|arn| !arn.is_empty()),
            &aws.cloud_provider_config,
        ) else {
            return Ok(None);
        };
        let looked_up = || {
            cluster
                .status
                .as_ref()?
                .platform
                .as_ref()?
                .aws
                .as_ref()?
                .cloud_controller_subnet_id
                .as_ref()
        };
        let subnet = network
            .subnet
            .as_ref()
            .and_then(|it| it.id.as_ref())
            .or_else(looked_up);
        let mut config = "[Global]\n".to_owned();
        for (key, field, value) in [
            ("Region", "platform.aws.region", Some(&aws.region)),
            (
                "Zone",
                "platform.aws.cloudProviderConfig.zone",
                network.zone.as_ref(),
            ),
            (
                "VPC",
                "platform.aws.cloudProviderConfig.vpc",
                Some(&network.vpc),
            ),
            ("KubernetesClusterID", "infraID", spec.infra_id.as_ref()),
            (
                "SubnetID",
                "platform.aws.cloudProviderConfig.subnet.id",
                subnet,
            ),
        ] {
            let Some(value) = value.filter(|value| !value.is_empty()) else {
                continue;
            };
            if !value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
                return Err(format!(
                    "spec.{field}: {value:?} may hold only letters, digits and dashes"
                ));
            }
            config += &format!("{key} = {value}\n");
        }
        Ok(subnet.map(|_| Self {
            infra_id: spec.infra_id.clone().unwrap_or_default(),
            region: aws.region.clone(),
            role_arn: role_arn.clone(),
            config,
        }))
    }
}

impl Builder<'_> {
    pub(super) fn cloud(&mut self, cloud: &Cloud) {
        self.api_client();
        self.flag("cloud-provider", "aws");
        self.file("cloud-config", "aws.conf", cloud.config.clone());
        self.flag("cluster-name", &cloud.infra_id);
        self.flag("configure-cloud-routes", false);
        // Nodes are initialised by their kubelets and removed with their Machines.
        self.flag("controllers", "service-lb-controller");
        let token = self.site.files_of(self.component.role).join("token");
        let env = [
            ("AWS_REGION", cloud.region.as_str()),
            ("AWS_ROLE_ARN", &cloud.role_arn),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", &token.to_string_lossy()),
            ("AWS_STS_REGIONAL_ENDPOINTS", "regional"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        self.component.env = env.into();
        self.component.secret = Some(CLOUD_CONTROLLER_TOKEN_SECRET);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::cluster;

    #[test]
    fn the_config_holds_the_network_and_nothing_that_a_value_smuggles_in() {
        let cloud = |vpc: &str| {
            let aws = json!({
                "region": "us-east-1",
                "rolesRef": {"kubeCloudControllerARN": "arn:aws:iam::1:role/c"},
                "cloudProviderConfig": {"vpc": vpc, "subnet": {"id": "subnet-1"}},
            });
            let fields = json!({"infraID": "a-1", "platform": {"type": "AWS", "aws": aws}});
            Cloud::of(&cluster(fields)).map(|cloud| cloud.unwrap().config)
        };
        assert_eq!(
            cloud("vpc-1").unwrap(),
            "[Global]\nRegion = us-east-1\nVPC = vpc-1\nKubernetesClusterID = a-1\nSubnetID = subnet-1\n"
        );
        let refusal = cloud("vpc-1\nRoleARN = other").unwrap_err();
        assert!(refusal.starts_with("spec.platform.aws.cloudProviderConfig.vpc"));
    }
}
