//! One archive about a hosted cluster, for a bug report. It reads no Secret, and no user's ConfigMap.

use std::io::Write;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use hostel_api::{
    aws_machine::AWSMachine,
    capacity_policy::CapacityPolicy,
    capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet},
    cluster_policy::ClusterPolicy,
    hosted_cluster::HostedCluster,
    infra::LocalMachine,
    node_pool::NodePool,
};
use hostel_local::{home::Home, management::OPERATOR, supervisor::log_path};
use hostel_reconcile::{Connection, Filter, Guests, Object, ObjectKey, describe, plane_of};
use k8s_openapi::api::core::v1::{Event, Node, PersistentVolumeClaim, Pod, Service};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{PlaneLogs, logs::Source};

const LOG_LINES: usize = 2000;
/// It repeats the manifest, with the values that are left out elsewhere.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Files by name. What could not be read is a file that says why.
#[derive(Default)]
pub struct Dump(Vec<(String, String)>);

/// Takes out passwords in URLs, and what users can pass to programs.
fn redact(value: &mut Value) {
    match value {
        Value::String(text) => {
            if let Some((scheme, rest)) = text.split_once("://")
                && let Some((_, host)) = rest.rsplit_once('@')
            {
                *text = format!("{scheme}://REDACTED@{host}");
            }
        }
        Value::Array(items) => items.iter_mut().for_each(redact),
        Value::Object(fields) => {
            fields.retain(|key, _| ![LAST_APPLIED, "managedFields", "env"].contains(&key.as_str()));
            fields.values_mut().for_each(redact);
        }
        _ => {}
    }
}

impl Dump {
    /// It wakes no sleeping cluster. `home` is set where control planes are processes of this machine.
    pub async fn of(management: &Connection, cluster: &HostedCluster, home: Option<Home>) -> Self {
        let (key, mut dump) = (ObjectKey::of(cluster), Self::default());
        let (own, plane) = (
            || Filter::namespace(&key.namespace),
            || Filter::namespace(plane_of(&key)),
        );
        dump.add(
            "version.txt",
            Ok(format!("hostel {}\n", env!("CARGO_PKG_VERSION"))),
        );
        dump.list("", management, own(), |it: &HostedCluster| {
            it.name_any() == key.name
        })
        .await;
        dump.list("", management, own(), |it: &NodePool| {
            it.spec.cluster_name == key.name
        })
        .await;
        dump.list("", management, own(), |it: &CapacityPolicy| {
            it.spec.cluster_name == key.name
        })
        .await;
        dump.list("", management, own(), |it: &ClusterPolicy| {
            it.spec.selector.matches(cluster.labels())
        })
        .await;
        let pools = management.list::<NodePool>(own()).await.unwrap_or_default();
        let own_pools = Vec::from_iter(
            pools
                .iter()
                .filter(|it| it.spec.cluster_name == key.name)
                .map(|it| ObjectKey::of(it).to_string()),
        );
        let is_about = |event: &Event| {
            let subject = ObjectKey::new(
                &key.namespace,
                event.involved_object.name.as_deref().unwrap_or_default(),
            );
            subject == key || own_pools.contains(&subject.to_string())
        };
        dump.list("", management, own(), is_about).await;
        let logs = match PlaneLogs::of(management, cluster, home.clone()).await {
            Ok(logs) => logs,
            Err(error) => {
                dump.add("plane", Err(error));
                return dump;
            }
        };
        macro_rules! list_all {
            ($($kind:ty),+) => { $(dump.list("plane/", management, plane(), |_: &$kind| true).await;)+ };
        }
        list_all!(
            MachineDeployment,
            MachineSet,
            Machine,
            MachineHealthCheck,
            LocalMachine,
            AWSMachine,
            Pod,
            Service,
            PersistentVolumeClaim,
            Event
        );
        let mut sources = logs.sources(None).await.unwrap_or_default();
        for machine in management
            .list::<Machine>(plane())
            .await
            .unwrap_or_default()
        {
            if !machine.is(hostel_api::capi::condition::READY) {
                sources.extend(
                    logs.sources(Some(&machine.name_any()))
                        .await
                        .unwrap_or_default(),
                );
            }
        }
        for (name, source) in sources {
            dump.add(&format!("logs/{name}.log"), source.tail(LOG_LINES).await);
        }
        if let Some(home) = home {
            // The operator serves other teams' clusters too.
            let is_own = |line: &&str| {
                let mut names = line.split([' ', '"', ':', '=']);
                names.any(|it| {
                    it == key.to_string()
                        || it.starts_with(&format!("{}/", plane_of(&key)))
                        || own_pools.iter().any(|pool| pool == it)
                })
            };
            let log = Source::Files(vec![log_path(&home, OPERATOR)])
                .tail(LOG_LINES)
                .await;
            dump.add(
                "logs/operator.log",
                log.map(|it| {
                    it.lines()
                        .filter(is_own)
                        .flat_map(|it| [it, "\n"])
                        .collect()
                }),
            );
        }
        if let Ok(Some(guest)) = connect(management, cluster).await {
            dump.list("hosted/", &guest, Filter::default(), |_: &Node| true)
                .await;
            dump.list(
                "hosted/",
                &guest,
                Filter::namespace("kube-system"),
                |_: &Pod| true,
            )
            .await;
            dump.list(
                "hosted/",
                &guest,
                Filter::namespace("kube-system"),
                |_: &Event| true,
            )
            .await;
        }
        dump
    }

    async fn list<K: Object>(
        &mut self,
        directory: &str,
        server: &Connection,
        filter: Filter,
        keep: impl Fn(&K) -> bool,
    ) {
        let text = async {
            let mut items = json!(Vec::from_iter(
                server.list::<K>(filter).await?.into_iter().filter(keep)
            ));
            redact(&mut items);
            Ok(serde_saphyr::to_string(&items)?)
        };
        self.add(&format!("{directory}{}.yaml", K::plural(&())), text.await);
    }

    fn add(&mut self, name: &str, text: Result<String>) {
        self.0.push(match text {
            Ok(text) => (name.to_owned(), text),
            Err(error) => (format!("{name}.error"), describe(error.as_ref())),
        });
    }

    /// As a gzipped tar, with the files below `directory`. Returns how many there are.
    pub fn write(&self, output: impl Write, directory: &str) -> Result<usize> {
        let mut tar = tar::Builder::new(GzEncoder::new(output, Compression::default()));
        for (name, text) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
            tar.append_data(&mut header, format!("{directory}/{name}"), text.as_bytes())?;
        }
        tar.into_inner()?.finish()?;
        Ok(self.0.len())
    }
}

/// The hosted cluster's own API. `None` while it sleeps, or has not been published.
pub async fn connect(
    management: &Connection,
    cluster: &HostedCluster,
) -> Result<Option<Connection>> {
    if cluster.is_down_on_purpose() {
        return Ok(None);
    }
    let Some(kubeconfig) = Guests::kubeconfig(&management.referenced(), cluster).await? else {
        return Ok(None);
    };
    Ok(Some(
        Connection::from_kubeconfig(&String::from_utf8_lossy(&kubeconfig))
            .await?
            .untrusted(),
    ))
}
