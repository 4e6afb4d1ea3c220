//! The Hopper engine: wgmma for the products, TMA for the loads.
//!
//! One cube stays on each multiprocessor and takes tiles from a queue. In it, one warp of the last
//! warpgroup issues every load, and the other warpgroups compute with the registers it gives away.

mod backward;
mod forward;
mod pipeline;
mod queue;
mod tile;

pub(super) use backward::backward;
pub(super) use forward::forward;
