//! What editing each field of a NodePool does to its nodes.
//!
//! Every struct is taken apart without `..`, so a new field does not compile until it is classed.

use hostel_api::duration;
use hostel_api::keys::{IMDS_TOKENS, SPOT};
use hostel_api::node_pool::{
    AwsPlatform, LocalPlatform, Management, NodePool, NodePoolPlatform, NodePoolSpec, UpgradeType,
};
use hostel_api::version::Release;

use crate::owner::annotation;

/// From the lightest to the heaviest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// No running node notices.
    None,
    /// Reaches running nodes without disturbing them.
    Live,
    /// Adds or removes nodes.
    Scale,
    /// Drains and updates every node.
    InPlace,
    /// Replaces every machine.
    Replace,
}

/// What a field is part of, where that says more about its effect than the field alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Release,
    /// The effect is that of the documents that come and go.
    Config,
    /// Likewise.
    Tuning,
    Template,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldChange {
    pub field: &'static str,
    pub subject: Subject,
    pub effect: Effect,
}

/// The fields that differ. What the named ConfigMaps hold is for the revision to tell.
pub fn between(old: &NodePool, new: &NodePool) -> Vec<FieldChange> {
    let NodePoolSpec {
        cluster_name,
        release,
        platform,
        replicas,
        auto_scaling,
        management:
            Management {
                upgrade_type,
                replace,
                in_place,
                auto_repair,
            },
        arch,
        config,
        tuning_config,
        node_drain_timeout,
        node_volume_detach_timeout,
        node_labels,
        taints,
        paused_until,
    } = &new.spec;
    // An in-place update cannot change hardware, so there only later machines get a new template.
    let (revision, template) = match upgrade_type {
        UpgradeType::Replace => (Effect::Replace, Effect::Replace),
        UpgradeType::InPlace => (Effect::InPlace, Effect::None),
    };
    let was = &old.spec;
    let version = |image: &str| image.parse::<Release>().ok().map(|release| release.version);
    let upgrades = version(&release.image) != version(&was.release.image);

    let (ours, theirs) = (&new.spec.management, &was.management);
    // A default that is spelled out is no change.
    let budgets = |it: &Management| (it.strategy(), it.max_surge(), it.max_unavailable());
    let rolls_otherwise = budgets(ours) != budgets(theirs);
    let timeout = |text: &Option<String>| duration::parse(text.as_deref().unwrap_or("0s")).ok();
    let pause = |until: &Option<String>| until.clone().filter(|until| until != "false");
    // Only the template's name knows which spellings mean the same machine.
    let name = |pool| crate::capi::template(&Default::default(), pool);
    let template = if name(old) == name(new) {
        Effect::None
    } else {
        template
    };
    let upgrade = if upgrades { revision } else { Effect::None };

    let mut changes = Changes::default();
    // The CRD refuses these edits; they take a new pool.
    changes.note(
        Subject::Other,
        Effect::Replace,
        &[
            ("spec.clusterName", *cluster_name != was.cluster_name),
            ("spec.arch", *arch != was.arch),
            (
                "spec.management.upgradeType",
                *upgrade_type != theirs.upgrade_type,
            ),
        ],
    );
    changes.note(
        Subject::Release,
        upgrade,
        &[("spec.release.image", *release != was.release)],
    );
    changes.note(
        Subject::Other,
        Effect::Scale,
        &[
            ("spec.replicas", *replicas != was.replicas),
            ("spec.autoScaling", *auto_scaling != was.auto_scaling),
        ],
    );
    changes.note(
        Subject::Other,
        Effect::Live,
        &[
            ("spec.nodeLabels", *node_labels != was.node_labels),
            ("spec.taints", *taints != was.taints),
        ],
    );
    changes.note(
        Subject::Tuning,
        Effect::Live,
        &[("spec.tuningConfig", *tuning_config != was.tuning_config)],
    );
    changes.note(
        Subject::Config,
        Effect::None,
        &[("spec.config", *config != was.config)],
    );
    changes.note(
        Subject::Other,
        Effect::None,
        &[
            (
                "spec.management.replace",
                rolls_otherwise && *replace != theirs.replace,
            ),
            (
                "spec.management.inPlace",
                rolls_otherwise && *in_place != theirs.in_place,
            ),
            (
                "spec.management.autoRepair",
                *auto_repair != theirs.auto_repair,
            ),
            (
                "spec.nodeDrainTimeout",
                timeout(node_drain_timeout) != timeout(&was.node_drain_timeout),
            ),
            (
                "spec.nodeVolumeDetachTimeout",
                timeout(node_volume_detach_timeout) != timeout(&was.node_volume_detach_timeout),
            ),
            (
                "spec.pausedUntil",
                pause(paused_until) != pause(&was.paused_until),
            ),
        ],
    );
    changes.platform(platform, &was.platform, template);
    let differs = |key| {
        (
            key,
            annotation(&new.metadata, key) != annotation(&old.metadata, key),
        )
    };
    changes.note(
        Subject::Template,
        template,
        &[IMDS_TOKENS, SPOT].map(differs),
    );
    changes.0
}

#[derive(Default)]
struct Changes(Vec<FieldChange>);

impl Changes {
    /// Each field comes with whether it differs.
    fn note(&mut self, subject: Subject, effect: Effect, fields: &[(&'static str, bool)]) {
        let changed = fields.iter().filter(|(_, differs)| *differs);
        self.0.extend(changed.map(|&(field, _)| FieldChange {
            field,
            subject,
            effect,
        }));
    }

    fn platform(&mut self, new: &NodePoolPlatform, was: &NodePoolPlatform, template: Effect) {
        let NodePoolPlatform {
            type_,
            local,
            aws,
            other,
        } = new;
        self.note(
            Subject::Template,
            Effect::Replace,
            &[("spec.platform.type", *type_ != was.type_)],
        );
        self.note(
            Subject::Other,
            Effect::None,
            &[("spec.platform", *other != was.other)],
        );

        let LocalPlatform {
            simulated,
            instance_type,
            vm,
        } = local.clone().unwrap_or_default();
        let old = was.local.clone().unwrap_or_default();
        self.note(
            Subject::Template,
            template,
            &[
                ("spec.platform.local.simulated", simulated != old.simulated),
                ("spec.platform.local.vm", vm != old.vm),
                (
                    "spec.platform.local.instanceType",
                    instance_type != old.instance_type,
                ),
            ],
        );

        let AwsPlatform {
            instance_type,
            subnet,
            ami,
            image_type,
            instance_profile,
            root_volume,
            security_groups,
            resource_tags,
            placement,
        } = aws.clone().unwrap_or_default();
        let old = was.aws.clone().unwrap_or_default();
        self.note(
            Subject::Other,
            Effect::None,
            &[
                (
                    "spec.platform.aws.resourceTags",
                    resource_tags != old.resource_tags,
                ),
                ("spec.platform.aws.imageType", image_type != old.image_type),
            ],
        );
        self.note(
            Subject::Template,
            template,
            &[
                (
                    "spec.platform.aws.instanceType",
                    instance_type != old.instance_type,
                ),
                ("spec.platform.aws.subnet", subnet != old.subnet),
                ("spec.platform.aws.ami", ami != old.ami),
                (
                    "spec.platform.aws.instanceProfile",
                    instance_profile != old.instance_profile,
                ),
                (
                    "spec.platform.aws.rootVolume",
                    root_volume != old.root_volume,
                ),
                (
                    "spec.platform.aws.securityGroups",
                    security_groups != old.security_groups,
                ),
                ("spec.platform.aws.placement", placement != old.placement),
            ],
        );
    }
}
