//! InstaScale's ConfigMap and Secret.

use anyhow::{Context as _, Result, bail};
use hostel_reconcile::Connection;
use hostel_scaler::backend::{machine_set::Strategy, ocm::Credentials};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

const CONFIG_MAP: &str = "instascale-config";
const SECRET: &str = "instascale-ocm-secret";
const DEFAULT_MAX_NODES: u32 = 3;
const MOST_NODES: u32 = 10_000;

#[derive(Debug, PartialEq)]
pub struct Config {
    pub max_nodes: u32,
    pub strategy: Strategy,
}

impl Config {
    pub async fn read(cluster: &Connection, namespace: &str) -> Result<Self> {
        let Some(map) = cluster.get(namespace, CONFIG_MAP).await? else {
            bail!(
                "there is no ConfigMap {namespace}/{CONFIG_MAP}; make it with `kubectl create configmap \
                 {CONFIG_MAP} -n {namespace} --from-literal maxScaleoutAllowed=10`, or see --configs-namespace"
            );
        };
        Self::parse(&map).with_context(|| format!("ConfigMap {namespace}/{CONFIG_MAP}"))
    }

    pub fn parse(map: &ConfigMap) -> Result<Self> {
        let value = |key| Some(map.data.as_ref()?.get(key)?.trim());
        let max_nodes = match value("maxScaleoutAllowed") {
            None => DEFAULT_MAX_NODES,
            Some(text) => {
                (text.parse().ok().filter(|nodes| *nodes <= MOST_NODES)).with_context(|| {
                    format!("maxScaleoutAllowed is {text:?}; write a number from 0 to {MOST_NODES}")
                })?
            }
        };
        let strategy = match value("machineSetsStrategy")
            .map(str::to_lowercase)
            .as_deref()
        {
            None | Some("" | "reuse") => Strategy::Reuse,
            Some("duplicate") => Strategy::Duplicate,
            Some(text) => bail!("machineSetsStrategy is {text:?}; write reuse or duplicate"),
        };
        Ok(Self {
            max_nodes,
            strategy,
        })
    }
}

/// `None` if there is no Secret.
pub async fn ocm_credentials(cluster: &Connection, namespace: &str) -> Result<Option<Credentials>> {
    let secret = cluster.get(namespace, SECRET).await?;
    let parsed = secret.map(|secret| {
        credentials(&secret).with_context(|| {
            format!(
                "Secret {namespace}/{SECRET} needs the key token, or client-id and client-secret, \
                 each one line of text; without the Secret, MachineSets are used"
            )
        })
    });
    parsed.transpose()
}

pub fn credentials(secret: &Secret) -> Option<Credentials> {
    let value = |key| {
        let text = str::from_utf8(&secret.data.as_ref()?.get(key)?.0)
            .ok()?
            .trim();
        (!text.is_empty() && !text.contains(char::is_control)).then(|| text.to_owned())
    };
    match (value("client-id"), value("client-secret")) {
        (Some(id), Some(secret)) => Some(Credentials::ServiceAccount { id, secret }),
        _ => value("token").map(Credentials::Token),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(data: Value) -> Result<(u32, Strategy), String> {
        let config = Config::parse(&serde_json::from_value(json!({"data": data})).unwrap());
        (config.map(|config| (config.max_nodes, config.strategy)))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn settings_have_instascale_s_defaults_and_mistakes_are_named() {
        assert_eq!(config(Value::Null), Ok((3, Strategy::Reuse)));
        let both = json!({"maxScaleoutAllowed": "15\n", "machineSetsStrategy": "DUPLICATE"});
        assert_eq!(config(both), Ok((15, Strategy::Duplicate)));
        for (key, value) in [
            ("maxScaleoutAllowed", "-1"),
            ("maxScaleoutAllowed", "10001"),
            ("machineSetsStrategy", "copy"),
        ] {
            assert!(config(json!({key: value})).unwrap_err().starts_with(key));
        }
    }

    #[test]
    fn a_token_is_trimmed_and_an_empty_one_is_none() {
        let read = |data| credentials(&serde_json::from_value(json!({"data": data})).unwrap());
        assert_eq!(
            read(json!({"token": "YQo="})),
            Some(Credentials::Token("a".into()))
        );
        assert_eq!(read(json!({"token": "Cg=="})), None);
        assert_eq!(read(json!({"client-id": "YQ=="})), None);
        let account = Credentials::ServiceAccount {
            id: "a".into(),
            secret: "b".into(),
        };
        assert_eq!(
            read(json!({"client-id": "YQ==", "client-secret": "Yg=="})),
            Some(account)
        );
    }
}
