//! Downloads from a server on loopback that misbehaves as told.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::*;

/// A conda package whose one file, `bin/tool`, holds "hello\n".
const PACKAGE: &str = "\
    425a68393141592653592de35bb700006e7b80c99000044000e780004072659e00080820005446a43406434f44cd\
    4f4d412535346806801ea07dc5a32104a28422f7c6b277592408803b0f388a8808d58161c7870749f9853464ebea\
    abb1d559aedc8008bf1772453850902de35bb7";
const FILE: &str = "tool-1.0-0.tar.bz2";

#[derive(Clone, Copy)]
enum Answer {
    /// Honours `Range`.
    Properly,
    FromTheStart,
    HalfThenHangUp,
    Altered,
    TooLong,
    Status(u16),
}

struct Mirror {
    url: String,
    /// The offset that each request asked for.
    requests: Arc<Mutex<Vec<usize>>>,
    cache: Cache,
    directory: tempfile::TempDir,
}

fn archive() -> Vec<u8> {
    hex::decode(PACKAGE).unwrap()
}

fn respond(answer: Answer, offset: usize) -> Vec<u8> {
    let whole = archive();
    let (status, body) = match answer {
        Answer::Properly if offset > 0 => (206, whole[offset..].to_vec()),
        Answer::Properly | Answer::FromTheStart | Answer::HalfThenHangUp => (200, whole),
        Answer::Altered => (200, vec![0; whole.len()]),
        Answer::TooLong => (200, whole.repeat(2)),
        Answer::Status(status) => (status, Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status} X\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    let sent = if matches!(answer, Answer::HalfThenHangUp) {
        body.len() / 2
    } else {
        body.len()
    };
    [head.as_bytes(), &body[..sent]].concat()
}

impl Mirror {
    /// Goes away after the last answer.
    fn answering(answers: &[Answer]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!(
            "http://user:secret@{}/conda-forge",
            listener.local_addr().unwrap()
        );
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (answers, seen) = (answers.to_vec(), Arc::clone(&requests));
        std::thread::spawn(move || {
            for answer in answers {
                let (mut stream, _) = listener.accept().unwrap();
                let head: Vec<String> = BufReader::new(&stream)
                    .lines()
                    .map(Result::unwrap)
                    .take_while(|line| !line.is_empty())
                    .collect();
                assert_eq!(
                    head[0],
                    format!("GET /conda-forge/linux-64/{FILE} HTTP/1.1")
                );
                let offset = head.iter().find_map(|line| {
                    line.strip_prefix("range: bytes=")?
                        .trim_end_matches('-')
                        .parse()
                        .ok()
                });
                seen.lock().push(offset.unwrap_or(0));
                stream
                    .write_all(&respond(answer, offset.unwrap_or(0)))
                    .unwrap();
            }
        });
        let directory = tempfile::tempdir().unwrap();
        Self {
            url,
            requests,
            cache: Cache {
                root: directory.path().join("cache"),
            },
            directory,
        }
    }

    /// The contents of the package's one file, or the error's message.
    async fn fetch(&self) -> Result<String, String> {
        let line = format!(
            "linux-64 {FILE} {} {}",
            archive().len(),
            hex::encode(Sha256::digest(archive()))
        );
        let channel = || {
            Channel::resolve(
                |name| (name == "HOSTEL_CONDA_CHANNEL").then(|| self.url.clone()),
                &[],
            )
        };
        let fetched = package(
            &self.cache,
            Pin::parse(&line).unwrap(),
            channel,
            &Progress::default(),
        )
        .await;
        fetched
            .map(|directory| fs::read_to_string(directory.join("bin/tool")).unwrap())
            .map_err(|error| error.to_string())
    }

    fn scratch(&self) -> PathBuf {
        let digest = hex::encode(Sha256::digest(archive()));
        self.cache
            .entries()
            .join(format!("unfinished/tool-1.0-{digest:.8}"))
    }
}

#[tokio::test]
async fn concurrent_and_later_callers_share_one_download() {
    let mirror = Mirror::answering(&[Answer::Properly]);
    let (first, second) = tokio::join!(mirror.fetch(), mirror.fetch());
    assert_eq!(
        [
            first.unwrap(),
            second.unwrap(),
            mirror.fetch().await.unwrap()
        ],
        ["hello\n"; 3]
    );
    assert_eq!(*mirror.requests.lock(), [0]);
    assert!(!mirror.scratch().exists());
}

#[tokio::test]
async fn an_interrupted_download_goes_on_where_it_stopped() {
    for last in [Answer::Properly, Answer::FromTheStart] {
        let mirror = Mirror::answering(&[
            Answer::HalfThenHangUp,
            Answer::Status(503),
            Answer::Status(503),
            last,
        ]);
        assert!(mirror.fetch().await.unwrap_err().contains("503"));
        // As a killed process would leave it.
        fs::create_dir_all(mirror.scratch().join("staging/bin/tool")).unwrap();
        assert_eq!(mirror.fetch().await.unwrap(), "hello\n");
        let half = archive().len() / 2;
        assert_eq!(*mirror.requests.lock(), [0, half, half, half]);
    }
}

#[tokio::test]
async fn a_wrong_file_is_refused_and_forgotten() {
    let mirror = Mirror::answering(&[Answer::Altered, Answer::TooLong, Answer::Properly]);
    assert!(
        mirror
            .fetch()
            .await
            .unwrap_err()
            .contains("SHA-256 checksum")
    );
    assert!(mirror.fetch().await.unwrap_err().contains("longer than"));
    assert_eq!(mirror.fetch().await.unwrap(), "hello\n");
}

#[tokio::test]
async fn a_failure_names_the_file_and_the_remedy_but_no_password() {
    let mirror = Mirror::answering(&[Answer::Status(404)]);
    let message = mirror.fetch().await.unwrap_err();
    assert!(
        [FILE, "404 Not Found", "HOSTEL_CONDA_CHANNEL"]
            .iter()
            .all(|part| message.contains(part)),
        "{message}"
    );
    assert!(!message.contains("secret"), "{message}");
}

#[tokio::test]
async fn a_full_disk_is_called_that() {
    let mirror = Mirror::answering(&[Answer::Properly]);
    fs::create_dir_all(mirror.scratch()).unwrap();
    std::os::unix::fs::symlink("/dev/full", mirror.scratch().join(FILE)).unwrap();
    let message = mirror.fetch().await.unwrap_err();
    assert!(
        message.contains("disk is full") && message.contains("HOSTEL_CACHE"),
        "{message}"
    );
}

#[tokio::test]
async fn a_directory_serves_as_a_mirror() {
    let mut mirror = Mirror::answering(&[]);
    mirror.url = Url::from_directory_path(mirror.directory.path())
        .unwrap()
        .to_string();
    assert!(mirror.fetch().await.unwrap_err().contains("No such file"));
    fs::create_dir(mirror.directory.path().join("linux-64")).unwrap();
    fs::write(
        mirror.directory.path().join("linux-64").join(FILE),
        archive(),
    )
    .unwrap();
    assert_eq!(mirror.fetch().await.unwrap(), "hello\n");
}
