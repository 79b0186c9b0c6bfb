//! `hostel node invite`: the Machine that lets one of the user's machines join, and its invitation.

use std::{net::IpAddr, process::ExitCode, time::Duration};

use anyhow::{Context as _, anyhow, ensure};
use hostel_api::{
    capi::{self, Machine, MachineSpec, ObjectRef},
    hosted_cluster::HostedCluster,
    infra::{self, UserMachine, UserMachineSpec},
    keys, names,
    node_pool::NodePool,
    node_spec::{MachineIdentity, V1},
};
use hostel_machine_config::Invitation;
use hostel_nodepool::{PoolRef, tokens};
use hostel_reconcile::{Connection, Filter};
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde_json::json;

use crate::commands::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::context::{Context, Intent};

const USER_DATA_TIMEOUT: Duration = Duration::from_secs(120);

/// Allow one machine to join a NodePool of platform None, and print its invitation
///
/// The invitation holds the pool's token, so keep it secret. It is good for at least five hours; run the command again for a new one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel node invite rack --name rack-1 --address 192.0.2.21 > rack-1.json
  hostel node invite rack --name rack-2 --address 192.0.2.22 | ssh rack-2 sudo hostel node join - --service")]
pub struct Args {
    /// The NodePool
    pool: String,
    /// The NodePool's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// The name of the Node, and of its Machine
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The machine's address, at which the API server and the other nodes reach it
    #[arg(long)]
    address: IpAddr,
    /// An invitation is always JSON
    #[arg(short = 'o', long = "output", value_parser = ["json"], value_name = "FORMAT")]
    _format: Option<String>,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    let management = context.management(Intent::Change).await?;
    let owner = PoolRef::new(&args.namespace, &args.pool);
    let pool: NodePool = management
        .get(&args.namespace, &args.pool)
        .await?
        .ok_or_else(|| anyhow!("there is no NodePool {owner}"))?;
    ensure!(
        !pool.platform().makes_machines(),
        "NodePool {owner} makes its own machines; for yours, make a pool with `hostel create nodepool none`"
    );
    ensure!(
        pool.metadata.deletion_timestamp.is_none(),
        "NodePool {owner} is being deleted"
    );
    let cluster_name = &pool.spec.cluster_name;
    let cluster: HostedCluster = management
        .get(&args.namespace, cluster_name)
        .await?
        .ok_or_else(|| {
            anyhow!("NodePool {owner} names the HostedCluster {cluster_name}, which does not exist")
        })?;
    let namespace = names::control_plane_namespace(&args.namespace, cluster_name);

    let (secret_name, user_data) = tokio::time::timeout(USER_DATA_TIMEOUT, wait_for_user_data(&management, &namespace, &owner))
        .await
        .with_context(|| format!("NodePool {owner} has no user data yet; `hostel status {cluster_name}` shows what it waits for"))?;
    admit(
        &management,
        &args,
        &namespace,
        &owner,
        cluster.spec.infra_id.as_deref().unwrap_or(cluster_name),
        secret_name,
    )
    .await?;

    let machine = MachineIdentity {
        version: V1,
        provider_id: UserMachine::provider_id(&namespace, &args.name),
        node_name: args.name,
        address: args.address,
        instance_type: None,
        shares_kernel: false,
        labels: Default::default(),
    };
    crate::output::print_json(&Invitation {
        version: V1,
        machine,
        user_data,
    })?;
    eprintln!(
        "Give this invitation to `sudo hostel node join` on {}. It holds a secret.",
        args.address
    );
    Ok(ExitCode::SUCCESS)
}

/// The Secret's name and contents, of the revision which the pool's new nodes get.
async fn wait_for_user_data(
    management: &Connection,
    namespace: &str,
    owner: &PoolRef,
) -> (String, String) {
    let secrets =
        management.cache_where::<Secret>(Filter::labels(tokens::SELECTOR).in_namespace(namespace));
    let mut changes = secrets.changes();
    loop {
        let mut of_pool: Vec<_> = secrets
            .all()
            .iter()
            .filter_map(|secret| tokens::Token::from_secret(secret).ok())
            .collect();
        of_pool.retain(|token| token.pool == *owner);
        let secret = tokens::target(&of_pool).and_then(|token| {
            secrets.get(
                namespace,
                &tokens::user_data_secret_name(&owner.name, &token.revision),
            )
        });
        if let Some(secret) = secret
            && let Some(user_data) = tokens::user_data(&secret)
        {
            return (
                secret.name_any(),
                String::from_utf8_lossy(user_data).into_owned(),
            );
        }
        changes.next().await;
    }
}

/// Makes the Machine and its UserMachine, unless an earlier run did.
async fn admit(
    management: &Connection,
    args: &Args,
    namespace: &str,
    owner: &PoolRef,
    infra_id: &str,
    user_data_secret: String,
) -> anyhow::Result<()> {
    let name = &args.name;
    let metadata = ObjectMeta {
        namespace: Some(namespace.to_owned()),
        name: Some(name.clone()),
        labels: Some([(capi::CLUSTER_NAME_LABEL.to_owned(), infra_id.to_owned())].into()),
        annotations: Some([(keys::NODE_POOL.to_owned(), owner.to_string())].into()),
        ..ObjectMeta::default()
    };
    let taken = format!(
        "the cluster already has a machine {name}, in another pool or at another address; \
         choose another --name, or remove it with `kubectl -n {namespace} delete machine {name}`"
    );

    // The Machine is first: it is what the pool deletes, and it takes its UserMachine with it.
    if let Some(machine) = management.get::<Machine>(namespace, name).await? {
        ensure!(
            PoolRef::owner_of(&machine.metadata).as_ref() == Some(owner),
            taken
        );
        ensure!(
            machine.meta().deletion_timestamp.is_none(),
            "Machine {} is being deleted; try again when it is gone",
            machine.name_any()
        );
        // The pool tells from this which revision the machine has joined with.
        if machine.node_name().is_none() {
            let patch = json!({"spec": {"bootstrap": {"dataSecretName": user_data_secret}}});
            management.patch(&machine, patch).await?;
        }
    } else {
        let infrastructure_ref = ObjectRef {
            api_group: infra::GROUP.to_owned(),
            kind: UserMachine::kind(&()).into(),
            name: name.clone(),
        };
        let mut spec = MachineSpec {
            cluster_name: infra_id.to_owned(),
            infrastructure_ref,
            ..MachineSpec::default()
        };
        spec.bootstrap.data_secret_name = Some(user_data_secret);
        management
            .create(&Machine {
                metadata: metadata.clone(),
                spec,
                status: None,
            })
            .await?;
    }
    let spec = UserMachineSpec {
        node_name: name.clone(),
        address: Some(args.address),
        provider_id: None,
    };
    match management.get::<UserMachine>(namespace, name).await? {
        Some(existing) => ensure!(
            existing.spec.node_name == spec.node_name && existing.spec.address == spec.address,
            taken
        ),
        None => {
            let status = None;
            management
                .create(&UserMachine {
                    metadata,
                    spec,
                    status,
                })
                .await?;
        }
    }
    Ok(())
}
