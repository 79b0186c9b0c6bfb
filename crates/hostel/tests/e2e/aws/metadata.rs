//! The instance metadata service, on the bridge of the test's own network. It knows an instance by its address.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr},
};

use hostel_local::network::Network;
use hostel_testkit::aws::{FakeAws, REGION, ROLE_KEY};
use http_body_util::Full;
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;

use crate::harness::Host;

const PORT: u16 = 8169;
/// The field of an instance that holds its Spot notice.
pub const NOTICE: &str = "notice";

/// The field with a second address that counts as the instance's.
pub const ALIAS: &str = "alias";

fn gateway(host: &Host) -> Ipv4Addr {
    Network::load(&host.home).unwrap().unwrap().gateway()
}

pub fn endpoint(host: &Host) -> String {
    format!("http://{}:{PORT}", gateway(host))
}

pub async fn serve(host: &Host, aws: &FakeAws) -> Infallible {
    let listener = TcpListener::bind((gateway(host), PORT)).await.unwrap();
    loop {
        let (stream, peer) = listener.accept().await.unwrap();
        let respond = service_fn(async |request: Request<Incoming>| {
            let (status, body) =
                answer(aws, peer.ip(), &request).map_or((404, String::new()), |it| (200, it));
            Response::builder()
                .status(status)
                .body(Full::<Bytes>::from(body))
        });
        let _ = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), respond)
            .await;
    }
}

fn answer(aws: &FakeAws, peer: IpAddr, request: &Request<Incoming>) -> Option<String> {
    let path = request.uri().path().strip_prefix("/latest/")?;
    if path == "api/token" {
        return (request.method() == "PUT").then(|| peer.to_string());
    }
    request
        .headers()
        .get("x-aws-ec2-metadata-token")
        .filter(|it| **it == peer.to_string())?;
    let account = aws.account();
    let instance = account.all("instance").find(|it| {
        it.is_live()
            && ["privateIpAddress", ALIAS]
                .iter()
                .any(|field| it.has(field, &peer.to_string()))
    })?;
    let role = || {
        Some(
            account
                .get(
                    "instance-profile",
                    instance.text("iamInstanceProfile.arn").rsplit('/').next()?,
                )?
                .text("Roles.RoleName"),
        )
    };
    Some(match path {
        "dynamic/instance-identity/document" => json!({
            "instanceId": instance.id, "instanceType": instance.text("instanceType"), "privateIp": peer,
            "region": REGION, "availabilityZone": instance.text("placement.availabilityZone"),
        }).to_string(),
        "meta-data/instance-life-cycle" => instance.fields["launch"]["InstanceMarketOptions.MarketType"].as_str().unwrap_or("on-demand").to_owned(),
        "meta-data/spot/instance-action" => instance.fields.get(NOTICE)?.to_string(),
        _ => match path.strip_prefix("meta-data/iam/security-credentials/")? {
            "" => role()?,
            named if named == role()? => json!({"AccessKeyId": format!("{ROLE_KEY}{named}"), "SecretAccessKey": "testing", "Token": "testing"}).to_string(),
            _ => return None,
        },
    })
}
