//! What the Hopper and Ampere engines share. Their products leave results in the same registers.

mod epilogue;
mod head;
mod octet;
mod plan;
mod postprocess;
mod preprocess;
mod products;
mod query_blocks;
mod warp;

pub use epilogue::{Attended, Destination, FinishedRows, store_gradients, store_row};
pub use head::{Head, clear_foreign_deltas};
pub use octet::{OCTET, readable};
pub use plan::{BackwardKind, Kernels, Operand, Operands, first_that_fits, statistics_tile};
pub use postprocess::Postprocess;
pub use preprocess::Preprocess;
pub use products::{BackwardProducts, ForwardProducts, read_result, write_rounded};
pub use query_blocks::QueryBlocks;
pub use warp::{Warp, first_column, first_row, lane, warp_fragment, warp_in_group};
