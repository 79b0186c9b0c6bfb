//! `hostel logs`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{capi::Machine, hosted_cluster::HostedCluster};
use hostel_control_plane::Role;
use hostel_fleet::logs::{Extent, Source};
use hostel_local::{home::Home, runtime, supervisor};
use hostel_reconcile::{Connection, Filter, Guests, ObjectKey, one_line, plane_of};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    context::{Context, Intent, find_cluster},
    local_plane::LocalPlane,
};

const AUDIT: &str = "audit";

/// Print the log of a hosted cluster's component or machine, or its audit log
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel logs --name demo                   # the last lines of every component
  hostel logs --name demo kube-apiserver -f
  hostel logs --name demo audit --tail 100
  hostel logs --name demo demo-3f1c9-a07b2  # a machine")]
pub struct Args {
    /// `audit`, a component such as `etcd`, or a Machine [default: every component]
    #[arg(value_name = "COMPONENT|MACHINE")]
    what: Option<String>,
    /// The cluster
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// Go on printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines before the end [default: all of one log, 10 of every component]
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
}

struct Plane<'a> {
    management: &'a Connection,
    cluster: HostedCluster,
    name: String,
    /// Set if its components are processes of this machine.
    home: Option<Home>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Read).await?;
    let cluster = find_cluster(&management, &args.namespace, &args.name).await?;
    // The name of a refused cluster leads to the one that has its namespace.
    let key = ObjectKey::of(&cluster);
    let namespace = management
        .get::<k8s_openapi::api::core::v1::Namespace>("", &plane_of(&key))
        .await?;
    ensure!(
        namespace.is_some_and(|it| hostel_control_plane::store::belongs_to(&it, &cluster)),
        "cluster {key} has no control plane; `hostel status` shows what it waits for"
    );
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|it| it.home);
    let plane = Plane {
        management: &management,
        cluster,
        name: plane_of(&key),
        home,
    };
    let named = |what: &str| Role::ALL.into_iter().find(|role| role.to_string() == what);
    let sources = match args.what.as_deref() {
        None => plane.components(&Role::ALL, false).await?,
        Some(AUDIT) => plane.components(&[Role::ApiServer], true).await?,
        Some(what) => match named(what) {
            Some(role) => plane.components(&[role], false).await?,
            None => vec![(what.to_owned(), plane.machine(what).await?)],
        },
    };
    ensure!(
        !sources.is_empty(),
        "there is no such log yet; for a local cluster, set HOSTEL_HOME to its home"
    );
    let extent = Extent {
        tail: args.tail.or(args.what.is_none().then_some(10)),
        follows: args.follow,
    };
    // Audit events stay JSON.
    let has_prefix = sources.len() > 1 && args.what.as_deref() != Some(AUDIT);
    let readings = sources.iter().map(async |(name, source)| {
        let prefix = if has_prefix {
            format!("{name}: ")
        } else {
            String::new()
        };
        // A log holds what the cluster's users chose, which must not steer the terminal.
        source
            .read(extent, &|line| {
                writeln!(io::stdout().lock(), "{prefix}{}", one_line(line))
            })
            .await
    });
    // One pod that has no log yet does not hide the others'.
    let outcome = futures::future::join_all(readings)
        .await
        .into_iter()
        .collect::<Result<()>>();
    match outcome {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) =>
        {
            Err(error)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// `None` if the home has no log of that unit.
fn unit_log(home: &Home, unit: &str) -> Option<Source> {
    let path = Some(supervisor::log_path(home, unit)).filter(|it| it.exists())?;
    Some(Source::Files(vec![path.with_extension("log.1"), path]))
}

impl Plane<'_> {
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
        let kubeconfig = Guests::kubeconfig(&self.management.referenced(), &self.cluster).await?;
        let kubeconfig = kubeconfig.context("the cluster has no kubeconfig yet")?;
        let cluster = Connection::from_kubeconfig(&String::from_utf8_lossy(&kubeconfig))
            .await?
            .untrusted();
        Ok(Source::Node {
            cluster,
            name: node.to_owned(),
        })
    }
}
