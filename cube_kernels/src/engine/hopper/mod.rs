//! The Hopper engine, after FlashAttention-3: `wgmma` for the products, TMA for the loads.
//!
//! Its kernels are persistent: one cube stays on each multiprocessor and takes item after item. They are also warp
//! specialised. One *producer* warp issues every load, and gives its warpgroup's registers to the *consumer*
//! warpgroups, which compute.

mod backward;
mod forward;
mod pipeline;
mod plan;
mod tiles;
mod tma;
mod warpgroups;

pub use pipeline::{Pipeline, Release};
pub use plan::hopper_operands;
pub use tiles::{BackwardTiles, ForwardTiles};
pub use tma::{Pieces, TmaSide, TmaSideLaunch, TmaTensor, clear_foreign_rows, finish_clearing};
pub use warpgroups::{PAIR_BARRIER, producer_warps, register_split};
