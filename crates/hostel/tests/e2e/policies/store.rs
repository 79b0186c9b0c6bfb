//! SeaweedFS, as an S3 server on loopback.

use std::{path::PathBuf, process::Stdio};

use hostel_testkit::eventually;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::harness::Host;

const ENDPOINT: &str = "127.0.0.1:8333";
const KEY: &str = "dummy";
pub const DESTINATION: &str = "s3://backups/hostel";

pub struct Seaweed {
    command: Command,
    process: Option<Child>,
}

pub fn program() -> Option<PathBuf> {
    let found = std::env::var_os("HOSTEL_TEST_WEED").map(PathBuf::from);
    if found.is_none() {
        hostel_testkit::skip("HOSTEL_TEST_WEED does not name SeaweedFS's program weed");
    }
    found
}

/// `hostel`, with the environment that leads it to the store.
pub fn hostel(host: &Host, arguments: &str) -> Command {
    let mut command = host.command(arguments);
    command
        .env("AWS_ENDPOINT_URL", format!("http://{ENDPOINT}"))
        .env("AWS_EC2_METADATA_DISABLED", "true");
    command.envs([("AWS_ACCESS_KEY_ID", KEY), ("AWS_SECRET_ACCESS_KEY", KEY)]);
    command
}

impl Seaweed {
    pub async fn with_bucket(host: &Host, weed: PathBuf) -> Self {
        let directory = host.scratch().join("seaweed");
        std::fs::create_dir(&directory).unwrap();
        let mut command = Command::new(&weed);
        command.args("server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.volumeSizeLimitMB=64 -volume.max=32".split(' '));
        command.envs([
            ("AWS_ACCESS_KEY_ID", KEY),
            ("AWS_SECRET_ACCESS_KEY", KEY),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        command
            .current_dir(&directory)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let mut seaweed = Self {
            command,
            process: None,
        };
        seaweed.start().await;
        eventually("the bucket", || async {
            let mut shell = Command::new(&weed);
            let made = crate::harness::run(
                shell.args(["shell", "-master=127.0.0.1:9333"]),
                "s3.bucket.create -name backups\n",
            )
            .await;
            made.stdout.contains("created bucket").then_some(())
        })
        .await;
        seaweed
    }

    pub async fn start(&mut self) {
        self.process = Some(self.command.spawn().unwrap());
        eventually("the store to listen", || async {
            TcpStream::connect(ENDPOINT).await.ok()
        })
        .await;
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }
}
