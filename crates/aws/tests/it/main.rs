//! Against imitations of AWS on loopback.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod caution;
mod descriptions;
mod interruptions;
mod life_cycle;
mod machines;
mod moto;
mod world;
