//! What commands share: the home, the programs, and the choice of management cluster.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use hostel_api::{hosted_cluster::HostedCluster, keys};
use hostel_local::{
    home::Home,
    supervisor::{self, Supervisor},
};
use hostel_packages::Toolchain;
use hostel_reconcile::Connection;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Config, Resource,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::output;

const CONTACT_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    /// The command says which cluster it chose.
    Change,
}

pub struct Context {
    kubeconfig: Option<PathBuf>,
}

/// The cluster that a command names.
pub async fn find_cluster(
    management: &Connection,
    namespace: &str,
    name: &str,
) -> Result<HostedCluster> {
    let found = management.get(namespace, name).await?;
    found.with_context(|| {
        format!("there is no cluster {namespace}/{name}; `hostel status` lists them")
    })
}

impl Context {
    pub fn new(kubeconfig: Option<PathBuf>) -> Self {
        Self { kubeconfig }
    }

    pub fn home(&self) -> Result<Home> {
        Ok(Home::from_env()?)
    }

    pub fn toolchain(&self) -> Result<Toolchain> {
        Ok(Toolchain::from_env()?.with_progress(true))
    }

    /// Connects to the management cluster, having checked that it is one.
    pub async fn management(&self, intent: Intent) -> Result<Connection> {
        let (connection, name) = self.connect().await?;
        let api = HostedCluster::api_version(&());
        let answer = tokio::time::timeout(
            CONTACT_LIMIT,
            connection.client().list_api_group_resources(&api),
        )
        .await;
        match answer.map_err(|_| anyhow!("{name} does not answer"))? {
            Ok(_) => {}
            Err(kube::Error::Api(status)) if status.code == 404 => {
                bail!(self.not_management(&connection, &name).await)
            }
            Err(kube::Error::Api(status)) => bail!("{name} refuses us: {}", status.message),
            Err(error) => {
                return Err(error).context(format!(
                    "cannot reach {name} (`hostel up` starts the local one)"
                ));
            }
        }
        if intent == Intent::Change {
            output::note(format_args!("Using {name}"));
        }
        Ok(connection)
    }

    /// Also returns how to name the cluster. It may not be up yet.
    pub async fn connect(&self) -> Result<(Connection, String)> {
        let (mut config, origin) = self.choose().await?;
        let host = config.cluster_url.host().unwrap_or_default();
        if host == "localhost"
            || host
                .parse::<std::net::IpAddr>()
                .is_ok_and(|address| address.is_loopback())
        {
            config.proxy_url = None;
        }
        let name = format!(
            "the cluster at {} ({origin})",
            config.cluster_url.to_string().trim_end_matches('/')
        );
        Ok((
            Connection::from_config(config).with_context(|| format!("cannot use {name}"))?,
            name,
        ))
    }

    async fn choose(&self) -> Result<(Config, String)> {
        let load = async |read: Result<Kubeconfig, _>, origin: String| {
            // A parser's error quotes the file, which holds keys.
            let kubeconfig = read.map_err(|error| match error {
                kube::config::KubeconfigError::Parse(_) => {
                    anyhow!("{origin}: this is not a kubeconfig")
                }
                error => anyhow::Error::from(error).context(origin.clone()),
            })?;
            let config =
                Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            Ok((config.with_context(|| origin.clone())?, origin))
        };
        if let Some(path) = &self.kubeconfig {
            return load(
                Kubeconfig::read_from(path),
                format!("--kubeconfig {}", path.display()),
            )
            .await;
        }
        if let Some(paths) = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()) {
            return load(
                Kubeconfig::read(),
                format!("KUBECONFIG={}", paths.to_string_lossy()),
            )
            .await;
        }
        if let Ok(home) = self.home()
            && home.kubeconfig().exists()
            // Its processes go on serving when their supervisor is killed.
            && (Supervisor::connect(&home).await?.is_some() || !supervisor::running_units(&home).is_empty())
        {
            return load(
                Kubeconfig::read_from(home.kubeconfig()),
                "the local management plane".to_owned(),
            )
            .await;
        }
        let config = Config::infer().await.map_err(|_| {
            anyhow!("no management cluster found; start one with `hostel up`, or name one with --kubeconfig or KUBECONFIG")
        })?;
        let origin = match config.auth_info.token_file {
            Some(_) if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                "this pod's service account"
            }
            _ => "the default kubeconfig",
        };
        Ok((config, origin.to_owned()))
    }

    async fn not_management(&self, connection: &Connection, name: &str) -> String {
        let hosted = matches!(
            connection
                .get::<Namespace>("", keys::SYSTEM_NAMESPACE)
                .await,
            Ok(Some(_))
        );
        let what = if hosted {
            "is a hosted cluster, not the management cluster"
        } else {
            "has no HostedCluster API"
        };
        match self
            .home()
            .ok()
            .map(|home| home.kubeconfig())
            .filter(|path| path.exists())
        {
            Some(local) => format!(
                "{name} {what}; add --kubeconfig {}, or unset KUBECONFIG",
                local.display()
            ),
            None => format!(
                "{name} {what}; name the management cluster with --kubeconfig, or start one with `hostel up`"
            ),
        }
    }
}
