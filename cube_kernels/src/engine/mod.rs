//! The kernels for each kind of hardware. Each engine has a plan, a forward and a backward.

mod ampere;
mod common;
mod hopper;
mod portable;
mod tensor_core;
mod wide;

pub use ampere::{BiasGradient, DecodeTiles, SHORT, WarpBackward, WarpTiles, fitted};
pub use common::{BackwardTensors, Pass, Unfit};
pub use hopper::{BackwardTiles, ForwardTiles};
pub use portable::PortablePlan;
pub use tensor_core::{BackwardKind, Operands, WIDEST_WHOLE_HEAD, contiguous, packed_rows, readable};
pub use wide::WideTiles;
