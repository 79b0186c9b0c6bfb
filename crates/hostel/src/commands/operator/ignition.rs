//! An installed operator's Ignition server. Every replica runs one, behind one Service, with a
//! certificate of its own from the CA in a Secret.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{hosted_cluster::HostedCluster, keys, node_pool::NodePool};
use hostel_control_plane::{Credential, Identity, IgnitionEndpoint};
use hostel_nodepool::{
    ignition::{self, Tls},
    tokens,
};
use hostel_packages::Toolchain;
use hostel_reconcile::{Cache, Connection, Filter, describe};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Secret, Service},
};
use kube::api::ObjectMeta;
use tokio::sync::watch;

use super::Options;
use hostel_install::ignition::{CA_SECRET, SERVICE, published_address};

const FORMAT: &str = "1";
/// Well within the last third of the shortest lifetime.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// `None` while the server has no address.
pub type Published = watch::Receiver<Option<IgnitionEndpoint>>;

pub fn fixed(endpoint: Option<IgnitionEndpoint>) -> Published {
    watch::channel(endpoint).1
}

pub async fn serve(
    service: &mut crate::service::Service,
    management: &Connection,
    address: SocketAddr,
    tls: Tls,
) -> Result<()> {
    let listener = ignition::bind(address)
        .with_context(|| format!("the Ignition server cannot listen on {address}"))?;
    tracing::info!("the Ignition server listens on {}", listener.local_addr()?);
    let toolchain = Toolchain::from_env()?;
    service.spawn(ignition::serve_with_programs(
        management.clone(),
        listener,
        tls,
        toolchain,
    ));
    Ok(())
}

pub fn tls(serving: &Credential) -> Result<Tls> {
    Ok(Tls::from_pem(
        serving.certificate.as_bytes(),
        serving.key.as_bytes(),
    )?)
}

/// Returns once this replica can answer machines. With nowhere to `listen`, it only follows the address and the CA.
pub async fn start(
    service: &mut crate::service::Service,
    management: &Connection,
    namespace: &str,
    listen: Option<SocketAddr>,
    options: &Options,
) -> Result<Published> {
    let named = |name| Filter::name(name).in_namespace(namespace);
    let mut keeper = Keeper {
        management: management.clone(),
        namespace: namespace.to_owned(),
        options: options.clone(),
        lifetime: options.lifetime()?,
        services: management.cache_where(named(SERVICE)),
        secrets: management.cache_where(named(CA_SECRET)),
        authority: Credential::new_authority("ignition-ca", Timestamp::now())?,
        serving: None,
        published: watch::channel(None).0,
    };
    let tokens = management.cache_where::<Secret>(Filter::labels(tokens::SELECTOR));
    let (pools, clusters) = (
        management.cache::<NodePool>(),
        management.cache::<HostedCluster>(),
    );
    tokio::join!(
        keeper.services.ready(),
        keeper.secrets.ready(),
        tokens.ready(),
        pools.ready(),
        clusters.ready()
    );
    let tls = keeper.refresh().await?;
    if let Some(listen) = listen {
        serve(service, management, listen, tls.clone()).await?;
    }
    let published = keeper.published.subscribe();
    service.spawn(keeper.run(tls));
    Ok(published)
}

/// Keeps the serving certificate in step with the CA, the address and the time.
struct Keeper {
    management: Connection,
    namespace: String,
    options: Options,
    lifetime: Option<SignedDuration>,
    services: Cache<Service>,
    secrets: Cache<Secret>,
    authority: Credential,
    serving: Option<(Credential, Tls)>,
    published: watch::Sender<Option<IgnitionEndpoint>>,
}

impl Keeper {
    async fn run(mut self, tls: Tls) {
        let (mut services, mut secrets) = (self.services.changes(), self.secrets.changes());
        let mut logged = None;
        loop {
            let failure = match self.refresh().await {
                Ok(current) => {
                    tls.renew(&current);
                    None
                }
                Err(error) => Some(describe(error.as_ref())),
            };
            if let Some(failure) = failure.as_ref().filter(|_| failure != logged) {
                tracing::warn!("the Ignition server keeps its certificate: {failure}");
            }
            logged = failure;
            tokio::select! {
                () = services.next() => {}
                () = secrets.next() => {}
                () = tokio::time::sleep(CHECK_INTERVAL) => {}
            }
        }
    }

    async fn refresh(&mut self) -> Result<Tls> {
        let authority = self.stored_authority().await?;
        let service = self.services.get(&self.namespace, SERVICE);
        let address = service.and_then(|service| published_address(&self.options, &service));
        let mut hosts = vec![format!("{SERVICE}.{}.svc", self.namespace)];
        hosts.extend(
            address
                .iter()
                .filter_map(|it| Some(it.split_once(':')?.0.to_owned())),
        );
        let identity = Identity {
            lifetime: self.lifetime,
            ..Identity::server("ignition-server", hosts)
        };
        let now = Timestamp::now();
        let usable = self.serving.clone().filter(|(serving, _)| {
            authority == self.authority && serving.still_serves(&identity, now)
        });
        let (serving, tls) = match usable {
            Some(usable) => usable,
            None => {
                let serving = authority
                    .issue(&identity, now)
                    .with_context(|| format!("Secret {}/{CA_SECRET}", self.namespace))?;
                let tls = tls(&serving)?;
                (serving, tls)
            }
        };
        let endpoint = address.map(|address| IgnitionEndpoint {
            address,
            ca_pem: authority.certificate.clone(),
        });
        if *self.published.borrow() != endpoint {
            self.published.send_replace(endpoint);
        }
        (self.authority, self.serving) = (authority, Some((serving, tls.clone())));
        Ok(tls)
    }

    /// Where the Secret is missing, stores the CA in use: a new one at first, and later the one that machines trust.
    async fn stored_authority(&self) -> Result<Credential> {
        let secret = match self.secrets.get(&self.namespace, CA_SECRET) {
            Some(secret) => (*secret).clone(),
            None => match self.management.create(&self.secret()).await {
                Err(error) if error.is_conflict() => {
                    let theirs = self.management.get(&self.namespace, CA_SECRET).await?;
                    theirs.ok_or(error)?
                }
                created => created?,
            },
        };
        authority_in(&secret)
    }

    fn secret(&self) -> Secret {
        let entries = [
            ("format", FORMAT),
            ("tls.crt", &self.authority.certificate),
            ("tls.key", &self.authority.key),
        ];
        let data = entries.map(|(key, text)| (key.to_owned(), ByteString(text.into())));
        Secret {
            metadata: ObjectMeta {
                namespace: Some(self.namespace.clone()),
                name: Some(CA_SECRET.to_owned()),
                labels: Some([(keys::MANAGED_BY.to_owned(), "ignition".to_owned())].into()),
                ..ObjectMeta::default()
            },
            type_: Some("kubernetes.io/tls".to_owned()),
            data: Some(data.into()),
            ..Secret::default()
        }
    }
}

fn authority_in(secret: &Secret) -> Result<Credential> {
    let name = format!("Secret {}", hostel_reconcile::ObjectKey::of(secret));
    let entry = |key: &str| {
        let bytes = secret.data.as_ref().and_then(|data| data.get(key));
        let text = bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned());
        text.with_context(|| format!("{name} has no entry {key}"))
    };
    ensure!(
        entry("format").ok().is_none_or(|format| format == FORMAT),
        "{name} was written by a later release; upgrade hostel"
    );
    Ok(Credential {
        certificate: entry("tls.crt")?,
        key: entry("tls.key")?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_address_is_the_flags_completed_by_the_service() {
        let address = |kind: &str, ingress, given: Option<&str>| {
            let service = json!({
                "spec": {"type": kind, "ports": [{"port": 443, "nodePort": 30001}]},
                "status": {"loadBalancer": {"ingress": ingress}},
            });
            let options = Options {
                ignition_address: given.map(str::to_owned),
                node_address: Some("node.example".to_owned()),
                ..Options::default()
            };
            published_address(&options, &serde_json::from_value(service).unwrap())
        };
        let dual_stack = json!([{"ip": "2001:db8::1"}, {"ip": "192.0.2.1"}]);
        for (kind, ingress, given, expected) in [
            ("LoadBalancer", json!([]), None, None),
            (
                "LoadBalancer",
                dual_stack.clone(),
                None,
                Some("192.0.2.1:443"),
            ),
            (
                "LoadBalancer",
                json!([{"hostname": "lb.example"}]),
                None,
                Some("lb.example:443"),
            ),
            (
                "LoadBalancer",
                dual_stack,
                Some("own.example"),
                Some("own.example:443"),
            ),
            ("NodePort", json!([]), None, Some("node.example:30001")),
            (
                "NodePort",
                json!([]),
                Some("own.example:8443"),
                Some("own.example:8443"),
            ),
        ] {
            assert_eq!(address(kind, ingress, given).as_deref(), expected);
        }
    }
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{now, opens_whole, text};

    use super::*;

    #[test]
    fn the_authority_still_issues_and_a_later_one_is_refused() {
        let mut secret: Secret = opens_whole(&text("install/ignition-ca.json"));
        let server = Identity::server("ignition", vec!["192.0.2.10".to_owned()]);
        tls(&authority_in(&secret)
            .unwrap()
            .issue(&server, now())
            .unwrap())
        .unwrap();
        (secret.data.as_mut().unwrap()).insert("format".into(), ByteString("1000".into()));
        assert!(authority_in(&secret).is_err());
    }
}
