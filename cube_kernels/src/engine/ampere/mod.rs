//! The Ampere engine, after FlashAttention-2: `mma.sync` for the products, `cp.async` for the loads.
//!
//! It runs on every NVIDIA GPU from compute capability 8.0 on. A cube takes one tile of rows. All its
//! warps both load and compute, and the next tile of columns arrives while they work on this one.

mod backward;
mod decode;
mod forward;
mod load;
mod mainloop;
mod plan;
mod tiles;

pub use backward::BiasGradient;
pub use plan::{SHORT, ampere_operands, fitted};
pub use tiles::{DecodeTiles, WarpBackward, WarpTiles};
