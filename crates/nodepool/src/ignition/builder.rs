//! Renders each token's payload ahead of the first request, and says on its Secret how that went.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_api::{hosted_cluster::HostedCluster, keys, node_pool::NodePool};
use hostel_machine_config::{ClusterFacts, NodeConfig, render};
use hostel_packages::Installed;
use hostel_reconcile::{Next, ObjectKey};
use serde_json::json;

use super::{
    Server,
    catalog::{Entry, Installation, Rendered},
    facts::{self, Obstacle},
    metrics::METRICS,
};
use crate::config::{PULL_SECRET_KEY, TRUST_BUNDLE_KEY};
use crate::tokens::{self, Report, Token};

const CLUSTER_CA_KEY: &str = "ca.crt";
const PROGRAMS_POLL: Duration = Duration::from_secs(1);

enum Failure {
    /// Lasts until an input changes, so it is reported and not retried.
    Obstacle(Obstacle),
    /// Retried, and never reported: its text may differ each time.
    Request(hostel_reconcile::Error),
}

impl From<Obstacle> for Failure {
    fn from(obstacle: Obstacle) -> Self {
        Self::Obstacle(obstacle)
    }
}

impl From<hostel_reconcile::Error> for Failure {
    fn from(error: hostel_reconcile::Error) -> Self {
        Self::Request(error)
    }
}

fn invalid(problem: impl ToString) -> Obstacle {
    Obstacle::InvalidConfig(problem.to_string())
}

impl Server {
    pub(super) async fn reconcile(&self, key: ObjectKey) -> hostel_reconcile::Result<Next> {
        let Some(entry) = self.catalog.get(&key) else {
            return Ok(Next::Idle);
        };
        let Some((pool, cluster)) = self.owners(&entry.token) else {
            return Ok(Next::Idle);
        };
        let installation = self.installation(&entry.token, &pool, &cluster);
        let programs = (installation.iter().flatten())
            .find_map(|it| serde_json::from_slice::<Installed>(&it.software.index).ok())
            .map(|it| it.programs.digest());
        let (built, next) = match installation {
            Ok(installation) => (self.build(&entry, &cluster, installation).await, Next::Idle),
            Err(obstacle) => (Err(obstacle.into()), Next::After(PROGRAMS_POLL)),
        };
        let (reason, message) = match built {
            Ok(()) => ("AsExpected", "The payload is ready".to_owned()),
            Err(Failure::Obstacle(Obstacle::ClusterNotReady(message))) => {
                ("ClusterNotReady", message)
            }
            Err(Failure::Obstacle(Obstacle::InvalidConfig(message))) => ("InvalidConfig", message),
            // Or a restart would write every token and every pool twice.
            Err(Failure::Obstacle(Obstacle::FetchingPrograms(_)))
                if entry.token.report.is_some() =>
            {
                return Ok(next);
            }
            Err(Failure::Obstacle(Obstacle::FetchingPrograms(version))) => (
                "ClusterNotReady",
                format!("fetching the node programs of Kubernetes {version}"),
            ),
            Err(Failure::Request(error)) => return Err(error),
        };
        let reason = reason.to_owned();
        match self
            .report(&key, Report { reason, message }, programs)
            .await
        {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(next),
        }
    }

    fn installation(
        &self,
        token: &Token,
        pool: &NodePool,
        cluster: &HostedCluster,
    ) -> Result<Option<Installation>, Obstacle> {
        let Some(software) = self
            .binaries
            .software(pool, token.packed.kubernetes_version)?
        else {
            return Ok(None);
        };
        let endpoint = cluster
            .status
            .as_ref()
            .and_then(|status| status.ignition_endpoint.clone());
        let endpoint = endpoint.ok_or_else(|| {
            Obstacle::ClusterNotReady("the HostedCluster has no status.ignitionEndpoint yet".into())
        })?;
        Ok(Some(Installation { software, endpoint }))
    }

    async fn build(
        &self,
        entry: &Entry,
        cluster: &HostedCluster,
        installation: Option<Installation>,
    ) -> Result<(), Failure> {
        let unpacked = entry.state.lock().revision.clone();
        let revision = match unpacked {
            Some(revision) => revision,
            None => Arc::new(entry.token.revision_inputs().map_err(invalid)?),
        };
        entry.state.lock().revision = Some(Arc::clone(&revision));

        let facts = self.gather(&entry.token, cluster, &revision.config).await?;
        if entry
            .state
            .lock()
            .rendered
            .as_ref()
            .is_some_and(|rendered| rendered.is_from(&facts, installation.as_ref()))
        {
            return Ok(());
        }
        let began = Instant::now();
        let payload = render(&revision.config, &facts).map_err(invalid)?;
        METRICS.rendering.observe(began.elapsed().as_secs_f64());
        entry.state.lock().rendered = Some(Arc::new(Rendered::new(facts, installation, payload)));
        Ok(())
    }

    async fn gather(
        &self,
        token: &Token,
        cluster: &HostedCluster,
        config: &NodeConfig,
    ) -> Result<ClusterFacts, Failure> {
        let cluster_ca = self
            .config_text(
                &token.namespace,
                keys::CLUSTER_CA_CONFIG_MAP,
                CLUSTER_CA_KEY,
            )
            .await?;
        let cluster_ca = cluster_ca.ok_or_else(|| {
            Obstacle::ClusterNotReady(format!(
                "the control plane has no ConfigMap {} yet",
                keys::CLUSTER_CA_CONFIG_MAP
            ))
        })?;
        let mut facts = ClusterFacts {
            node: facts::node_spec(token, cluster, &cluster_ca)?,
            pull_secret: None,
            trust_bundle: None,
        };

        // The names are the revision's, so an older token never gets a newer configuration's.
        let namespace = &token.pool.namespace;
        let missing = |kind, name, key| {
            invalid(format!(
                "{kind} {namespace}/{name} is missing or has no key {key}"
            ))
        };
        if let Some(name) = config.pull_secret_name() {
            let secret = self.secrets.get(namespace, name).await?;
            let contents = secret
                .and_then(|secret| Some(secret.data.as_ref()?.get(PULL_SECRET_KEY)?.0.clone()));
            facts.pull_secret =
                Some(contents.ok_or_else(|| missing("pull Secret", name, PULL_SECRET_KEY))?);
        }
        if let Some(name) = config.trust_bundle_name() {
            let text = self.config_text(namespace, name, TRUST_BUNDLE_KEY).await?;
            let text =
                text.ok_or_else(|| missing("trust bundle ConfigMap", name, TRUST_BUNDLE_KEY))?;
            facts.trust_bundle = Some(text.into_bytes());
        }
        Ok(facts)
    }

    async fn config_text(
        &self,
        namespace: &str,
        name: &str,
        key: &str,
    ) -> hostel_reconcile::Result<Option<String>> {
        let config_map = self.config_maps.get(namespace, name).await?;
        Ok(config_map.and_then(|config_map| config_map.data.as_ref()?.get(key).cloned()))
    }

    /// Writes only what differs: every write brings the Secret back to this controller.
    async fn report(
        &self,
        key: &ObjectKey,
        report: Report,
        programs: Option<String>,
    ) -> hostel_reconcile::Result<()> {
        let Some((secret, entry)) = self.tokens.find(key).zip(self.catalog.get(key)) else {
            return Ok(());
        };
        let mut patch = serde_json::Map::new();
        if entry.token.report.as_ref() != Some(&report) {
            let [reason, message] =
                [report.reason, report.message].map(|text| BASE64_STANDARD.encode(text));
            patch.insert(
                "data".into(),
                json!({tokens::REASON: reason, tokens::MESSAGE: message}),
            );
        }
        let mut notes = serde_json::Map::new();
        if entry.state.lock().fetched && !entry.token.reached {
            notes.insert(tokens::REACHED.into(), "True".into());
        }
        if programs.is_some() && programs != entry.token.programs {
            notes.insert(keys::PROGRAMS.into(), programs.into());
        }
        if !notes.is_empty() {
            patch.insert("metadata".into(), json!({"annotations": notes}));
        }
        if !patch.is_empty() {
            self.management.patch(&*secret, patch.into()).await?;
        }
        Ok(())
    }
}
