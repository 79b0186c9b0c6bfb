use hostel_reconcile::named;
use jiff::SignedDuration;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::world::{World, config_map, file};
use crate::owned::boots_from;
use crate::tokens;

#[derive(Clone, Debug)]
enum Event {
    Edit(Value),
    Configure(String),
    Minutes(i64),
    Launch,
    Finish,
    LoseMachines,
}

fn event() -> impl Strategy<Value = Event> {
    let edits = vec![
        json!({"replicas": 0, "autoScaling": null}),
        json!({"replicas": 3, "autoScaling": null}),
        json!({"replicas": null, "autoScaling": {"min": 0, "max": 2}}),
        json!({"release": {"image": "1.33.1"}}),
        json!({"release": {"image": "1.34.3"}}),
        json!({"release": {"image": "nonsense"}}),
        json!({"pausedUntil": "true"}),
        json!({"pausedUntil": "2030-01-01T04:00:00Z"}),
        json!({"pausedUntil": null}),
        json!({"nodeLabels": {"a": "b"}, "taints": [{"key": "k", "effect": "NoSchedule"}]}),
        json!({"nodeLabels": {}, "taints": [], "nodeDrainTimeout": "1ms"}),
        json!({"platform": {"type": "Local", "local": {"simulated": true, "instanceType": "m5.large"}}}),
        json!({"platform": {"type": "Local", "local": {"simulated": true, "instanceType": "unknown"}}}),
    ];
    let texts = vec![
        file("a", "1").to_string(),
        file("a", "2").to_string(),
        "[".to_owned(),
    ];
    prop_oneof![
        4 => prop::sample::select(edits).prop_map(Event::Edit),
        2 => prop::sample::select(texts).prop_map(Event::Configure),
        2 => (0..400_i64).prop_map(Event::Minutes),
        1 => Just(Event::Launch),
        1 => Just(Event::Finish),
        1 => Just(Event::LoseMachines),
    ]
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(96))]

    #[test]
    fn after_any_history_a_second_pass_writes_nothing_and_new_machines_can_join(
        in_place: bool,
        auto_repair: bool,
        events in prop::collection::vec(event(), 0..20),
    ) {
        let upgrade_type = if in_place { "InPlace" } else { "Replace" };
        let management = json!({"upgradeType": upgrade_type, "autoRepair": auto_repair});
        let mut world = World::settled(json!({"management": management}));
        for (index, event) in events.into_iter().enumerate() {
            match event {
                Event::Edit(fields) => world.set(fields),
                Event::Configure(text) => world.configure(text),
                Event::Minutes(minutes) => world.now += SignedDuration::from_mins(minutes),
                _ if in_place => {}
                Event::Launch => world.launch(&format!("m{index}"), json!({"nodeRef": {"name": "n"}})),
                Event::Finish => drop(world.finish()),
                Event::LoseMachines => (world.owned.sets, world.owned.machines) = Default::default(),
            }
            world.settle();

            let (owned, all) = (&world.owned, world.tokens());
            let templates = owned.deployments.iter().map(|it| &it.spec.template.spec);
            let templates = Vec::from_iter(templates.chain(owned.sets.iter().map(|it| &it.spec.template.spec)));
            let user_data = |token: &tokens::Token| Some(tokens::user_data_secret_name("p", &token.revision));
            prop_assert_eq!(boots_from(templates[0]), user_data(tokens::target(&all).unwrap()));
            for spec in templates {
                prop_assert!(all.iter().any(|it| user_data(it) == boots_from(spec) && it.expires_at.is_none()));
                prop_assert!(named(&owned.secrets, &boots_from(spec).unwrap()).is_some());
                prop_assert!(owned.templates.iter().any(|it| it.name() == spec.infrastructure_ref.name));
            }
            prop_assert!(world.due.is_some_and(|due| due > world.now));
        }
    }

    #[test]
    fn the_order_grouping_names_and_format_of_documents_keep_the_revision(
        order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        homes in prop::array::uniform4(("[a-c]", any::<bool>())),
    ) {
        let documents = [file("a", "1"), file("b", "2"), file("c", "3"), json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig",
            "metadata": {"name": "k"}, "spec": {"kubeletConfig": {"maxPods": 9, "cpuCFSQuota": false}},
        })];
        let revision = World::revision;
        let mut plain = World::new(json!({}));
        plain.configure(documents.each_ref().map(Value::to_string).join("\n---\n"));

        let mut texts = std::collections::BTreeMap::<&str, String>::new();
        for &index in &order {
            let (document, (home, as_yaml)) = (&documents[index], &homes[index]);
            let text = if *as_yaml { serde_saphyr::to_string(document).unwrap() } else { format!("{document:#}") };
            *texts.entry(home).or_default() += &format!("---\n# a comment\n{text}\n");
        }
        // Some ConfigMaps are listed twice.
        let listed = Vec::from_iter(order.iter().map(|&index| json!({"name": homes[index].0})));
        let mut shuffled = World::new(json!({"config": listed}));
        shuffled.sources.config_maps = texts.iter().map(|(name, text)| config_map(name, "config", text)).collect();
        prop_assert_eq!(revision(&shuffled), revision(&plain));
    }
}
