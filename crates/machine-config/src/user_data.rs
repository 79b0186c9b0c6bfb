//! User data: the small Ignition configuration that tells a machine where its payload is.

use std::fmt;

use base64::{Engine, engine::general_purpose::STANDARD};
use ignition_config::v3_3 as spec;

use crate::{
    error::{Error, Result},
    fields::typed,
    ignition::{self, Budget},
    limits::MAX_SOURCE_BYTES,
    proxy::Proxy,
};

const AUTHORIZATION: &str = "Authorization";
const NODE_POOL: &str = "NodePool";
const REVISION: &str = "TargetConfigVersionHash";

#[derive(Clone, Default, PartialEq, Eq)]
pub struct UserData {
    /// The Ignition server's `host:port`.
    pub endpoint: String,
    /// The only authority that the server's certificate may come from.
    pub ca_pem: String,
    pub token: String,
    /// `namespace/name`.
    pub node_pool: String,
    pub revision: String,
    pub proxy: Proxy,
}

impl fmt::Debug for UserData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserData")
            .field("endpoint", &self.endpoint)
            .field("node_pool", &self.node_pool)
            .field("revision", &self.revision)
            .finish_non_exhaustive()
    }
}

pub(crate) fn authorization(token: &str) -> String {
    format!("Bearer {}", STANDARD.encode(token))
}

impl UserData {
    pub fn url(&self) -> String {
        format!("https://{}/ignition", self.endpoint)
    }

    /// What a request for the payload must carry.
    pub fn headers(&self) -> [(&'static str, String); 3] {
        [
            (AUTHORIZATION, authorization(&self.token)),
            (NODE_POOL, self.node_pool.clone()),
            (REVISION, self.revision.clone()),
        ]
    }

    pub fn to_json(&self) -> Vec<u8> {
        let header = |(name, value): (&str, _)| spec::HttpHeadersItem {
            name: name.to_owned(),
            value: Some(value),
        };
        let payload = spec::Resource {
            source: Some(self.url()),
            http_headers: Some(self.headers().map(header).into()),
            compression: None,
            verification: None,
        };
        let authorities = vec![ignition::inline(self.ca_pem.as_bytes())];
        let tls = spec::SecurityTls {
            certificate_authorities: Some(authorities),
        };
        let ignition = spec::Ignition {
            // These fields are the same in 3.2, which older machine images understand too.
            version: Some("3.2.0".to_owned()),
            config: Some(spec::IgnitionConfig {
                merge: Some(vec![payload]),
                replace: None,
            }),
            security: Some(spec::Security { tls: Some(tls) }),
            proxy: Some(spec::Proxy {
                http_proxy: self.proxy.http_proxy.clone(),
                https_proxy: self.proxy.https_proxy.clone(),
                no_proxy: Some(self.proxy.no_proxy.iter().cloned().map(Some).collect()),
            }),
            timeouts: None,
        };
        ignition::to_json(&spec::Config::new(ignition), &Default::default())
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        if json.len() > MAX_SOURCE_BYTES {
            return Err(Error::at("user data", "is larger than 1 MiB"));
        }
        let value = serde_json::from_slice(json).map_err(|error| Error::at("user data", error))?;
        let spec::Config { ignition, .. } = typed(value, "user data")?;
        let lacks = |what: &str| Error::at("user data", format!("lacks {what}"));

        let payload = ignition
            .config
            .and_then(|config| config.merge?.into_iter().next());
        let payload = payload.ok_or_else(|| lacks("ignition.config.merge"))?;
        let endpoint = (payload.source.as_deref())
            .and_then(|url| url.strip_prefix("https://")?.strip_suffix("/ignition"))
            .ok_or_else(|| lacks("a source of the form https://HOST/ignition"))?;
        let header = |name: &str| {
            let mut headers = payload.http_headers.iter().flatten();
            let found = headers.find(|header| header.name.eq_ignore_ascii_case(name));
            found
                .and_then(|h| h.value.clone())
                .ok_or_else(|| lacks(&format!("the {name} header")))
        };
        let token = (header(AUTHORIZATION)?.strip_prefix("Bearer "))
            .and_then(|encoded| String::from_utf8(STANDARD.decode(encoded).ok()?).ok())
            .ok_or_else(|| lacks("a bearer token in base64"))?;

        let authority = (ignition.security)
            .and_then(|security| security.tls?.certificate_authorities?.into_iter().next())
            .ok_or_else(|| lacks("a certificate authority"))?;
        let mut budget = Budget::new(MAX_SOURCE_BYTES);
        let ca = ignition::decode(&authority, "user data's certificate authority", &mut budget)?;

        let proxy = ignition.proxy.map(|proxy| Proxy {
            http_proxy: proxy.http_proxy,
            https_proxy: proxy.https_proxy,
            no_proxy: proxy.no_proxy.into_iter().flatten().flatten().collect(),
        });
        Ok(Self {
            endpoint: endpoint.to_owned(),
            ca_pem: String::from_utf8_lossy(&ca).into_owned(),
            token,
            node_pool: header(NODE_POOL)?,
            revision: header(REVISION)?,
            proxy: proxy.unwrap_or_default(),
        })
    }
}
