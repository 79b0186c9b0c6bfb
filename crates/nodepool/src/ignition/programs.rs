//! The programs that the server has for machines that boot from a plain image.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use hostel_api::{
    node_pool::NodePool,
    platform::{ForeignPrograms, Hardware, ProgramSource},
    version::KubeVersion,
};
use hostel_machine_config::{Download, Software};
use hostel_packages::{Bundle, Toolchain};
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::Instant};

use super::facts::Obstacle;

type Key = (KubeVersion, Option<ForeignPrograms>);

const RETRY: Duration = Duration::from_secs(30);

/// Without a toolchain it stays empty, and machines must come with their programs.
pub(super) struct BinaryCache {
    toolchain: Option<Toolchain>,
    bundles: Arc<Mutex<Bundles>>,
    /// Apart from the queue, so that a download delays no other pool's payload.
    tasks: Mutex<JoinSet<()>>,
}

#[derive(Default)]
struct Bundles {
    versions: HashMap<Key, Supply>,
    by_digest: HashMap<String, PathBuf>,
}

#[derive(Clone)]
enum Supply {
    Ready(Arc<Software>),
    /// Why not, and when to try again unless that is under way.
    Missing(Obstacle, Option<Instant>),
}

impl BinaryCache {
    pub fn new(toolchain: Option<Toolchain>) -> Self {
        Self {
            toolchain,
            bundles: Arc::default(),
            tasks: Mutex::default(),
        }
    }

    pub fn file(&self, sha256: &str) -> Option<PathBuf> {
        self.bundles.lock().by_digest.get(sha256).cloned()
    }

    /// What the payload of `pool` installs. After an obstacle, asking again later may succeed.
    pub fn software(
        &self,
        pool: &NodePool,
        version: KubeVersion,
    ) -> Result<Option<Software>, Obstacle> {
        let (Some(toolchain), ProgramSource::IgnitionServer) =
            (&self.toolchain, pool.hardware().programs())
        else {
            return Ok(None);
        };
        let key = (
            version,
            pool.foreign_programs().map_err(Obstacle::InvalidConfig)?,
        );
        let mut bundles = self.bundles.lock();
        let obstacle = match bundles.versions.get(&key).cloned() {
            Some(Supply::Ready(software)) => return Ok(Some(for_pool(software, pool))),
            Some(Supply::Missing(obstacle, retry))
                if retry.is_none_or(|at| Instant::now() < at) =>
            {
                return Err(obstacle);
            }
            Some(Supply::Missing(obstacle, _)) => obstacle,
            None => Obstacle::FetchingPrograms(version),
        };
        bundles
            .versions
            .insert(key.clone(), Supply::Missing(obstacle.clone(), None));
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(fetch(toolchain.clone(), key, Arc::clone(&self.bundles)));
        Err(obstacle)
    }
}

async fn fetch(toolchain: Toolchain, key: Key, bundles: Arc<Mutex<Bundles>>) {
    let outcome = toolchain.bundle(key.0, key.1.as_ref()).await;
    let mut bundles = bundles.lock();
    let supply = match outcome {
        Ok(bundle) => {
            let sources = bundle
                .files
                .iter()
                .map(|file| (file.sha256.clone(), file.source.clone()));
            bundles.by_digest.extend(sources);
            Supply::Ready(Arc::new(software(bundle)))
        }
        Err(error) => Supply::Missing(
            Obstacle::InvalidConfig(format!(
                "the operator cannot get the node programs: {error}"
            )),
            Some(Instant::now() + RETRY),
        ),
    };
    bundles.versions.insert(key, supply);
}

fn software(Bundle { installed, files }: Bundle) -> Software {
    let downloads = files.into_iter().map(|file| Download {
        path: file.path.display().to_string(),
        sha256: file.sha256,
    });
    Software {
        downloads: downloads.collect(),
        index: serde_json::to_vec(&installed).unwrap_or_default(),
        command: vec![installed.agent.display().to_string(), "node".to_owned()],
    }
}

/// Names the agent's command, which says how the machine learns who it is.
fn for_pool(software: Arc<Software>, pool: &NodePool) -> Software {
    let mut software = Arc::unwrap_or_clone(software);
    let is_local = matches!(pool.hardware(), Hardware::LocalVm(_));
    software
        .command
        .push(if is_local { "vm" } else { "ec2" }.to_owned());
    software
}
