//! Starts each controller with the runtime and the providers of the place where it runs.

use std::{cell::OnceCell, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{infra::LocalMachine, names, platform::PlatformType};
use hostel_control_plane::{Identity, IgnitionEndpoint, PodOptions, PodRuntime, Runtime};
use hostel_local::{
    LocalProvider,
    home::{Home, Lock},
    management::IgnitionListener,
    network::Network,
    runtime::ProcessRuntime,
};
use hostel_machines::Providers;
use hostel_packages::Toolchain;
use hostel_reconcile::{Connection, Filter, Guests, Neighbours};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::PartialObjectMeta;

use super::{
    Controller, MachineControllers, Options,
    ignition::{self, Published},
};
use crate::{commands::numa, context::Context, service::Service};

pub enum Place {
    /// On a machine, with a home.
    Local { ignition_server: bool },
    Installed {
        namespace: String,
        ignition: Published,
    },
}

pub struct Operator<'a> {
    context: &'a Context,
    management: &'a Connection,
    options: &'a Options,
    place: Place,
    guests: OnceCell<Guests>,
    #[cfg(feature = "aws")]
    aws: OnceCell<hostel_aws::machines::Accounts>,
    locks: Vec<Lock>,
}

impl<'a> Operator<'a> {
    pub fn new(
        context: &'a Context,
        management: &'a Connection,
        options: &'a Options,
        place: Place,
    ) -> Self {
        Self {
            context,
            management,
            options,
            place,
            guests: OnceCell::new(),
            #[cfg(feature = "aws")]
            aws: OnceCell::new(),
            locks: Vec::new(),
        }
    }

    /// Returns the locks that the controllers need held.
    pub async fn start(mut self, service: &mut Service) -> Result<Vec<Lock>> {
        let mut chosen: Vec<_> = self.options.chosen().collect();
        if service.took_over() {
            // A frozen leader keeps the home, which must not hold up those that can do without.
            chosen.sort_by_key(|controller| needs_home(*controller));
        }
        // Only the operator that hands programs to nodes can tell whether it has them.
        let serves_programs =
            (chosen.iter()).any(|it| matches!(it, Controller::Ignition | Controller::Machines));
        for controller in chosen {
            let management = self.management.clone();
            match controller {
                Controller::ControlPlane => self.control_planes(service).await?,
                Controller::Nodepool if !serves_programs => {
                    service.spawn(hostel_nodepool::run(management))
                }
                Controller::Nodepool => {
                    let toolchain = hostel_packages::Toolchain::from_env()?;
                    service.spawn(hostel_nodepool::run_with_programs(management, toolchain));
                }
                Controller::Ignition => self.ignition(service).await?,
                Controller::Machines => self.machines(service).await?,
                Controller::Tuning => service.spawn(hostel_tuning::run(management, self.guests())),
                Controller::Numa => {
                    let image = match self.options.image.clone() {
                        Some(name) => numa::Image::Named(name),
                        None => numa::Image::Local(self.context.home()?),
                    };
                    service.spawn(numa::serve_hosted(management, self.guests(), image));
                }
                Controller::Scaler => service.spawn(hostel_scaler::run(management, self.guests())),
            }
        }
        Ok(self.locks)
    }

    /// Started only for controllers that talk to hosted clusters.
    fn guests(&self) -> Guests {
        let guests = self.guests.get_or_init(|| Guests::new(self.management));
        guests.clone()
    }

    #[cfg(feature = "aws")]
    fn aws(&self) -> hostel_aws::machines::Accounts {
        let new = || hostel_aws::machines::Accounts::new(self.management, self.guests());
        self.aws.get_or_init(new).clone()
    }

    async fn control_planes(&mut self, service: &mut Service) -> Result<()> {
        let (management, options) = (self.management.clone(), self.options);
        let (runtime, mut published): (Arc<dyn Runtime>, _) = match &self.place {
            Place::Installed {
                namespace,
                ignition,
            } => {
                let options = PodOptions {
                    operator_namespace: namespace.clone(),
                    hostel_image: options.image.clone().context("--image is missing")?,
                    registry: options.image_mirror.clone(),
                    dns_image: options.dns_image.clone(),
                    node_address: options.node_address.clone(),
                };
                service.spawn(hostel_backup::run(management.clone(), None));
                let runtime = PodRuntime::new(management.clone(), options);
                (Arc::new(runtime), ignition.clone())
            }
            Place::Local { .. } => {
                let (home, ignition_listener) =
                    self.claim(service, Controller::ControlPlane).await?;
                let network = Network::load(&home)?.map(|network| network.subnet());
                service.spawn(hostel_local::add_ons::serve(
                    home.clone(),
                    management.clone(),
                    self.guests(),
                ));
                service.spawn(hostel_backup::run(management.clone(), Some(home.clone())));
                let address = ignition_listener.ignition;
                let runtime =
                    ProcessRuntime::new(home, Toolchain::from_env()?, address.ip(), network);
                let endpoint = IgnitionEndpoint {
                    address: address.to_string(),
                    ca_pem: ignition_listener.authority().certificate,
                };
                (Arc::new(runtime), ignition::fixed(Some(endpoint)))
            }
        };
        let lifetime = options.lifetime()?;
        service.spawn(hostel_control_plane::advise(
            management.clone(),
            self.guests(),
            runtime.is_orchestrated(),
        ));
        service.spawn(async move {
            // Begun anew when a load balancer comes or changes.
            loop {
                let endpoint = published.borrow_and_update().clone();
                let runtime = Arc::clone(&runtime);
                tokio::select! {
                    () = hostel_control_plane::run(management.clone(), runtime, endpoint, lifetime) => return,
                    Ok(()) = published.changed() => {}
                }
            }
        });
        #[cfg(feature = "aws")]
        service.spawn(hostel_aws::machines::run(self.aws()));
        Ok(())
    }

    async fn ignition(&mut self, service: &mut Service) -> Result<()> {
        let management = self.management;
        // An installed operator has been serving since before it led.
        if matches!(
            self.place,
            Place::Local {
                ignition_server: true
            }
        ) {
            let (_, ignition_listener) = self.claim(service, Controller::Ignition).await?;
            let address = ignition_listener.ignition;
            let identity = Identity::server("ignition-server", vec![address.ip().to_string()]);
            let serving = ignition_listener
                .authority()
                .issue(&identity, jiff::Timestamp::now())?;
            ignition::serve(service, management, address, ignition::tls(&serving)?).await?;
        }
        service.spawn(hostel_nodepool::guest::run(
            management.clone(),
            self.guests(),
        ));
        service.spawn(hostel_nodepool::in_place::run(
            management.clone(),
            self.guests(),
        ));
        Ok(())
    }

    async fn machines(&mut self, service: &mut Service) -> Result<()> {
        let mut providers = Providers::default();
        for platform in PlatformType::all() {
            match platform {
                PlatformType::Local if matches!(self.place, Place::Local { .. }) => {
                    let (home, _) = self.claim(service, Controller::Machines).await?;
                    let simulated = crate::simulation::provider(&home, self.management.shard());
                    let local = LocalProvider::new(home, Toolchain::from_env()?, simulated);
                    providers = providers.with::<LocalMachine>(Arc::new(local));
                }
                PlatformType::Aws => {
                    #[cfg(feature = "aws")]
                    {
                        let ec2 = hostel_aws::machines::Ec2::new(self.aws());
                        providers =
                            providers.with::<hostel_api::aws_machine::AWSMachine>(Arc::new(ec2));
                    }
                }
                PlatformType::Local | PlatformType::None => {}
            }
        }
        let (management, choice) = (self.management.clone(), self.options.machine_controllers);
        service.spawn(run_machines(management, self.guests(), providers, choice));
        Ok(())
    }

    /// Opens the home for a controller that keeps state in it, which only one process of a shard may do.
    async fn claim(
        &mut self,
        service: &mut Service,
        controller: Controller,
    ) -> Result<(Home, IgnitionListener)> {
        let home = self.context.home()?;
        home.create()?;
        let (mut name, path) = (format!("operator-{controller}"), home.path().display());
        let mut remedy = "`hostel up --no-operator` stops the one that `hostel up` started";
        match self.options.selector()? {
            // The home has one Ignition server, for all shards.
            Some(_) if controller == Controller::Ignition => {
                remedy = "start every shard but one with --no-ignition-server";
            }
            Some(selector) => {
                self.locks
                    .push(home.try_lock_shared(&name)?.with_context(|| {
                    format!(
                        "another operator runs {controller} for all clusters of {path}; {remedy}"
                    )
                })?);
                name += &format!("-{}", names::digest(selector.to_string().as_bytes(), 16));
                remedy = "give this one another --cluster-selector";
            }
            None => {}
        }
        self.locks.push(match home.try_lock(&name)? {
            Some(lock) => lock,
            None => {
                ensure!(
                    service.took_over(),
                    "another operator runs {controller} for {path}; {remedy}"
                );
                tracing::warn!(
                    "{controller} waits for the former leader to leave {path}; wake or end that process"
                );
                service.unless_failed(home.lock(&name)).await??
            }
        });
        let _creating = home.lock("frontage").await?;
        let gateway = Network::load(&home)?.map(|network| network.gateway());
        let ignition_listener = IgnitionListener::ensure(&home, gateway)?;
        Ok((home, ignition_listener))
    }
}

fn needs_home(controller: Controller) -> bool {
    use Controller::{ControlPlane, Ignition, Machines};
    matches!(controller, ControlPlane | Ignition | Machines)
}

/// Without a `choice`, stands down when Cluster API is installed and takes over when it is removed.
async fn run_machines(
    management: Connection,
    guests: Guests,
    providers: Providers,
    choice: Option<MachineControllers>,
) {
    const MARK: &str = Neighbours::CLUSTER_API_MARK;
    let run = async |cluster_api: bool| {
        let (management, guests, providers) =
            (management.clone(), guests.clone(), providers.clone());
        if cluster_api {
            tracing::info!("Cluster API runs the Machines; the built-in controllers stand down");
            hostel_machines::serve_cluster_api(management, guests, providers).await;
        } else {
            hostel_machines::run(management, guests, providers).await;
        }
    };
    if let Some(choice) = choice {
        return run(choice == MachineControllers::ClusterApi).await;
    }
    let marks =
        management.cache_where::<PartialObjectMeta<CustomResourceDefinition>>(Filter::name(MARK));
    let mut changes = marks.changes();
    marks.ready().await;
    let installed = || marks.get("", MARK).is_some();
    loop {
        let before = installed();
        let changed = async {
            while installed() == before {
                changes.next().await;
            }
        };
        tokio::select! {
            () = run(before) => return,
            () = changed => {}
        }
    }
}
