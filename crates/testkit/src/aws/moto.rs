//! moto, which others wrote from the same documentation.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::processes::Processes;
use crate::{eventually, skip, toolchain};

const VERSION: &str = "5.2.7";
/// Its own command cannot tell which port it was given.
const SERVE: &str = "import pathlib, signal
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer('127.0.0.1', 0, verbose=False)
server.start()
pathlib.Path('port').write_text(f'{server.get_host_and_port()[1]}\\n')
signal.pause()";

pub struct Moto {
    port: u16,
    _processes: Processes,
}

impl Moto {
    /// Installs it into the cache the first time. Skips if it cannot be had.
    pub async fn start() -> Option<Self> {
        let (python, packages) = tokio::task::spawn_blocking(install)
            .await
            .unwrap()
            .map_err(skip)
            .ok()?;
        let mut processes = Processes::new();
        // Through `env`, as processes start with an empty environment.
        let mut command = Command::new("/usr/bin/env");
        command.arg(format!("PYTHONPATH={}", packages.display()));
        command.args([
            "AWS_EC2_METADATA_DISABLED=true",
            "MOTO_EC2_LOAD_DEFAULT_AMIS=false",
            &python,
            "-c",
            SERVE,
        ]);
        processes.start("moto", &mut command);
        let port = eventually("moto to listen", || async {
            assert_eq!(processes.failure(), None);
            fs::read_to_string(processes.directory().join("port"))
                .ok()?
                .strip_suffix('\n')?
                .parse()
                .ok()
        })
        .await;
        Some(Self {
            port,
            _processes: processes,
        })
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Sends an unsigned request, which moto takes for one of `service`, and returns the answer.
    pub async fn send(&self, service: &str, method: &str, path: &str, body: &str) -> String {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let kind = if service == "route53" {
            "application/xml"
        } else {
            "application/x-www-form-urlencoded"
        };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: 127.0.0.1:{}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\
             Authorization: AWS4-HMAC-SHA256 Credential=testing/20200101/us-east-1/{service}/aws4_request, SignedHeaders=host, Signature=0\r\n\r\n{body}",
            self.port,
            body.len()
        );
        let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", self.port))
            .await
            .unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(
            answer
                .split(' ')
                .nth(1)
                .is_some_and(|status| status.starts_with('2')),
            "{body}: {answer}"
        );
        answer.split_once("\r\n\r\n").unwrap().1.to_owned()
    }
}

/// Returns the interpreter and the folder of packages.
fn install() -> Result<(String, PathBuf), String> {
    let python = |arguments: &[&str]| {
        let output = Command::new("python3")
            .args(arguments)
            .output()
            .map_err(|error| format!("python3: {error}"))?;
        if !output.status.success() {
            return Err(format!(
                "cannot install moto: {}",
                String::from_utf8_lossy(&output.stderr)
            ));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let found = python(&[
        "-c",
        "import sys; print(sys.implementation.cache_tag, sys.executable)",
    ])?;
    let (flavour, interpreter) = found.split_once(' ').unwrap();
    let folder = toolchain().cache().join("tests");
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("moto.lock")).unwrap();
    lock.lock().unwrap();
    let packages = folder.join(format!("moto-{VERSION}-{flavour}"));
    if !packages.is_dir() {
        let staging = tempfile::tempdir_in(&folder).unwrap();
        let (target, moto) = (
            staging.path().to_str().unwrap(),
            format!("moto[ec2,s3]=={VERSION}"),
        );
        // The extra "server" would bring in what every other service needs.
        python(&[
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--only-binary=:all:",
            "--target",
            target,
            &moto,
            "flask",
            "flask-cors",
        ])?;
        fs::rename(staging.keep(), &packages).unwrap();
    }
    Ok((interpreter.to_owned(), packages))
}
