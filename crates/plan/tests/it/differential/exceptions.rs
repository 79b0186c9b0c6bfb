//! Where hostel's CRDs deliberately differ from upstream's. `docs/reference/api.md` lists the same.

use serde_json::Value;

use super::mutations::Mutation;

pub struct Exception {
    /// Words of its row in `docs/reference/api.md`.
    pub documented_as: &'static str,
    /// Whether hostel accepts what upstream refuses, or the reverse.
    pub hostel_accepts: bool,
    pub covers: fn(&Mutation) -> bool,
}

const fn accepts(documented_as: &'static str, covers: fn(&Mutation) -> bool) -> Exception {
    Exception {
        documented_as,
        hostel_accepts: true,
        covers,
    }
}

const fn refuses(documented_as: &'static str, covers: fn(&Mutation) -> bool) -> Exception {
    Exception {
        hostel_accepts: false,
        ..accepts(documented_as, covers)
    }
}

impl Mutation {
    fn at(&self, suffixes: &[&str]) -> bool {
        suffixes.iter().any(|suffix| self.pointer.ends_with(suffix))
    }

    /// Whether it edits what hostel stores without a schema, and so without defaults.
    pub fn is_opaque(&self) -> bool {
        let platforms = ["/agent", "/azure", "/ibmcloud", "/kubevirt", "/powervs"];
        self.at(&platforms)
            || self.at(&["/kms", "/autoNode", "/operatorConfiguration"])
            || (self.pointer.contains("/configuration/") && !self.pointer.contains("/proxy"))
            || self
                .value
                .as_ref()
                .is_some_and(|value| value.get("kms").is_some())
    }

    fn removes(&self) -> bool {
        self.value.as_ref().is_none_or(Value::is_null)
    }

    fn text(&self) -> &str {
        self.value.as_ref().and_then(Value::as_str).unwrap_or("")
    }
}

pub const EXCEPTIONS: &[Exception] = &[
    accepts("No `pullSecret` or `services`", |m| {
        m.at(&["/pullSecret", "/services"]) && m.removes()
    }),
    accepts("No `rolesRef`", |m| {
        m.pointer.contains("/aws/rolesRef") && m.text().is_empty() && m.value != Some(true.into())
    }),
    accepts("Any content in", Mutation::is_opaque),
    refuses("No `spec`", |m| m.pointer == "/spec" && m.removes()),
    refuses("Other platforms", |m| {
        m.at(&["/platform/type"]) && !["AWS", "None"].contains(&m.text())
    }),
    refuses("longer than 63", |m| {
        m.at(&[
            "/metadata/name",
            "/clusterName",
            "/infraID",
            "/taints/0/value",
        ]) && m.text().len() > 63
    }),
    refuses("A dot in", |m| {
        m.at(&["/metadata/name"]) && m.text().contains('.')
    }),
    refuses("Negative `replicas`", |m| {
        m.at(&["/replicas", "/persistentVolume/size"]) && m.value == Some((-1).into())
    }),
    refuses("`nodeLabels` that", |m| m.at(&["/nodeLabels"])),
    refuses("Two `taints`", |m| m.at(&["/taints"])),
    refuses("A timeout that", |m| m.at(&["Timeout"])),
    refuses("A budget that", |m| m.at(&["/maxSurge", "/maxUnavailable"])),
];
