//! The CubeCL kernels behind `burn-flash-attention`. This crate knows nothing of Burn.
//!
//! It is an implementation detail: its items may change in any release, and its entry points trust
//! that the caller has checked the tensors against the [`Problem`].

// The host stand-ins for CubeCL's built-ins are small constants, which trip this lint.
#![allow(arithmetic_overflow)]
// `#[cube]` keeps an unexpanded twin of each item, which is unused where only the expansion is
// called. An `if` on a compile-time value must not be merged with one on a run-time value.
#![allow(dead_code, clippy::collapsible_if, clippy::manual_is_multiple_of)]

mod algorithm;
mod blocks;
mod call;
mod engine;
mod in_place;
mod launch;
pub mod plan;
mod problem;
pub mod rule;
mod sequences;
mod setup_error;

pub use blocks::{CELL, TableCache};
pub use call::{Call, Gradients, Incoming, Inputs, Outputs};
pub use engine::{Compiling, Outline, backward, compile_ahead, forward, forward_for_output};
pub use in_place::{Refusal, append, overwrite};
pub use launch::DeviceTensor;
pub use problem::{Arrangement, Band, MAX_LENGTH, Precision, Problem};
pub use sequences::{ScheduleCache, Sequences};
pub use setup_error::SetupError;
