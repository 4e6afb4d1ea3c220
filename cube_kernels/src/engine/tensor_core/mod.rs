//! What the Hopper and Ampere engines share. Their products leave results in the same registers.

mod bias;
mod delta;
mod epilogue;
mod head;
mod octet;
mod plan;
mod postprocess;
mod preprocess;
mod products;
mod query_blocks;
mod split_gradients;
mod warp;
mod widening;

pub use bias::{BiasMatrices, bias_format, bias_registers, has_bias_rows, read_bias, readable_bias};
pub use delta::{DeltaTile, Deltas, FirstQuery};
pub use epilogue::{Attended, Destination, FinishedRows, gradient_scale, store_gradients, store_row};
pub use head::{Head, clear_foreign_deltas};
pub use octet::{contiguous, readable};
pub use plan::{
    BackwardKind, Operand, Operands, WIDEST_WHOLE_HEAD, can_pair_heads, first_that_fits, gains_by_packing,
    may_pack_gqa, needs_splitting, packed_rows, statistics_tile,
};
pub use postprocess::Postprocess;
pub use preprocess::{Preprocess, Preprocessed};
pub use products::{BackwardProducts, ForwardProducts, in_word, read_result, rescale, write_rounded};
pub use query_blocks::QueryBlocks;
pub use split_gradients::{SplitSumsLaunch, with_row_gradients};
pub use warp::{Warp, first_column, first_row, lane, warp_fragment, warp_in_group};
pub use widening::{Fp8Rows, Sharing, piece_registers, widen_tile};
