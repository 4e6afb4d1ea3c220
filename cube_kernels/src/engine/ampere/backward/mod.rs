//! The Ampere backward pass: preprocess, the main kernel, and postprocess.
//!
//! A cube owns a tile of keys, keeps dK and dV in registers, and adds its share of dQ to an f32 accumulator. A
//! deterministic pass has no accumulator: it launches the main kernel a second time, with queries and keys changing
//! places.

mod bias;
mod dq;
mod kernel;
mod plan;
mod step;

pub use bias::BiasGradient;
