//! The CubeCL kernels behind `burn-flash-attention`. This crate knows nothing of Burn.
//!
//! It is an implementation detail: its items may change in any release, and its entry points trust
//! that the caller has checked the tensors against the [`Problem`].
//!
//! A folder imports only from those before it: `problem`, `launch`, `rule`, `tile`, `geometry`, `schedule`,
//! `algorithm`, `block_mask`, `engine`, `call`, `in_place`, `layer`. The project's `docs/architecture.md` has the map.

// The host stand-ins for CubeCL's built-ins are small constants, which trip this lint.
#![allow(arithmetic_overflow)]
// In a kernel, an `if` on a compile-time value must not be merged with one on a run-time value, and CubeCL has no
// `is_multiple_of`.
#![allow(clippy::collapsible_if, clippy::manual_is_multiple_of)]

mod algorithm;
mod block_mask;
mod call;
mod engine;
mod geometry;
mod in_place;
mod launch;
mod layer;
mod problem;
pub mod rule;
mod schedule;
mod tile;

pub use block_mask::TableCache;
pub use call::{Call, Compiling, backward, compile_ahead, forward, forward_for_output};
pub use geometry::CELL;
pub use in_place::{Refusal, append, append_fp8, overwrite};
pub use launch::{DeviceTensor, SetupError};
pub use layer::{LayerProduct, RowNorm, Turning};
pub use problem::{
    Arrangement, Band, Bias, Gradients, Incoming, Inputs, MAX_LENGTH, MOST_SHARING_QUERIES, Outline, Outputs,
    Precision, Prefixes, Problem, SMALLEST_PAGE, Sequences, is_worth_hurrying, may_hurry,
};
pub use schedule::ScheduleCache;

/// Which kernels a call runs, and what it needs of a device.
pub mod plan {
    pub use crate::call::{Engine, Lack, Needs, Plan, Summation, Unordered};
    pub use crate::engine::Unfit;
    pub use crate::problem::{Hardware, HopperSupport};
}

/// How an FP8 cache stores its rows.
pub mod fp8 {
    pub use crate::problem::{HIGHEST_SCALE, LARGEST_E4M3, e4m3_byte, e4m3_words, lowest_scale};
}
