//! Finding the logs of one hosted cluster, on either runtime.

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{capi::Machine, hosted_cluster::HostedCluster};
use hostel_control_plane::Role;
use hostel_local::{home::Home, runtime, supervisor};
use hostel_reconcile::{Connection, Filter, ObjectKey, plane_of};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{Api, ResourceExt};

use crate::logs::Source;

pub const AUDIT: &str = "audit";

pub struct PlaneLogs<'a> {
    management: &'a Connection,
    cluster: &'a HostedCluster,
    name: String,
    home: Option<Home>,
}

/// `None` if the home has no log of that unit.
fn unit_log(home: &Home, unit: &str) -> Option<Source> {
    let path = Some(supervisor::log_path(home, unit)).filter(|it| it.exists())?;
    Some(Source::Files(vec![path.with_extension("log.1"), path]))
}

impl<'a> PlaneLogs<'a> {
    /// `home` is set if `management` runs its control planes as processes of this machine.
    pub async fn of(
        management: &'a Connection,
        cluster: &'a HostedCluster,
        home: Option<Home>,
    ) -> Result<Self> {
        // The name of a refused cluster leads to the one that has its namespace.
        let key = ObjectKey::of(cluster);
        let namespace = management.get::<Namespace>("", &plane_of(&key)).await?;
        ensure!(
            namespace.is_some_and(|it| hostel_control_plane::store::belongs_to(&it, cluster)),
            "cluster {key} has no control plane; `hostel status` shows what it waits for"
        );
        Ok(Self {
            management,
            cluster,
            name: plane_of(&key),
            home,
        })
    }

    /// The logs of `what`, each with its name: [`AUDIT`], a component, a Machine, or with `None` every component.
    pub async fn sources(&self, what: Option<&str>) -> Result<Vec<(String, Source)>> {
        let named = |what: &str| Role::ALL.into_iter().find(|role| role.to_string() == what);
        match what {
            None => self.components(&Role::ALL, false).await,
            Some(AUDIT) => self.components(&[Role::ApiServer], true).await,
            Some(what) => match named(what) {
                Some(role) => self.components(&[role], false).await,
                None => Ok(vec![(what.to_owned(), self.machine(what).await?)]),
            },
        }
    }

    async fn components(&self, roles: &[Role], is_audit: bool) -> Result<Vec<(String, Source)>> {
        if let Some(home) = &self.home {
            let log = |role: &Role| match is_audit {
                true => Some(Source::audit_files(&runtime::audit_log(home, &self.name))),
                false => unit_log(home, &runtime::unit_name(&self.name, *role)),
            };
            return Ok(roles
                .iter()
                .filter_map(|role| Some((role.to_string(), log(role)?)))
                .collect());
        }
        let roles = Vec::from_iter(roles.iter().map(Role::to_string)).join(",");
        let filter =
            Filter::labels(format!("hostel.dev/component in ({roles})")).in_namespace(&self.name);
        let pods = Api::<Pod>::namespaced(self.management.client().clone(), &self.name);
        let source = |name: String| {
            (
                name.clone(),
                Source::Pod {
                    pods: pods.clone(),
                    name,
                    is_audit,
                },
            )
        };
        Ok(self
            .management
            .list::<Pod>(filter)
            .await?
            .iter()
            .map(|pod| source(pod.name_any()))
            .collect())
    }

    async fn machine(&self, name: &str) -> Result<Source> {
        let Some(machine) = self.management.get::<Machine>(&self.name, name).await? else {
            let components = Role::ALL.map(|role| role.to_string()).join(", ");
            bail!(
                "{name:?} is neither a Machine of the cluster, which `hostel status` lists, nor one of {AUDIT}, {components}"
            );
        };
        // This one is there even if the node never joined.
        if let Some(log) = self
            .home
            .as_ref()
            .and_then(|home| unit_log(home, &format!("node.{}.{name}", self.name)))
        {
            return Ok(log);
        }
        let node = machine.node_name().with_context(|| {
            format!("Machine {name} has no Node, so its log is only on its console and in its journal; `hostel status` shows what it waits for")
        })?;
        if machine
            .spec
            .provider_id
            .as_ref()
            .is_some_and(|id| id.starts_with("simulated:"))
        {
            bail!("Machine {name} is simulated, and has no log");
        }
        let cluster = crate::connect(self.management, self.cluster).await?;
        let cluster = cluster.context("the cluster sleeps, or has no kubeconfig yet")?;
        Ok(Source::Node {
            cluster,
            name: node.to_owned(),
        })
    }
}
