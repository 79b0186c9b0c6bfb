//! A real kubelet that gets as far as starting, and can change nothing on this machine.
//!
//! It runs as `nobody`, without an API server, in mount, network and process namespaces of its own.
//! Its container runtime is a stand-in that only tells its version.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use bytes::Bytes;
use hostel_api::version::KubeVersion;
use hostel_packages::Toolchain;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    process::Command,
};

/// `$1` is the kubelet and `$2` the runtime's socket. The configuration comes on standard input.
const SANDBOX: &str = r#"set -e
exec 2>&1
ip link set lo up
mount -t tmpfs none /run
touch /run/kubelet /run/runtime /run/kmsg
mount --bind "$1" /run/kubelet
mount --bind "$2" /run/runtime
mount --bind /run/kmsg /dev/kmsg
mount -t tmpfs --make-shared none /var/lib
mount -t tmpfs none /var/log
cat >/run/config
chmod a+r /run/config /run/kmsg
if grep -q '"readOnlyPort":10255' /run/config; then
    (until exec 3<>/dev/tcp/127.0.0.1/10255; do sleep 0.05; done 2>/dev/null
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
    grep --line-buffered ^kubernetes_feature_enabled <&3
    echo "End of metrics") &
fi
exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig KILL \
    /run/kubelet --config /run/config --hostname-override node"#;

pub struct Kubelet {
    program: PathBuf,
    directory: tempfile::TempDir,
}

impl Kubelet {
    pub async fn new(version: KubeVersion) -> Self {
        let toolchain = Toolchain::from_env().unwrap();
        let program = toolchain.node_programs(version).await.unwrap().kubelet;
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("runtime");
        let listener = UnixListener::bind(&socket).unwrap();
        std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o777)).unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(play_runtime(stream));
            }
        });
        Self { program, directory }
    }

    /// Starts it with `settings`. The error is its log.
    pub async fn start(&self, settings: &Value) -> Result<String, String> {
        self.run_until(settings, "Started kubelet").await
    }

    /// Its log, with a line of metrics for each feature gate.
    pub async fn gate_metrics(&self) -> String {
        let settings = json!({"readOnlyPort": 10255});
        self.run_until(&settings, "End of metrics").await.unwrap()
    }

    async fn run_until(&self, settings: &Value, words: &str) -> Result<String, String> {
        let socket = self.directory.path().join("runtime");
        let mut child = Command::new("unshare")
            .args(["--mount", "--net", "--pid", "--uts", "--ipc"])
            .args(["--fork", "--kill-child", "--mount-proc"])
            .args(["bash", "-c", SANDBOX, "bash"])
            .args::<_, &Path>([&*self.program, &socket])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        let config = config(settings).to_string();
        input.write_all(config.as_bytes()).await.unwrap();
        drop(input);
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut log = String::new();
        while let Some(line) = lines.next_line().await.unwrap() {
            log += &line;
            log.push('\n');
            if line.contains(words) {
                child.kill().await.unwrap();
                return Ok(log);
            }
        }
        Err(log)
    }
}

/// `settings` over those defaults of the agent that bear on whether the kubelet starts.
fn config(settings: &Value) -> Value {
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"webhook": {"enabled": false}, "anonymous": {"enabled": true}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/runtime",
        "failCgroupV1": false,
        "failSwapOn": false,
        "serializeImagePulls": false,
        "serverTLSBootstrap": true,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    let reserves = [
        "/reservedSystemCPUs",
        "/kubeReserved/cpu",
        "/systemReserved/cpu",
    ];
    if settings["cpuManagerPolicy"] == "static"
        && reserves.iter().all(|it| settings.pointer(it).is_none())
    {
        config["systemReserved"] = json!({"cpu": "500m"});
    }
    let settings = settings.as_object().unwrap().clone();
    config.as_object_mut().unwrap().extend(settings);
    config
}

/// Answers `Version`, and every other call with an empty message.
async fn play_runtime(stream: UnixStream) -> Result<(), h2::Error> {
    // A gRPC frame of 21 bytes: the kubelet API, the runtime's name and version, and the CRI's.
    const VERSION: &[u8] = b"\0\0\0\0\x15\x0a\x050.1.0\x12\x01x\x1a\x051.0.0\x22\x02v1";
    let mut connection = h2::server::handshake(stream).await?;
    while let Some(call) = connection.accept().await {
        let (request, mut respond) = call?;
        tokio::spawn(async move {
            let is_version = request.uri().path().ends_with("/Version");
            let mut body = request.into_body();
            while let Some(Ok(_)) = body.data().await {}
            let head = http::Response::builder().header("content-type", "application/grpc");
            let mut reply = respond.send_response(head.body(()).unwrap(), false)?;
            let message = if is_version { VERSION } else { &[0; 5] };
            reply.send_data(Bytes::from_static(message), false)?;
            let mut trailers = http::HeaderMap::new();
            trailers.insert("grpc-status", 0.into());
            reply.send_trailers(trailers)
        });
    }
    Ok(())
}
