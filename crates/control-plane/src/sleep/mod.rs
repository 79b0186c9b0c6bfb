//! What the controller does around a cluster that sleeps, or may. [`crate::planner::sleep`] decides.

mod client;
mod idle;
mod obstacles;
mod request;
mod waker;

pub use self::client::WAKER_SOURCE;
pub(crate) use self::{idle::IdleTimers, obstacles::obstacles, waker::Wakers};
