//! Heads of more than 256 channels, on both tensor-core engines.
//!
//! Shared memory has no room for whole tiles of such heads, nor a warp for the sums of its rows. So the columns stream
//! through a ring, two panels at a time, and two warpgroups have the same 64 rows. Each takes half the columns of S, and
//! half the channels of the sums. The engines differ only in how they fill the ring and multiply.
//!
//! A cube has room for one result, so backward has a launch for each gradient: eight products in place of five, and no
//! atomic adds.

mod args;
mod backward;
mod exchange;
mod forward;
mod kernel;
mod merge;
mod plan;
mod producer;
mod ring;
mod tiles;

pub use tiles::WideTiles;
