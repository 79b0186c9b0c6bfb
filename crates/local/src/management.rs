//! The management plane of a home, and the addresses under which its clusters are served.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    time::{Duration, Instant},
};

use hostel_api::version::KubeVersion;
use hostel_control_plane::{
    ComponentState, Credential, Keys, PkiError, Plane, Role, Runtime, RuntimeError, Settings,
    becomes_ready, components, install_crds,
};
use hostel_packages::{DEFAULT_VERSION, Toolchain};
use hostel_reconcile::{ConnectError, Connection, Neighbours};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    home::{self, Home},
    runtime::{self, ProcessRuntime},
};

/// Control plane namespaces always hold a dash, so no hosted cluster has this name.
pub(crate) const PLANE: &str = "management";
/// The unit that runs the controllers and the Ignition server.
pub const OPERATOR: &str = "operator";
const STATE_FILE: &str = "state.json";
const STATE_VERSION: u32 = 1;
const START_LIMIT: Duration = Duration::from_secs(180);
/// How long a component may keep failing before that is taken as final.
const CRASH_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(transparent)]
    Supervisor(#[from] crate::supervisor::Error),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("the management plane's kubeconfig cannot be used: {0}")]
    Kubeconfig(#[from] ConnectError),
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error("the management plane's {role} {why}")]
    Crashed { role: Role, why: String },
    #[error("the management plane's API server was not ready within {} s; see {log}", START_LIMIT.as_secs())]
    NotReady { log: String },
    #[error(
        "another program listens on {address}, which {owner} needs; stop that program and run `hostel up` again"
    )]
    PortTaken { owner: String, address: SocketAddr },
    #[error(
        "the management plane has lost {}. The hosted clusters' data and nodes are kept. Put that back and run \
         `hostel up` again, or start an empty management plane with `hostel up --empty` and take each cluster \
         over with `hostel restore -f BACKUP`",
        .0.display()
    )]
    Lost(PathBuf),
}

/// What machines were told to trust and where to call, so it never changes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IgnitionListener {
    /// Hosted API servers listen on the same IP address.
    pub ignition: SocketAddr,
    ca_certificate: String,
    ca_key: String,
}

impl IgnitionListener {
    pub fn load(home: &Home) -> Result<Option<Self>, Error> {
        Ok(home::read_state(
            &home.path().join("ignition.json"),
            STATE_VERSION,
        )?)
    }

    /// `gateway` is used only the first time; without one, everything is served on loopback.
    pub fn ensure(home: &Home, gateway: Option<Ipv4Addr>) -> Result<Self, Error> {
        if let Some(stored) = Self::load(home)? {
            return Ok(stored);
        }
        let address = IpAddr::V4(gateway.unwrap_or(Ipv4Addr::LOCALHOST));
        let Credential { certificate, key } =
            Credential::new_authority("ignition-ca", Timestamp::now())?;
        let ignition_listener = Self {
            ignition: SocketAddr::new(address, home::free_port(address)?),
            ca_certificate: certificate,
            ca_key: key,
        };
        home::write_state(
            &home.path().join("ignition.json"),
            STATE_VERSION,
            &ignition_listener,
        )?;
        Ok(ignition_listener)
    }

    pub fn authority(&self) -> Credential {
        Credential {
            certificate: self.ca_certificate.clone(),
            key: self.ca_key.clone(),
        }
    }
}

/// Call it while `home` has no supervisor. Processes that outlived the last one may keep their ports.
pub fn check_ports_are_free(home: &Home) -> Result<(), Error> {
    let ignition = IgnitionListener::load(home)?
        .map(|ignition_listener| (OPERATOR.to_owned(), ignition_listener.ignition));
    let running = crate::supervisor::running_units(home);
    for (owner, address) in runtime::listeners(home)?.into_iter().chain(ignition) {
        // An operator that runs has the ports of the clusters that sleep.
        let may_be_held =
            owner.starts_with("kube-apiserver.") && running.iter().any(|it| it == OPERATOR);
        if !running.contains(&owner)
            && !may_be_held
            && TcpListener::bind(address)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
        {
            return Err(Error::PortTaken { owner, address });
        }
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    /// Kept, so that a newer default never makes the plane skip a minor version.
    kubernetes_version: KubeVersion,
    keys: Keys,
}

/// Fails if the plane has run before and cannot resume. Its data cannot be read without its keys.
pub fn check_nothing_is_lost(home: &Home) -> Result<(), Error> {
    let data = runtime::etcd_data(home, PLANE);
    let state = data.0.join(STATE_FILE);
    let has_run = state.exists() || home.kubeconfig().exists();
    if has_run && !data.can_start() {
        Err(Error::Lost(data.path()))
    } else if data.stored().is_some() && !state.exists() {
        Err(Error::Lost(state))
    } else {
        Ok(())
    }
}

/// Lets a plane that has lost its data or keys start empty. What is left of the data is set aside.
pub async fn start_over(home: &Home) -> Result<(), Error> {
    match crate::supervisor::Supervisor::connect(home).await? {
        // Hosted clusters and their nodes run on.
        Some(supervisor) => {
            supervisor.remove(OPERATOR).await?;
            for role in hostel_control_plane::Role::ALL.into_iter().rev() {
                supervisor.remove(&runtime::unit_name(PLANE, role)).await?;
            }
        }
        None => crate::supervisor::stop(home).await?,
    }
    let data = runtime::etcd_data(home, PLANE);
    if data.stored().is_some() {
        let aside = format!("data.{}", Timestamp::now().as_second());
        std::fs::rename(data.path(), data.0.join(aside))
            .map_err(home::failed_to("rename", &data.path()))?;
    }
    Ok(data.permit_empty_start(true)?)
}

/// Starts or resumes the plane, installs the CRDs, and writes the home's kubeconfig.
pub async fn start(home: &Home, toolchain: &Toolchain) -> Result<Connection, Error> {
    let runtime = ProcessRuntime::new(
        home.clone(),
        toolchain.clone(),
        Ipv4Addr::LOCALHOST.into(),
        None,
    );
    check_nothing_is_lost(home)?;
    let mut plane = Plane::named(PLANE);
    // Whether the data may be absent has just been checked.
    plane.may_start_empty = true;
    runtime::etcd_data(home, PLANE).permit_empty_start(true)?;
    let site = runtime.site(&plane).await?;
    let path = site.directory.join(STATE_FILE);
    let stored = home::read_state(&path, STATE_VERSION)?;
    let State {
        kubernetes_version,
        keys,
    } = stored.unwrap_or(State {
        kubernetes_version: DEFAULT_VERSION,
        keys: Keys::default(),
    });
    let settings = Settings::management(kubernetes_version);
    let state = State {
        kubernetes_version,
        keys: keys.complete(&settings, &site, Timestamp::now())?,
    };
    if state.keys != keys {
        home::write_state(&path, STATE_VERSION, &state)?;
    }
    let kubeconfig = state.keys.admin_kubeconfig("hostel", &site);
    let connection = Connection::from_kubeconfig(&kubeconfig).await?;

    let (first, later): (Vec<_>, Vec<_>) = components(&settings, &site, &state.keys)
        .into_iter()
        .partition(|component| component.role.serves_api());
    let mut began = None;
    loop {
        let mut crashed = None;
        for component in &first {
            if let ComponentState::Down(why) = runtime.run(&plane, component).await? {
                crashed.get_or_insert(Error::Crashed {
                    role: component.role,
                    why,
                });
            }
        }
        // Counted from here, after any download.
        let waited = began.get_or_insert_with(Instant::now).elapsed();
        if becomes_ready(&connection, Duration::from_secs(1)).await {
            break;
        }
        if let Some(crashed) = crashed.filter(|_| waited > CRASH_LIMIT) {
            return Err(crashed);
        }
        if waited > START_LIMIT {
            let log =
                crate::supervisor::log_path(home, &runtime::unit_name(PLANE, Role::ApiServer));
            return Err(Error::NotReady {
                log: log.display().to_string(),
            });
        }
    }
    runtime::etcd_data(home, PLANE).permit_empty_start(false)?;
    let neighbours = Neighbours::find(&connection).await?;
    let crds = neighbours.definitions_to_write(&connection, hostel_api::crds::management());
    install_crds(&connection, crds.await?).await?;
    // After the CRDs, since the garbage collector looks for new kinds only twice a minute.
    for component in &later {
        runtime.run(&plane, component).await?;
    }
    home::write_atomic(&home.kubeconfig(), kubeconfig.as_bytes(), 0o600)?;
    Ok(connection)
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn the_planes_state_opens_whole() {
        let file = |name| home().path().join(name);
        assert_opens::<State>(&file("planes/management/state.json"), STATE_VERSION);
        assert_opens::<IgnitionListener>(&file("ignition.json"), STATE_VERSION);
        assert!(IgnitionListener::load(&home()).unwrap().is_some());
    }
}
