//! `hostel operator`: chooses the runtime and the providers, and runs the controllers.

use std::{cell::LazyCell, net::SocketAddr, process::ExitCode, sync::Arc};

use anyhow::{Context as _, Result, anyhow, bail};
use clap::ValueEnum;
use hostel_api::infra::LocalMachine;
use hostel_control_plane::{Identity, IgnitionEndpoint};
use hostel_local::{
    LocalProvider,
    home::{Home, Lock},
    management::Frontage,
    network::Network,
    runtime::ProcessRuntime,
};
use hostel_machines::Providers;
use hostel_nodepool::ignition;
use hostel_packages::Toolchain;
use hostel_reconcile::{Connection, Guests};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use crate::context::{Context, Intent};

/// Run the controllers in the foreground
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel up --no-operator && hostel operator
  hostel operator --controllers nodepool --kubeconfig management.kubeconfig")]
pub struct Args {
    /// The controllers to run, separated by commas [default: all]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "LIST")]
    controllers: Vec<Controller>,
    /// Serve /metrics and /healthz on this address; port 0 picks a free one
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Controller {
    /// HostedClusters: their keys, components and add-ons
    ControlPlane,
    /// NodePools: their revisions, tokens and Cluster API objects
    Nodepool,
    /// The Ignition server, and what pools do to Nodes: labels, taints, in-place updates
    Ignition,
    /// MachineDeployments, MachineSets, Machines, health checks and node certificates
    Machines,
    /// Tuneds and PerformanceProfiles: kernel arguments, kubelet settings and a Profile for each node
    Tuning,
    /// AppWrappers, ProvisioningRequests and pending pods: pools for the work that waits
    Scaler,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Change).await?;
    // Every booting machine and simulated node holds sockets.
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let mut operator = Operator {
        context,
        management: management.clone(),
        tasks: JoinSet::new(),
        locks: Vec::new(),
    };
    let guests = LazyCell::new(|| Guests::new(&management));
    for controller in Controller::value_variants() {
        if args.controllers.is_empty() || args.controllers.contains(controller) {
            operator.start(*controller, || guests.clone()).await?;
        }
    }
    if let Some(address) = args.metrics_address {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot serve metrics on {address}"))?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        operator.tasks.spawn(crate::metrics::serve(listener));
    }
    tracing::info!("the operator is running");
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::SUCCESS),
        // Better restarted whole than left running with a part missing.
        ended = operator.tasks.join_next() => bail!("a controller stopped: {ended:?}"),
    }
}

struct Operator<'a> {
    context: &'a Context,
    management: Connection,
    tasks: JoinSet<()>,
    locks: Vec<Lock>,
}

impl Operator<'_> {
    /// `guests` is called only by controllers that talk to hosted clusters.
    async fn start(&mut self, controller: Controller, guests: impl Fn() -> Guests) -> Result<()> {
        let management = self.management.clone();
        match controller {
            Controller::ControlPlane => {
                let (home, frontage) = self.claim("control-plane").await?;
                let network = Network::load(&home)?.map(|network| network.subnet());
                let runtime = ProcessRuntime::new(
                    home,
                    Toolchain::from_env()?,
                    frontage.ignition.ip(),
                    network,
                );
                let endpoint = IgnitionEndpoint {
                    address: frontage.ignition.to_string(),
                    ca_pem: frontage.authority().certificate,
                };
                self.tasks.spawn(hostel_control_plane::run(
                    management,
                    Arc::new(runtime),
                    Some(endpoint),
                ));
            }
            Controller::Nodepool => {
                self.tasks.spawn(hostel_nodepool::run(management));
            }
            Controller::Ignition => {
                let (_, frontage) = self.claim("ignition").await?;
                let address = frontage.ignition;
                let identity = Identity::server("ignition-server", vec![address.ip().to_string()]);
                let serving = frontage
                    .authority()
                    .issue(&identity, jiff::Timestamp::now())?;
                let tls = ignition::Tls::from_pem(
                    serving.certificate.as_bytes(),
                    serving.key.as_bytes(),
                )?;
                let listener = TcpListener::bind(address)
                    .await
                    .with_context(|| format!("the Ignition server cannot listen on {address}"))?;
                self.tasks
                    .spawn(ignition::serve(management.clone(), listener, tls));
                self.tasks
                    .spawn(hostel_nodepool::guest::run(management.clone(), guests()));
                self.tasks
                    .spawn(hostel_nodepool::in_place::run(management, guests()));
            }
            Controller::Tuning => {
                self.tasks.spawn(hostel_tuning::run(management, guests()));
            }
            Controller::Scaler => {
                self.tasks.spawn(hostel_scaler::run(management, guests()));
            }
            Controller::Machines => {
                let (home, _) = self.claim("machines").await?;
                let simulated = crate::simulation::provider(&home);
                let local = Arc::new(LocalProvider::new(home, Toolchain::from_env()?, simulated));
                self.tasks.spawn(hostel_machines::run(
                    management,
                    guests(),
                    Providers::default().with::<LocalMachine>(local),
                ));
            }
        }
        Ok(())
    }

    /// Opens the home for a controller that keeps state in it, which only one process may do.
    async fn claim(&mut self, controller: &str) -> Result<(Home, Frontage)> {
        let home = self.context.home()?;
        home.create()?;
        self.locks.push(home.try_lock(&format!("operator-{controller}"))?.ok_or_else(|| {
            anyhow!("another operator runs {controller} for {}; `hostel up --no-operator` stops the one that `hostel up` started", home.path().display())
        })?);
        let _creating = home.lock("frontage").await?;
        let frontage = Frontage::ensure(
            &home,
            Network::load(&home)?.map(|network| network.gateway()),
        )?;
        Ok((home, frontage))
    }
}
