//! What the Hopper and Ampere engines share. Their products leave results in the same registers.

pub mod blocks;
pub mod head;
pub mod lanes;
pub mod octet;
pub mod order;
pub mod prepare;
pub mod ptx;
pub mod q_gradient;
pub mod store;

/// Tensors are read and written in runs of this many channels.
pub const OCTET: usize = 8;
