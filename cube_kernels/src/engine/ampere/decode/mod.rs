//! The Ampere kernel for few queries and many keys (flash-decoding), where memory is the limit.
//!
//! All warps of a cube have the same rows. Each streams its share of the keys through buffers of its own, and they
//! synchronise only to merge their results.

mod kernel;
mod merge_tree;
mod partial;
mod plan;
