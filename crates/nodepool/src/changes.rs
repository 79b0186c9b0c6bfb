//! What editing each field of a NodePool does to its nodes.
//!
//! Every struct is taken apart without `..`, so a new field does not compile until it is classed.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldChange {
    pub field: &'static str,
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

    let mut changes = Changes::default();
    // The CRD refuses these edits; they take a new pool.
    changes.note(
        "spec.clusterName",
        cluster_name,
        &was.cluster_name,
        Effect::Replace,
    );
    changes.note("spec.arch", arch, &was.arch, Effect::Replace);
    let field = "spec.management.upgradeType";
    changes.note(
        field,
        upgrade_type,
        &was.management.upgrade_type,
        Effect::Replace,
    );

    let effect = if upgrades { revision } else { Effect::None };
    changes.note("spec.release.image", release, &was.release, effect);
    changes.note("spec.replicas", replicas, &was.replicas, Effect::Scale);
    changes.note(
        "spec.autoScaling",
        auto_scaling,
        &was.auto_scaling,
        Effect::Scale,
    );
    changes.note(
        "spec.nodeLabels",
        node_labels,
        &was.node_labels,
        Effect::Live,
    );
    changes.note("spec.taints", taints, &was.taints, Effect::Live);
    changes.note(
        "spec.tuningConfig",
        tuning_config,
        &was.tuning_config,
        Effect::Live,
    );
    for (field, differs) in [
        ("spec.config", *config != was.config),
        (
            "spec.management.replace",
            *replace != was.management.replace,
        ),
        (
            "spec.management.inPlace",
            *in_place != was.management.in_place,
        ),
        (
            "spec.management.autoRepair",
            *auto_repair != was.management.auto_repair,
        ),
        (
            "spec.nodeDrainTimeout",
            *node_drain_timeout != was.node_drain_timeout,
        ),
        (
            "spec.nodeVolumeDetachTimeout",
            *node_volume_detach_timeout != was.node_volume_detach_timeout,
        ),
        ("spec.pausedUntil", *paused_until != was.paused_until),
    ] {
        changes.note(field, differs, false, Effect::None);
    }

    // Only the template's name knows which spellings mean the same machine.
    let name = |pool| crate::capi::template(&Default::default(), pool);
    let template = if name(old) == name(new) {
        Effect::None
    } else {
        template
    };
    changes.platform(platform, &was.platform, template);
    for key in [IMDS_TOKENS, SPOT] {
        changes.note(
            key,
            annotation(&new.metadata, key),
            annotation(&old.metadata, key),
            template,
        );
    }
    changes.0
}

#[derive(Default)]
struct Changes(Vec<FieldChange>);

impl Changes {
    fn note<T: PartialEq>(&mut self, field: &'static str, new: T, old: T, effect: Effect) {
        if new != old {
            self.0.push(FieldChange { field, effect });
        }
    }

    fn platform(&mut self, new: &NodePoolPlatform, was: &NodePoolPlatform, template: Effect) {
        let NodePoolPlatform {
            type_,
            local,
            aws,
            other,
        } = new;
        self.note("spec.platform.type", type_, &was.type_, Effect::Replace);
        self.note("spec.platform", other, &was.other, Effect::None);

        let LocalPlatform {
            simulated,
            instance_type,
        } = local.clone().unwrap_or_default();
        let old = was.local.clone().unwrap_or_default();
        self.note(
            "spec.platform.local.simulated",
            simulated,
            old.simulated,
            template,
        );
        self.note(
            "spec.platform.local.instanceType",
            instance_type,
            old.instance_type,
            template,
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
            "spec.platform.aws.resourceTags",
            resource_tags,
            old.resource_tags,
            Effect::None,
        );
        self.note(
            "spec.platform.aws.imageType",
            image_type,
            old.image_type,
            Effect::None,
        );
        for (field, differs) in [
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
        ] {
            self.note(field, differs, false, template);
        }
    }
}
