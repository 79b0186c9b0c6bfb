//! Reading the log of a component or a machine, wherever it is.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use futures::{AsyncBufReadExt, StreamExt};
use hostel_reconcile::Connection;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::LogParams};

const POLL: Duration = Duration::from_millis(500);
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// How an API server's audit events begin, among its other output.
const AUDIT_EVENT: &str = r#"{"kind":"Event","apiVersion":"audit.k8s.io/"#;

pub enum Source {
    /// On this machine, the oldest first. The last one is the one that grows.
    Files(Vec<PathBuf>),
    /// A component's pod, with either its audit events or its other output.
    Pod {
        pods: Api<Pod>,
        name: String,
        is_audit: bool,
    },
    /// What the agent keeps on a node, through its kubelet.
    Node { cluster: Connection, name: String },
}

#[derive(Clone, Copy)]
pub struct Extent {
    /// Of the lines that are there already. `None` for all.
    pub tail: Option<usize>,
    pub follows: bool,
}

/// Holds the last lines back until the end of what is there already is known.
struct Output<'a> {
    held: VecDeque<String>,
    tail: Option<usize>,
    print: &'a dyn Fn(&str) -> io::Result<()>,
}

impl Output<'_> {
    fn line(&mut self, line: &[u8]) -> io::Result<()> {
        let line = String::from_utf8_lossy(line);
        let Some(tail) = self.tail else {
            return (self.print)(line.trim_end());
        };
        self.held.push_back(line.trim_end().to_owned());
        self.held.drain(..self.held.len().saturating_sub(tail));
        Ok(())
    }

    fn lines(&mut self, text: impl BufRead) -> io::Result<()> {
        text.split(b'\n').try_for_each(|line| self.line(&line?))
    }

    fn catch_up(&mut self) -> io::Result<()> {
        self.tail = None;
        self.held.drain(..).try_for_each(|line| (self.print)(&line))
    }
}

impl Source {
    /// An API server's audit log, with the parts that it has set aside beside it.
    pub fn audit_files(current: &Path) -> Self {
        let entries = current
            .parent()
            .and_then(|it| it.read_dir().ok())
            .into_iter()
            .flatten()
            .flatten();
        let mut files = Vec::from_iter(entries.map(|it| it.path()).filter(|it| it != current));
        files.sort();
        // A part is there twice while it is being compressed.
        files.dedup_by(|packed, plain| packed.with_extension("") == *plain);
        files.push(current.to_owned());
        Self::Files(files)
    }

    /// The last `lines` lines.
    pub async fn tail(&self, lines: usize) -> Result<String> {
        let text = std::cell::RefCell::new(String::new());
        let add = |line: &str| {
            text.borrow_mut().extend([line, "\n"]);
            Ok(())
        };
        self.read(
            Extent {
                tail: Some(lines),
                follows: false,
            },
            &add,
        )
        .await?;
        Ok(text.into_inner())
    }

    pub async fn read(&self, extent: Extent, print: &dyn Fn(&str) -> io::Result<()>) -> Result<()> {
        let mut output = Output {
            held: VecDeque::new(),
            tail: extent.tail,
            print,
        };
        match self {
            Self::Pod {
                pods,
                name,
                is_audit,
            } => {
                let read = read_pod(pods, name, *is_audit, extent.follows, output).await;
                read.with_context(|| format!("cannot read the log of pod {name}"))
            }
            Self::Files(files) => {
                let Some((current, older)) = files.split_last() else {
                    return Ok(());
                };
                for (path, file) in older
                    .iter()
                    .filter_map(|path| Some((path, File::open(path).ok()?)))
                {
                    match path.extension().is_some_and(|it| it == "gz") {
                        true => output.lines(BufReader::new(flate2::read::GzDecoder::new(file)))?,
                        false => output.lines(BufReader::new(file))?,
                    }
                }
                let from = async |offset| {
                    read_file(current, offset)
                        .with_context(|| format!("cannot read {}", current.display()))
                };
                read_growing(from, extent.follows, output).await
            }
            Self::Node { cluster, name } => {
                let [older, current] = hostel_linux::log::FILES;
                output.lines(&read_node(cluster, name, older, 0).await.unwrap_or_default()[..])?;
                let from = async |offset| {
                    read_node(cluster, name, current, offset).await.with_context(|| {
                        format!("cannot read the log of node {name}; on the machine, `journalctl -u 'hostel*'` has it")
                    })
                };
                read_growing(from, extent.follows, output).await
            }
        }
    }
}

/// `from` gives the bytes from an offset on, and none if the file is shorter.
async fn read_growing(
    from: impl AsyncFn(u64) -> Result<Vec<u8>>,
    follows: bool,
    mut output: Output<'_>,
) -> Result<()> {
    let mut offset = 0_u64;
    loop {
        // The last line's end is asked for again. If it is not there, the file has been begun anew.
        let bytes = from(offset.saturating_sub(1)).await?;
        let Some(new) = (if offset == 0 {
            Some(&bytes[..])
        } else {
            bytes.strip_prefix(b"\n")
        }) else {
            offset = 0;
            continue;
        };
        let whole = new
            .iter()
            .rposition(|it| *it == b'\n')
            .map_or(0, |end| end + 1);
        output.lines(&new[..whole])?;
        output.catch_up()?;
        offset += whole as u64;
        if !follows {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}

fn read_file(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

async fn read_node(cluster: &Connection, node: &str, file: &str, offset: u64) -> Result<Vec<u8>> {
    let path = format!("/api/v1/nodes/{node}/proxy/logs/hostel/{file}");
    let request = http::Request::get(path).header(http::header::RANGE, format!("bytes={offset}-"));
    let answer = async {
        let response = cluster
            .client()
            .send(request.body(Vec::new().into())?)
            .await?;
        anyhow::Ok((
            response.status(),
            response.into_body().collect_bytes().await?,
        ))
    };
    match tokio::time::timeout(TIME_LIMIT, answer)
        .await
        .context("no answer")??
    {
        (http::StatusCode::RANGE_NOT_SATISFIABLE, _) => Ok(Vec::new()),
        (status, body) if status.is_success() => Ok(body.into()),
        (status, _) => anyhow::bail!("the answer is {status}"),
    }
}

async fn read_pod(
    pods: &Api<Pod>,
    name: &str,
    is_audit: bool,
    follows: bool,
    mut output: Output<'_>,
) -> Result<()> {
    // The kubelet's own tail would count both kinds of line, so it is found from a first reading.
    let mut seen = String::new();
    for follow in [false, true].into_iter().take(1 + usize::from(follows)) {
        let params = LogParams {
            follow,
            timestamps: true,
            since_time: seen.parse().ok(),
            ..LogParams::default()
        };
        let mut lines = std::pin::pin!(pods.log_stream(name, &params).await?.lines());
        let mut is_new = seen.is_empty();
        while let Some(line) = lines.next().await.transpose()? {
            let (time, text) = line.split_once(' ').unwrap_or_default();
            is_new |= time > seen.as_str();
            if is_new {
                time.clone_into(&mut seen);
                if text.starts_with(AUDIT_EVENT) == is_audit {
                    output.line(text.as_bytes())?;
                }
            }
        }
        output.catch_up()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn following_shows_each_whole_line_once_across_a_rotation() {
        let states = RefCell::new(VecDeque::from([
            "a\nb\nc",
            "a\nb\nc\nd\n",
            "e\n",
            "e\n",
            "e\nf\n",
        ]));
        let from = async |offset: u64| {
            let state = states.borrow_mut().pop_front().context("over")?;
            Ok(state
                .as_bytes()
                .get(offset as usize..)
                .unwrap_or_default()
                .to_vec())
        };
        let printed = RefCell::new(String::new());
        let print = |line: &str| {
            printed.borrow_mut().push_str(line);
            Ok(())
        };
        let output = Output {
            held: VecDeque::new(),
            tail: Some(1),
            print: &print,
        };
        assert!(read_growing(from, true, output).await.is_err());
        assert_eq!(*printed.borrow(), "bcdef");
    }
}
