//! The cluster's HTTP proxy.

use std::collections::BTreeMap;

use hostel_api::node_spec::NodeSpec;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    error::{Error, Result},
    system::is_default,
};

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Proxy {
    #[serde(skip_serializing_if = "is_default")]
    pub http_proxy: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub https_proxy: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub no_proxy: Vec<String>,
}

/// A proxy's URL may hold a password.
impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Proxy")
            .field("no_proxy", &self.no_proxy)
            .finish_non_exhaustive()
    }
}

impl Proxy {
    fn is_set(&self) -> bool {
        self.http_proxy.is_some() || self.https_proxy.is_some()
    }

    /// The same settings, checked and in their one spelling.
    pub(crate) fn normalised(&self) -> Result<Self> {
        let url = |field: &str, given: &Option<String>| {
            let Some(text) = given.as_deref().map(str::trim).filter(|t| !t.is_empty()) else {
                return Ok(None);
            };
            let is_web = Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
            if is_web && !text.contains(char::is_control) {
                Ok(Some(text.to_owned()))
            } else {
                Err(Error::at(
                    format!("proxy.{field}"),
                    "must be an http:// or https:// URL",
                ))
            }
        };
        let hosts = self
            .no_proxy
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::trim);
        let mut no_proxy: Vec<_> = hosts.filter(|h| !h.is_empty()).map(str::to_owned).collect();
        if no_proxy.iter().any(|host| host.contains(char::is_control)) {
            return Err(Error::at(
                "proxy.noProxy",
                "must not contain control characters",
            ));
        }
        no_proxy.sort();
        no_proxy.dedup();
        let proxy = Self {
            http_proxy: url("httpProxy", &self.http_proxy)?,
            https_proxy: url("httpsProxy", &self.https_proxy)?,
            no_proxy,
        };
        Ok(if proxy.is_set() {
            proxy
        } else {
            Self::default()
        })
    }

    /// The variables for a node's programs. Traffic within the cluster never takes the proxy.
    pub(crate) fn environment(&self, node: &NodeSpec) -> BTreeMap<String, String> {
        if !self.is_set() {
            return BTreeMap::new();
        }
        let mut direct = self.no_proxy.clone();
        direct.extend(["localhost", "127.0.0.1", ".svc"].map(str::to_owned));
        direct.push(format!(".{}", node.cluster_domain));
        direct.extend([node.pod_cidr.clone(), node.service_cidr.clone()]);
        let api_server = Url::parse(&node.api_server).ok();
        direct.extend(
            api_server
                .as_ref()
                .and_then(Url::host_str)
                .map(str::to_owned),
        );
        let variables = [
            ("HTTP_PROXY", self.http_proxy.clone()),
            ("HTTPS_PROXY", self.https_proxy.clone()),
            ("NO_PROXY", Some(direct.join(","))),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect()
    }
}
