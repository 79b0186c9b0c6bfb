//! Where a pod's persistent volumes let it run.

use hostel_api::node_model::{REGION, ZONE};
use hostel_reconcile::ObjectKey;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaimSpec, PodSpec, TopologySelectorTerm},
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use super::{
    Context, PodShape,
    constraints::{Alternatives, NODE_NAME, Requirement},
};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
/// Labels that have the same value as another, which future nodes are known to get.
const ALIASES: [(&str, &str); 3] = [
    ("topology.ebs.csi.aws.com/zone", ZONE),
    ("failure-domain.beta.kubernetes.io/zone", ZONE),
    ("failure-domain.beta.kubernetes.io/region", REGION),
];

impl PodShape {
    /// The error says what a new node would not help with, or what cannot be foreseen.
    pub(super) fn follow_volumes(
        &mut self,
        pod_name: Option<&str>,
        spec: &PodSpec,
        context: &Context,
    ) -> Result<(), String> {
        // A template's claims are often made with its pods.
        let is_waiting = pod_name.is_some() && spec.node_name.is_none();
        for volume in spec.volumes.iter().flatten() {
            let own = volume
                .ephemeral
                .as_ref()
                .and_then(|it| it.volume_claim_template.as_ref());
            let name = match (&volume.persistent_volume_claim, own) {
                (Some(source), _) => source.claim_name.clone(),
                (_, Some(_)) if is_waiting => {
                    format!("{}-{}", pod_name.unwrap_or_default(), volume.name)
                }
                // The pod's replacement gets a new claim.
                (_, Some(own)) => {
                    self.follow_class(&own.spec, context)?;
                    continue;
                }
                _ => continue,
            };
            let key = ObjectKey::new(&self.namespace, &name);
            let claim = context
                .claims
                .get(&key)
                .filter(|it| it.metadata.deletion_timestamp.is_none());
            let Some((claim, asked)) = claim.and_then(|it| Some((it, it.spec.as_ref()?))) else {
                if pod_name.is_some() {
                    return Err(format!("its claim {name} does not exist"));
                }
                continue;
            };
            let is_exclusive = asked
                .access_modes
                .iter()
                .flatten()
                .any(|it| it == "ReadWriteOncePod");
            if is_exclusive && is_waiting && context.claims_in_use.contains(&key) {
                return Err(format!("another pod has its ReadWriteOncePod claim {name}"));
            }
            if let Some(volume) = asked
                .volume_name
                .as_ref()
                .and_then(|it| context.volumes.get(it))
            {
                self.follow_volume(volume);
            } else if !self.follow_class(asked, context)? && is_waiting {
                return Err(format!("its claim {name} is not bound"));
            } else if let Some(node) = claim.annotations().get(SELECTED_NODE) {
                self.require(Alternatives(vec![vec![Requirement::new(
                    NODE_NAME,
                    "In",
                    vec![node.clone()],
                )]]));
            }
        }
        Ok(())
    }

    fn follow_volume(&mut self, volume: &PersistentVolume) {
        let spec = volume.spec.as_ref();
        if let Some(required) = spec.and_then(|it| it.node_affinity.as_ref()?.required.as_ref()) {
            self.require(Alternatives::of(required));
        }
        let places = volume
            .labels()
            .iter()
            .filter(|(key, _)| [ZONE, REGION].contains(&usual(key)));
        for (key, values) in places {
            let listed =
                Requirement::new(key, "In", values.split("__").map(str::to_owned).collect());
            // Labels on a volume do not bind a node that is in no zone.
            let nowhere =
                [ZONE, REGION].map(|key| Requirement::new(key, "DoesNotExist", Vec::new()));
            self.require(Alternatives(vec![vec![listed], nowhere.into()]));
        }
        if let Some(csi) = spec.and_then(|it| it.csi.as_ref()) {
            self.attach(&csi.driver);
        }
    }

    /// Returns whether the volume is made where the pod goes.
    fn follow_class(
        &mut self,
        claim: &PersistentVolumeClaimSpec,
        context: &Context,
    ) -> Result<bool, String> {
        let is_default = |class: &&std::sync::Arc<StorageClass>| {
            class
                .annotations()
                .get(DEFAULT_CLASS)
                .is_some_and(|it| it == "true")
        };
        let class = match &claim.storage_class_name {
            Some(name) => context.classes.get(name),
            None => context
                .classes
                .values()
                .filter(is_default)
                .max_by_key(|it| it.creation_timestamp()),
        };
        let Some(class) =
            class.filter(|it| it.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"))
        else {
            return Ok(false);
        };
        if class.provisioner == "kubernetes.io/no-provisioner" {
            return Err(format!(
                "the volumes of StorageClass {} are made by hand",
                class.name_any()
            ));
        }
        let requirements = |term: &TopologySelectorTerm| {
            let all = term.match_label_expressions.iter().flatten();
            all.map(|it| Requirement::new(&it.key, "In", it.values.clone()))
                .collect()
        };
        if let Some(terms) = class
            .allowed_topologies
            .as_ref()
            .filter(|it| !it.is_empty())
        {
            self.require(Alternatives(terms.iter().map(requirements).collect()));
        }
        self.attach(&class.provisioner);
        Ok(true)
    }

    fn require(&mut self, mut place: Alternatives) {
        for requirement in place.0.iter_mut().flatten() {
            requirement.key = usual(&requirement.key).to_owned();
        }
        self.constraints.volumes.push(place);
    }

    fn attach(&mut self, driver: &str) {
        self.attachments
            .set(driver, self.attachments.get(driver) + 1);
    }
}

fn usual(key: &str) -> &str {
    ALIASES.iter().find(|it| it.0 == key).map_or(key, |it| it.1)
}
