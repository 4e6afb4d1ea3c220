//! The instructions of the tensor-core engines that CubeCL has no API for.
//!
//! Addresses in shared memory are `u32`, and those in global memory `u64`; both count bytes.

mod arithmetic;
mod eight_bit;
mod memory;
mod mma;
mod predicate;
mod product;
mod registers;
mod sync;
mod wgmma;

pub use {arithmetic::*, eight_bit::*, memory::*, mma::*, product::*, registers::*, sync::*, wgmma::*};
