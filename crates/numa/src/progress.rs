//! The four conditions that both resources have.

use hostel_api::conditions::Conditions;

/// The reason for a request that failed. It is tried again.
pub(crate) const UNSUPPORTED: &str = "UnsupportedFields";
pub(crate) const INTERNAL_ERROR: &str = "InternalError";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Available {
        message: String,
    },
    Progressing {
        reason: &'static str,
        message: String,
    },
    Degraded(Fault),
}

/// Why a resource cannot be served as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

impl Fault {
    pub(crate) fn new(reason: &'static str, message: impl ToString) -> Self {
        Self {
            reason,
            message: message.to_string(),
        }
    }
}

impl Progress {
    pub fn record(&self, conditions: &mut Conditions) {
        let (holding, reason, message): (&[&str], _, _) = match self {
            Self::Available { message } => (&["Available", "Upgradeable"], None, message),
            Self::Progressing { reason, message } => (&["Progressing"], Some(*reason), message),
            Self::Degraded(fault) => (&["Degraded"], Some(fault.reason), &fault.message),
        };
        for kind in ["Available", "Upgradeable", "Progressing", "Degraded"] {
            let holds = holding.contains(&kind);
            let reason = reason.filter(|_| holds).unwrap_or(kind);
            // Available is where people look first, so it always says why.
            let explains = kind == "Available" || (holds && kind != "Upgradeable");
            conditions.set(
                kind,
                holds,
                reason,
                if explains { message.as_str() } else { "" },
            );
        }
    }
}
