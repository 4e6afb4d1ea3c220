//! Well-known attention variants, one to a file, in the public API alone. Copy the one you need.
//!
//! Sizes go through `param`, so changing them compiles nothing.

mod block_diffusion;
mod chunked;
mod dilated_window;
mod global_plus_window;
mod neighbourhood_2d;
mod prefix_lm;
mod swin_bias;
mod t5_bias;
mod top_k_blocks;
mod tree_attention;

pub use block_diffusion::block_diffusion;
pub use chunked::chunked;
pub use dilated_window::dilated_window;
pub use global_plus_window::global_plus_window;
pub use neighbourhood_2d::neighbourhood_2d;
pub use prefix_lm::prefix_lm;
pub use swin_bias::swin_bias;
pub use t5_bias::{t5_bias, t5_causal_bias};
pub use top_k_blocks::top_k_blocks;
pub use tree_attention::tree_attention;
