//! A real etcd and kube-apiserver on loopback.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use hostel_packages::{DEFAULT_VERSION, ServerPrograms};
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use tokio::sync::OnceCell;

use crate::eventually;
use crate::pki::Authority;
use crate::processes::Processes;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub crds: Vec<CustomResourceDefinition>,
    /// Brings garbage collection, namespace deletion, service accounts and CSR signing.
    pub controller_manager: bool,
    pub scheduler: bool,
    pub api_server_args: Vec<String>,
}

/// Stops when it is dropped, or when the test process ends.
pub struct ApiServer {
    pub(crate) authority: Authority,
    port: u16,
    processes: Processes,
}

impl ApiServer {
    /// The test binary's one server, with the management cluster's CRDs and no controller manager.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<ApiServer> = OnceCell::const_new();
        SHARED
            .get_or_init(|| {
                Self::start(Options {
                    crds: hostel_api::crds::management(),
                    ..Options::default()
                })
            })
            .await
    }

    pub async fn start(options: Options) -> Self {
        let programs = crate::toolchain()
            .server_programs(DEFAULT_VERSION)
            .await
            .unwrap_or_else(|error| panic!("{error}"));
        let mut server = loop {
            let server = Self::launch(&programs, &options);
            match server.became_ready().await {
                Ok(()) => break server,
                Err(log) if log.contains("address already in use") => {}
                Err(log) => panic!("{log}"),
            }
        };
        server.install_crds(options.crds).await;
        let common = [
            "--kubeconfig=kubeconfig",
            "--secure-port=0",
            "--leader-elect=false",
        ];
        if options.scheduler {
            server.processes.start(
                "kube-scheduler",
                Command::new(programs.kube_scheduler)
                    .args(common)
                    .args(["--kube-api-qps=500", "--kube-api-burst=1000"]),
            );
        }
        if options.controller_manager {
            let mut command = Command::new(programs.kube_controller_manager);
            command.args(common).args([
                "--cluster-signing-cert-file=ca.crt",
                "--cluster-signing-key-file=ca.key",
                "--root-ca-file=ca.crt",
                "--service-account-private-key-file=server.key",
                "--flex-volume-plugin-dir=flex",
                "--kube-api-qps=500",
                "--kube-api-burst=1000",
            ]);
            server
                .processes
                .start("kube-controller-manager", &mut command);
            let accounts = Api::<ServiceAccount>::namespaced(server.client(), "default");
            eventually("the controller manager", || async {
                accounts.get("default").await.ok()
            })
            .await;
        }
        server
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn ca_pem(&self) -> String {
        self.authority.credentials().certificate
    }

    /// Of `etcd` or `kube-apiserver`.
    pub fn pid(&self, program: &str) -> u32 {
        self.processes.pid(program)
    }

    /// A file that holds an administrator's kubeconfig.
    pub fn kubeconfig_path(&self) -> PathBuf {
        self.processes.directory().join("kubeconfig")
    }

    fn launch(programs: &ServerPrograms, options: &Options) -> Self {
        let mut server = Self {
            authority: Authority::new(),
            port: unused_port(),
            processes: Processes::new(),
        };
        let (ca, serving) = (
            server.authority.credentials(),
            server.authority.issue("kube-apiserver", &[]),
        );
        for (name, text) in [
            ("ca.crt", ca.certificate),
            ("ca.key", ca.key),
            ("server.crt", serving.certificate),
            ("server.key", serving.key),
            ("kubeconfig", server.kubeconfig()),
        ] {
            std::fs::write(server.processes.directory().join(name), text).unwrap();
        }

        let [clients, peers] = [(); 2].map(|()| format!("http://127.0.0.1:{}", unused_port()));
        let mut etcd = Command::new(&programs.etcd);
        etcd.args([
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--heartbeat-interval=10",
            "--election-timeout=100",
        ]);
        etcd.args([
            "--listen-client-urls",
            &clients,
            "--advertise-client-urls",
            &clients,
            "--listen-peer-urls",
            &peers,
        ]);
        server.processes.start("etcd", &mut etcd);

        let mut api_server = Command::new(&programs.kube_apiserver);
        api_server
            .args([
                format!("--etcd-servers={clients}"),
                format!("--secure-port={}", server.port),
            ])
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--tls-cert-file=server.crt",
                "--tls-private-key-file=server.key",
                "--client-ca-file=ca.crt",
                "--service-account-key-file=server.crt",
                "--service-account-signing-key-file=server.key",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction",
                "--enable-bootstrap-token-auth",
                "--allow-privileged",
            ]);
        if !options.controller_manager {
            // Nothing would make the accounts that this plugin demands of pods.
            api_server.arg("--disable-admission-plugins=ServiceAccount");
        }
        // Last, since the first issuer is the one that signs.
        api_server
            .args(&options.api_server_args)
            .arg("--service-account-issuer=https://kubernetes.default.svc");
        server.processes.start("kube-apiserver", &mut api_server);
        server
    }

    async fn became_ready(&self) -> Result<(), String> {
        let client = self.client();
        eventually("the API server to be ready", || async {
            if let Some(log) = self.processes.failure() {
                return Some(Err(log));
            }
            client
                .request_text(http::Request::get("/readyz").body(Vec::new()).unwrap())
                .await
                .ok()?;
            Api::<Namespace>::all(client.clone())
                .get("default")
                .await
                .ok()
                .map(|_| Ok(()))
        })
        .await
    }
}

/// Below the ephemeral range, where no outgoing connection takes it first.
fn unused_port() -> u16 {
    let mut candidates = std::iter::repeat_with(|| rand::random_range(20_000..32_000)).take(1000);
    candidates
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("a free port on loopback")
}
