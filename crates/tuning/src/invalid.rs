//! Why a pool's tuning cannot be used.

use hostel_api::manifest;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error(transparent)]
    Document(#[from] manifest::Error),
    #[error(transparent)]
    Profile(#[from] hostel_tuned::Problem),
    #[error("Tuned {name:?}: {problem}")]
    Tuned { name: String, problem: String },
    #[error("PerformanceProfile {name:?}: {problem}")]
    Performance { name: String, problem: String },
    #[error("{0}")]
    Whole(String),
}
