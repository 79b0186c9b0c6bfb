//! Runs a second copy of a component until it serves or ends, to learn whether it takes its settings.

use std::{
    collections::HashMap,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::Stdio,
    time::Duration,
};

use hostel_api::names;
use hostel_control_plane::{Component, Role, RuntimeError, Site, Verdict, refusal_in};
use hostel_linux::{Attempt, program};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    time::{Instant, sleep, timeout},
};

use crate::{home, runtime};

const TIME_LIMIT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(50);
/// A program that is failing closes its port a moment before it ends.
const LAST_WORDS: Duration = Duration::from_millis(300);
/// A refusal may have been the fault of something else, such as an etcd that was down.
const RETRY: Duration = Duration::from_secs(300);

/// The last refusal of each plane, with a digest of what was refused.
#[derive(Default)]
pub(crate) struct Trials(Mutex<HashMap<String, (String, Verdict, Instant)>>);

impl Trials {
    pub async fn run(
        &self,
        plane: &str,
        program: &Path,
        component: &Component,
        site: &Site,
    ) -> Result<Verdict, RuntimeError> {
        let tried = serde_json::json!([program, component.args, component.env, component.files.0]);
        let digest = names::digest(tried.to_string().as_bytes(), 16);
        self.0.lock().retain(|_, (.., at)| at.elapsed() < RETRY);
        if let Some((_, verdict, _)) = self.0.lock().get(plane).filter(|it| it.0 == digest) {
            return Ok(verdict.clone());
        }
        // A killed operator leaves the last trial's.
        fs::remove_dir_all(&site.directory).ok();
        runtime::write_files(&site.files_of(component.role), &component.files)?;
        let verdict = start(program, component, site).await;
        fs::remove_dir_all(&site.directory).ok();
        let verdict = verdict.map_err(|error| RuntimeError::Failed(error.to_string()))?;
        if verdict != Verdict::Accepted {
            self.0
                .lock()
                .insert(plane.to_owned(), (digest, verdict.clone(), Instant::now()));
        }
        Ok(verdict)
    }
}

async fn start(
    program: &Path,
    component: &Component,
    site: &Site,
) -> Result<Verdict, crate::NodeError> {
    let mut command = Command::new(program);
    command
        .args(&component.args)
        .envs(runtime::environment(component));
    let address = match component.role {
        Role::Etcd => site.etcd,
        Role::ApiServer => site.api_server.listen,
        _ => {
            let own = SocketAddr::from((
                Ipv4Addr::LOCALHOST,
                home::free_port(Ipv4Addr::LOCALHOST.into())?,
            ));
            // With itself for an API server, it cannot act beside the real one.
            command.args([
                format!("--bind-address={}", own.ip()),
                format!("--secure-port={}", own.port()),
                format!("--master=https://{own}"),
            ]);
            own
        }
    };
    let log = site.directory.join("output");
    let output = File::create(&log).on("write", &log)?;
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(output)
        .kill_on_drop(true);
    program::end_with_parent(&mut command);
    let mut child = command.spawn().on("run", program)?;
    let served = async {
        while !answers(address).await {
            sleep(POLL).await;
        }
        sleep(LAST_WORDS).await;
    };
    let verdict = tokio::select! {
        _ = child.wait() => refusal_in(&String::from_utf8_lossy(&fs::read(&log).on("read", &log)?)),
        served = timeout(TIME_LIMIT, served) => match served {
            Ok(()) => Verdict::Accepted,
            Err(_) => Verdict::Refused(format!("it did not serve within {} s", TIME_LIMIT.as_secs())),
        },
    };
    child.kill().await.ok();
    Ok(verdict)
}

/// The programs listen before they have checked their settings, but only afterwards turn a caller away.
async fn answers(address: SocketAddr) -> bool {
    let Ok(mut stream) = TcpStream::connect(address).await else {
        return false;
    };
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.ok();
    stream.read_u8().await.ok();
    true
}
