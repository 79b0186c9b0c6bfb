//! The settled pools of a release. If a test here fails, an upgrade would disturb users' nodes.

use std::sync::Arc;

use hostel_api::aws_machine::{DEFAULT_AMI, NEWEST_AMI};
use hostel_api::conditions::{self, Conditions};
use hostel_api::{aws_machine::AWSMachineTemplate, infra::LocalMachineTemplate};
use hostel_api::{capi::MachineSet, hosted_cluster::HostedCluster, keys, node_pool::NodePool};
use hostel_machine_config::UserData;
use hostel_reconcile::{Object, Write, plan::Change};
use hostel_testkit::released::{self, Stored, hosted, management, named};
use jiff::SignedDuration;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use kube::ResourceExt;
use serde_json::json;

use crate::config::Sources;
use crate::in_place::{notes, plan as in_place};
use crate::owned::Owned;
use crate::owner::{PoolRef, label};
use crate::planner::{self, Inputs, Observed, Plan, control_plane_namespace};
use crate::tokens::{self, Credential, Token, TokenError};

/// Each pool's revision and machine template. Do not update the values.
const GOLDEN: &[(&str, &str, Option<&str>)] = &[
    ("batch", "f22c8c2f", Some("batch-c2c84f28")),
    ("burst", "62ad9962", Some("burst-c2c84f28")),
    ("fast", "b623deda", Some("fast-50131157")),
    ("huge", "050dcdc7", Some("huge-c2c84f28")),
    ("kept", "84180000", Some("kept-0b2fbd4b")),
    ("plain", "62ad9962", Some("plain-c2c84f28")),
    ("rack", "62ad9962", None),
    (
        "simulated-template",
        "62ad9962",
        Some("simulated-template-0b2fbd4b"),
    ),
    (
        "train-c0301c4567",
        "62ad9962",
        Some("train-c0301c4567-145057ff"),
    ),
    ("cloud", "babcd22c", Some("cloud-597d6ca2")),
];

fn all_in<K: Stored>(namespace: &str) -> Vec<Arc<K>> {
    let objects = management::<K>().into_iter().map(Arc::new);
    Vec::from_iter(objects.filter(|it| it.namespace().as_deref() == Some(namespace)))
}

fn owned_by<K: Stored>(pool: &NodePool) -> Vec<Arc<K>> {
    let mut objects = all_in::<K>(&control_plane_namespace(pool));
    objects.retain(|it| PoolRef::owner_of(it.meta()) == Some(PoolRef::of(&pool.metadata)));
    objects
}

fn observe(pool: NodePool) -> Observed {
    observe_with(pool, Vec::new())
}

fn observe_with(pool: NodePool, more: Vec<Arc<ConfigMap>>) -> Observed {
    let home = control_plane_namespace(&pool);
    let cluster: HostedCluster = named(management(), &pool.spec.cluster_name);
    let mut config_maps = all_in::<ConfigMap>(&home);
    let taken_names = config_maps.iter().map(|it| it.name_any()).collect();
    config_maps.retain(|it| label(&it.metadata, keys::NODE_POOL) == Some(&pool.name_any()));
    let is_generated = |it: &&Arc<ConfigMap>| it.labels().contains_key(keys::GENERATED_LABEL);
    let sources = Sources {
        config_maps: [all_in("clusters"), more].concat(),
        secrets: all_in("clusters"),
        generated: config_maps.iter().filter(is_generated).cloned().collect(),
    };
    let secrets = all_in::<Secret>(&home);
    let ca = (secrets.iter()).find(|it| it.name_any() == keys::IGNITION_CA_SECRET);
    let ca = ca.unwrap().data.as_ref().unwrap()["tls.crt"].0.clone();
    Observed {
        ignition_ca: Some(String::from_utf8(ca).unwrap()),
        programs: Default::default(),
        awaits_wave: false,
        inputs: Arc::new(Inputs::read(&cluster, &pool, &sources)),
        owned: Owned {
            secrets: owned_by(&pool),
            config_maps,
            templates: (owned_by::<LocalMachineTemplate>(&pool)
                .into_iter()
                .map(Into::into))
            .chain(
                owned_by::<AWSMachineTemplate>(&pool)
                    .into_iter()
                    .map(Into::into),
            )
            .collect(),
            deployments: owned_by(&pool),
            sets: owned_by(&pool),
            health_checks: owned_by(&pool),
            machines: owned_by(&pool),
        },
        pool: Arc::new(pool),
        cluster: Arc::new(cluster),
        taken_names,
    }
}

fn writes(plan: &Plan) -> Vec<String> {
    let lists = [&plan.first, &plan.ordered, &plan.independent];
    let all = lists.into_iter().flat_map(|list| &list.0);
    all.map(ToString::to_string).collect()
}

fn updated<'a, K: Object>(mut writes: impl Iterator<Item = &'a Write>) -> Option<Arc<K>> {
    writes.find_map(|it| match &it.change {
        Change::Update(update) => update.wanted.downcast(),
        _ => None,
    })
}

#[test]
fn pools_keep_their_revisions_and_need_no_write() {
    let pools = management::<NodePool>();
    assert_eq!(pools.len(), GOLDEN.len());
    for (name, revision, template) in GOLDEN {
        let observed = observe(named(pools.clone(), name));
        let Observed { cluster, pool, .. } = &observed;
        assert_eq!(observed.inputs.revision().unwrap().id, *revision, "{name}");
        let found = crate::capi::template(cluster, pool);
        assert_eq!(found.as_deref(), *template, "{name}");

        let plan = planner::plan(&observed, released::now(), &mut Credential::random);
        assert_eq!(writes(&plan), [""; 0], "{name}");

        // Tokens are rotated in the Secrets that they are in.
        let later = released::now() + SignedDuration::from_hours(24 * 365);
        let later = writes(&planner::plan(&observed, later, &mut Credential::random));
        let rotates = |write: &String| write.starts_with("update Secret");
        let disturbs = |write: &&String| !write.contains(" Secret ");
        assert!(later.iter().any(rotates), "{name}: {later:?}");
        assert_eq!(later.iter().find(disturbs), None, "{name}");
    }
}

#[test]
fn no_node_is_told_to_update() {
    let set: MachineSet = named(management(), "kept");
    let node = |name: &str| Some(Arc::new(named(hosted::<Node>(), name)));
    let (pool, _) = notes::observe(&set, all_in("clusters-demo"), node).unwrap();
    assert!(pool.members.len() == 1 && pool.members[0].node.is_some());
    let plan = in_place::plan(&pool, released::now());
    assert_eq!(plan.outcome, in_place::Outcome::Finished);
    assert!(plan.tell.is_empty() && plan.updating.is_empty());
}

#[test]
fn tokens_and_user_data_open_and_a_later_token_is_refused() {
    let secrets = management::<Secret>();
    let is_token = |it: &&Secret| label(&it.metadata, tokens::LABEL) == Some("token");
    let stored = Vec::from_iter(secrets.iter().filter(is_token).cloned());
    assert!(stored.len() >= GOLDEN.len());
    for mut secret in stored {
        let token = Token::from_secret(&secret).unwrap();
        assert_eq!(token.revision_inputs().unwrap().id(), token.revision);

        let name = tokens::user_data_secret_name(&token.pool.name, &token.revision);
        let stub = named(secrets.clone(), &name);
        let stub = tokens::user_data(&stub).unwrap();
        let user_data = UserData::from_json(stub).unwrap();
        assert_eq!(user_data.token, token.current.bearer);
        assert_eq!(user_data.to_json(), stub);

        let data = secret.data.as_mut().unwrap();
        data.insert("format-version".into(), ByteString("1000".into()));
        let refusal = Token::from_secret(&secret);
        assert!(matches!(refusal, Err(TokenError::Newer { .. })));
    }
}

#[test]
fn a_file_system_that_was_only_reported_waits_for_a_refresh() {
    let map = |arguments: &[&str]| -> Arc<ConfigMap> {
        let storage = json!({"filesystems": [{"device": "/dev/xvdb", "format": "xfs", "wipeFilesystem": true}]});
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "data"},
            "spec": {"kernelArguments": arguments, "config": {"ignition": {"version": "3.2.0"}, "storage": storage}},
        });
        let map = json!({"metadata": {"namespace": "clusters", "name": "data"}, "data": {"config": config.to_string()}});
        Arc::new(serde_json::from_value(map).unwrap())
    };
    let mut pool: NodePool = named(management(), "cloud");
    (pool.spec.config).push(serde_json::from_value(json!({"name": "data"})).unwrap());
    // Returns the pool with its new status, and whether it rolls.
    let pass = |pool: &NodePool, maps: &[Arc<ConfigMap>]| {
        let observed = observe_with(pool.clone(), maps.to_vec());
        let plan = planner::plan(&observed, released::now(), &mut Credential::random);
        let rolls = writes(&plan)
            .iter()
            .any(|it| it.contains("MachineDeployment"));
        let written = updated::<NodePool>(plan.status.iter());
        let mut next = pool.clone();
        next.status = written.and_then(|it| it.status.clone()).or(next.status);
        (next, rolls)
    };
    let maps = [map(&[])];
    assert!(
        pass(&pool, &maps).1,
        "a file system that is new rolls the pool"
    );

    let text =
        "these have no effect: ConfigMap data, MachineConfig data, spec.config.storage.filesystems";
    let all = &mut pool.status.as_mut().unwrap().conditions;
    let mut conditions = Conditions::new(all, None, released::now());
    conditions.set("UnsupportedFields", true, "FieldsIgnored", text);
    *all = conditions.into_vec();
    // Its ConfigMap is missing for a moment, too.
    for maps in [&maps[..], &[], &maps, &maps] {
        let (next, rolls) = pass(&pool, maps);
        assert!(!rolls && !format!("{:?}", next.status).contains(text));
        pool = next;
    }

    let wipes = |pool: &NodePool| {
        let observed = observe_with(pool.clone(), vec![map(&["nosmt"])]);
        let plan = planner::plan(&observed, released::now(), &mut Credential::random);
        let config = plan
            .reasons
            .target
            .unwrap()
            .revision
            .unwrap()
            .unpack()
            .unwrap()
            .config;
        assert_eq!(config.kernel_arguments(), ["nosmt"]);
        config != config.without_disks_and_kernel()
    };
    assert!(!wipes(&pool), "another edit leaves the file system out");
    (pool.annotations_mut()).insert(keys::REFRESH.to_owned(), "1".to_owned());
    assert!(pass(&pool, &maps).1 && wipes(&pool));
}

#[test]
fn a_pool_names_newer_programs_and_images_and_takes_the_image_only_with_a_refresh() {
    let plan_of =
        |observed: &Observed| planner::plan(observed, released::now(), &mut Credential::random);
    let notice = |observed: &Observed| {
        let pool = updated::<NodePool>(plan_of(observed).status.iter())?;
        Some(
            conditions::find(&pool.status.as_ref()?.conditions, "RefreshAvailable")?
                .message
                .clone(),
        )
    };
    let digest = || (keys::PROGRAMS.to_owned(), "0123".to_owned());
    let mut plain = observe(named(management(), "plain"));
    assert_eq!(notice(&plain), None);
    for secret in &mut plain.owned.secrets {
        Arc::make_mut(secret).annotations_mut().extend([digest()]);
    }
    assert!(notice(&plain).unwrap().contains("have older programs"));
    for machine in &mut plain.owned.machines {
        Arc::make_mut(machine).annotations_mut().extend([digest()]);
    }
    assert_eq!(notice(&plain), None);

    let mut pool: NodePool = named(management(), "cloud");
    pool.spec.platform.aws.as_mut().unwrap().ami = None;
    let noted = [(DEFAULT_AMI, "ami-old"), (NEWEST_AMI, "ami-new")];
    (pool.annotations_mut()).extend(noted.map(|(key, id)| (key.to_owned(), id.to_owned())));
    let image_after = |observed: &mut Observed| {
        let plan = plan_of(observed);
        let written = plan.ordered.0.iter().find_map(|it| match &it.change {
            Change::Create(new) => new.downcast::<AWSMachineTemplate>(),
            _ => None,
        });
        let template = written.or(updated(plan.ordered.0.iter()))?;
        observed.owned.templates = vec![template.clone().into()];
        observed.pool = updated(plan.first.0.iter()).unwrap_or(observed.pool.clone());
        template.spec.template.spec.ami.clone()?.id
    };
    let mut cloud = observe(pool);
    assert_eq!(image_after(&mut cloud).unwrap(), "ami-old");
    assert_eq!(cloud.pool.newer_ami(), Some("ami-new"));
    (Arc::make_mut(&mut cloud.pool).annotations_mut())
        .insert(keys::REFRESH.to_owned(), "1".to_owned());
    assert_eq!(image_after(&mut cloud).unwrap(), "ami-new");
    assert_eq!(cloud.pool.annotations()[DEFAULT_AMI], "ami-new");
    assert_eq!(image_after(&mut cloud), None);
}
