//! The meaning of `spec.pausedUntil`.

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Off,
    /// Until that time, or until the field is changed.
    On(Option<Timestamp>),
    /// Neither a boolean nor a time; it pauses nothing.
    Invalid,
}

impl Pause {
    pub fn of(value: Option<&str>, now: Timestamp) -> Self {
        match value {
            None | Some("false" | "False") => Self::Off,
            Some("true" | "True") => Self::On(None),
            Some(time) => match time.parse() {
                Ok(end) if end > now => Self::On(Some(end)),
                Ok(_) => Self::Off,
                Err(_) => Self::Invalid,
            },
        }
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::On(_))
    }

    /// The reason and message of condition `ReconciliationActive`. `whose` names the object with the field.
    pub fn explain(self, whose: &str) -> (&'static str, String) {
        match self {
            Self::Off => ("ReconciliationActive", String::new()),
            Self::On(end) => {
                let until = end.map(|end| format!(", until {end}")).unwrap_or_default();
                (
                    "ReconciliationPaused",
                    format!("paused by spec.pausedUntil of {whose}{until}"),
                )
            }
            Self::Invalid => (
                "InvalidPausedUntilValue",
                "spec.pausedUntil must be true, false or a time such as 2030-01-02T15:04:05Z"
                    .to_owned(),
            ),
        }
    }
}
