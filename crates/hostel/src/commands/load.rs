//! `hostel load image`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};

use hostel_api::names::control_plane_namespace;
use serde::Serialize;

use super::create::manifests::DEFAULT_NAMESPACE;
use crate::context::{Context, Intent, find_cluster};
use crate::local_plane::LocalPlane;
use crate::output::OutputArgs;

/// Put an image on a local cluster's nodes
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Import an image archive on every node of a local cluster, and on those that come later
    #[command(after_help = "Example:
  docker save my-app:dev -o app.tar
  hostel load image app.tar --cluster demo")]
    Image {
        /// An OCI or `docker save` archive, gzipped or not
        archive: PathBuf,
        /// The cluster
        #[arg(long, value_name = "NAME")]
        cluster: String,
        /// The cluster's namespace
        #[arg(short, long, default_value = DEFAULT_NAMESPACE)]
        namespace: String,
        #[command(flatten)]
        output: OutputArgs,
    },
}

#[derive(Serialize)]
struct Loaded {
    archive: PathBuf,
    /// The running nodes that imported it.
    nodes: usize,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let What::Image {
        archive,
        cluster: name,
        namespace,
        output,
    } = args.what;
    let management = context.management(Intent::Change).await?;
    let cluster = find_cluster(&management, &namespace, &name).await?;
    let platform = cluster.spec.platform.type_;
    ensure!(
        platform.describe().needs_local_runtime,
        "cluster {namespace}/{name} is on platform {platform}; push the image to a registry that its nodes reach"
    );
    // The name of a refused cluster leads to the nodes of the one that has its namespace.
    ensure!(
        (cluster.status.as_ref()).is_some_and(|it| it.control_plane_endpoint.is_some()),
        "cluster {namespace}/{name} has no control plane; `hostel status` shows what it waits for"
    );
    let plane = LocalPlane::behind(context, &management).await;
    let plane = plane.with_context(|| {
        format!("cluster {namespace}/{name} does not run from this HOSTEL_HOME")
    })?;
    let nodes = hostel_local::load_image(
        &plane.home,
        &control_plane_namespace(&namespace, &name),
        &archive,
    )
    .await?;
    output.print(&Loaded { archive, nodes })?;
    Ok(ExitCode::SUCCESS)
}

impl fmt::Display for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.nodes == 1 { "" } else { "s" };
        write!(
            f,
            "Loaded {} on {} node{plural}. New nodes will get it too.",
            self.archive.display(),
            self.nodes
        )
    }
}
