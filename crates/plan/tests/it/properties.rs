//! What holds of the plan between any two fleets.

use hostel_plan::Action;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::*;

#[derive(Clone, Debug)]
struct Fleet {
    replicas: u32,
    patch_version: u32,
    surge: u32,
    label: bool,
    arguments: [Vec<&'static str>; 2],
}

impl Fleet {
    fn objects(&self, config_order: [&str; 2]) -> Vec<Value> {
        let budgets = json!({"maxSurge": self.surge});
        let spec = json!({
            "replicas": self.replicas,
            "release": {"image": format!("1.34.{}", self.patch_version)},
            "management": {"replace": {"strategy": "RollingUpdate", "rollingUpdate": budgets}},
            "nodeLabels": {"on": self.label.to_string()},
            "config": config_order.map(|name| json!({"name": name})),
        });
        vec![
            cluster(json!({})),
            pool(spec),
            kernel_arguments("x", &self.arguments[0]),
            kernel_arguments("y", &self.arguments[1]),
        ]
    }
}

fn fleets() -> impl Strategy<Value = Fleet> {
    let some = |of: &'static [&'static str]| prop::sample::subsequence(of, 0..=1);
    let arguments = [some(&["nosmt"]), some(&["quiet"])];
    (0..30_u32, 2..4_u32, 1..5_u32, any::<bool>(), arguments).prop_map(
        |(replicas, patch_version, surge, label, arguments)| Fleet {
            replicas,
            patch_version,
            surge,
            label,
            arguments,
        },
    )
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(24))]

    #[test]
    fn order_changes_nothing(fleet in fleets()) {
        let mut reordered = fleet.objects(["y", "x"]);
        reordered.reverse();
        prop_assert_eq!(plan(&fleet.objects(["x", "y"]), &reordered).heaviest(), Action::None);
    }

    #[test]
    fn nodes_roll_exactly_when_their_software_differs(old in fleets(), new in fleets()) {
        let plan = plan(&old.objects(["x", "y"]), &new.objects(["x", "y"]));
        let pool = &plan.pools[0];
        let differs = (old.patch_version, &old.arguments) != (new.patch_version, &new.arguments);
        prop_assert_eq!(pool.action == Action::Replace, differs);
        prop_assert_eq!(pool.action == Action::Scale, !differs && old.replicas != new.replicas);
        if differs {
            prop_assert_eq!(pool.nodes, old.replicas);
            prop_assert_eq!(pool.waves, old.replicas.min(new.replicas).div_ceil(new.surge));
        }
    }
}
