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

pub use tiles::{BackwardTiles, ForwardTiles};
