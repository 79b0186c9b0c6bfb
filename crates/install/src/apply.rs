//! Applies an installation's parts, in an order that never gives a cluster two operators.

use std::{fmt, time::Duration};

use anyhow::{Context as _, Result, ensure};
use hostel_api::load_balancer::with_aws_defaults;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    Controller, definitions, ignition,
    live::{Change, Installation, is_ours},
    parts::{self, Action, MONITORING_GROUP, Part},
    rollout,
    settings::{ServiceType, Settings},
    shards::{self, Operator},
};

/// Annotation on the Deployment with the flags that it was installed with.
const SETTINGS: &str = "hostel.dev/install-settings";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Installed {
    namespace: String,
    image: Option<String>,
    controllers: Vec<Controller>,
    ignition_endpoint: Option<String>,
    changes: Vec<Change>,
    /// CRDs that are another project's, or a later release's.
    left_alone: Vec<String>,
}

impl Installation {
    /// `reset` forgets the settings of earlier runs. `wait` is how long each operator's pods may take.
    pub async fn install(
        &self,
        given: Settings,
        credentials: Option<String>,
        reset: bool,
        wait: Option<Duration>,
    ) -> Result<Installed> {
        let (cluster, namespace) = (&self.cluster, &self.namespace);
        let stored = self.deployment.as_ref().filter(|_| !reset);
        let mut settings =
            match stored.and_then(|deployment| deployment.annotations().get(SETTINGS)) {
                Some(stored) => given.over(stored).context(
                    "the flags of the last run cannot be read; give them all, with --reset",
                )?,
                None => given,
            };
        settings.check()?;
        if settings.oidc_bucket.is_some() && settings.service_type() == ServiceType::LoadBalancer {
            let live = cluster.get::<Service>(namespace, ignition::SERVICE).await?;
            let chosen = settings.ignition_service_annotation.drain(..).collect();
            settings
                .ignition_service_annotation
                .extend(with_aws_defaults(
                    chosen,
                    live.as_ref().map(ResourceExt::annotations),
                ));
        }
        let options = &settings.operator;
        let neighbours = definitions::survey(cluster, options).await?;
        if neighbours.hypershift && options.runs(Controller::Tuning) {
            (self.say)(
            "HyperShift tunes nodes too, except in clusters that disable the capability NodeTuning".to_owned(),
        );
        }

        let mut parts = parts::all(&settings, namespace, credentials.as_deref())?;
        if let Some(deployment) = parts.iter_mut().find(|part| part.kind.kind == "Deployment") {
            let annotations = deployment.object.annotations_mut();
            annotations.insert(SETTINGS.to_owned(), settings.stored()?);
        }
        let own_namespace = parts::namespace(namespace)?;
        // A namespace that was there before keeps its labels.
        if self.get(&own_namespace).await?.as_ref().is_none_or(is_ours) {
            parts.insert(0, own_namespace);
        }
        let mut found = Vec::new();
        for part in &parts {
            found.push(check(self, part).await?);
        }

        let left_alone = definitions::install(cluster, options, neighbours).await?;
        // No cluster may have two operators: shards go before the first operator takes their clusters
        // back, and come only after it has let them go.
        let mut changes = shards::remove_others(self, &settings.shards).await?;
        let mut operators = Operator::all(&settings);
        for (part, live) in parts.iter().zip(found) {
            changes.extend(match part.action {
                Action::Apply => self.apply(part, live.as_ref()).await?,
                Action::Delete => self.delete(part).await?,
                Action::Keep => None,
            });
            if part.kind.kind == "Deployment"
                && let Some((operator, limit)) = operators.next().zip(wait)
            {
                rollout::wait(self, operator, limit).await?;
            }
        }
        let service = cluster.get::<Service>(namespace, ignition::SERVICE).await?;
        Ok(Installed {
            namespace: namespace.clone(),
            image: options.image.clone(),
            controllers: options.chosen().collect(),
            ignition_endpoint: service.and_then(|it| ignition::published_address(options, &it)),
            changes,
            left_alone,
        })
    }
}

/// Finds what would stop `part` from being applied, before anything is. Returns the object as it is.
async fn check(
    installation: &Installation,
    part: &Part,
) -> Result<Option<kube::api::DynamicObject>> {
    if part.action != Action::Apply {
        return Ok(None);
    }
    let (kind, name) = (
        &part.kind.kind,
        hostel_reconcile::ObjectKey::of(&part.object),
    );
    if part.kind.group == MONITORING_GROUP {
        let definition = format!("{}.{MONITORING_GROUP}", part.kind.plural);
        let found = installation
            .cluster
            .get::<definitions::Crd>("", &definition)
            .await?;
        ensure!(
            found.is_some(),
            "this cluster has no kind {kind}; install the Prometheus Operator, or leave out --service-monitor and --alerts"
        );
    }
    if part.kind.kind == "ValidatingAdmissionPolicy" {
        let client = installation.cluster.client();
        let served = client.list_api_group_resources(&part.kind.api_version);
        let served = hostel_reconcile::within_limit(served).await?;
        ensure!(
            served.resources.iter().any(|it| it.kind == *kind),
            "this cluster has no kind {kind}; hostel needs Kubernetes 1.30 or later"
        );
    }
    let live = installation.get(part).await?;
    if let Some(live) = &live {
        ensure!(
            is_ours(live),
            "{kind} {name} exists, and hostel did not make it; remove it first"
        );
        ensure!(
            live.metadata.deletion_timestamp.is_none(),
            "{kind} {name} is being deleted; try again when it is gone"
        );
    }
    Ok(live)
}

impl fmt::Display for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes
            .iter()
            .try_for_each(|change| writeln!(f, "{change}"))?;
        for name in &self.left_alone {
            writeln!(f, "Left alone: CustomResourceDefinition {name}")?;
        }
        let image = self.image.as_deref().unwrap_or_default();
        writeln!(
            f,
            "hostel is installed in namespace {}, from {image}",
            self.namespace
        )?;
        match &self.ignition_endpoint {
            Some(endpoint) => writeln!(f, "Machines boot from {endpoint}"),
            None if self.controllers.contains(&Controller::Ignition) => writeln!(
                f,
                "No machine can boot until Service {} has a load balancer; if none comes, install with --node-address",
                ignition::SERVICE
            ),
            None => Ok(()),
        }
    }
}
