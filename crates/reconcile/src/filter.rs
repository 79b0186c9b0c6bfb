//! Which objects of a kind a cache holds.

use kube::api::ObjectMeta;

/// Selectors in the API server's syntax. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Filter {
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl Filter {
    pub fn labels(selector: impl Into<String>) -> Self {
        Self {
            labels: Some(selector.into()),
            ..Self::default()
        }
    }

    pub fn fields(selector: impl Into<String>) -> Self {
        Self {
            fields: Some(selector.into()),
            ..Self::default()
        }
    }

    pub fn name(name: &str) -> Self {
        Self::fields(format!("metadata.name={name}"))
    }

    pub fn namespace(namespace: impl Into<String>) -> Self {
        Self::default().in_namespace(namespace)
    }

    pub fn in_namespace(self, namespace: impl Into<String>) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self
        }
    }

    /// `None` where only the server can tell.
    pub(crate) fn selects(&self, meta: &ObjectMeta) -> Option<bool> {
        if self.namespace.is_some() && self.namespace != meta.namespace {
            return Some(false);
        }
        let mut selected = match &self.fields {
            Some(fields) if fields.contains(',') => return None,
            Some(fields) => meta.name.as_deref() == Some(fields.strip_prefix("metadata.name=")?),
            None => true,
        };
        for term in self.labels.iter().flat_map(|labels| labels.split(',')) {
            if term.contains(['!', '(', ' ']) || term.contains("==") {
                return None;
            }
            let label = |key: &str| meta.labels.as_ref().and_then(|labels| labels.get(key));
            selected &= match term.split_once('=') {
                Some((key, value)) => label(key).is_some_and(|found| found == value),
                None => label(term).is_some(),
            };
        }
        Some(selected)
    }
}
