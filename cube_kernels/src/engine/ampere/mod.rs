//! The Ampere engine: `mma.sync` for the products, `cp.async` for the loads.
//!
//! It runs on every NVIDIA GPU from compute capability 8.0 on. A cube takes one tile of rows. All its
//! warps both load and compute, and the next tile of columns arrives while they work on this one.

mod backward;
mod cached;
mod decode;
mod forward;
mod join;
mod part;
mod tally;
mod tile;

pub(super) use backward::backward;
pub(super) use cached::cached;
pub(super) use decode::decode;
pub(super) use forward::forward;
