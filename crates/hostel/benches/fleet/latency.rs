//! From patching a pool's replicas to seeing them in its MachineDeployment.

use std::time::{Duration, Instant};

use hostel_api::capi::MachineDeployment;
use hostel_reconcile::{Connection, Filter};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    load,
    replay::{DEPLOYMENTS, as_created},
    report::report,
    server::{Audit, Server},
};

const PATCHES: usize = 50;
const PAUSE: Duration = Duration::from_millis(300);
const FLOODER: &str = "flood";
const FLOODER_POOLS: usize = 500;
/// Much less than the operator needs for that many pools, so that they are always queued.
const FLOOD_PERIOD: Duration = Duration::from_millis(500);

pub async fn quiet(server: &Server, clusters: usize) {
    compare("quiet", server, clusters, 0).await;
}

pub async fn prepare_flood(server: &Server) {
    server.admin.add_cluster(FLOODER, FLOODER_POOLS).await;
}

/// One cluster is paused and resumed without end, which rewrites all its pools each time.
pub async fn flooded(server: &mut Server, clusters: usize) {
    let (began, mut audit) = (Instant::now(), Audit::default());
    let cluster = load::cluster(FLOODER);
    let flood = async {
        for paused in ["true", "false"].iter().cycle() {
            let patch = json!({"spec": {"pausedUntil": paused}});
            server.admin.patch(&cluster, "", &patch).await;
            sleep(FLOOD_PERIOD).await;
        }
    };
    tokio::select! {
        () = flood => {}
        () = compare("flooded", server, clusters, 2) => {}
    }
    server.read_audit(&mut audit);
    let rate = audit.all_writes() as f64 / began.elapsed().as_secs_f64();
    println!("  the operator made {rate:.0} writes a second meanwhile");
}

/// A MachineDeployment like the pools', but of no pool.
async fn stray_deployment(server: &Server, name: &str) -> Value {
    let all = server.admin.list(DEPLOYMENTS.0, DEPLOYMENTS.1).await;
    let mut stray = as_created(all.into_iter().next().unwrap());
    stray["metadata"]["name"] = name.into();
    stray["metadata"]["annotations"][hostel_api::keys::NODE_POOL] = "none".into();
    server.admin.create(&stray).await;
    stray
}

/// Takes turns between the operator and two bare writes. `first` picks pools that are still unpatched.
async fn compare(name: &str, server: &Server, clusters: usize, first: usize) {
    let (client, stray) = (&server.admin, stray_deployment(server, name).await);
    let connection = Connection::new(server.api.client());
    // Watching the flood too would load the server and this process.
    let filter = format!("metadata.namespace!={}-{FLOODER}", load::NAMESPACE);
    let deployments = connection.cache_where::<MachineDeployment>(Filter::fields(filter));
    deployments.ready().await;
    let (mut through, mut bare) = (Vec::new(), Vec::new());
    for round in 0..PATCHES {
        let cluster = load::cluster_name(round % clusters);
        let replicas = 3 + i32::try_from(round / clusters).unwrap();
        let patch = json!({"spec": {"replicas": replicas}});
        let (home, pool) = (
            format!("{}-{cluster}", load::NAMESPACE),
            load::pool_name(&cluster, first),
        );
        let mut changes = deployments.changes();

        sleep(PAUSE).await;
        let began = Instant::now();
        client.patch(&load::pool(&cluster, first), "", &patch).await;
        while deployments.get(&home, &pool).unwrap().spec.replicas != Some(replicas) {
            changes.next().await;
        }
        through.push(began.elapsed().as_secs_f64());

        // The pool comes second, so that the operator's answer to it is not in the way.
        sleep(PAUSE).await;
        let began = Instant::now();
        let other = json!({"spec": {"replicas": round + 3}});
        client.patch(&stray, "", &other).await;
        client
            .patch(&load::pool(&cluster, first + 1), "", &patch)
            .await;
        bare.push(began.elapsed().as_secs_f64());
    }
    let through = report(&format!("{name}: patch to MachineDeployment"), through);
    let bare = report(&format!("{name}: two bare writes"), bare);
    println!("  ratio of the medians: {:.2}", through / bare);
}
