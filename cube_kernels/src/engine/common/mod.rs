//! What all engines are given, and what they answer when they cannot take a call.

mod backward;
mod pass;
mod unfit;

pub use backward::{BackwardTensors, Side, SideLaunch, oriented};
pub use pass::Pass;
pub use unfit::Unfit;
