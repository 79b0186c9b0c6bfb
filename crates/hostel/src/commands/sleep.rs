//! `hostel sleep` and `hostel wake`: set the annotation, and follow the status.

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{
    duration,
    hosted_cluster::{
        HostedCluster,
        sleep::{SLEEP, SleepState},
    },
};
use hostel_fleet::{Feed, Look, State};
use hostel_reconcile::{Connection, ObjectKey, one_line};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    confirm::Confirmation,
    context::{Context, Intent, find_cluster},
    output::{self, OutputArgs},
};

/// Remove a hosted cluster's nodes and stop its control plane, until a request wakes it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel sleep --name demo

Its data, its address and the specs of its pools stay as they are.")]
pub struct SleepArgs {
    #[command(flatten)]
    cluster: Which,

    #[command(flatten)]
    confirmation: Confirmation,
}

/// Start a sleeping cluster, and bring its nodes back
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel wake --name demo")]
pub struct WakeArgs {
    #[command(flatten)]
    cluster: Which,
}

#[derive(clap::Args)]
struct Which {
    /// The cluster
    #[arg(long, value_parser = dns_label)]
    name: String,

    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,

    /// How long to wait. The operator goes on without this command
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = duration::parse)]
    timeout: Duration,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Outcome<'a> {
    namespace: &'a str,
    name: &'a str,
    state: SleepState,
}

pub async fn sleep(args: SleepArgs, context: &Context) -> Result<ExitCode> {
    run(&args.cluster, Some(args.confirmation), context).await
}

pub async fn wake(args: WakeArgs, context: &Context) -> Result<ExitCode> {
    run(&args.cluster, None, context).await
}

/// Returns the annotation's new value.
pub async fn ask(
    management: &Connection,
    cluster: &HostedCluster,
    to_sleep: bool,
) -> Result<String> {
    let request = format!("{to_sleep} at {}", Timestamp::now());
    management
        .patch(
            cluster,
            json!({"metadata": {"annotations": {SLEEP: request}}}),
        )
        .await?;
    Ok(request)
}

/// Only falling asleep has a `confirmation`.
async fn run(
    which: &Which,
    confirmation: Option<Confirmation>,
    context: &Context,
) -> Result<ExitCode> {
    let Which {
        name, namespace, ..
    } = which;
    let management = context.management(Intent::Change).await?;
    let cluster = find_cluster(&management, namespace, name).await?;
    let (key, to_sleep) = (ObjectKey::of(&cluster), confirmation.is_some());
    let pause =
        hostel_api::pause::Pause::of(cluster.spec.paused_until.as_deref(), Timestamp::now());
    ensure!(
        !pause.is_active(),
        "cluster {key} is paused; remove its spec.pausedUntil first"
    );
    if let Some(confirmation) = confirmation {
        confirmation.ask(format_args!(
            "Drain and remove the nodes of cluster {key}, and stop it?"
        ))?;
    }
    let request = ask(&management, &cluster, to_sleep).await?;
    let feed = Feed::open(&management, Some(namespace)).await?;
    feed.wait(which.timeout, output::note, |overview| {
        let view = overview
            .cluster(&key)
            .with_context(|| format!("cluster {key} was deleted"))?;
        let waits = view.standing.waiting_for.clone();
        if let (State::Blocked | State::Deleting, Some(why)) = (view.standing.state, &waits) {
            bail!("cluster {key}: {}", one_line(why));
        }
        let Some(sleep) = view
            .sleep
            .as_ref()
            .filter(|it| it.request.as_ref() == Some(&request))
        else {
            return Ok(Look::Waiting(
                waits.unwrap_or_else(|| "waiting for the operator".to_owned()),
            ));
        };
        let own_pools = view.pools.iter().filter(|it| it.makes_machines);
        let waits = match (to_sleep, sleep.state, &sleep.refusal) {
            (true, _, Some(why)) => bail!("cluster {key} stays awake: {}", one_line(why)),
            (true, SleepState::Awake | SleepState::Waking, _) => {
                bail!("cluster {key} has been woken again; a client still uses it")
            }
            (true, SleepState::Draining, _) => {
                let mut machines = view
                    .pools
                    .iter()
                    .flat_map(|it| &it.machines)
                    .map(|it| &it.standing);
                machines
                    .find_map(|it| {
                        Some(format!("machine {}: {}", it.name, it.waiting_for.as_ref()?))
                    })
                    .or(waits)
            }
            (true, ..) => waits.filter(|_| view.standing.state != State::Asleep),
            (false, SleepState::Awake, _) => own_pools
                .filter(|it| it.standing.state == State::Pending)
                .find_map(|it| it.explain()),
            (false, ..) => waits,
        };
        Ok(waits.map_or(Look::Done, Look::Waiting))
    })
    .await?;
    let state = if to_sleep {
        SleepState::Asleep
    } else {
        SleepState::Awake
    };
    which.output.print(&Outcome {
        namespace,
        name,
        state,
    })?;
    Ok(ExitCode::SUCCESS)
}

impl fmt::Display for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.state == SleepState::Asleep {
            "sleeps; a request wakes it"
        } else {
            "is awake"
        };
        write!(f, "Cluster {}/{} {state}.", self.namespace, self.name)
    }
}
