//! `hostel scaler`: chooses a back end once, and serves one cluster's workloads from it.

pub(super) mod instascale;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::duration;
use hostel_reconcile::{Connection, ObjectKey};
use hostel_scaler::{
    Terms,
    backend::{
        Backend,
        machine_set::{self, MachineSets, Strategy},
        node_pool::NodePools,
        ocm::{self, Credentials, Endpoint, Ocm, PoolKind},
    },
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    context::{Context, Intent},
    service::object_key,
};

const OCM_URL: &str = "https://api.openshift.com";
const OCM_TOKEN_URL: &str =
    "https://sso.redhat.com/auth/realms/redhat-external/protocol/openid-connect/token";
const INSTASCALE_NAMESPACE: &str = "instascale-system";
const LONGEST: Duration = Duration::from_secs(720 * 3600);

/// Give the workloads of a cluster that hostel does not host their nodes, in InstaScale's place
///
/// --kubeconfig names that cluster. It must hold the ConfigMap instascale-config. Pools are made
/// through OCM if it holds the Secret instascale-ocm-secret, and from its MachineSets if not.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel scaler --kubeconfig openshift.kubeconfig
  hostel scaler --instance-types m5.xlarge,g4dn.xlarge --provision-timeout 20m
  hostel scaler --kubeconfig hosted.kubeconfig --management-kubeconfig hub.kubeconfig --template clusters/workers")]
pub struct Args {
    /// The namespace of the ConfigMap instascale-config
    #[arg(long, value_name = "NAME", default_value = INSTASCALE_NAMESPACE)]
    configs_namespace: String,
    /// The namespace of the Secret instascale-ocm-secret
    #[arg(long, value_name = "NAME", default_value = INSTASCALE_NAMESPACE)]
    ocm_secret_namespace: String,
    /// OCM's API
    #[arg(long, value_name = "URL", default_value = OCM_URL)]
    ocm_url: Endpoint,
    /// Where the Secret's credentials are exchanged for access tokens
    #[arg(long, value_name = "URL", default_value = OCM_TOKEN_URL)]
    ocm_token_url: Endpoint,
    /// Make NodePool objects on this management cluster, hostel's or HyperShift's
    #[arg(long, value_name = "FILE", requires = "template")]
    management_kubeconfig: Option<PathBuf>,
    /// The cluster's NodePool that new ones are copied from
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "management_kubeconfig", value_parser = object_key)]
    template: Option<ObjectKey>,
    /// The only instance types that may be used, separated by commas
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    instance_types: Option<Vec<String>>,
    /// How long a workload's nodes may take before all are released
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = time_limit)]
    provision_timeout: Duration,
    /// How long released nodes wait for the next workload; not with OCM
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = period)]
    keep_warm: Duration,
    /// Serve /metrics and /healthz on this address; port 0 picks a free one
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
}

fn period(text: &str) -> Result<Duration> {
    let period = duration::parse(text)?;
    ensure!(period <= LONGEST, "it must be at most 720h");
    Ok(period)
}

fn time_limit(text: &str) -> Result<Duration> {
    let limit = period(text)?;
    ensure!(limit.as_secs() > 0, "it must be at least 1s");
    Ok(limit)
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::SUCCESS),
        ended = serve(args, context) => {
            ended?;
            bail!("the scaler stopped")
        }
    }
}

async fn serve(args: Args, context: &Context) -> Result<()> {
    let (cluster, name) = context.connect().await?;
    crate::output::note(format_args!("Using {name}"));
    let config = instascale::Config::read(&cluster, &args.configs_namespace).await?;
    let terms = Terms {
        max_nodes: config.max_nodes,
        instance_types: args.instance_types.clone(),
        provision_timeout: args.provision_timeout,
        keep_warm: args.keep_warm,
        ..Terms::default()
    };
    if let Some(address) = args.metrics_address {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot serve metrics on {address}"))?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        tokio::spawn(crate::metrics::serve(listener));
    }
    tracing::info!("workloads may have {} nodes in all", terms.max_nodes);
    let namespace = &args.ocm_secret_namespace;
    let backend = if let Some(template) = args.template {
        as_node_pools(args.management_kubeconfig, template).await?
    } else if let Some(credentials) = instascale::ocm_credentials(&cluster, namespace).await? {
        through_ocm(&cluster, args, credentials).await?
    } else {
        from_machine_sets(&cluster, config.strategy).await?
    };
    hostel_scaler::serve(cluster, backend, terms).await;
    Ok(())
}

async fn as_node_pools(
    kubeconfig: Option<PathBuf>,
    template: ObjectKey,
) -> Result<Arc<dyn Backend>> {
    let management = Context::new(kubeconfig).management(Intent::Change).await?;
    let backend = NodePools::standalone(management, template.clone()).await?;
    tracing::info!("pools are NodePools like {template}");
    Ok(Arc::new(backend))
}

async fn through_ocm(
    cluster: &Connection,
    args: Args,
    credentials: Credentials,
) -> Result<Arc<dyn Backend>> {
    ensure!(
        args.keep_warm.is_zero(),
        "--keep-warm cannot be used with OCM, which may not relabel a pool's running nodes"
    );
    let id = ocm::external_id(cluster).await?;
    let settings = ocm::Settings::new(args.ocm_url, args.ocm_token_url, credentials);
    let backend = Ocm::connect(cluster.clone(), &id, settings).await?;
    match backend.kind() {
        PoolKind::NodePool => tracing::info!("pools are OCM node pools"),
        PoolKind::MachinePool => tracing::info!("pools are OCM machine pools"),
    }
    Ok(Arc::new(backend))
}

async fn from_machine_sets(cluster: &Connection, strategy: Strategy) -> Result<Arc<dyn Backend>> {
    let backend = MachineSets::new(cluster.clone(), machine_set::NAMESPACE, strategy);
    let types = backend.instance_types().await.context(
        "without the Secret instascale-ocm-secret or --template, pools need OpenShift's MachineSets",
    )?;
    tracing::info!("pools come from MachineSets ({strategy:?}), which offer {types:?}");
    Ok(Arc::new(backend))
}
