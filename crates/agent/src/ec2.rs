//! What an EC2 instance learns from its metadata service: who it is, and that it is being taken away.

mod ecr;

use std::{convert::Infallible, net::IpAddr, time::Duration};

use hostel_api::{
    aws_machine,
    node_spec::{MachineIdentity, V1},
};
use hostel_reconcile::{Connection, describe};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, Patch, PatchParams};
use reqwest::{Client, RequestBuilder, redirect::Policy};
use serde::Deserialize;
use serde_json::json;

pub use self::ecr::ecr_credentials;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 64 << 10;
/// A notice comes two minutes ahead, and AWS advises asking this often.
const NOTICE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("the instance metadata service gave no {0}: {1}")]
pub struct MetadataError(&'static str, String);

/// The instance metadata service, by its URL.
#[derive(Clone, Debug)]
pub struct Metadata(pub String);

impl Metadata {
    /// Asks by IMDSv2.
    async fn get(&self, path: &str) -> Result<Vec<u8>, Failure> {
        let origin = self.0.trim_end_matches('/');
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .timeout(TIMEOUT);
        let client = client.tls_certs_only([]).build()?;
        let token = client.put(format!("{origin}/latest/api/token"));
        let token = answer(
            token
                .header("X-aws-ec2-metadata-token-ttl-seconds", "60")
                .body(""),
        )
        .await?;
        answer(
            client
                .get(format!("{origin}/latest/{path}"))
                .header("X-aws-ec2-metadata-token", token),
        )
        .await
    }

    pub async fn document(&self) -> Result<Document, MetadataError> {
        let ask = async {
            Ok::<_, Failure>(serde_json::from_slice(
                &self.get("dynamic/instance-identity/document").await?,
            )?)
        };
        ask.await
            .map_err(|error| MetadataError("identity", describe(&*error)))
    }

    /// Marks the Node when EC2 gives notice. The pool's health check then drains and replaces its Machine.
    pub(crate) async fn report_interruption(&self, cluster: &Connection, node: &str) -> Infallible {
        loop {
            match self.get("meta-data/instance-life-cycle").await {
                Ok(kind) if kind != b"spot" => break,
                // The path does not exist until there is a notice.
                Ok(_) if self.get("meta-data/spot/instance-action").await.is_ok() => {
                    match mark_terminating(cluster, node).await {
                        Ok(_) => break,
                        Err(error) => tracing::warn!(
                            "cannot report the Spot interruption: {}",
                            describe(&error)
                        ),
                    }
                }
                _ => {}
            }
            tokio::time::sleep(NOTICE_INTERVAL).await;
        }
        std::future::pending().await
    }
}

async fn mark_terminating(cluster: &Connection, node: &str) -> kube::Result<Node> {
    let condition = json!({
        "type": aws_machine::TERMINATING, "status": "True", "reason": "SpotInterruption",
        "message": "EC2 takes the instance back within two minutes",
        "lastTransitionTime": hostel_api::conditions::whole_seconds(jiff::Timestamp::now()),
    });
    // A strategic patch leaves the kubelet's conditions alone.
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    Api::all(cluster.client().clone())
        .patch_status(node, &PatchParams::default(), &patch)
        .await
}

/// The fields that matter of EC2's instance identity document.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    instance_id: String,
    instance_type: String,
    private_ip: IpAddr,
    region: String,
    availability_zone: String,
}

impl Document {
    /// The node is named after the instance: its private DNS name depends on the VPC's settings,
    /// and comes back with another instance.
    pub fn into_identity(self, shares_kernel: bool) -> MachineIdentity {
        MachineIdentity {
            version: V1,
            provider_id: aws_machine::provider_id(&self.availability_zone, &self.instance_id),
            node_name: self.instance_id,
            address: self.private_ip,
            instance_type: Some(self.instance_type),
            labels: [
                ("topology.kubernetes.io/region".to_owned(), self.region),
                (
                    "topology.kubernetes.io/zone".to_owned(),
                    self.availability_zone,
                ),
            ]
            .into(),
            shares_kernel,
        }
    }
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

async fn answer(request: RequestBuilder) -> Result<Vec<u8>, Failure> {
    let mut response = request.send().await?.error_for_status()?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err("its answer is too long".into());
        }
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    /// Asks a service on loopback that, like one with IMDSv2 required, answers only to its token.
    async fn ask_service_with(document: &str) -> Result<Document, MetadataError> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let metadata = Metadata(format!("http://{}", listener.local_addr().unwrap()));
        let serve = async {
            loop {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                let is = |line: &str, header: &str| head.starts_with(line) && head.contains(header);
                let (status, body) = if is("PUT /latest/api/token ", "token-ttl-seconds: 60\r") {
                    (200, "opaque")
                } else if is(
                    "GET /latest/dynamic/instance-identity/document ",
                    "metadata-token: opaque\r",
                ) {
                    (200, document)
                } else {
                    (401, "")
                };
                let answer = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}");
                let _ = stream.write_all(answer.as_bytes()).await;
            }
        };
        tokio::select! {
            answer = metadata.document() => answer,
            never = serve => never,
        }
    }

    #[tokio::test]
    async fn the_identity_comes_from_a_session_with_the_metadata_service() {
        let document = r#"{"accountId": "1", "availabilityZone": "eu-west-1b", "billingProducts": null,
            "instanceId": "i-0abc", "instanceType": "m5.large", "privateIp": "10.0.1.7", "region": "eu-west-1"}"#;
        let identity = ask_service_with(document)
            .await
            .unwrap()
            .into_identity(false);
        assert_eq!(identity.provider_id, "aws:///eu-west-1b/i-0abc");
        assert_eq!(identity.node_name, "i-0abc");
        assert_eq!(identity.labels["topology.kubernetes.io/zone"], "eu-west-1b");

        for (document, problem) in [
            ("{}", "missing field"),
            (&" ".repeat(MAX_ANSWER_BYTES + 1), "too long"),
        ] {
            let error = ask_service_with(document).await.unwrap_err();
            assert!(error.to_string().contains(problem), "{error}");
        }
    }
}
