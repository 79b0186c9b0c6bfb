//! What tuning comes to, without a cluster.

use std::collections::BTreeMap;

use hostel_api::manifest::{self, Document};
use hostel_api::node_pool::{Arch, NodePool};
use hostel_api::performance;
use hostel_tuned::{Node, Rendered, render};

use crate::accepted::{self, Accepted};
use crate::catalog::Catalog;
use crate::generated::{self, Config};
use crate::source::{self, Documents, Source};
use crate::target::Target;
use crate::text::some_of;
use crate::{Invalid, arguments};

/// What a pool's tuning does to its nodes. Comparing two shows what a change would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preview {
    /// ConfigMap name to the node configuration in it. A difference rolls the pool.
    pub generated: BTreeMap<String, String>,
    /// Settings and rules, by name. A difference is applied to running nodes.
    pub live: BTreeMap<String, String>,
    /// What the kernel arguments are made from, where only nodes can complete them. They are
    /// then missing from `generated`, and a difference will probably roll the pool.
    pub node_decides: Option<String>,
}

/// `texts` are the `tuning` keys of the ConfigMaps in the pool's `spec.tuningConfig`.
pub fn preview(pool: &NodePool, texts: &[&str]) -> Result<Preview, Invalid> {
    let target = Target::of(pool);
    let accepted = Accepted::new(
        Source::parse(texts.iter().copied())?,
        &target.pool,
        &target,
        None,
    )?;
    let catalog = Catalog::new(&accepted.tuneds);
    let mut preview = Preview::default();
    let mut configs = accepted
        .performance
        .map(|performance| performance.generated)
        .unwrap_or_default();
    for rule in catalog.reachable_rules() {
        let rendered = render(&rule.profile, &catalog.profiles, &target.hardware)?;
        let mut scope = String::new();
        if rule.matches.is_empty() {
            match arguments::computed(&rendered.kernel_line)? {
                Some(arguments) => {
                    let config = Config::kernel_arguments(&target.pool, &arguments);
                    configs.extend(
                        config.map(|config| (generated::arguments_name(&target.pool), config)),
                    );
                }
                None => preview.node_decides = Some(rendered.kernel_line.recipe().to_owned()),
            }
        } else {
            scope = format!(" in profile {}", rule.profile);
        }
        if catalog.own_rules().any(|own| own == rule) {
            let terms = serde_json::json!([rule.matches, rule.operand]).to_string();
            preview.live.insert(
                format!("rule {} for profile {}", rule.priority, rule.profile),
                terms,
            );
        }
        for section in &rendered.sections {
            let settings = section.controls.iter().chain(&section.settings);
            for setting in settings
                .filter(|setting| !Catalog::is_built_in(&catalog.profiles, &setting.at.profile))
            {
                let value = setting.value.as_ref().unwrap_or(&setting.written);
                preview.live.insert(
                    format!("{} {}{scope}", section.name, setting.name),
                    value.clone(),
                );
            }
        }
    }
    preview.generated = configs
        .into_iter()
        .map(|(name, config)| (name, config.yaml))
        .collect();
    Ok(preview)
}

/// One profile, evaluated.
#[derive(Clone, Debug)]
pub struct Evaluation {
    pub profile: String,
    /// `None` where only a node can complete them.
    pub kernel_arguments: Option<Vec<String>>,
    pub rendered: Rendered,
    pub warnings: Vec<String>,
}

/// Evaluates `profile`, or else the one that the best rule names, from the Tuneds and the
/// PerformanceProfile in `documents` and in ConfigMaps among them. Other objects are skipped.
pub fn evaluate(
    documents: Vec<Document>,
    profile: Option<&str>,
    arch: Arch,
    node: &dyn Node,
) -> Result<Evaluation, Invalid> {
    let source = Source::decode(&tuning_among(documents)?)?;
    let accepted = Accepted::assemble(
        source,
        "",
        &Target {
            arch,
            ..Target::default()
        },
        None,
    )?;
    let catalog = Catalog::new(&accepted.tuneds);
    let names: Vec<&str> = catalog.profiles.keys().map(String::as_str).collect();
    let profile = match (profile, catalog.own_rules().next(), names.as_slice()) {
        (Some(profile), ..) => profile,
        (None, Some(rule), _) => &rule.profile,
        (None, None, [only]) => only,
        (None, None, []) => {
            return Err(Invalid::Whole(
                "the Tuned has no spec.profile and no spec.recommend".to_owned(),
            ));
        }
        (None, None, _) => {
            return Err(Invalid::Whole(format!(
                "no rule recommends a profile; choose one of {} with --profile",
                names.join(", ")
            )));
        }
    };
    let rendered = render(profile, &catalog.profiles, node)?;
    let kernel_arguments = arguments::computed(&rendered.kernel_line)?;
    let mut warnings = accepted.notes;
    warnings.extend(accepted::warnings(&rendered));
    let by_label_only = catalog.pool_profile() != profile
        && catalog
            .reachable_rules()
            .any(|rule| rule.profile == profile);
    if by_label_only
        && kernel_arguments
            .as_ref()
            .is_none_or(|arguments| !arguments.is_empty())
    {
        warnings.push(format!("profile {profile:?} is chosen by label, so a pool does not get kernel arguments from it"));
    }
    Ok(Evaluation {
        profile: profile.to_owned(),
        kernel_arguments,
        rendered,
        warnings,
    })
}

fn tuning_among(documents: Vec<Document>) -> Result<Documents, Invalid> {
    let (mut found, mut skipped) = (Documents::default(), Vec::new());
    for document in documents {
        match (document.kind(), &document.value["data"][source::KEY]) {
            ("Tuned" | performance::KIND, _) => found.add(vec![document])?,
            ("ConfigMap", serde_json::Value::String(text)) => {
                let place = format!("{}, key {}", document.origin, source::KEY);
                found.add(manifest::parse(&place, text.as_bytes())?)?;
            }
            (kind, _) => skipped.push(format!("{} has kind {kind:?}", document.origin)),
        }
    }
    if found.is_empty() {
        let seen = if skipped.is_empty() {
            "the input is empty".to_owned()
        } else {
            some_of(&skipped, "; ")
        };
        return Err(Invalid::Whole(format!(
            "expected a Tuned, a PerformanceProfile, or a ConfigMap with one under the key `tuning`, but {seen}"
        )));
    }
    Ok(found)
}
